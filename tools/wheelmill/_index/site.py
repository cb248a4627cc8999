"""Write the site, one run at a time.

Files go first, then the catalog, and pages last. So no page ever links to nothing, and whatever a
killed run leaves, the next one completes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from wheelmill._base import http
from wheelmill._base.addresses import as_folder
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import atomic_path, copy_file, sha256_file, write_text
from wheelmill._index.catalog import (
    CATALOG_FILE,
    Catalog,
    SiteLocation,
    intact_catalog,
    merged,
    read_catalog,
)
from wheelmill._index.entry import METADATA_SUFFIX, Entry
from wheelmill._index.pages import render_pages
from wheelmill._wheel.dist import DistFile, read_metadata

_LOCK_FILE = ".wheelmill-index.lock"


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
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        with reporter.step(f"Wait for another wheelmill, which is writing {folder}"):
            held = lock.acquire()
    with held:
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
