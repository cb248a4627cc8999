"""The static index, as a destination. It goes last."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, urljoin

from wheelmill._base import http
from wheelmill._base.addresses import as_folder
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError, listing
from wheelmill._base.units import format_size
from wheelmill._index.catalog import REBUILD, Catalog, merged, page_address, read_catalog
from wheelmill._index.entry import Entry, read_auto_entry, read_entry
from wheelmill._index.layout import check_places, placed, reshaped, without_expired
from wheelmill._index.old_host import below
from wheelmill._index.old_pages import links_in
from wheelmill._index.pages import installer_pages
from wheelmill._index.site import (
    Supply,
    catalog_in,
    gather_files,
    linked_to,
    require_free_places,
    write_site,
)
from wheelmill._index.takeover import Origins, take_over
from wheelmill._project.release_section import (
    CATALOG_FILE,
    PAGE,
    PAGES,
    IndexSection,
    NightlySection,
)
from wheelmill._release.model import Release, Survey
from wheelmill._targets.label import is_nightly
from wheelmill._wheel.evidence import DistFile

_PAGES_SITE_LIMIT = 10**9


class _Notes(Reporter):
    """A survey gives its notes as remarks."""

    def __init__(self) -> None:
        super().__init__()
        self.said: list[str] = []

    def note(self, message: str) -> None:
        self.said.append(message)


class StaticIndex:
    name = "index"

    def __init__(
        self,
        section: IndexSection,
        release: Release,
        root: Path,
        find_pages: Callable[[], str],
        copies: Sequence[DistFile],
        nightly: NightlySection,
    ) -> None:
        self._section, self._release, self._find_pages = section, release, find_pages
        self._root, self._nightly = root, nightly
        self.folder, self.under = root / section.folder, section.under or ""
        self.files = (*release.wheels, *copies)
        self._copies = tuple(map(read_auto_entry, copies))  # for the index `auto`
        self.may_be_new: Callable[[], bool] = lambda: False
        self._restored: list[DistFile] = []
        self._origins: Origins = {}
        self._url: str | None = None
        if section.url and section.url != PAGES:
            self._url = section.served_at(section.url, is_on_pages=False)
        self._previous = Catalog(wheels=())

    @property
    def address(self) -> str:
        served_at = self._url or ("GitHub Pages" if self._section.url else None)
        return f"{self.folder}{f', for {served_at}' if served_at else ''}"

    @property
    def is_served(self) -> bool:
        return self._section.url is not None

    @property
    def links_to_github(self) -> bool:
        return self._section.files == "github"

    @property
    def is_on_pages(self) -> bool:
        return self._section.url == PAGES

    @property
    def earlier(self) -> tuple[Entry, ...]:
        return self._previous.files

    @property
    def taken_over(self) -> Mapping[str, str | None]:
        """Each file on a page that was taken over, with its hash if that is known."""
        return self._previous.old.files

    @property
    def linked_names(self) -> set[str]:
        """Of all that the served site, the folder or the new site links to."""
        return {*self.taken_over, *(entry.file for entry in (*self.earlier, *self._new_entries))}

    def broken_rules(self) -> Iterator[str]:
        if self.folder.resolve().is_relative_to(self._release.dist.resolve()):
            yield f"The index's folder is inside {self._release.dist}. Name another as 'folder'."

    def survey(self) -> Survey:
        section, notes = self._section, _Notes()
        if section.url == PAGES:
            self._url = section.served_at(self._find_pages(), is_on_pages=True)
        served = read_catalog(self._url) if self._url else None
        local = catalog_in(self.folder, bool(section.take_over or (served and served.old.pages)))
        if not (local or served or section.take_over or self.may_be_new()):
            where = f"{self._url}{CATALOG_FILE}" if self._url else self.folder / CATALOG_FILE
            raise StepError(
                f"There is no previous index at {where}, so earlier releases would vanish. "
                f"Deploy the last site, correct its address, or {REBUILD}. If another tool made "
                "it, name it as `take-over` under 'index'. If this is the first, add --new-index, "
                f"or set `first: {self._release.version}` there."
            )
        catalog = reshaped(merged(served, local), section, notes)
        catalog = catalog.model_copy(update={"url": self._url})
        self._previous, self._origins = take_over(
            catalog, section.take_over, self._root, self.folder, notes
        )
        if not (local or served or section.take_over):
            notes.note("There is no index yet, so this starts one.")
        hashes = {file.name: file.sha256 for file in self.files}
        entries = self._previous.wheels
        published = {
            name: self.taken_over[name] or hashes[name]
            for name in hashes
            if name in self.taken_over
        }
        published |= {entry.file: entry.sha256 for entry in entries if entry.file in hashes}
        # A copy that is listed stays, even if another zlib would pack it otherwise.
        published |= {c.file: hashes[c.file] for c in self._previous.auto if c.file in hashes}
        new = self._with(entry for entry in self._new_entries if entry.file not in published)
        require_free_places(self.folder, new)
        problems = [*self._size_problems(new), *self._expired_at_once(new)]
        if not served and (section.take_over or section.first != self._release.version):
            problems += self._pages_left_behind(new)
        return Survey(
            published=published,
            other_files=tuple(e.file for e in entries if e.file not in hashes and e.yanked is None),
            problems=tuple(problems),
            remarks=(*notes.said, *check_places(new, hashes)),
        )

    def download(self, name: str, path: Path) -> None:
        """One of the earlier files, or of those that were taken over."""
        old, sites = self._previous.old, [self.folder, *self._supply().sites]
        supply = Supply(self._restored, sites, self._origins)
        hosted = next((place for place in old.hosted if place.endswith(f"/{name}")), name)
        if entry := next((entry for entry in self.earlier if entry.file == name), None):
            if entry.url:
                supply = Supply(origins={entry.path: entry.url})
            supply.fetch(entry.path, entry.sha256, path)
        elif hosted in old.hosted:
            supply.fetch(hosted, old.hosted[hosted], path)
        else:
            page, link = next((p, x) for p in old.links for x in old.links[p] if x.file == name)
            address = urljoin((self._url or "") + page_address(page), link.href)
            Supply(origins={name: address}).fetch(name, link.sha256, path)

    def read_wheel(self, name: str) -> Entry:
        return next(entry for entry in self._previous.wheels if entry.file == name)

    def why_not_deployable(self) -> str | None:
        """A deployment on Pages replaces all that lies under the index's address."""
        if not (self.is_on_pages and self._url) or read_catalog(self._url):
            return None
        if PAGE in self._previous.old.pages:
            if not (others := list(self._other_pages(self._url))):
                return None
            return (
                f"{self._url} also serves {listing(others)}, which the index would replace. Under "
                "'index', name the older index's own folder as `under` and as `take-over`. To "
                f"replace that site, set `first: {self._release.version}` there."
            )
        if http.read_page(self._url) is None:
            return None
        return (
            f"{self._url} serves another site, which the index would replace. Under 'index', name "
            "a folder of its own as `under`, or name an older index as `take-over`. To replace "
            f"that site, set `first: {self._release.version}` there."
        )

    def _other_pages(self, url: str) -> Iterator[str]:
        """Those that the old front page links to, and that were not taken over, such as docs."""
        old = self._previous.old
        paths = (below(url, urljoin(url, link.href)) for link in old.links[PAGE] if not link.file)
        for path in dict.fromkeys(filter(None, paths)):
            names = {path, f"{path}.html", as_folder(path) + PAGE}
            if not names & {*old.pages, *old.hosted} and http.read_page(url + quote(path)):
                yield path

    def restore(self, wheel: DistFile, address: str | None, reporter: Reporter) -> None:
        """List an earlier release's wheel: at that address, or else beside the pages."""
        entry = read_entry(wheel)
        if address:
            entry = linked_to(entry, address, reporter)
        nightlies = self._nightly.folder if is_nightly(entry.wheel.release) else None
        self._previous = placed(self._previous, [entry], nightlies)
        self._restored.append(wheel)

    def gather_earlier_files(self) -> None:
        """Before any upload, so that a lost file stops the release while it still can."""
        names, new = {file.name for file in self.files}, self._with(self._new_entries)
        earlier = (entry for entry in new.files if entry.file not in names)
        gather_files(self.folder, earlier, new.old, self._supply())

    def write(self, addresses: Mapping[str, str], reporter: Reporter) -> None:
        """`addresses` has each wheel that lies elsewhere."""
        with reporter.step("Writing the index"):
            entries = [
                linked_to(entry, addresses[entry.file], reporter) if addresses else entry
                for entry in self._new_entries
            ]
            write_site(self.folder, self._with(entries), self._supply())

    @property
    def _new_entries(self) -> list[Entry]:
        """A listed copy stays, and so does an old link whose bytes may be others."""
        listed = {copy.file for copy in self._previous.auto}
        entries = (*self._release.entries.values(), *self._copies)
        return [e for e in entries if e.file not in listed and self.taken_over.get(e.file, True)]

    def _with(self, entries: Iterable[Entry]) -> Catalog:
        """What the site will list."""
        if not self._release.is_nightly:
            return placed(self._previous, entries)
        catalog = placed(self._previous, entries, self._nightly.folder)
        return without_expired(catalog, self._nightly.keep)

    def _supply(self) -> Supply:
        sites = [self._url] if self._url else []
        return Supply([*self.files, *self._restored], sites, self._origins)

    def _pages_left_behind(self, new: Catalog) -> Iterator[str]:
        """An older index may have pages to which nothing links, and that ours would replace."""
        pages = (page for page in installer_pages(new) if page not in new.old.pages)
        known = {*new.old.files, *(entry.file for entry in new.files)}
        addresses = (self._url + page_address(page) for page in pages if self._url)
        if served := [address for address in addresses if _files_at(address) - known]:
            yield (
                f"The index would replace {listing(served)}, and the links there would be lost. "
                "Name that as `take-over` under 'index'."
            )

    def _size_problems(self, new: Catalog) -> Iterator[str]:
        elsewhere = {entry.file for entry in self._new_entries if self.links_to_github}
        elsewhere -= {entry.file for entry in self.earlier}
        size = sum(e.size for e in new.files if not e.url and e.file not in elsewhere)
        ours = {entry.path for entry in new.files if not entry.url}
        taken = sum(size for path, size in new.old.sizes.items() if path not in ours)
        if self._section.url == PAGES and size + taken > _PAGES_SITE_LIMIT:
            fix = "Set `files: github` under 'index'."
            if taken:
                fix = f"The older index's own files take {format_size(taken)}. " + (
                    "Use another host."
                    if self.links_to_github or taken > _PAGES_SITE_LIMIT
                    else fix
                )
            yield (
                f"The site would be {format_size(size + taken)}, and GitHub Pages stops at "
                f"1 GB. {fix}"
            )

    def _expired_at_once(self, new: Catalog) -> Iterator[str]:
        """As from an older commit, or once the project's version was lowered."""
        wheels = (entry.wheel for entry in self._release.entries.values())
        for wheel in filter(new.has_expired, wheels):
            yield (
                f"The index keeps only nightlies of {wheel.name} above {new.expired[wheel.name]}, "
                f"so it would not list {wheel.release}. Build a later commit, or raise the version."
            )


def _files_at(address: str) -> set[str]:
    text = (http.read_page(address) or b"").decode(errors="replace")
    return {link.file for link in links_in(text) if link.file}
