"""Read an index that another tool made, so that our site can take its place with no link lost."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, urljoin, urlsplit

from wheelmill._base.addresses import as_folder, check_address, is_address
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, listing
from wheelmill._base.stored import DamagedError
from wheelmill._index.catalog import REBUILD, Catalog, SiteLocation, address_of, read_catalog
from wheelmill._index.entry import METADATA_SUFFIX
from wheelmill._index.layout import could_list
from wheelmill._index.memo import MEMO_TAG
from wheelmill._index.old_host import Content, OldHost, below, path_on_disk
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
from wheelmill._project.release_section import CATALOG_FILE, FRONT_PAGE_ASIDE, PAGE

# Where each file of the old site can be had, by its path in ours.
Origins = dict[str, SiteLocation]
_DEEPEST = 8  # a server may answer for every path
_ASSET = re.compile(r"<link\b[^>]*\bstylesheet|<script\b[^>]*\bsrc=", re.IGNORECASE)
_PAGE_ENDS = (".html", ".htm")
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
    named = {source: _address(source, base) for source in sources}
    # Until our site is deployed, the old one may gain links, so it is read again.
    addresses = {
        source: address if source in earlier.sources else _under_our_name(address, url)
        for source, address in named.items()
        if source not in earlier.sources or (not is_rebuilt and _is_still_served(address, url))
    }
    is_foreign = not (folder / CATALOG_FILE).exists() and any(folder.rglob("*.html"))
    if is_foreign and (sources or earlier.pages) and not is_rebuilt:
        addresses[""] = address_of(folder)  # a checkout of what is served
    # One that is named later lies beside the earlier ones, and not over them.
    others = [*named.values(), *(_address(s, base) for s in earlier.sources if is_address(s))]
    roots = _roots([*addresses.values(), *others], [*filter(None, [url]), address_of(folder)])
    origins: Origins = {}
    for source, address in addresses.items():
        reader = Reader(OldHost(roots[address]), url, reporter)
        with reporter.step(f"Reading {source or folder}"):
            found = reader.read_all(address, source)
        _require_same_bytes(catalog.old, found, source or str(folder))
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


def _require_same_bytes(known: TakenOver, found: TakenOver, source: str) -> None:
    for path, sha256 in found.hosted.items():
        if sha256 and known.hosted.get(path) not in (None, sha256):
            raise InputError(
                "conflict",
                f"{source} has other bytes at {path} than were taken over before. Restore that "
                "file, or copy each source into a folder of its own, and name their parent.",
            )


def _address(source: str, base: Path) -> str:
    """A folder's ends in a slash."""
    if is_address(source):
        address = _without_page(check_address(source))
        return address if address.endswith(_PAGE_ENDS) else as_folder(address)
    path = path_on_disk(source) if source.startswith("file:") else base / source
    return _without_page(path.resolve().as_uri()) if path.is_file() else address_of(path)


def _without_page(address: str) -> str:
    return address.removesuffix(PAGE) if address.endswith(f"/{PAGE}") else address


def _under_our_name(address: str, url: str | None) -> str:
    """A former name of the site leads on to the present one."""
    if not url or below(url, address) is not None:
        return address
    folder = urljoin(address, ".")
    moved = OldHost(folder).moved_to + address.removeprefix(folder)
    return address if below(url, moved) is None else moved


def _is_still_served(address: str, url: str | None) -> bool:
    return bool(url and below(url, address) is not None and not read_catalog(url))


def _roots(addresses: Collection[str], ours: Sequence[str]) -> dict[str, str]:
    """What stands for our site's top: that site, or the folder that a host's sources share."""
    roots = {a: root for a in addresses for root in ours if below(root, a) is not None}
    others = [address for address in addresses if address not in roots]
    for address in others:
        same_host = (a for a in others if urlsplit(a).netloc == urlsplit(address).netloc)
        shared = posixpath.commonpath([urlsplit(urljoin(a, ".")).path for a in same_host])
        roots[address] = urljoin(address, as_folder(shared))
    return roots


@dataclass
class Reader:
    host: OldHost
    url: str | None  # where our site is served
    reporter: Reporter
    origins: Origins = field(default_factory=dict)
    _pages: dict[str, str] = field(default_factory=dict)
    _hosted: dict[str, str | None] = field(default_factory=dict)
    _sizes: dict[str, int] = field(default_factory=dict)
    _other_names: dict[str, str | None] = field(default_factory=dict)  # of the site's top, by host

    def read_all(self, address: str, source: str) -> TakenOver:
        """The page at that address, and those that lie beside or under it."""
        first, ours = _page_at(below(self.host.root, address) or ""), self._our_pages(source)
        scope, is_folder = _folder_of(first), address.endswith("/")
        waiting = [first, *(self.host.on_disk(scope, "*.html", "*.htm") if is_folder else ())]
        seen, styled = set(ours), dict[str, Content]()
        for page in waiting:
            if page in seen or page.count("/") > _DEEPEST or not is_within_a_site(page):
                continue
            seen.add(page)
            if (content := self.host.read(page)) is None:
                continue
            led_to = list(self._pages_linked_by(page, content))
            if page != first and _ASSET.search(content.text) and not _lists_packages(content.text):
                styled[page] = content
                led_to = [each for each in led_to if each.startswith(_folder_of(page))]
            else:
                self._keep(page, content)
                led_to += self._guesses(page) if is_folder else ()
            waiting += (each for each in led_to if each.startswith(scope))
        # The list of an index's projects may have a style sheet, as documentation has.
        lists = [page for page, text in self._pages.items() if _lists_packages(text)]
        for page in list(styled):
            if _name(page) == PAGE and any(each.startswith(_folder_of(page)) for each in lists):
                self._keep(page, styled.pop(page))
        files = self.host.on_disk(scope, "*.whl", "*.tar.gz") if is_folder else []
        for path in filter(is_within_a_site, files):
            self._host(path, None)
        found = self._result([source] if source else [])
        if source and not found.files and not ours:
            raise InputError(
                "no-index",
                f"No page at {source} links to a wheel or an sdist. Name a simple index or a "
                "find-links page. Where no page links to the indexes, name each of them.",
            )
        if unlisted := [p for p in files if p in found.hosted and _name(p) not in found.files]:
            self.reporter.note(
                f"No page links to {listing(unlisted)}. They are copied, but if the host lists its "
                "folders by itself, name its address instead, or the new pages will hide them."
            )
        if styled:
            self.reporter.note(f"These are no index's pages, and are left out: {listing(styled)}.")
        return found

    def read_again(self, pages: Iterable[str], sources: Iterable[str]) -> TakenOver:
        """From a site of ours that has lost its catalog."""
        for page in pages:
            if (content := self.host.read(page)) is None:
                message = f"The page {page} was taken over, and is gone. Restore it, and run again."
                raise InputError("no-index", message)
            self._keep(page, content._replace(text=without_our_links(content.text)))
        return self._result(sources)

    def _result(self, sources: Iterable[str]) -> TakenOver:
        return TakenOver(
            sources=tuple(sources), pages=self._pages, hosted=self._hosted, sizes=self._sizes
        )

    def _our_pages(self, source: str) -> Collection[str]:
        """Those that wheelmill wrote, where the site is ours already."""
        root = self.host.root
        if self.host.read(CATALOG_FILE) is None:
            fronts = filter(None, map(self.host.read, (PAGE, FRONT_PAGE_ASIDE)))
            if any(MEMO_TAG in front.text for front in fronts):
                message = f"{root} is wheelmill's site, but has no {CATALOG_FILE}. Restore"
                raise DamagedError("damaged-file", f"{message} that file, or {REBUILD}.")
            return ()
        catalog = read_catalog(self.host.location(""))
        if not catalog or (self.url != root and catalog.url not in (None, self.url)):
            message = f"{source} is a site of wheelmill's. Keep its releases with --previous."
            raise InputError("conflict", message)
        return page_paths(catalog)

    def _pages_linked_by(self, page: str, content: Content) -> Iterator[str]:
        base = _base_of(content)
        for link in links_in(content.text):
            _, path = self._resolved(link.href, base, page)
            if link.tag == "a" and path is not None and self._is_page(path, link):
                yield _page_at(path)
                if _name(path) and not path.endswith(_PAGE_ENDS):
                    yield f"{path}.html"  # GitHub Pages serves that without its ending too

    def _is_page(self, path: str, link: Link) -> bool:
        """A name does not tell the folder torch-2.9.0+cu128 from the file SHA256SUMS."""
        if link.file or not _name(path) or path.endswith(_PAGE_ENDS):
            return not link.file
        found = self.host.find(path) if is_within_a_site(path) else None
        return not found or found.is_page

    def _keep(self, page: str, content: Content) -> None:
        base = _base_of(content)

        def change(link: Link) -> Attributes | None:
            if link.tag == "base":  # it would mislead the links that we add
                return None
            target, path = self._resolved(link.href, base, page)
            query = f"?{urlsplit(target).query}".rstrip("?")
            if path is not None and not self._is_page(path, link):
                if is_within_a_site(path) and (link.file or not query):
                    self._host(path, link.sha256, query)
                    self._host_companions(path, link)
                else:
                    self.reporter.note_once(path, f"The new site cannot hold {path}{query}.")
                    path = None
            elif path is None and link.file and (own := self._under_another_name(target)):
                self._host(own, None)  # it may be a namesake, so it is not held to the hash
                self._host_companions(own, link)
            if path is None:
                is_whole = not target or is_address(link.href)
                return link.attributes if is_whole else {**link.attributes, "href": target}
            if self._stays_right(link.href, page, path):
                return link.attributes
            relative = posixpath.relpath(f"/{path}", f"/{posixpath.dirname(page)}")
            href = quote(as_folder(relative) if target.endswith("/") else relative)
            return {**link.attributes, "href": href + "".join(link.href.partition("#")[1:])}

        self._pages[page] = rewritten(content.text, change)

    def _resolved(self, href: str, base: str, page: str) -> tuple[str, str | None]:
        """Its whole address, or nothing if that is not known, and its path if the site has it."""
        root, target = self.host.root, urljoin(base, href)
        path = self.host.path_of(target)
        if is_address(root):
            is_as_good = root == self.url and target == urljoin(root + page, href)
            is_kept = path is None and is_as_good and not is_address(href)
            return ("" if is_kept else target), path
        if path is not None:
            return target, path
        # A copy on disk may name its own files by the address at which it is served.
        served = urljoin(self.url + quote(page), href) if self.url else ""
        target = target if is_address(target) else served
        return target, below(self.url, target) if self.url else None

    def _under_another_name(self, address: str) -> str | None:
        """The path of a file that seems to lie elsewhere, but that a deployment would remove.

        Only the site itself is asked, for the first file of each other host.
        """
        is_replaced = self.host.root == self.url or not is_address(self.host.root)
        parts = urlsplit(address)
        if not (is_address(address) and is_replaced):
            return None
        if parts.netloc not in self._other_names:
            names = parts.path.split("/")
            tops = (as_folder("/".join(names[:end])) for end in range(1, len(names)))
            each = (f"{parts.scheme}://{parts.netloc}{top}" for top in tops)
            self._other_names[parts.netloc] = next((t for t in each if self._has(t, address)), None)
        top = self._other_names[parts.netloc]
        return below(top, address) if top and self._has(top, address) else None

    def _has(self, top: str, address: str) -> bool:
        path = below(top, address) or ""
        return is_within_a_site(path) and bool(self.host.find(path))

    def _stays_right(self, href: str, page: str, path: str) -> bool:
        top = self.url or "https://site.invalid/top/"
        return below(top, urljoin(top + quote(page), href)) == path

    def _host_companions(self, path: str, link: Link) -> None:
        if any(link.attributes.get(key, "false") != "false" for key in _METADATA_KEYS):
            self._host(path + METADATA_SUFFIX, None)
        if link.attributes.get("data-gpg-sig") == "true":
            self._host(f"{path}.asc", None)

    def _host(self, path: str, sha256: str | None, query: str = "") -> None:
        if path not in self._hosted:
            # A copy on disk may have the pages alone.
            hosts = [self.host, *filter(None, [self._served])]
            host = next((host for host in hosts if host.find(path, query)), None)
            if not host or not (found := host.find(path, query)):
                self.reporter.note_once(path, f"The old site links to {path}, but lacks it.")
                return
            place = host.location(path)
            self.origins[path] = place + query if isinstance(place, str) else place
            self._sizes |= {path: found.size} if found.size else {}
        self._hosted[path] = self._hosted.get(path) or sha256

    @cached_property
    def _served(self) -> OldHost | None:
        return OldHost(self.url) if self.url and not is_address(self.host.root) else None

    def _guesses(self, page: str) -> Iterator[str]:
        """Beside a project's page of all its wheels, there may be an index for each label."""
        project = posixpath.dirname(page)
        for link in links_in(self._pages[page]):
            name, version = name_and_version(link.file or "") or ("", None)
            if version and version.local:
                for folder in dict.fromkeys((project, posixpath.dirname(project))):
                    yield posixpath.join(folder, version.local, PAGE)
                    yield posixpath.join(folder, version.local, name, PAGE)


def _base_of(content: Content) -> str:
    bases = (urljoin(content.address, x.href) for x in links_in(content.text) if x.tag == "base")
    return next(bases, content.address)


def _lists_packages(text: str) -> bool:
    return any(link.file and name_and_version(link.file) for link in links_in(text))


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _folder_of(page: str) -> str:
    return page.removesuffix(_name(page))


def _page_at(path: str) -> str:
    return path if path.endswith(_PAGE_ENDS) else posixpath.join(path, PAGE)
