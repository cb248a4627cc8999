"""Judge a wheel or an installed package for a machine, from its files alone."""

from collections.abc import Sequence, Set
from ctypes.util import find_library
from dataclasses import replace
from typing import NamedTuple

from packaging.version import Version

from wheelmill._advice.diagnosis import diagnose, diagnose_cpu_wheel, diagnose_torch
from wheelmill._advice.machine import Machine, Remark, Status, failures
from wheelmill._base.errors import listing
from wheelmill._gate.judge import judge
from wheelmill._gate.terms import Finding, Promise
from wheelmill._profile.profile import Profile, has_cuda_sources, newest_symbol_version
from wheelmill._profile.symbols import demangle, is_torchs_symbol, short_name
from wheelmill._profile.variant_fit import cuda_of_driver
from wheelmill._targets.libraries import is_torch
from wheelmill._wheel.facts import Facts, Library

_GLIBC_WITHOUT_EXECUTABLE_STACKS = Version("2.41")
# These checks say nothing of whether a wheel runs.
_FOR_MAINTAINERS = ("size", "hygiene", "variant", "vendored-library", "rpath")


class JudgedWheel(NamedTuple):
    name: str
    ok: bool
    remarks: tuple[Remark, ...]


def judged(name: str, remarks: list[Remark]) -> JudgedWheel:
    return JudgedWheel(name, not failures(remarks), tuple(remarks))


def diagnose_facts(
    facts: Facts, machine: Machine, torch_exports: Set[str] = frozenset()
) -> list[Remark]:
    """With the bytes at hand, their own faults count too."""
    verdict = judge(facts, Promise())
    loaded = [library for library in facts.libraries if library.path not in verdict.plugins]
    profile = replace(Profile.of(facts), glibc=newest_symbol_version(loaded, "GLIBC"))
    remarks = with_sources_doubted(diagnose(profile, machine), facts, profile)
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
    remarks += _on_symbols(facts, loaded, machine, torch_exports)
    findings = (each for each in verdict.findings if _matters_to_users(each))
    return remarks + list(dict.fromkeys(remark_on(finding, machine) for finding in findings))


def _matters_to_users(finding: Finding) -> bool:
    return finding.check not in _FOR_MAINTAINERS or finding.code.startswith("hygiene/avx")


def with_sources_doubted(remarks: list[Remark], facts: Facts, profile: Profile) -> list[Remark]:
    if profile.uses_gpu or not has_cuda_sources(facts) or facts.label.is_for_cpu:
        return remarks
    message = (
        "It ships CUDA sources, but holds no GPU code and is not seen to compile any. It may have "
        "been built without CUDA."
    )
    return [Remark("gpu", "unknown", message) if r.topic == "gpu" else r for r in remarks]


def lacking_symbols(
    library: Library, torch_exports: Set[str], own: Set[str] = frozenset()
) -> list[str]:
    """Those of torch that neither torch nor its own package has. Empty if torch was not read."""
    if library.format != "elf" or not torch_exports or not any(map(is_torch, library.needed)):
        return []
    return sorted(filter(is_torchs_symbol, library.imports - torch_exports - own))


def _on_symbols(
    facts: Facts, loaded: Sequence[Library], machine: Machine, torch_exports: Set[str]
) -> list[Remark]:
    lacks = [
        (library, lacking_symbols(library, torch_exports, facts.exports))
        for library in loaded
        if any(map(is_torch, library.needed))
    ]
    # A wheel may hold a library for each of several torches.
    if lacks and all(symbols for _, symbols in lacks) and machine.torch:
        library, symbols = lacks[0]
        message = (
            f"{library.path} is built for another torch than {machine.torch.version}, which lacks "
            f"its {short_name(demangle(symbols[0]))}."
        )
        return [Remark("torch", "fails", message)]
    if not facts.distribution and any(library.imports for library in facts.libraries):
        message = "It belongs to no installed package, so what it needs of others is not known."
        return [Remark("loading", "unknown", message)]
    return []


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
    message = finding.summary  # the rest is for the wheel's maintainer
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
        return refuses_stacks(machine)
    return finding.check == "driver-link" and not machine.driver and not machine.devices


def refuses_stacks(machine: Machine) -> bool:
    """Executable ones."""
    return bool(machine.glibc and machine.glibc >= _GLIBC_WITHOUT_EXECUTABLE_STACKS)
