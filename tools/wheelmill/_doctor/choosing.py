"""Choose among the wheels of an index."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelmill._advice.machine import Machine, Remark
from wheelmill._base.errors import InputError, StepError, WheelmillError, suggest
from wheelmill._doctor.by_files import JudgedWheel, judged
from wheelmill._index.advice import (
    Advice,
    advise_auto,
    advise_package,
    describe_picks,
    install_commands,
)
from wheelmill._index.catalog import (
    Catalog,
    SiteLocation,
    address_of,
    intact_catalog,
    locate,
    read_catalog,
)
from wheelmill._index.entry import Entry
from wheelmill._project.release_section import CATALOG_FILE
from wheelmill._targets.gpus import format_targets


class Offer(NamedTuple):
    wheel: str
    variant: str  # the index that lists it, such as cu128-sm90
    size: int
    holds: str  # its GPU code, in words
    pip: str  # the command that installs it
    uv: str
    uv_add: str  # the same, for a uv project


class AutoCommand(NamedTuple):
    command: str
    wheels: tuple[str, ...]  # what it takes here: several if the driver is not known
    takes: str  # the same, in words


class AdvisedPackage(NamedTuple):
    name: str
    version: str | None  # of the newest release that fits, if any does; none if all are yanked
    auto: Mapping[str, AutoCommand] | None  # by each of uv and pip that would choose well
    recommended: Offer | None
    smallest: Offer | None
    remarks: tuple[Remark, ...]  # what keeps even the recommended wheel off the GPU
    also_fit: tuple[str, ...]  # other indexes with a wheel that runs
    unfit: Mapping[str, tuple[str, ...]]  # indexes with none, by the reason
    wheels: tuple[JudgedWheel, ...]
    passed_over: Mapping[str, tuple[str, ...]]  # each later release, with why it does not fit


def choose(names: Sequence[str], index: str, machine: Machine) -> tuple[AdvisedPackage, ...]:
    """With no names, for every package of the index."""
    catalog = _catalog_with(names, location := locate(index))
    site, wanted = address_of(location), map(canonicalize_name, names or catalog.names)
    return tuple(_advised(name, catalog, machine, site) for name in dict.fromkeys(wanted))


def _part_at(site: SiteLocation) -> Catalog | None:
    """A site's releases, or the nightlies in one of its folders, which has no catalog itself."""
    if catalog := intact_catalog(site):
        return catalog.part(None)
    top, _, name = address_of(site).rstrip("/").rpartition("/")
    with suppress(WheelmillError):
        if (whole := read_catalog(locate(top))) and name in whole.nightly_folders:
            return whole.part(name)
    return read_catalog(site)  # none, or else it says what is damaged


def _catalog_with(names: Sequence[str], site: SiteLocation) -> Catalog:
    try:
        catalog = _part_at(site)
    except StepError as error:
        raise InputError("no-index", str(error)) from None
    if not catalog:
        advice = "Give the address of the index's front page, not of one variant."
        raise InputError("no-index", f"{site} has no {CATALOG_FILE}. {advice}")
    if not catalog.wheels:
        message = f"{site} lists no release that wheelmill has read. Name a wheel instead."
        raise InputError("no-index", message)
    for name in names:
        if canonicalize_name(name) not in catalog.names:
            message = f"The index has no package '{name}'. {suggest(name, catalog.names)}"
            raise InputError("unknown-name", message)
    return catalog


def _advised(name: str, catalog: Catalog, machine: Machine, site: str) -> AdvisedPackage:
    advice, later = advise_package(catalog, name, machine)
    copies = catalog.copies(name, advice.version) if advice.version else []
    auto, commands = advise_auto(copies, advice), {}
    for tool in ("uv", "pip") if advice.ok else ():
        if (picks := auto.picks_of(tool)) and not picks[0].source.is_pure:
            command = install_commands(picks[0].copy, site, advice.torch_pin(picks[0].source))[tool]
            files = tuple(pick.copy.file for pick in picks)
            commands[tool] = AutoCommand(command, files, describe_picks(picks))
    first, smallest = advice.recommended, advice.smallest or advice.recommended
    others = (e for e in advice.entries if e.profile.code and e not in (first, smallest))
    return AdvisedPackage(
        name=name,
        version=str(advice.version) if advice.version else None,
        auto=commands or None,
        recommended=_offer(first, advice, site) if first else None,
        smallest=_offer(smallest, advice, site) if smallest else None,
        remarks=tuple(advice.obstacles),
        also_fit=_index_names(filter(advice.fits, others)),
        unfit={reason: _index_names(each) for reason, each in advice.unfit_by_reason().items()},
        wheels=tuple(judged(*pair) for pair in advice.remarks.items()),
        passed_over={str(each.version): tuple(each.why_not()) for each in later},
    )


def _offer(entry: Entry, advice: Advice, site: str) -> Offer:
    holds = f"for GPUs {format_targets(entry.profile.code, ', ')}"
    if entry.is_for_cpu:
        holds = "for the CPU"
    elif not advice.has_code(entry):
        compiles = entry.profile.compiles_at_run_time
        holds = "which compiles its kernels as it runs" if compiles else "with no GPU code"
    commands = install_commands(entry, site, advice.torch_pin(entry))
    return Offer(entry.file, entry.wheel.index_name, entry.size, holds, **commands)


def _index_names(entries: Iterable[Entry]) -> tuple[str, ...]:
    return tuple(sorted({entry.wheel.index_name for entry in entries}))
