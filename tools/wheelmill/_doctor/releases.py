"""Find a release that suits, where a package's metadata does not tell which one does.

The environment's own installer fetches each, so the user's indexes and settings hold. They are
unpacked into a temporary folder and read, and none of their code runs.
"""

import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from packaging.version import Version

from wheelmill._advice.diagnosis import diagnose_gpus
from wheelmill._advice.machine import Machine, failures
from wheelmill._base.errors import InputError, OutOfTime, StepError
from wheelmill._base.process import run
from wheelmill._doctor.by_files import lacking_symbols, refuses_stacks
from wheelmill._doctor.environment import Environment
from wheelmill._doctor.package import Package
from wheelmill._profile.profile import Profile
from wheelmill._wheel.facts import Library
from wheelmill._wheel.requirements import names_torch

SECONDS_TO_SEARCH = 15


class Search(NamedTuple):
    found: Version | None
    unfit: Sequence[Version]  # newest first
    is_late: bool = False


def search_releases(
    package: Package,
    versions: str,
    install: Sequence[str | Path],
    environment: Environment,
    machine: Machine,
) -> Search:
    deadline, unfit = time.monotonic() + SECONDS_TO_SEARCH, list[Version]()
    while True:
        wanted = package.name + versions + "".join(f",<{last.public}" for last in unfit[-1:])
        with TemporaryDirectory(prefix="wheelmill-") as folder:
            flags = ["--no-deps", "--no-compile", "--only-binary", ":all:", "--target", folder]
            try:
                run([*install, *flags, wanted], what=f"Fetching {wanted}", deadline=deadline)
            except (StepError, OutOfTime) as error:
                return Search(None, unfit, is_late=isinstance(error, OutOfTime))
            candidate = next(map(Package.of, metadata.distributions(path=[folder])), None)
            if not candidate:
                return Search(None, unfit)
            if _suits(candidate, package, environment, machine):
                return Search(candidate.version, unfit)
            unfit.append(candidate.version)


def _suits(candidate: Package, old: Package, environment: Environment, machine: Machine) -> bool:
    asked = filter(names_torch, environment.requirements_of(candidate))
    if environment.torch and not all(map(environment.meets, asked)):
        return False
    try:
        facts = candidate.facts
    except InputError:
        return False
    profile = Profile.of(facts)
    # A project's first releases have no compiled code, and so nothing that could fail.
    if candidate.version < old.version and not candidate.libraries:
        return False
    if machine.devices and (failures([*diagnose_gpus(profile, machine)]) or not profile.uses_gpu):
        return False

    def loads(library: Library) -> bool:
        is_numpy_newer = library.numpy_major == 1 and numpy and numpy.version.major > 1
        if is_numpy_newer or (library.stack == "executable" and refuses_stacks(machine)):
            return False
        lacking = lacking_symbols(library, environment.torch_exports, facts.exports)
        absent = candidate.absent_libraries(library, environment.has_library)
        return not lacking and not (absent and library in main)

    numpy = environment.packages.get("numpy")
    main = candidate.families.get(candidate.main_family or "", [])
    return all(any(map(loads, family)) for family in candidate.families.values())
