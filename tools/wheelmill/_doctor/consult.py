"""Judge one wheel for a machine, or choose among the wheels of an index."""

from collections.abc import Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._advice.diagnosis import diagnose
from wheelmill._advice.machine import Machine, Remark
from wheelmill._advice.torch_fit import diagnose_torch
from wheelmill._base.errors import InputError, StepError, suggest
from wheelmill._gate.finding import Finding
from wheelmill._gate.judge import judge
from wheelmill._gate.promise import Promise
from wheelmill._index.advice import Advice, AutoAdvice, advise, advise_auto
from wheelmill._index.catalog import CATALOG_FILE, SiteLocation, read_catalog
from wheelmill._profile.profile import Profile, newest_symbol_version
from wheelmill._profile.variant_fit import cuda_of_driver
from wheelmill._wheel.facts import Facts

_GLIBC_WITHOUT_EXECUTABLE_STACKS = Version("2.41")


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
        return Remark(finding.check, "unknown", message)
    stops_here = finding.is_on_import_path and _is_fatal_on(machine, finding)
    return Remark(
        finding.check, "fails" if finding.stops_import or stops_here else "warning", message
    )


def _is_fatal_on(machine: Machine, finding: Finding) -> bool:
    if finding.needs_python is not None:
        return bool(machine.python and machine.python not in finding.needs_python)
    if finding.check == "exec-stack":
        return bool(machine.glibc and machine.glibc >= _GLIBC_WITHOUT_EXECUTABLE_STACKS)
    return finding.check == "driver-link" and not machine.driver and not machine.devices


def consult_index(
    site: SiteLocation, names: Sequence[str], machine: Machine
) -> dict[str, tuple[Advice, AutoAdvice]]:
    """Advice on the current release of each package that is named, or else of all."""
    try:
        catalog = read_catalog(site)
    except StepError as error:
        raise InputError(str(error)) from None
    if not catalog:
        raise InputError(
            f"{site} has no {CATALOG_FILE}. Give the address of the index's front page, "
            "not of one variant."
        )
    for name in names:
        if canonicalize_name(name) not in catalog.names:
            raise InputError(f"The index has no package '{name}'. {suggest(name, catalog.names)}")
    wanted = map(canonicalize_name, names or catalog.names)
    advices = {name: advise(catalog.current(name), machine) for name in wanted}
    return {
        name: (advice, advise_auto(catalog.current_auto(name), advice))
        for name, advice in advices.items()
    }
