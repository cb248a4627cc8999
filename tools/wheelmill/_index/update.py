"""Add a folder of wheels to a site, and yank or unyank, keeping all that the site had."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.calls import Redacting, Reporter, Result, Words, public
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import AnyPath, atomic_path
from wheelmill._base.http import UnreachableError
from wheelmill._index.auto import make_auto_files
from wheelmill._index.catalog import (
    CATALOG_FILE,
    REBUILD,
    Catalog,
    SiteLocation,
    address_of,
    by_index,
    locate,
    merged,
    read_catalog,
)
from wheelmill._index.entry import METADATA_SUFFIX, Entry, read_auto_entry, read_entry
from wheelmill._index.recovery import recover_catalog
from wheelmill._index.site import caught_up, linked_to, locked, write_site
from wheelmill._targets.label import AUTO
from wheelmill._wheel.dist import DistFile, read_metadata, read_wheels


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
        raise InputError(
            "no-index", f"{folder} holds no index yet. Name a folder of wheels to add."
        )
    catalog = catalog.adding(_entries(wheels, files_url, reporter))
    catalog = catalog.model_copy(update={"url": url or catalog.url})
    for names, why in ((yank, reason or ""), (unyank, None)):
        for what in [names] if isinstance(names, str) else names:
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
        raise InputError(
            "no-wheels", f"{dist} holds no wheel that can be indexed. Build some first."
        )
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
