"""Gather what the examination of each package finds, with the culprit first and each fault once."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from wheelmill._advice.machine import Machine, Remark
from wheelmill._base.environment import redacted
from wheelmill._doctor.by_files import JudgedWheel, judged
from wheelmill._doctor.causes import (
    MISSING_LIBRARY,
    MISSING_MODULE,
    OLD_NUMPY,
    Failure,
    last_match,
    paths_in,
)
from wheelmill._doctor.environment import Environment
from wheelmill._doctor.examination import Examination, last_words
from wheelmill._doctor.importing import curing_change
from wheelmill._doctor.mending import Fault, mend_by
from wheelmill._doctor.package import Package
from wheelmill._doctor.targets import is_known, is_of_gpu, meaning_of
from wheelmill._targets.driver import detect_devices

_GRAVITY = ("fails", "partly", "warning")
_NO_GPU = "No NVIDIA GPU was found, so it is not known whether their code suits one. Try --gpus."


class Report(NamedTuple):
    faults: tuple[Fault, ...]
    wheels: tuple[JudgedWheel, ...]
    remarks: tuple[Remark, ...]


def report_on(
    examination: Examination,
    named: Mapping[Package, Sequence[str]],
    error: str | None,
    is_gpu_given: bool,
) -> Report:
    """With no package named, on every GPU package."""
    environment, machine = examination.environment, examination.machine
    suspects = _suspects(error, environment) if error else []
    targets = named or dict.fromkeys([*environment.gpu_packages, *suspects[:1]], ())
    examination.begin(targets)
    faults: dict[object, Fault] = {}
    wheels = []
    for package in targets:
        found, remarks = examination.findings(package)
        for fault in found:
            first = faults.setdefault((fault.culprit, fault.mends or fault.message), fault)
            if fault.status != "warning" and str(package) not in first.message:
                stopped = replace(first, also_stops=(*first.also_stops, package.name))
                faults[fault.culprit, fault.mends or fault.message] = stopped
            if fault.topic == "import":
                remarks = [Remark(fault.topic, fault.status, fault.message), *remarks]
        wheels.append(judged(str(package), remarks))
    needed = {
        environment.installed_for(requirement)
        for package in named
        for _, requirement in environment.all_requirements_of(package)
    }
    for damage in examination.damage:
        if damage.is_sure and not (named and needed.isdisjoint(damage.packages)):
            faults.setdefault((damage.fault.culprit, damage.fault.mends), damage.fault)
    lacks_gpu = not machine.devices and any(package.is_for_gpu for package in targets)
    hidden = list(_hidden_gpu()) if lacks_gpu and not is_gpu_given else []
    ordered = sorted([*hidden, *faults.values()], key=lambda each: _GRAVITY.index(each.status))
    if error:
        ordered = _with_cause_first(error, suspects, ordered, examination)
    return Report(
        tuple(replace(fault, error=fault.error and redacted(fault.error)) for fault in ordered),
        tuple(wheels),
        (_on_absent_gpu(machine),) if lacks_gpu and not hidden else (),
    )


def _on_absent_gpu(machine: Machine) -> Remark:
    if machine.driver:
        message = f"Driver {machine.driver} shows no GPU to CUDA. `nvidia-smi` may say why."
        return Remark("gpu", "warning", message)
    return Remark("gpu", "unknown", _NO_GPU)


def _hidden_gpu() -> Iterator[Fault]:
    """As by the toolkit's stub of the driver, which has the real one's name."""
    names = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
    if change := curing_change(os.environ, names, detect_devices):
        message = f"CUDA sees no GPU, because {change.variable} has '{change.removed}'."
        yield Fault(change.variable, "fails", message, (mend_by(change),), topic="gpu")


def _suspects(error: str, environment: Environment) -> list[Package]:
    """The packages that it names, the innermost first. torch often only passes an error on."""
    named = [owner for owner in map(environment.owner_of, reversed(paths_in(error))) if owner]
    if missing := last_match(MISSING_LIBRARY, error):
        needers = [p for p in environment.gpu_packages if p.needers_of(missing[1])]
        named = [package for package in named if package in needers] or named or needers
    return sorted(dict.fromkeys(named), key=lambda package: package.key == "torch")


def _with_cause_first(
    error: str, suspects: Sequence[Package], faults: list[Fault], examination: Examination
) -> list[Fault]:
    def concerns(fault: Fault, package: Package) -> bool:
        return str(package) in fault.message or package.name in fault.also_stops

    def explains(fault: Fault) -> bool:
        # CUDA reports a failed launch at some later call, so its traceback may blame anyone.
        if is_of_gpu(error) or fault.topic != "import":
            return is_of_gpu(error) and fault.topic != "import"
        words = (fault.error or "").partition(": ")[2]
        if (words and words in error) or (
            OLD_NUMPY.search(error) and OLD_NUMPY.search(fault.error or "")
        ):
            return True
        return any(concerns(fault, package) for package in suspects[:1])

    causes = [fault for fault in faults if fault.status != "warning" and explains(fault)]
    causes.sort(key=lambda fault: not any(concerns(fault, package) for package in suspects))
    if causes:
        return [*causes, *(fault for fault in faults if fault not in causes)]
    for package in suspects[:1] if is_known(error) and not is_of_gpu(error) else ():
        failure = Failure(package, error, examination.environment, effect="gave that error")
        if fault := examination.explain_pasted(failure):
            others = (each for each in faults if each.mends != fault.mends)
            return [replace(fault, status="fails"), *others]
    module = last_match(MISSING_MODULE, error)
    if module and not examination.environment.owners_of_module(top := module[1].partition(".")[0]):
        message = f"{top} is not installed in this environment."
        return [
            Fault(top, "fails", message, (examination.mender.module(top),), last_words(error)),
            *faults,
        ]
    return [replace(meaning_of(error), error=last_words(error)), *faults]
