"""Judge wheels for this machine or a described one, or choose among the wheels of an index."""

import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from ctypes.util import find_library
from dataclasses import dataclass, replace
from pathlib import Path
from platform import python_version
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelmill._advice.diagnosis import diagnose, diagnose_cpu_wheel, diagnose_torch
from wheelmill._advice.machine import Machine, Remark, Status, Torch, failures
from wheelmill._base.calls import Result, Words, as_text, public, text_of
from wheelmill._base.errors import InputError, StepError, WheelmillError, listing, suggest
from wheelmill._base.files import AnyPath
from wheelmill._gate.judge import judge
from wheelmill._gate.terms import Finding, Promise
from wheelmill._index.advice import Advice, advise, advise_auto, describe_picks, install_commands
from wheelmill._index.catalog import (
    Catalog,
    SiteLocation,
    address_of,
    intact_catalog,
    locate,
    read_catalog,
)
from wheelmill._index.entry import Entry
from wheelmill._profile.profile import Profile, newest_symbol_version
from wheelmill._profile.variant_fit import cuda_of_driver
from wheelmill._project.release_section import CATALOG_FILE
from wheelmill._targets.driver import Device, detect_devices, driver_version
from wheelmill._targets.gpus import MODEL_OF, format_targets, gpu_words, parse_targets, product_name
from wheelmill._targets.platform import BUILD_PLATFORMS, Platform, host_glibc, parse_platform
from wheelmill._targets.versions import is_free_threaded
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.read import read_subject

NONE = "none"
_PLATFORMS = (
    *BUILD_PLATFORMS,
    *(Platform("macos", machine) for machine in ("arm64", "x86_64")),
    *(Platform("musllinux", machine) for machine in ("x86_64", "aarch64")),
)
_GLIBC_WITHOUT_EXECUTABLE_STACKS = Version("2.41")


class ListedGpu(NamedTuple):
    name: str
    capability: str


class ListedMachine(NamedTuple):
    gpus: tuple[ListedGpu, ...]
    platform: str
    driver: str | None
    glibc: str | None
    python: str | None
    torch: str | None
    is_free_threaded: bool


def list_machine(machine: Machine) -> ListedMachine:
    gpus = tuple(ListedGpu(gpu.name, str(gpu.arch)) for gpu in machine.devices)
    versions = {key: text_of(getattr(machine, key)) for key in ListedMachine._fields[2:-1]}
    return ListedMachine(
        gpus, str(machine.platform), **versions, is_free_threaded=machine.is_free_threaded
    )


def describe_machine(
    gpus: str | None = None,
    driver: str | None = None,
    platform: str | None = None,
    glibc: str | None = None,
    python: str | None = None,
    torch: str | None = None,
) -> Machine:
    """What is not given is found here, but another machine does not have our driver or torch."""
    system = Platform.host() if platform is None else parse_platform(platform, _PLATFORMS)
    is_here = gpus is None and system == Platform.host()
    found_devices, found_driver = (detect_devices(), driver_version()) if is_here else ((), None)
    found_torch = Torch.installed(sys.path) if is_here else None
    glibc = glibc or (host_glibc() if system.is_linux else None)
    driver = driver or found_driver
    running = python_version() + ("t" if sysconfig.get_config_var("Py_GIL_DISABLED") else "")
    python = (python or running).strip()
    return Machine(
        devices=found_devices if gpus is None else _parse_devices(gpus),
        driver=_parse(driver, r"\d{3,}(\.\d+)*", "driver", "550.54") if driver else None,
        platform=system,
        glibc=_parse(glibc, r"\d+\.\d+(\.\d+)*", "glibc", "2.28") if glibc else None,
        python=_parse(python.removesuffix("t"), r"3\.\d+(\.\d+)?", "Python", "3.12 or 3.14t"),
        is_free_threaded=is_free_threaded(python),
        torch=found_torch if torch is None else _parse_torch(torch),
    )


def _parse(text: str, pattern: str, what: str, example: str) -> Version:
    if not re.fullmatch(pattern, text.strip(), re.ASCII):
        message = f"'{text}' is not a {what} version. Write one like {example}."
        raise InputError("bad-version", message)
    return Version(text)


def _parse_torch(text: str) -> Torch | None:
    if text.lower() == NONE:
        return None
    try:
        return Torch.named(Version(text))
    except InvalidVersion:
        message = f"'{text}' is not a torch version. Write one like 2.10.0+cu128, or {NONE}."
        raise InputError("bad-version", message) from None


def _parse_devices(text: str) -> tuple[Device, ...]:
    if text.strip().lower() == NONE:
        return ()
    devices = []
    for word in gpu_words(text) or [text]:
        arch = parse_targets(word)[0].arch.plain
        usual_name = MODEL_OF[arch].names[0] if arch in MODEL_OF else "GPU"
        devices.append(Device(product_name(word) or usual_name, arch))
    return tuple(dict.fromkeys(devices))


class JudgedWheel(NamedTuple):
    name: str
    ok: bool
    remarks: tuple[Remark, ...]


class Offer(NamedTuple):
    wheel: str
    variant: str  # the index that lists it, such as cu128-sm90
    size: int
    holds: str  # its GPU code, in words
    pip: str  # the command that installs it
    uv: str


class AutoCommand(NamedTuple):
    command: str
    wheels: tuple[str, ...]  # what it takes here: several if the driver is not known
    takes: str  # the same, in words


class AdvisedPackage(NamedTuple):
    name: str
    version: str | None  # of its current release; none if all are yanked
    auto: Mapping[str, AutoCommand] | None  # by each of uv and pip that would choose well
    recommended: Offer | None
    smallest: Offer | None
    remarks: tuple[Remark, ...]  # what keeps even the recommended wheel off the GPU
    also_fit: tuple[str, ...]  # other indexes with a wheel that runs
    unfit: Mapping[str, tuple[str, ...]]  # indexes with none, by the reason
    wheels: tuple[JudgedWheel, ...]


@dataclass(frozen=True)
class Diagnosis(Result):
    ok: bool
    machine: ListedMachine
    wheels: tuple[JudgedWheel, ...] = ()
    remarks: tuple[Remark, ...] = ()  # on the machine's torch, when nothing is named
    packages: tuple[AdvisedPackage, ...] = ()  # with `index`


@public
def doctor(
    *subjects: AnyPath,
    index: AnyPath | None = None,
    gpus: Words | None = None,
    driver: str | None = None,
    platform: str | None = None,
    glibc: str | None = None,
    python: str | None = None,
    torch: str | None = None,
) -> Diagnosis:
    """Say whether wheels will run on a machine. With `index`, choose one of each named package."""
    told = (gpus, driver, platform, glibc, python, torch)
    machine = describe_machine(*(None if value is None else as_text(value) for value in told))
    names = list(map(str, subjects))
    # An installed package runs with the torch beside it, whichever environment ours is.
    sites = [Path(name).parent for name in names if Path(name).suffix == ".dist-info"]
    if sites and torch is None:
        machine = replace(machine, torch=Torch.installed(sites))
    listed = list_machine(machine)
    if index:
        catalog = _catalog_with(names, location := locate(str(index)))
        site, wanted = address_of(location), map(canonicalize_name, names or catalog.names)
        packages = tuple(_advised(name, catalog, machine, site) for name in dict.fromkeys(wanted))
        is_ok = all(package.recommended and not package.remarks for package in packages)
        return Diagnosis(is_ok, listed, packages=packages)
    read = (read_subject(name, ahead=True) for name in names)
    wheels = tuple(_judged(facts.name, diagnose_facts(facts, machine)) for facts in read)
    on_torch = () if names else tuple(diagnose_torch(machine))
    return Diagnosis(not on_torch and all(wheel.ok for wheel in wheels), listed, wheels, on_torch)


def _judged(name: str, remarks: list[Remark]) -> JudgedWheel:
    return JudgedWheel(name, not failures(remarks), tuple(remarks))


def diagnose_facts(facts: Facts, machine: Machine) -> list[Remark]:
    """With the bytes at hand, their own faults count too."""
    verdict = judge(facts, Promise())
    loaded = [library for library in facts.libraries if library.path not in verdict.plugins]
    profile = replace(Profile.of(facts), glibc=newest_symbol_version(loaded, "GLIBC"))
    remarks = diagnose(profile, machine)
    if any(remark.topic == "platform" for remark in remarks):
        return remarks
    if profile.uses_gpu and profile.needs_torch:
        remarks += diagnose_torch(machine)
    if profile.cpus and machine.platform.cpu not in profile.cpus:
        cpus = " or ".join(profile.cpus)
        message = f"Its libraries are for {cpus}, not {machine.platform.machine}."
        remarks.append(Remark("platform", "fails", message))
    if facts.label.is_for_cpu:
        remarks += diagnose_cpu_wheel(machine)
    if unread := facts.unread_libraries:
        remarks.append(Remark("loading", "unknown", f"Not read: {listing(unread, 1)}."))
    remarks += _on_variant(facts, machine)
    return remarks + [remark_on(finding, machine) for finding in verdict.findings]


def _on_variant(facts: Facts, machine: Machine) -> list[Remark]:
    """Whether it runs is told by its code. This tells whether an installer would take it."""
    wheel = facts.distribution
    if not wheel or not (properties := wheel.variant_properties):
        return []
    about = f"It is the wheel variant {wheel.stated_variant} ({properties})"
    gpu = max((device.arch for device in machine.devices), default=None)
    if gpu:
        cuda = cuda_of_driver(machine.driver.major) if machine.driver else None
        is_offered = properties.takes_gpu(gpu) and (not cuda or properties.takes_driver(cuda))
    else:
        is_offered = not properties.gpu_values and not properties.oldest_cuda
    if not is_offered:
        return [Remark("variant", "warning", f"{about}, which installers do not take here.")]
    return [Remark("variant", "ok", f"{about}.")]


def remark_on(finding: Finding, machine: Machine) -> Remark:
    """The gate speaks for every user. This one fails only by what stops the import here."""
    message, _, snippet = finding.message.partition("\n")
    if snippet and message.endswith(":"):
        # Its last sentence leads into settings for the wheel's maintainer.
        message = message[: message.rfind(". ") + 1] or message
    if finding.needs_torch and not machine.torch:
        message = "It imports torch without requiring it. None was found or given with --torch."
        return Remark(finding.check, "unknown", message, finding.code)
    is_systems = finding.needs_libraries and all(map(_is_on_this_system, finding.needs_libraries))
    if finding.severity == "unknown" or (is_systems and finding.severity == "error"):
        return Remark(finding.check, "unknown", message, finding.code)
    stops_here = finding.is_on_import_path and _is_fatal_on(machine, finding)
    status: Status = "fails" if finding.stops_import or stops_here else "warning"
    return Remark(finding.check, status, message, finding.code)


def _is_on_this_system(library: str) -> bool:
    """Then it is one that systems have, though the machine in question may not."""
    return find_library(library.removeprefix("lib").partition(".so")[0]) == library


def _is_fatal_on(machine: Machine, finding: Finding) -> bool:
    if finding.needs_python is not None:
        return bool(machine.python and machine.python not in finding.needs_python)
    if finding.needs_glibc:
        return bool(machine.glibc and machine.glibc < finding.needs_glibc)
    if finding.check == "exec-stack":
        return bool(machine.glibc and machine.glibc >= _GLIBC_WITHOUT_EXECUTABLE_STACKS)
    return finding.check == "driver-link" and not machine.driver and not machine.devices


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
    advice = advise(catalog.current(name), machine)
    auto, commands = advise_auto(catalog.current_auto(name), advice), {}
    for tool in ("uv", "pip") if advice.ok else ():
        if (picks := auto.picks_of(tool)) and not picks[0].source.is_pure:
            command = install_commands(picks[0].copy, site, advice.torch_pin(picks[0].source))[tool]
            files = tuple(pick.copy.file for pick in picks)
            commands[tool] = AutoCommand(command, files, describe_picks(picks))
    first, smallest = advice.recommended, advice.smallest or advice.recommended
    others = (e for e in advice.entries if e.profile.code and e not in (first, smallest))
    return AdvisedPackage(
        name=name,
        version=str(advice.entries[0].wheel.release) if advice.entries else None,
        auto=commands or None,
        recommended=_offer(first, advice, site) if first else None,
        smallest=_offer(smallest, advice, site) if smallest else None,
        remarks=tuple(advice.obstacles),
        also_fit=_index_names(filter(advice.fits, others)),
        unfit={reason: _index_names(each) for reason, each in advice.unfit_by_reason().items()},
        wheels=tuple(_judged(*pair) for pair in advice.remarks.items()),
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
