"""Read a site's pages back, for when its catalog is lost."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from pydantic import AwareDatetime, BaseModel, ValidationError
from pypi_simple import Link, RepositoryPage, UnsupportedRepoVersionError

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, is_address
from wheelmill._base.errors import InputError
from wheelmill._index.catalog import Catalog, SiteAddress, SiteLocation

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
        raise InputError(f"{site} is not a site of `wheelmill index`. Name another.") from None


def _read_page(site: SiteLocation, page: str) -> bytes | None:
    if isinstance(site, str):
        return http.read_page(as_folder(site) + page)
    path = site / page / "index.html"
    return path.read_bytes() if path.is_file() else None
