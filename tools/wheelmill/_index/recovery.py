"""Make a lost catalog anew. Pages give hashes, addresses and yanks, and wheels give the rest."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from pydantic import AwareDatetime, BaseModel, ValidationError
from pypi_simple import Link, RepositoryPage, UnsupportedRepoVersionError

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, is_address
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import sha256_file
from wheelmill._index.catalog import (
    Catalog,
    SiteAddress,
    SiteLocation,
    intact_catalog,
    merged,
    read_entry,
)
from wheelmill._wheel.evidence import DistFile

_PROJECT_PAGE = re.compile(r"\w[\w.-]*/\w[\w.-]*/", re.ASCII)
_MEMO = re.compile(rb'<script type="application/json" id="memo">(.*?)</script>')


class Memo(BaseModel, frozen=True):
    """What the front page keeps for a rebuild, since no file and no other page shows it."""

    url: SiteAddress | None = None
    yank_decided: dict[str, AwareDatetime] = {}  # by file

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        times = {entry.file: entry.yank_decided for entry in catalog.files if entry.yank_decided}
        return cls(url=catalog.url, yank_decided=times)


@dataclass(frozen=True)
class Listing:
    """One wheel, as a page links it."""

    file: str
    path: str  # within the site, if it lies there
    sha256: str
    url: str | None  # if it lies elsewhere
    has_metadata: bool
    yanked: str | None


def read_memo(site: SiteLocation) -> Memo:
    found = _MEMO.search(_read_page(site, "") or b"")
    try:
        return Memo.model_validate_json(found[1]) if found else Memo()
    except ValidationError:
        return Memo()


def read_listings(site: SiteLocation) -> tuple[list[Listing], list[str]]:
    """Each wheel that a page links, and the pages that the front page names but that are gone."""
    # The front page's list of releases names every project page.
    named = (link.url for link in _links(site, "") or ())
    pages = {page for page in named if _PROJECT_PAGE.fullmatch(page)}
    if isinstance(site, Path):
        found = site.glob("*/*/index.html")
        pages |= {f"{page.parent.relative_to(site).as_posix()}/" for page in found}
    links = {page: _links(site, page) for page in sorted(pages)}
    listings = (_listing(page, link) for page in links for link in links[page] or ())
    return list(filter(None, listings)), [page for page in links if not links[page]]


def _listing(page: str, link: Link) -> Listing | None:
    address, _, sha256 = link.url.partition("#sha256=")
    file = unquote(urlsplit(address).path.rpartition("/")[2])
    if not re.fullmatch(r"[^/\\]+\.whl", file) or not sha256:
        return None
    return Listing(
        file=file,
        path=page + file,
        sha256=sha256,
        url=address if is_address(address) else None,
        has_metadata="data-core-metadata" in link.attrs,
        yanked=link.get_str_attrib("data-yanked"),
    )


def _links(site: SiteLocation, page: str) -> list[Link] | None:
    content = _read_page(site, page)
    try:
        return None if content is None else RepositoryPage.from_html(content, None, "utf-8").links
    except (UnsupportedRepoVersionError, ValueError):
        message = f"{site} is not a site of `wheelmill index`. Name another."
        raise InputError("no-index", message) from None


def _read_page(site: SiteLocation, page: str) -> bytes | None:
    if isinstance(site, str):
        return http.read_page(as_folder(site) + page)
    path = site / page / "index.html"
    return path.read_bytes() if path.is_file() else None


def recover_catalog(
    folder: Path, previous: SiteLocation | None, wheels: Sequence[DistFile], reporter: Reporter
) -> Catalog:
    """All that the two sites show. A catalog that can still be read is believed."""
    sites = [previous, folder] if previous else [folder]
    catalogs = [
        intact_catalog(site) or _from_pages(site, sites, wheels, reporter) for site in sites
    ]
    if previous and not catalogs[0].wheels:
        message = f"{previous} shows no release. Give its front page or its folder."
        raise InputError("no-index", message)
    return merged(*catalogs)


def _from_pages(
    site: SiteLocation,
    sites: Sequence[SiteLocation],
    wheels: Sequence[DistFile],
    reporter: Reporter,
) -> Catalog:
    (listings, lost_pages), memo = read_listings(site), read_memo(site)
    entries = {}
    for listing in listings:
        with reporter.step(f"Reading {listing.file}"), _copy_of(listing, sites, wheels) as wheel:
            entry = read_entry(wheel)
        shown = {
            "url": listing.url,
            "metadata_sha256": entry.metadata_sha256 if listing.has_metadata else None,
            "yanked": listing.yanked,
            "yank_decided": memo.yank_decided.get(entry.file),
        }
        entries[entry.file] = entry.model_validate({**dict(entry), **shown})
    for path in sorted(site.glob("*/*/*.whl")) if isinstance(site, Path) else ():
        if path.name not in entries:
            entries[path.name] = read_entry(DistFile.read(path))
            reporter.note(f"No page lists {path}. It is added, and if it was yanked, that is lost.")
    found = {f"{entry.folder}/" for entry in (*entries.values(), *map(read_entry, wheels))}
    if lost := [page for page in lost_pages if page not in found]:
        raise StepError(
            f"The front page of {site} names {lost[0]}, but that page and its wheels are gone. "
            "Put the released files in a folder, and name that as DIST."
        )
    for entry in entries.values():
        if entry.wheel.is_auto and entry.is_pure and not entry.yank_decided:
            # Its page shows the yank of a plain wheel, for as long as that lasts.
            entries[entry.file] = entry.model_copy(update={"yanked": None})
    return Catalog(url=memo.url, wheels=()).adding(entries.values())


@contextmanager
def _copy_of(
    listing: Listing, sites: Sequence[SiteLocation], wheels: Sequence[DistFile]
) -> Iterator[DistFile]:
    """The bytes that the page names, from the nearest place that has them."""
    paths = [wheel.path for wheel in wheels if wheel.name == listing.file]
    paths += [site / listing.path for site in sites if isinstance(site, Path)]
    for path in paths:
        if path.is_file() and sha256_file(path) == listing.sha256:
            yield DistFile.read(path)
            return
    served = (as_folder(site) + quote(listing.path) for site in sites if isinstance(site, str))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, listing.file)
        if url := listing.url or next(served, None):
            http.download(url, path)
        if not path.is_file() or sha256_file(path) != listing.sha256:
            raise StepError(
                f"A page lists {listing.file}, but no copy with its hash was found. "
                "Put the released file in a folder, and name that as DIST."
            )
        yield DistFile.read(path)
