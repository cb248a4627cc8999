"""Check a release, send it if told to, and say what came of it."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from wheelmill._base.calls import Reporter, Result
from wheelmill._base.errors import InputError, WheelmillError
from wheelmill._base.units import quoted
from wheelmill._index.auto import make_auto_files
from wheelmill._index.catalog import Catalog, merged
from wheelmill._index.entry import read_entry
from wheelmill._plan.plan import Plan
from wheelmill._release.contents import never_run_on_a_gpu, read_release, remove_lists
from wheelmill._release.destinations import Destinations, open_destinations
from wheelmill._release.holdings import Holdings, read_holdings
from wheelmill._release.model import Check, Destination, Release
from wheelmill._release.preflight import Preflight
from wheelmill._release.rehearsal import write_lists


class SentFile(NamedTuple):
    file: str
    sha256: str
    size: int
    action: str  # upload, add, skip, wait or conflict


class ListedDestination(NamedTuple):
    name: str  # github, repository or index
    address: str
    is_left_a_draft: bool
    files: tuple[SentFile, ...]


@dataclass(frozen=True)
class Publication(Result):
    ok: bool  # no check failed
    version: str
    commit: str | None
    packages: Mapping[str, str]  # the version of each
    files: Mapping[str, int]  # the size of each file at hand
    checks: tuple[Check, ...]
    destinations: tuple[ListedDestination, ...]
    never_ran_on_a_gpu: tuple[str, ...]
    wheels_with_gpu_code: int
    uploaded: bool = False
    site: Path | None = None  # the index's folder, once it is written
    is_for_pages: bool = False  # GitHub Pages is to serve that folder
    next_steps: tuple[str, ...] = ()  # what is left to do after an upload
    extra_wheels: tuple[str, ...] = ()  # those of other tools, which wheelmill did not test
    under: str = ""  # the folder of the served site that `site` is to become


def publish_release(
    plan: Plan,
    dist: Path,
    upload: bool,
    accepted: Sequence[str],
    new_index: bool,
    reporter: Reporter,
    on_checked: Callable[[Publication], object] | None,
) -> Publication:
    release = read_release(plan, dist)
    holdings = read_holdings(plan, release, reporter)
    if holdings.missing and not dist.is_dir() and not holdings.unread:
        message = f"There is no folder {dist}. Run `wheelmill build --all` first."
        raise InputError("no-wheels", message)
    section = plan.matrix.spec.release
    with tempfile.TemporaryDirectory() as folder:
        release = holdings.completed(scratch := Path(folder), reporter)
        if section.index and section.index.auto:
            release = _with_copies(release, holdings, scratch, reporter)
        destinations = open_destinations(plan.matrix, release, scratch, reporter, holdings.places)
        preflight = Preflight(release, destinations, section, holdings, scratch)
        preflight.run(reporter, accepted, new_index, upload)
        untried, total = never_run_on_a_gpu(release)
        checked = Publication(
            ok=preflight.ok,
            version=str(release.version),
            commit=release.commit,
            packages={name: str(version) for name, version in release.packages.items()},
            files={file.name: file.size for file in release.files},
            checks=tuple(preflight.checks),
            destinations=tuple(_listed(place, destinations) for place in destinations),
            never_ran_on_a_gpu=tuple(untried),
            wheels_with_gpu_code=total,
            extra_wheels=tuple(file.name for file in release.extras),
        )
        if not upload:
            remove_lists(dist)
            if checked.ok:
                write_lists(release, destinations)
        if on_checked:
            on_checked(checked)
        if not (upload and checked.ok):
            return checked
        destinations.upload(reporter)
    remove_lists(dist)
    sent = replace(checked, uploaded=True, next_steps=tuple(_next_steps(destinations)))
    if (index := destinations.index) and not destinations.index_waits:
        return replace(sent, site=index.folder, is_for_pages=index.is_on_pages, under=index.under)
    return sent


def _with_copies(
    release: Release, holdings: Holdings, scratch: Path, reporter: Reporter
) -> Release:
    """Which copies are made, and under which names, depends on those that are published."""
    entries = (*release.entries.values(), *map(read_entry, release.copies))
    catalog = Catalog(wheels=()).adding(entries)
    with suppress(WheelmillError):  # the release's own checks report other bytes under a name
        catalog = merged(Catalog(wheels=()).adding(holdings.listed.values()), catalog)
    copies = make_auto_files(catalog, release.wheels, scratch, reporter)
    return replace(release, copies=(*release.copies, *copies))


def _listed(place: Destination, destinations: Destinations) -> ListedDestination:
    files = (SentFile(f.name, f.sha256, f.size, destinations.action(f, place)) for f in place.files)
    is_draft = place is destinations.github and destinations.leave_draft
    return ListedDestination(place.name, place.address, is_draft, tuple(files))


def _next_steps(destinations: Destinations) -> Iterator[str]:
    if destinations.github and not destinations.github.is_public:
        yield f"The {destinations.github.address} is still a draft."
    if destinations.index_waits:
        yield "The index is not written. Publish the draft, then run this again."
    elif index := destinations.index:
        yield f"The index is written. Deploy the folder {index.folder} next."
        if index.is_served:
            yield f"Then check it with `wheelmill confirm {quoted(str(index.folder))}`."
