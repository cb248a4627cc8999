"""Read an index that another tool made, so that our site can take its place with no link lost."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import url2pathname

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, check_address, is_address
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, listing
from wheelmill._base.stored import DamagedError
from wheelmill._index.catalog import (
    CATALOG_FILE,
    REBUILD,
    Catalog,
    SiteLocation,
    address_of,
    read_catalog,
)
from wheelmill._index.entry import METADATA_SUFFIX
from wheelmill._index.layout import could_list
from wheelmill._index.memo import MEMO_TAG
from wheelmill._index.old_pages import (
    Attributes,
    Link,
    TakenOver,
    is_within_a_site,
    links_in,
    name_and_version,
    rewritten,
    without_our_links,
)
from wheelmill._index.pages import page_paths
from wheelmill._project.release_section import FRONT_PAGE_ASIDE, PAGE

# Where each file of the old site can be had, by its path in ours.
Origins = dict[str, SiteLocation]
_DEEPEST = 8  # a server may answer for every path
_ASSET = re.compile(r"<link\b[^>]*\bstylesheet|<script\b[^>]*\bsrc=", re.IGNORECASE)
_METADATA_KEYS = ("data-core-metadata", "data-dist-info-metadata")


def take_over(
    catalog: Catalog,
    sources: Sequence[str],
    base: Path,
    folder: Path,
    reporter: Reporter,
    is_rebuilt: bool = False,
) -> tuple[Catalog, Origins]:
    """`base` is what a relative path starts from, and `folder` is the site's own."""
    url, earlier = catalog.url, catalog.old
    addresses = {source: _address(source, base) for source in sources}
    # Until our site is deployed, the old one may gain links, so it is read again.
    addresses = {
        source: address
        for source, address in addresses.items()
        if source not in earlier.sources or (not is_rebuilt and _is_still_served(address, url))
    }
    is_foreign = not (folder / CATALOG_FILE).exists() and any(folder.rglob("*.html"))
    if is_foreign and (sources or earlier.pages) and not is_rebuilt:
        addresses[""] = address_of(folder)  # a checkout of what is served
    roots = _roots(addresses.values(), [*filter(None, [url]), address_of(folder)])
    origins: Origins = {}
    for source, address in addresses.items():
        reader = Reader(roots[address], url, reporter)
        with reporter.step(f"Reading {source or folder}"):
            found = reader.read_all(address, source)
        origins = reader.origins | origins
        catalog = catalog.model_copy(update={"old": catalog.old.merged_with(found)})
    added = [page for page in catalog.old.pages if page not in earlier.pages]
    with_files = (page for page in added if any(link.file for link in catalog.old.links[page]))
    if added:
        reporter.note(f"{len(added)} pages are taken over: {listing(added)}.")
    if stuck := [page for page in with_files if not could_list(catalog.shape, page)]:
        reporter.note(
            f"No template leads to {listing(stuck)}, so no new wheel will be listed there. "
            "If users have those addresses, set `layout` or `find-links` to match."
        )
    return catalog, origins


def _address(source: str, base: Path) -> str:
    """A folder's ends in a slash."""
    if is_address(source):
        address = check_address(source).removesuffix(PAGE)
        return address if address.endswith((".html", ".htm")) else as_folder(address)
    path = _path(source) if source.startswith("file:") else base / source
    return path.resolve().as_uri().removesuffix(PAGE) if path.is_file() else address_of(path)


def _path(address: str) -> Path:
    return Path(url2pathname(urlsplit(address).path))


def _is_still_served(address: str, url: str | None) -> bool:
    return bool(url and _below(url, address) is not None and not read_catalog(url))


def _below(root: str, address: str) -> str | None:
    """Its path from that folder on. A host serves the same over HTTP and HTTPS."""
    outer, inner = urlsplit(root), urlsplit(address)
    start, path = unquote(outer.path), unquote(inner.path)
    is_alike = is_address(root) == is_address(address) and inner.scheme in ("http", "https", "file")
    if not is_alike or outer.netloc.lower() != inner.netloc.lower():
        return None
    return path.removeprefix(start) if as_folder(path).startswith(start) else None


def _roots(addresses: Collection[str], ours: Sequence[str]) -> dict[str, str]:
    """What stands for our site's top: that site, or the folder that a host's sources share."""
    roots = {a: root for a in addresses for root in ours if _below(root, a) is not None}
    others = [address for address in addresses if address not in roots]
    for address in others:
        same_host = (a for a in others if urlsplit(a).netloc == urlsplit(address).netloc)
        shared = posixpath.commonpath([urlsplit(urljoin(a, ".")).path for a in same_host])
        roots[address] = urljoin(address, as_folder(shared))
    return roots


@dataclass
class Reader:
    root: str  # the address of the old site's top, on the web or on disk
    url: str | None  # where our site is served
    reporter: Reporter
    origins: Origins = field(default_factory=dict)
    _pages: dict[str, str] = field(default_factory=dict)
    _hosted: dict[str, str | None] = field(default_factory=dict)

    def read_all(self, address: str, source: str) -> TakenOver:
        """The page at that address, and those that lie beside or under it."""
        first, ours = _page_at(_below(self.root, address) or ""), self._our_pages(source)
        scope = first.removesuffix(PAGE) if address.endswith("/") else None
        waiting, seen, others = [first, *self._on_disk(scope, "*.html")], set(ours), []
        for page in waiting:
            if page in seen or page.count("/") > _DEEPEST or not is_within_a_site(page):
                continue
            seen.add(page)
            if (text := self._text_of(page)) is None:
                continue
            if page != first and _ASSET.search(text) and not any(x.file for x in links_in(text)):
                others.append(page)
                continue
            led_to = self._keep(page, text)
            if scope is not None:
                waiting += (p for p in (*led_to, *self._guesses(page)) if p.startswith(scope))
        for path in filter(is_within_a_site, self._on_disk(scope, "*.whl", "*.tar.gz")):
            self._host(path, None)
        found = self._result([source] if source else [])
        if source and not found.files and not ours:
            raise InputError(
                "no-index",
                f"No page at {source} links to a wheel or an sdist. Name a simple index or a "
                "find-links page. Where no page links to the indexes, name each of them.",
            )
        if others:
            self.reporter.note(f"These are no index's pages, and are left out: {listing(others)}.")
        return found

    def read_again(self, pages: Iterable[str], sources: Iterable[str]) -> TakenOver:
        """From a site of ours that has lost its catalog."""
        for page in pages:
            if (text := self._text_of(page)) is None:
                message = f"The page {page} was taken over, and is gone. Restore it, and run again."
                raise InputError("no-index", message)
            self._keep(page, without_our_links(text))
        return self._result(sources)

    def _result(self, sources: Iterable[str]) -> TakenOver:
        return TakenOver(sources=tuple(sources), pages=self._pages, hosted=self._hosted)

    def _our_pages(self, source: str) -> Collection[str]:
        """Those that wheelmill wrote, where the site is ours already."""
        if self._read(CATALOG_FILE) is None:
            if any(MEMO_TAG in (self._text_of(page) or "") for page in (PAGE, FRONT_PAGE_ASIDE)):
                message = f"{self.root} is wheelmill's site, but has no {CATALOG_FILE}. Restore"
                raise DamagedError("damaged-file", f"{message} that file, or {REBUILD}.")
            return ()
        catalog = read_catalog(self._location(""))
        if not catalog or (self.url != self.root and catalog.url not in (None, self.url)):
            message = f"{source} is a site of wheelmill's. Keep its releases with --previous."
            raise InputError("conflict", message)
        return page_paths(catalog)

    def _keep(self, page: str, text: str) -> list[str]:
        """Returns the pages that it links to."""
        here = self.root + quote(page)
        base = next((urljoin(here, x.href) for x in links_in(text) if x.tag == "base"), here)
        led_to = []

        def change(link: Link) -> Attributes | None:
            if link.tag == "base":  # it would mislead the links that we add
                return None
            target, path = self._resolved(link.href, base, page)
            if path is None:
                return {**link.attributes, "href": target} if target else link.attributes
            if not link.file and re.fullmatch(r".*\.html?|[^.]*|.*\.\d\w*", _name(path)):
                led_to.append(_page_at(path))
            elif is_within_a_site(path) and not urlsplit(target).query:
                self._host_with_its_companions(path, link)
            if self._stays_right(link.href, page, path):
                return link.attributes
            relative = posixpath.relpath(f"/{path}", f"/{posixpath.dirname(page)}")
            href = quote(as_folder(relative) if target.endswith("/") else relative)
            return {**link.attributes, "href": href + "".join(link.href.partition("#")[1:])}

        self._pages[page] = rewritten(text, change)
        return led_to

    def _resolved(self, href: str, base: str, page: str) -> tuple[str, str | None]:
        """Its whole address, or nothing if that is not known, and its path if the site has it."""
        target = urljoin(base, href)
        if is_address(self.root):
            is_as_good = self.root == self.url and target == urljoin(self.root + page, href)
            path = _below(self.root, target)
            return ("" if path is None and is_as_good else target), path
        if (path := _below(self.root, target)) is not None:
            return target, path
        # A copy on disk may name its own files by the address at which it is served.
        served = urljoin(self.url + quote(page), href) if self.url else ""
        target = target if is_address(target) else served
        return target, _below(self.url, target) if self.url else None

    def _stays_right(self, href: str, page: str, path: str) -> bool:
        top = self.url or "https://site.invalid/top/"
        return _below(top, urljoin(top + quote(page), href)) == path

    def _host_with_its_companions(self, path: str, link: Link) -> None:
        self._host(path, link.sha256)
        if any(link.attributes.get(key, "false") != "false" for key in _METADATA_KEYS):
            self._host(path + METADATA_SUFFIX, None)
        if link.attributes.get("data-gpg-sig") == "true":
            self._host(f"{path}.asc", None)

    def _host(self, path: str, sha256: str | None) -> None:
        place = self._location(path)
        if path not in self._hosted and not _exists(place):
            # A copy on disk may have the pages alone.
            place = self.url + quote(path) if self.url and isinstance(place, Path) else place
            if place == self._location(path) or not _exists(place):
                self.reporter.note_once(path, f"The old site links to {path}, but lacks it.")
                return
        self._hosted[path] = self._hosted.get(path) or sha256
        self.origins.setdefault(path, place)

    def _guesses(self, page: str) -> Iterator[str]:
        """Beside a project's page of all its wheels, there may be an index for each label."""
        project = posixpath.dirname(page)
        for link in links_in(self._pages[page]):
            name, version = name_and_version(link.file or "") or ("", None)
            if version and version.local:
                for folder in dict.fromkeys((project, posixpath.dirname(project))):
                    yield posixpath.join(folder, version.local, PAGE)
                    yield posixpath.join(folder, version.local, name, PAGE)

    def _on_disk(self, scope: str | None, *patterns: str) -> list[str]:
        top = self._location("")
        if scope is None or not isinstance(top, Path):
            return []
        paths = (path for pattern in patterns for path in (top / scope).rglob(pattern))
        return sorted(path.relative_to(top).as_posix() for path in paths if path.is_file())

    def _location(self, path: str) -> SiteLocation:
        return self.root + quote(path) if is_address(self.root) else _path(self.root) / path

    def _read(self, path: str) -> bytes | None:
        if isinstance(place := self._location(path), Path):
            return place.read_bytes() if place.is_file() else None
        return http.read_page(place.removesuffix(PAGE) if _name(path) == PAGE else place)

    def _text_of(self, page: str) -> str | None:
        if (content := self._read(page)) is None:
            return None
        try:
            return content.decode("utf-8")
        except UnicodeDecodeError:
            return content.decode("latin-1")


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _page_at(path: str) -> str:
    return path if path.endswith((".html", ".htm")) else posixpath.join(path, PAGE)


def _exists(place: SiteLocation) -> bool:
    if isinstance(place, Path):
        return place.is_file()
    with http.request("HEAD", place) as response:
        return response.status_code not in (404, 410)
