"""Write the site, one run at a time.

Files go first, then the catalog, and pages last. So no page ever links to nothing, and whatever a
killed run leaves, the next one completes.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from filelock import FileLock

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.cache import waited_for
from wheelmill._base.calls import Redacting, Reporter, Result, Words, as_text, public
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import AnyPath, atomic_path, copy_file, sha256_file, write_text
from wheelmill._base.http import UnreachableError
from wheelmill._index.auto import make_auto_files
from wheelmill._index.catalog import (
    CATALOG_FILE,
    METADATA_SUFFIX,
    REBUILD,
    Catalog,
    Entry,
    SiteLocation,
    address_of,
    by_index,
    intact_catalog,
    locate,
    merged,
    read_auto_entry,
    read_catalog,
    read_entry,
)
from wheelmill._index.pages import render_pages
from wheelmill._index.recovery import recover_catalog
from wheelmill._targets.label import AUTO
from wheelmill._wheel.evidence import DistFile, read_wheels
from wheelmill._wheel.pack import read_metadata

_LOCK_FILE = ".wheelmill-index.lock"


class ListedIndex(NamedTuple):
    variant: str  # such as cu128-sm90
    url: str
    files: tuple[str, ...]
    yanked: tuple[str, ...]


@dataclass(frozen=True)
class Site(Result):
    ok: bool
    indexes: tuple[ListedIndex, ...]
    auto: ListedIndex | None  # the index from which the installer chooses


@public
def index(
    dist: AnyPath | None = None,
    *,
    output: AnyPath,
    url: str | None = None,
    files_url: str | None = None,
    previous: AnyPath | None = None,
    yank: Words = (),
    reason: str | None = None,
    unyank: Words = (),
    auto: bool = True,
    auto_files: AnyPath | None = None,
    rebuild: bool = False,
    reporter: Reporter | None = None,
) -> Site:
    """Write a static site from which pip and uv install the wheels, or add to one."""
    if reason is not None and not yank:
        raise InputError("bad-usage", "--reason explains a yank. Add --yank NAME==VERSION.")
    folder, reporter = Path(output), Redacting(reporter)
    earlier = locate(str(previous)) if previous else None
    url, files_url = (text and as_folder(check_address(text)) for text in (url, files_url))
    wheels = _fit_to_list(Path(dist), reporter) if dist else []
    if rebuild:
        catalog = recover_catalog(folder, earlier, wheels, reporter)
    else:
        catalog = merged(_previous_catalog(earlier), read_catalog(folder))
    if not wheels and not catalog.wheels:
        message = f"{folder} holds no index yet. Name a folder of wheels to add."
        raise InputError("no-index", message)
    catalog = catalog.adding(_entries(wheels, files_url, reporter))
    catalog = catalog.model_copy(update={"url": url or catalog.url})
    for names, why in ((yank, reason or ""), (unyank, None)):
        for what in as_text(names).split(",") if names else ():
            catalog = catalog.yanking(what, why)
    with locked(folder, reporter), tempfile.TemporaryDirectory() as scratch:
        # Which copies are made depends on those that the site has.
        catalog, place = caught_up(catalog, folder, rebuild), Path(auto_files or scratch)
        copies = make_auto_files(catalog, wheels, place, reporter) if auto else []
        catalog = catalog.adding(_auto_entries(copies, auto_files, files_url, reporter))
        catalog = write_site(folder, catalog, [*wheels, *copies], earlier, reporter, rebuild)
    if not catalog.url:
        reporter.note("With no --url, the front page needs JavaScript to know its own address.")
    return _site(catalog, catalog.url or address_of(folder))


def _site(catalog: Catalog, url: str) -> Site:
    listed = {}
    for name, entries in sorted(by_index(catalog.offered).items()):
        yanked = tuple(entry.file for entry in entries if entry.yanked is not None)
        listed[name] = ListedIndex(name, f"{url}{name}/", tuple(e.file for e in entries), yanked)
    auto = listed.pop(AUTO, None)
    return Site(True, tuple(listed.values()), auto)


def _entries(wheels: Sequence[DistFile], files_url: str | None, reporter: Reporter) -> list[Entry]:
    entries = list(map(read_entry, wheels))
    if not files_url or not entries:
        return entries
    with reporter.step("Checking that the linked files are public"):
        return [linked_to(entry, files_url + quote(entry.file), reporter) for entry in entries]


def _auto_entries(
    copies: Sequence[DistFile],
    auto_files: AnyPath | None,
    files_url: str | None,
    reporter: Reporter,
) -> list[Entry]:
    """Nobody can have uploaded the copies before a first run has made them."""
    for copy in copies if auto_files else ():
        with atomic_path(copy.path.with_name(copy.name + METADATA_SUFFIX)) as partial:
            partial.write_bytes(read_metadata(copy.path))
    try:
        return _entries(copies, files_url, reporter)
    except UnreachableError:
        raise
    except StepError as error:
        where = f"in {auto_files}" if auto_files else "that --auto-files DIR writes"
        reporter.note(
            f"auto/ does not have these wheels yet. Upload the files {where} to "
            f"{files_url}, and run this again. {error}"
        )
        return []


def _previous_catalog(previous: SiteLocation | None) -> Catalog | None:
    catalog = read_catalog(previous) if previous else None
    if previous and not catalog:
        raise InputError(
            "no-index",
            f"{previous} has no {CATALOG_FILE}, so its releases would be lost. Correct --previous, "
            f"or leave it out to start a new index. If that file is lost, {REBUILD}.",
        )
    return catalog


def _fit_to_list(dist: Path, reporter: Reporter) -> list[DistFile]:
    wheels: list[DistFile] = []
    unfit: set[str] = set()
    # A copy that was made for `auto` goes last, since it stands or falls with its source.
    for wheel in sorted(read_wheels(dist), key=lambda wheel: wheel.distribution.is_auto):
        if reason := _why_unfit(wheel, unfit):
            unfit.add(wheel.name)
            reporter.note(f"{wheel.facts.name} is left out: {reason}.")
        else:
            wheels.append(wheel)
    if not wheels:
        message = f"{dist} holds no wheel that can be indexed. Build some first."
        raise InputError("no-wheels", message)
    return wheels


def _why_unfit(wheel: DistFile, unfit: set[str]) -> str | None:
    named = wheel.distribution
    if wheel.facts.record and not wheel.facts.record.publishable:
        return "it was built for local use only"
    if any(result.outcome == "failed" for result in wheel.results):
        return "it failed a test"
    if named.is_auto and (source := read_auto_entry(wheel).source) in unfit:
        return f"it is a copy of {source}"
    if not named.is_auto and (named.variant or named.stated_variant):
        return "it is a wheel variant already, and auto/ makes its own from ordinary wheels"
    return None


def linked_to(entry: Entry, url: str, reporter: Reporter) -> Entry:
    """List a wheel that lies elsewhere, once anyone can download these very bytes from there."""
    if http.hash_of(url) != entry.sha256:
        raise StepError(f"{url} is not the file that is being indexed. Upload this one there.")
    try:
        has_metadata = http.hash_of(url + METADATA_SUFFIX) == entry.metadata_sha256
    except http.UnreachableError:
        raise
    except StepError:
        has_metadata = False
    if not has_metadata:
        reporter.note(
            f"{url}{METADATA_SUFFIX} is missing or differs, so installers will read the "
            "dependencies from the wheel itself."
        )
    metadata_sha256 = entry.metadata_sha256 if has_metadata else None
    return entry.model_copy(update={"url": url, "metadata_sha256": metadata_sha256})


def gather_files(
    folder: Path,
    entries: Iterable[Entry],
    wheels: Iterable[DistFile],
    previous: SiteLocation | None,
) -> None:
    """Put in place each wheel that the site serves itself: from `wheels`, or the previous site."""
    if entries := list(entries):
        with locked(folder, Reporter()):
            _gather(folder, entries, wheels, previous)


def write_site(
    folder: Path,
    catalog: Catalog,
    wheels: Iterable[DistFile],
    previous: SiteLocation | None,
    reporter: Reporter | None = None,
    is_rebuilt: bool = False,  # the folder's own catalog may be damaged
) -> Catalog:
    """Add `catalog` to what the folder lists by now, and return the whole."""
    with locked(folder, reporter or Reporter()):
        catalog = caught_up(catalog, folder, is_rebuilt)
        pages = render_pages(catalog)
        _gather(folder, catalog.files, wheels, previous)
        write_text(folder / CATALOG_FILE, catalog.to_json())
        for path, text in pages.items():
            write_text(folder / path, text)
    return catalog


def caught_up(catalog: Catalog, folder: Path, is_rebuilt: bool) -> Catalog:
    """With what other runs have written to the folder since it was read."""
    listed = intact_catalog(folder) if is_rebuilt else read_catalog(folder)
    whole = merged(catalog, listed)
    return whole.model_copy(update={"url": catalog.url or whole.url})


@contextmanager
def locked(folder: Path, reporter: Reporter) -> Iterator[None]:
    """A run that holds the lock may take it again."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / _LOCK_FILE, is_singleton=True)
    with waited_for(lock, f"writing {folder}", reporter):
        # Nobody else is writing, so these are a killed run's, and would be deployed.
        for depth in ("", "*/", "*/*/"):
            for partial in folder.glob(f"{depth}.*.[0-9]*.partial"):
                partial.unlink()
        yield


def _gather(
    folder: Path,
    entries: Iterable[Entry],
    wheels: Iterable[DistFile],
    previous: SiteLocation | None,
) -> None:
    sources = {wheel.sha256: wheel.path for wheel in wheels}
    for entry in (entry for entry in entries if not entry.url):
        wheel = folder / entry.folder / entry.file
        if not wheel.is_file() or sha256_file(wheel) != entry.sha256:
            _fetch(entry, wheel, sources.get(entry.sha256), previous)
        with atomic_path(wheel.with_name(wheel.name + METADATA_SUFFIX)) as partial:
            partial.write_bytes(read_metadata(wheel))


def _fetch(entry: Entry, wheel: Path, source: Path | None, previous: SiteLocation | None) -> None:
    relative = f"{entry.folder}/{entry.file}"
    if not source and isinstance(previous, Path) and (previous / relative).is_file():
        source = previous / relative
    with atomic_path(wheel) as partial:
        if source:
            copy_file(source, partial)
        elif isinstance(previous, str):
            http.download(as_folder(previous) + quote(relative), partial)
        if not partial.is_file() or sha256_file(partial) != entry.sha256:
            raise StepError(
                f"The index lists {entry.file}, but no copy with its hash was found. "
                f"Restore it as {wheel}."
            )
