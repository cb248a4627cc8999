"""Faults that no failed import shows: the package fails later, or goes on without a part."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from wheelmill._doctor.by_files import lacking_symbols
from wheelmill._doctor.causes import OLD_NUMPY, Failure, cause_of, lacking_libraries, other_torch
from wheelmill._doctor.importing import Attempt, Change
from wheelmill._doctor.mending import Fault, Mend, Mender, mend_by
from wheelmill._doctor.package import Package
from wheelmill._loader.nvidia_wheels import packages_with
from wheelmill._targets.libraries import is_toolkit, is_torchs_cuda
from wheelmill._wheel.facts import Library
from wheelmill._wheel.readers.members import printable

_FOR_ONE_PYTHON = re.compile(r"\.(?:cpython-|cp)3(\d+)(t?)m?-")


def latent_faults(package: Package, attempt: Attempt | None, mender: Mender) -> Iterator[Fault]:
    environment = mender.environment
    effect = "imports, but fails when its compiled code is first used"
    failure = Failure(package, "", environment, effect=effect)
    if attempt:
        yield from _hidden(package, attempt)
        yield from _from_library_path(attempt, mender)
        yield from _without_numpy(package, attempt, mender)
    else:
        failure.effect = "cannot load its compiled code"
    if package.is_too_large:
        yield from () if attempt else _torchs_libraries(failure, mender)
        return
    loaded = package.libraries_among(attempt.loaded if attempt else ())
    later = (*_for_another_python(failure, mender), *_when_used(failure, loaded, mender))
    if later and not (attempt and attempt.is_late):
        yield replace(later[0], status="partly")
    elif mender.unmet_torch_range(package):
        message = f"{package} may fail as it runs: {other_torch(package, mender)}"
        yield Fault(package.name, "warning", message, mender.for_this_torch(package))


def _hidden(package: Package, attempt: Attempt) -> Iterator[Fault]:
    """By a module of the same name, earlier on Python's path."""
    for module in package.modules if not package.is_editable else ():
        origin, top = attempt.origins.get(module), module.partition(".")[0]
        if origin and not Path(origin).parent.resolve().is_relative_to(package.root):
            message = f"{package} is not used: `import {module}` takes {printable(origin)}."
            mend = Mend("Remove that copy, or take its folder off Python's path")
            if change := _without("PYTHONPATH", Path(origin)):
                mend = mend_by(change)
            yield Fault(package.name, "fails", message, (mend,))
        elif Path(top, "__init__.py").is_file() and Path.cwd() != package.root:
            message = f"A Python that starts in this folder takes ./{top}, and not {package}."
            yield Fault(package.name, "warning", message, (Mend("Start it in another folder"),))


def _from_library_path(attempt: Attempt, mender: Mender) -> Iterator[Fault]:
    """Such a library loads, and fails only when a call needs more than its version has."""
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        for other in sorted(
            path for path in Path(folder).glob("lib*.so*") if is_toolkit(path.name)
        ):
            copies = {path.resolve() for path in mender.environment.copies_of(other.name)}
            is_other = copies and other.resolve() not in copies
            if is_other and str(other.resolve()) in attempt.loaded:
                message = (
                    f"LD_LIBRARY_PATH has {folder}, so its {other.name} is loaded in place of the "
                    "one that the environment installed. Their versions may differ."
                )
                change = _without("LD_LIBRARY_PATH", other)
                yield Fault(
                    "LD_LIBRARY_PATH", "warning", message, (mend_by(change),) if change else ()
                )
                break


def _without(variable: str, file: Path) -> Change | None:
    """The variable, less the folders through which that file is found."""
    parts = os.environ.get(variable, "").split(os.pathsep)
    real = file.parent.resolve()
    around = [
        Path(part).resolve() for part in parts if part and real.is_relative_to(Path(part).resolve())
    ]
    if not around:
        return None
    folder = max(around, key=lambda path: len(path.parts))
    return Change.of(variable, parts, [part for part in parts if Path(part).resolve() != folder])


def _without_numpy(package: Package, attempt: Attempt, mender: Mender) -> Iterator[Fault]:
    """NumPy only prints its complaint, and does so for all who import the package."""
    if not (said := OLD_NUMPY.search(attempt.output)):
        return
    if package.key == "torch" or any(each.numpy_major == 1 for each in package.facts.libraries):
        failure = Failure(
            package, said[0], mender.environment, effect="imports, but cannot use NumPy"
        )
        if fault := cause_of(failure, mender):
            yield replace(fault, status="partly", error=said[0])


def _torchs_libraries(failure: Failure, mender: Mender) -> Iterator[Fault]:
    package, environment = failure.package, failure.environment
    asked = environment.all_requirements_of(package)
    absent = {
        canonicalize_name(each.name) for _, each in asked if not environment.installed_for(each)
    }
    for name in (name for path in package.libraries for name in package.needs_of(path)):
        if not environment.has_library(name) and not absent.isdisjoint(packages_with(name)):
            text = f"{name}: cannot open shared object file"
            yield from filter(None, [cause_of(replace(failure, text=text), mender)])
            return


def _for_another_python(failure: Failure, mender: Mender) -> Iterator[Fault]:
    environment, package = failure.environment, failure.package
    here = (str(environment.version.minor), "t" * environment.is_free_threaded)
    builds: dict[str | None, list[re.Match[str] | None]] = {}
    for path in package.libraries:
        builds.setdefault(package.module_of(path), []).append(_FOR_ONE_PYTHON.search(path))
    for module, tags in builds.items():
        if module and tags[0] and all(tag and tag.groups() != here for tag in tags):
            reason = f"its {module} is built for Python 3.{''.join(tags[0].groups())}."
            yield failure.fault(reason, mender.reinstall(package))
            return


def _when_used(failure: Failure, loaded: list[str], mender: Mender) -> Iterator[Fault]:
    """Of the libraries that the import did not load. One sound member serves for a family."""
    package, environment = failure.package, failure.environment

    def symbols(library: Library) -> list[str]:
        return lacking_symbols(library, environment.torch_exports, package.facts.exports)

    def absent(library: Library) -> list[str]:
        return package.absent_libraries(library, environment.has_library)

    for name, family in package.families.items():
        needs_cuda = any(is_torchs_cuda(need) for library in family for need in library.needed)
        if needs_cuda and environment.torch and environment.torch.lacks_cuda:
            continue  # with a GPU, torch itself is reported
        is_main, last = name == package.main_family, family[-1]
        if any(library.path in loaded for library in family):
            continue
        if all(symbols(library) or (is_main and absent(library)) for library in family):
            if lacking := symbols(last):
                reason = other_torch(package, mender, lacking[0])
                yield failure.fault(reason, *mender.for_this_torch(package))
            else:
                needed = [*absent(last), *filter(is_toolkit, last.needed)]
                yield lacking_libraries(failure, needed, mender)
            return
