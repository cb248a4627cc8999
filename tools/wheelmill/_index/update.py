"""Add a folder of wheels to a site, and yank or unyank, keeping all that the site had."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import atomic_path
from wheelmill._base.http import UnreachableError
from wheelmill._base.reporter import Reporter
from wheelmill._index.auto import make_auto_files
from wheelmill._index.catalog import (
    CATALOG_FILE,
    REBUILD,
    Catalog,
    SiteLocation,
    merged,
    read_catalog,
)
from wheelmill._index.entry import METADATA_SUFFIX, Entry, read_auto_entry, read_entry
from wheelmill._index.recovery import recover_catalog
from wheelmill._index.site import caught_up, linked_to, locked, write_site
from wheelmill._wheel.dist import DistFile, read_metadata, read_wheels


@dataclass(frozen=True)
class Change:
    dist: Path | None = None
    previous: SiteLocation | None = None  # another site whose releases are kept too
    url: str | None = None
    files_url: str | None = None
    yanks: Sequence[tuple[str, str | None]] = ()  # each with its reason, or None to take it back
    rebuild: bool = False  # take what the sites hold from their pages and files
    auto: bool = True
    auto_files: Path | None = None  # where the new files of `auto` are kept, for an upload


def update_site(folder: Path, change: Change, reporter: Reporter) -> Catalog:
    wheels = _fit_to_list(change.dist, reporter) if change.dist else []
    if change.rebuild:
        catalog = recover_catalog(folder, change.previous, wheels, reporter)
    else:
        catalog = merged(_previous_catalog(change.previous), read_catalog(folder))
    if not wheels and not catalog.wheels:
        raise InputError(f"{folder} holds no index yet. Name a folder of wheels to add.")

    catalog = catalog.adding(_entries(wheels, change.files_url, reporter))
    catalog = catalog.model_copy(update={"url": change.url or catalog.url})
    for what, reason in change.yanks:
        catalog = catalog.yanking(what, reason)
    with locked(folder, reporter), tempfile.TemporaryDirectory() as scratch:
        # Which copies are made depends on those that the site has.
        catalog = caught_up(catalog, folder, change.rebuild)
        copies = []
        if change.auto:
            copies = make_auto_files(catalog, wheels, change.auto_files or Path(scratch), reporter)
        catalog = catalog.adding(_auto_entries(copies, change, reporter))
        files = [*wheels, *copies]
        catalog = write_site(folder, catalog, files, change.previous, reporter, change.rebuild)
    if not catalog.url:
        reporter.note("With no --url, the front page needs JavaScript to know its own address.")
    return catalog


def _entries(wheels: Sequence[DistFile], files_url: str | None, reporter: Reporter) -> list[Entry]:
    entries = list(map(read_entry, wheels))
    if not files_url or not entries:
        return entries
    with reporter.step("Checking that the linked files are public"):
        return [linked_to(entry, files_url + quote(entry.file), reporter) for entry in entries]


def _auto_entries(copies: Sequence[DistFile], change: Change, reporter: Reporter) -> list[Entry]:
    """Nobody can have uploaded the copies before a first run has made them."""
    for copy in copies if change.auto_files else ():
        with atomic_path(copy.path.with_name(copy.name + METADATA_SUFFIX)) as partial:
            partial.write_bytes(read_metadata(copy.path))
    try:
        return _entries(copies, change.files_url, reporter)
    except UnreachableError:
        raise
    except StepError as error:
        where = f"in {change.auto_files}" if change.auto_files else "that --auto-files DIR writes"
        reporter.note(
            f"auto/ does not have these wheels yet. Upload the files {where} to "
            f"{change.files_url}, and run this again. {error}"
        )
        return []


def _previous_catalog(previous: SiteLocation | None) -> Catalog | None:
    catalog = read_catalog(previous) if previous else None
    if previous and not catalog:
        raise InputError(
            f"{previous} has no {CATALOG_FILE}, so its releases would be lost. Correct --previous, "
            f"or leave it out to start a new index. If that file is lost, {REBUILD}."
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
        raise InputError(f"{dist} holds no wheel that can be indexed. Build some first.")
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
