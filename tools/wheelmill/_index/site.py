"""Write the site, one run at a time.

Files go first, then the catalog, and pages last. So no page ever links to nothing, and whatever a
killed run leaves, the next one completes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote

from filelock import FileLock

from wheelmill._base import http
from wheelmill._base.addresses import as_folder
from wheelmill._base.cache import waited_for
from wheelmill._base.calls import Reporter, Result
from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import atomic_path, copy_file, sha256_file, write_text
from wheelmill._index.catalog import (
    Catalog,
    Shape,
    SiteLocation,
    address_of,
    by_index,
    by_page,
    intact_catalog,
    merged,
    page_address,
    read_catalog,
)
from wheelmill._index.entry import METADATA_SUFFIX, Entry
from wheelmill._index.old_pages import TakenOver
from wheelmill._index.pages import front_page_path, page_paths, render_pages
from wheelmill._project.release_section import CATALOG_FILE, PAGE, PAGES, IndexSection
from wheelmill._targets.label import AUTO, wheels_among
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.pack import read_metadata

_LOCK_FILE = ".wheelmill-index.lock"


class ListedIndex(NamedTuple):
    variant: str  # its path in the site, such as cu128-sm90
    url: str
    files: tuple[str, ...]
    yanked: tuple[str, ...]

    @classmethod
    def of(cls, name: str, url: str, is_yanked: Mapping[str, bool]) -> Self:
        return cls(name, url, tuple(is_yanked), tuple(f for f in is_yanked if is_yanked[f]))


@dataclass(frozen=True)
class Site(Result):
    ok: bool
    indexes: tuple[ListedIndex, ...]
    auto: ListedIndex | None  # the index from which the installer chooses
    pages: tuple[ListedIndex, ...]  # those for --find-links, and those that were taken over
    site: Path  # the folder that was written
    front_page: Path
    is_for_pages: bool  # GitHub Pages is to serve that folder
    under: str  # the folder of the served site that it is to become, or nothing for all of it

    @classmethod
    def of(cls, catalog: Catalog, folder: Path, section: IndexSection) -> Self:
        url, old, indexes = catalog.url or address_of(folder), catalog.old, {}
        for name, entries in sorted(by_index(catalog.offered).items()):
            address = url + page_address(PAGE if name == "." else f"{name}/{PAGE}")
            indexes[name] = ListedIndex.of(name, address, _yanks(entries))
        pages = {
            page: {link.file: old.is_yanked(link) for link in links if link.file}
            for page, links in old.links.items()
        }
        for page, entries in by_page(catalog.offered).items():
            if page in pages or any(page in map(e.in_site, e.pages) for e in entries):
                pages[page] = pages.get(page, {}) | _yanks(entries)
        listed = (ListedIndex.of(p, url + page_address(p), pages[p]) for p in pages if pages[p])
        auto = indexes.pop(AUTO, None)
        return cls(
            ok=True,
            indexes=tuple(indexes.values()),
            auto=auto,
            pages=tuple(sorted(listed)),
            site=folder,
            front_page=folder / front_page_path(catalog),
            is_for_pages=section.url == PAGES,
            under=section.under or "",
        )


def _yanks(entries: Iterable[Entry]) -> dict[str, bool]:
    return {entry.file: entry.yanked is not None for entry in entries}


@dataclass(frozen=True)
class Supply:
    """Where the files that a site serves itself can be had, if its folder lacks them."""

    wheels: Sequence[DistFile] = ()
    sites: Sequence[SiteLocation] = ()
    origins: Mapping[str, SiteLocation] = field(default_factory=dict)  # by the path in the site

    def fetch(self, path: str, sha256: str | None, output: Path) -> None:
        places: list[SiteLocation] = [w.path for w in self.wheels if w.sha256 == sha256]
        places += [self.origins[path]] if path in self.origins else []
        for site in self.sites:
            places.append(site / path if isinstance(site, Path) else as_folder(site) + quote(path))
        with atomic_path(output) as partial:
            for place in sorted(dict.fromkeys(places), key=lambda place: isinstance(place, str)):
                if isinstance(place, str):
                    http.download(place, partial)
                elif place.is_file():
                    copy_file(place, partial)
                if _is_there(partial, sha256):
                    return
            raise StepError(
                f"The index lists {output.name}, but no copy with its hash was found. "
                f"Restore it as {output}."
            )


def _is_there(path: Path, sha256: str | None) -> bool:
    return path.is_file() and (not sha256 or sha256_file(path) == sha256)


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


def gather_files(folder: Path, entries: Iterable[Entry], old: TakenOver, supply: Supply) -> None:
    """Put in place each file that the site serves itself."""
    if (entries := list(entries)) or old.hosted:
        with locked(folder, Reporter()):
            _gather(folder, entries, old, supply)


def write_site(
    folder: Path,
    catalog: Catalog,
    supply: Supply,
    reporter: Reporter | None = None,
    is_rebuilt: bool = False,  # the folder's own catalog may be damaged
) -> Catalog:
    """Add `catalog` to what the folder lists by now, and return the whole."""
    with locked(folder, reporter or Reporter()):
        catalog = caught_up(catalog, folder, is_rebuilt)
        if not is_rebuilt:
            require_free_places(folder, catalog)
        catalog = catalog.model_copy(
            update={"old": _gather(folder, catalog.files, catalog.old, supply)}
        )
        pages, listed = render_pages(catalog), intact_catalog(folder)
        # Only the last nightly of a place takes its page along.
        for path in page_paths(listed) - set(pages) if listed else ():
            (folder / path).unlink(missing_ok=True)
        write_text(folder / CATALOG_FILE, catalog.to_json())
        for path, text in pages.items():
            write_text(folder / path, text)
        _remove_expired(folder, catalog)
    return catalog


def catalog_in(folder: Path, may_hold_old_pages: bool) -> Catalog | None:
    is_yet_to_be_ours = may_hold_old_pages and not (folder / CATALOG_FILE).exists()
    return None if is_yet_to_be_ours else read_catalog(folder)


def caught_up(catalog: Catalog, folder: Path, is_rebuilt: bool) -> Catalog:
    """With what other runs have written to the folder since it was read."""
    listed = intact_catalog(folder) if is_rebuilt else catalog_in(folder, bool(catalog.old.pages))
    whole = merged(catalog, listed)
    shape = whole.shape if catalog.shape == Shape() else catalog.shape
    return whole.model_copy(update={"url": catalog.url or whole.url, "shape": shape})


def require_free_places(folder: Path, catalog: Catalog) -> None:
    """The folder may lie among somebody's docs."""
    listed = intact_catalog(folder)
    new = page_paths(catalog) - set(catalog.old.pages) - (page_paths(listed) if listed else set())
    if taken := sorted(path for path in new if (folder / path).exists()):
        raise InputError(
            "would-overwrite",
            f"{folder} holds {listing(taken)}, which wheelmill did not write. Take that over if it "
            "is an index's page, or else choose another folder or template.",
        )


@contextmanager
def locked(folder: Path, reporter: Reporter) -> Iterator[None]:
    """A run that holds the lock may take it again."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / _LOCK_FILE, is_singleton=True)
    with waited_for(lock, f"writing {folder}", reporter):
        # Nobody else is writing, so these are a killed run's, and would be deployed.
        for partial in list(folder.rglob(".*.[0-9]*.partial")):
            partial.unlink()
        yield


def _gather(folder: Path, entries: Iterable[Entry], old: TakenOver, supply: Supply) -> TakenOver:
    """Returns `old` with the hash and the size of each file that it hosts."""
    for entry in (entry for entry in entries if not entry.url):
        if not _is_there(wheel := folder / entry.path, entry.sha256):
            supply.fetch(entry.path, entry.sha256, wheel)
        with atomic_path(wheel.with_name(wheel.name + METADATA_SUFFIX)) as partial:
            partial.write_bytes(read_metadata(wheel))
    for path, sha256 in old.hosted.items():
        if not _is_there(folder / path, sha256):
            supply.fetch(path, sha256, folder / path)
    unknown = (path for path, sha256 in old.hosted.items() if not sha256)
    hashes: dict[str, str | None] = {path: sha256_file(folder / path) for path in unknown}
    sizes = {path: (folder / path).stat().st_size for path in old.hosted}
    return TakenOver(hosted=hashes, sizes=sizes).merged_with(old)


def _remove_expired(folder: Path, catalog: Catalog) -> None:
    """By their names, so that this also completes a run that was killed."""
    kept = {*(entry.path for entry in catalog.files), *catalog.old.hosted}
    for top in (folder / nightly for nightly in catalog.nightly_folders):
        for wheel in list(top.rglob("*.whl")):
            name = wheels_among([wheel.name]).get(wheel.name)
            if (
                name
                and catalog.has_expired(name)
                and wheel.relative_to(folder).as_posix() not in kept
            ):
                wheel.with_name(wheel.name + METADATA_SUFFIX).unlink(missing_ok=True)
                wheel.unlink()
