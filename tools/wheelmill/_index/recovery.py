"""Make a lost catalog anew. Pages give hashes, addresses and yanks, and wheels give the rest."""

import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from pydantic import ValidationError

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, is_address
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import sha256_file
from wheelmill._index.catalog import (
    Catalog,
    SiteLocation,
    address_of,
    by_page,
    intact_catalog,
    merged,
)
from wheelmill._index.entry import Entry, read_entry
from wheelmill._index.memo import MEMO_TAG, Memo
from wheelmill._index.old_host import OldHost
from wheelmill._index.old_pages import Link, TakenOver, is_within_a_site, links_in, our_links
from wheelmill._index.takeover import Reader
from wheelmill._project.release_section import FRONT_PAGE_ASIDE, PAGE
from wheelmill._wheel.evidence import DistFile

_PROJECT_PAGE = re.compile(r"\w[\w.-]*/\w[\w.-]*/", re.ASCII)
_MEMO = re.compile(f"{MEMO_TAG}(.*?)</script>")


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
    found = _MEMO.search(_front_page(site))
    try:
        return Memo.model_validate_json(found[1]) if found else Memo()
    except ValidationError:
        return Memo()


def _front_page(site: SiteLocation) -> str:
    usual = _read_page(site, "")
    return usual if _MEMO.search(usual) else _read_page(site, FRONT_PAGE_ASIDE) or usual


def read_listings(site: SiteLocation, memo: Memo) -> tuple[list[Listing], list[str]]:
    """Each wheel that a page links, and the pages that the front page names but that are gone."""
    # The front page's list of releases names every project page.
    named = (link.href for link in links_in(_front_page(site)))
    pages = {page for page in named if _PROJECT_PAGE.fullmatch(page)}
    pages |= {f"{home}/" for home in memo.homes}
    if isinstance(site, Path):
        found = site.glob("*/*/index.html")
        pages |= {f"{page.parent.relative_to(site).as_posix()}/" for page in found}
    listings, lost = dict[str, Listing](), list[str]()
    for page in sorted(pages):
        text, is_old = _read_page(site, page), page + PAGE in memo.old_pages
        links = links_in(our_links(text) if is_old else text)
        lost += [] if links or is_old else [page]
        listings |= {each.file: each for link in links if (each := _listing(page, link))}
    return list(listings.values()), lost


def _listing(page: str, link: Link) -> Listing | None:
    address, file, sha256 = link.href.partition("#")[0], link.file or "", link.sha256
    path = posixpath.normpath(page + (file if is_address(address) else unquote(address)))
    if not re.fullmatch(r"[^/\\]+\.whl", file) or not sha256 or not is_within_a_site(path):
        return None
    return Listing(
        file=file,
        path=path,
        sha256=sha256,
        url=address if is_address(address) else None,
        has_metadata="data-core-metadata" in link.attributes,
        yanked=link.attributes.get("data-yanked"),
    )


def _read_page(site: SiteLocation, page: str) -> str:
    """It is empty if there is none."""
    if isinstance(site, str):
        content = http.read_page(as_folder(site) + quote(page))
    else:
        path = site / page if page.endswith(".html") else site / page / PAGE
        content = path.read_bytes() if path.is_file() else None
    return (content or b"").decode(errors="replace")


def recover_catalog(
    folder: Path, previous: SiteLocation | None, wheels: Sequence[DistFile], reporter: Reporter
) -> Catalog:
    """All that the two sites show. A catalog that can still be read is believed."""
    sites = [previous, folder] if previous else [folder]
    catalogs = [
        intact_catalog(site) or _from_pages(site, sites, wheels, reporter) for site in sites
    ]
    if previous and not (catalogs[0].wheels or catalogs[0].old.pages):
        message = f"{previous} shows no release. Give its front page or its folder."
        raise InputError("no-index", message)
    return merged(*catalogs)


def _from_pages(
    site: SiteLocation,
    sites: Sequence[SiteLocation],
    wheels: Sequence[DistFile],
    reporter: Reporter,
) -> Catalog:
    memo = read_memo(site)
    listings, lost_pages = read_listings(site, memo)
    reader = Reader(OldHost(address_of(site)), memo.url, reporter)
    old = reader.read_again(memo.old_pages, memo.old_sources)
    old = old.merged_with(TakenOver(decisions=memo.old_decisions))
    entries = {}
    for listing in listings:
        with reporter.step(f"Reading {listing.file}"), _copy_of(listing, sites, wheels) as wheel:
            entry = _as_placed(read_entry(wheel), listing.path, memo)
        shown = {
            "url": listing.url,
            "metadata_sha256": entry.metadata_sha256 if listing.has_metadata else None,
            "yanked": listing.yanked,
            "yank_decided": memo.yank_decided.get(entry.file),
        }
        entries[entry.file] = entry.model_validate({**dict(entry), **shown})
    for path in sorted(site.rglob("*/*.whl")) if isinstance(site, Path) else ():
        place = path.relative_to(site).as_posix()
        if path.name not in entries and place not in old.hosted and path.name not in old.files:
            entries[path.name] = _as_placed(read_entry(DistFile.read(path)), place, memo)
            reporter.note(f"No page lists {path}. It is added, and if it was yanked, that is lost.")
    given = (_as_placed(read_entry(wheel), None, memo) for wheel in wheels)
    found = by_page([*entries.values(), *given])
    if lost := [page for page in lost_pages if page + PAGE not in found]:
        raise StepError(
            f"The front page of {site} names {lost[0]}, but that page and its wheels are gone. "
            "Put the released files in a folder, and name that as DIST."
        )
    for entry in entries.values():
        if entry.wheel.is_auto and entry.is_pure and not entry.yank_decided:
            # Its page shows the yank of a plain wheel, for as long as that lasts.
            entries[entry.file] = entry.model_copy(update={"yanked": None})
    catalog = Catalog(url=memo.url, wheels=(), shape=memo.shape, old=old, expired=memo.expired)
    return catalog.adding(entries.values())


def _as_placed(entry: Entry, path: str | None, memo: Memo) -> Entry:
    """Where the front page is lost too, a file's path still tells its first index."""
    if places := memo.places.get(entry.file):
        return entry.model_validate({**dict(entry), **dict(places)})
    if not path or posixpath.basename(posixpath.dirname(path)) != entry.wheel.name:
        return entry
    return entry.listed_in([posixpath.dirname(posixpath.dirname(path)) or "."], ())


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
