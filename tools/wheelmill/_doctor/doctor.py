"""Examine an environment, judge wheels for a machine, or choose among the wheels of an index."""

import os
from collections.abc import Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from wheelmill._advice.diagnosis import diagnose_torch
from wheelmill._advice.machine import Machine, Remark, Torch
from wheelmill._base.calls import Result, Words, as_text, public
from wheelmill._base.errors import InputError
from wheelmill._base.files import AnyPath
from wheelmill._doctor.by_files import JudgedWheel, diagnose_facts, judged
from wheelmill._doctor.choosing import AdvisedPackage, choose
from wheelmill._doctor.described import ListedMachine, describe_machine, list_machine
from wheelmill._doctor.environment import (
    Environment,
    active_environment,
    environment_at,
    is_environment,
)
from wheelmill._doctor.examination import Examination
from wheelmill._doctor.importing import importing
from wheelmill._doctor.mending import Fault
from wheelmill._doctor.package import Package
from wheelmill._doctor.report import Report, report_on
from wheelmill._doctor.targets import error_among, is_for_files, look_up, not_installed, python_of
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.read import read_subject


@dataclass(frozen=True)
class Diagnosis(Result):
    ok: bool
    machine: ListedMachine
    wheels: tuple[JudgedWheel, ...] = ()  # each file and installed package that was examined
    remarks: tuple[Remark, ...] = ()  # on the machine itself
    packages: tuple[AdvisedPackage, ...] = ()  # with `index`
    faults: tuple[Fault, ...] = ()  # of an environment, the gravest first
    environment: Path | None = None


@public
def doctor(
    *subjects: AnyPath,
    env: AnyPath | None = None,
    no_import: bool = False,
    index: AnyPath | None = None,
    gpus: Words | None = None,
    driver: str | None = None,
    platform: str | None = None,
    glibc: str | None = None,
    python: str | None = None,
    torch: str | None = None,
) -> Diagnosis:
    """Say what is wrong with GPU packages or wheels. With `index`, choose a wheel of each name."""
    names = list(map(str, subjects))
    if env is None and not index and len(names) == 1 and is_environment(names[0]):
        env, names = names[0], []
    error = None if index else error_among(names)
    names = [] if error else names
    installed = [] if index else [name for name in names if not is_for_files(name)]
    # These describe another environment, from which nothing can be imported.
    is_elsewhere = (platform, glibc, python, torch) != (None,) * 4
    if error and is_elsewhere:
        message = "An error is traced in a real environment. Leave out the flags that describe one."
        raise InputError("bad-usage", message)
    is_scan = not (index or names or is_elsewhere)
    environment = _environment(env, installed, error, is_scan)
    flags = (gpus, driver, platform, glibc, python, torch)
    told = (None if value is None else as_text(value) for value in flags)
    keeps_torch = bool(env or installed or is_scan)
    machine = describe_machine(*told, environment=environment, keeps_torch=keeps_torch)
    listed, prefix = list_machine(machine), environment.prefix
    if index:
        packages = choose(names, str(index), machine)
        is_ok = all(package.recommended and not package.remarks for package in packages)
        return Diagnosis(is_ok, listed, packages=packages, environment=prefix)

    named, files = _sorted_out(names, installed, environment)
    if is_elsewhere or not (named or is_scan):
        read = (_judge(package.facts_in(environment.sites), machine) for package in named)
        report = Report((), tuple(read), () if names else tuple(diagnose_torch(machine)))
    else:
        with nullcontext() if no_import else importing(environment) as importer:
            examination = Examination(environment, machine, importer)
            report = report_on(examination, named, error, is_gpu_given=gpus is not None)
    wheels = (*report.wheels, *(_judge_file(name, machine, environment) for name in files))
    statuses = {each.status for each in report.remarks} | {each.status for each in report.faults}
    is_ok = statuses.isdisjoint(("fails", "partly")) and all(wheel.ok for wheel in wheels)
    return Diagnosis(is_ok, listed, wheels, report.remarks, (), report.faults, prefix)


def _environment(
    env: AnyPath | None, installed: Sequence[str], error: str | None, is_scan: bool
) -> Environment:
    if env is not None:
        return environment_at(Path(env))
    if python := python_of(installed, error):
        return Environment(python)
    if installed:
        return active_environment(lambda each: look_up(installed[0], each), or_own=True)
    return active_environment(lambda each: each.gpu_packages if is_scan else each.torch)


def _sorted_out(
    names: Sequence[str], installed: Sequence[str], environment: Environment
) -> tuple[dict[Package, list[str]], list[str]]:
    """The packages with the parts of them that are named, and the paths that belong to none."""
    named: dict[Package, list[str]] = {}
    files = []
    for name in names:
        found = look_up(name, environment) if name in installed else {}
        if name in installed and not found and not os.path.lexists(name):
            raise not_installed(name, environment)
        files += [name] * (not found)
        for package, parts in found.items():
            named.setdefault(package, []).extend(parts)
    return named, files


def _judge_file(name: str, machine: Machine, environment: Environment) -> JudgedWheel:
    facts = read_subject(name, ahead=True)
    if machine.torch and machine.torch is not environment.torch:  # --torch describes another
        return _judge(facts, machine)
    # An installed package runs with the torch beside it, whichever environment is active.
    if Path(name).suffix == ".dist-info" and (beside := Torch.installed([Path(name).parent])):
        return _judge(facts, replace(machine, torch=beside))
    return _judge(facts, machine, environment.torch_exports if machine.torch else frozenset())


def _judge(facts: Facts, machine: Machine, torch_exports: Set[str] = frozenset()) -> JudgedWheel:
    return judged(facts.name, diagnose_facts(facts, machine, torch_exports))
