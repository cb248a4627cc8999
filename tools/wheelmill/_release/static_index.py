"""The static index, as a destination. It goes last."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from wheelmill._base import http
from wheelmill._base.addresses import as_folder
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.units import format_size
from wheelmill._index.catalog import (
    CATALOG_FILE,
    REBUILD,
    Catalog,
    Entry,
    merged,
    read_auto_entry,
    read_catalog,
    read_entry,
)
from wheelmill._index.site import gather_files, linked_to, write_site
from wheelmill._project.release_section import PAGES, IndexSection
from wheelmill._release.model import Release, Survey
from wheelmill._wheel.evidence import DistFile

_PAGES_SITE_LIMIT = 10**9


class StaticIndex:
    name = "index"

    def __init__(
        self,
        section: IndexSection,
        release: Release,
        root: Path,
        find_pages: Callable[[], str],
        copies: Sequence[DistFile],
    ) -> None:
        self._section, self._release, self._find_pages = section, release, find_pages
        self.folder = root / section.folder
        self.files = (*release.wheels, *copies)
        self._copies = tuple(map(read_auto_entry, copies))  # for the index `auto`
        self.may_be_new: Callable[[], bool] = lambda: False
        self._restored: list[DistFile] = []
        self._url = None if section.url in (None, PAGES) else as_folder(str(section.url))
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

    def broken_rules(self) -> Iterator[str]:
        if self.folder.resolve().is_relative_to(self._release.dist.resolve()):
            yield f"The index's folder is inside {self._release.dist}. Name another as 'folder'."

    def survey(self) -> Survey:
        if self._section.url == PAGES:
            self._url = as_folder(self._find_pages())
        local = read_catalog(self.folder)
        served = read_catalog(self._url) if self._url else None
        if not (local or served or self.may_be_new()):
            where = f"{self._url}{CATALOG_FILE}" if self._url else self.folder / CATALOG_FILE
            raise StepError(
                f"There is no previous index at {where}, so earlier releases would vanish. "
                f"Deploy the last site, correct its address, or {REBUILD}. "
                "If this is the first, add --new-index, or "
                f"set `first: {self._release.version}` under 'index'."
            )
        self._previous = merged(served, local)
        names = {file.name for file in self.files}
        entries = self._previous.wheels
        # A copy that is listed stays, even if another zlib would pack it otherwise.
        listed = {copy.file for copy in self._previous.auto}
        kept = {copy.file: copy.sha256 for copy in self._copies if copy.file in listed}
        return Survey(
            published={entry.file: entry.sha256 for entry in entries if entry.file in names} | kept,
            other_files=tuple(e.file for e in entries if e.file not in names and e.yanked is None),
            problems=tuple(self._size_problems()),
            remarks=() if local or served else ("There is no index yet, so this starts one.",),
        )

    def read_wheel(self, name: str) -> Entry:
        return next(entry for entry in self._previous.wheels if entry.file == name)

    def why_not_deployable(self) -> str | None:
        """A repository has one site on Pages, and a deployment replaces all of it."""
        if not (self.is_on_pages and self._url) or read_catalog(self._url):
            return None
        if http.read_page(self._url) is None:
            return None
        return (
            f"{self._url} serves another site, which the index would replace. Give 'index' "
            f"another 'url', or to replace it, set `first: {self._release.version}` there."
        )

    def restore(self, wheel: DistFile, address: str | None, reporter: Reporter) -> None:
        """List an earlier release's wheel: at that address, or else beside the pages."""
        entry = read_entry(wheel)
        if address:
            entry = linked_to(entry, address, reporter)
        self._previous = self._previous.adding([entry])
        self._restored.append(wheel)

    def gather_earlier_files(self) -> None:
        """Before any upload, so that a lost file stops the release while it still can."""
        names = {file.name for file in self.files}
        earlier = (entry for entry in self._previous.files if entry.file not in names)
        gather_files(self.folder, earlier, self._restored, self._url)

    def write(self, addresses: Mapping[str, str], reporter: Reporter) -> None:
        """`addresses` has each wheel that lies elsewhere."""
        with reporter.step("Writing the index"):
            entries = [
                linked_to(entry, addresses[entry.file], reporter) if addresses else entry
                for entry in (*self._release.entries.values(), *self._copies)
            ]
            catalog = merged(self._previous, Catalog(wheels=()).adding(entries))
            catalog = catalog.model_copy(update={"url": self._url})
            write_site(self.folder, catalog, self.files, self._url)

    def _size_problems(self) -> Iterator[str]:
        added = () if self.links_to_github else (*self._release.entries.values(), *self._copies)
        sizes = {e.file: e.size for e in (*self._previous.files, *added) if not e.url}
        if self._section.url == PAGES and sum(sizes.values()) > _PAGES_SITE_LIMIT:
            yield (
                f"The site would be {format_size(sum(sizes.values()))}, and GitHub Pages stops at "
                "1 GB. Set `files: github` under 'index'."
            )
