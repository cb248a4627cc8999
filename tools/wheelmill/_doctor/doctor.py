"""Judge wheels for this machine or a described one, or choose among the wheels of an index."""

from dataclasses import dataclass, replace
from pathlib import Path

from wheelmill._advice.diagnosis import diagnose_torch
from wheelmill._advice.machine import Remark, Torch
from wheelmill._base.calls import Result, Words, as_text, public
from wheelmill._base.files import AnyPath
from wheelmill._doctor.by_files import JudgedWheel, diagnose_facts, judged
from wheelmill._doctor.choosing import AdvisedPackage, choose
from wheelmill._doctor.described import ListedMachine, describe_machine, list_machine
from wheelmill._wheel.read import read_subject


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
        packages = choose(names, str(index), machine)
        is_ok = all(package.recommended and not package.remarks for package in packages)
        return Diagnosis(is_ok, listed, packages=packages)
    read = (read_subject(name, ahead=True) for name in names)
    wheels = tuple(judged(facts.name, diagnose_facts(facts, machine)) for facts in read)
    on_torch = () if names else tuple(diagnose_torch(machine))
    return Diagnosis(not on_torch and all(wheel.ok for wheel in wheels), listed, wheels, on_torch)
