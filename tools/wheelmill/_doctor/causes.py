"""Why an import failed, from its error, the files, and trials with one thing changed."""

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._base.errors import listing
from wheelmill._doctor.by_files import lacking_symbols
from wheelmill._doctor.environment import Environment
from wheelmill._doctor.importing import Variables, curing_change
from wheelmill._doctor.mending import Fault, Mend, Mender, mend_by
from wheelmill._doctor.package import Package
from wheelmill._loader.nvidia_wheels import packages_with
from wheelmill._profile.symbols import demangle, is_torchs_symbol, short_name
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import cuda_in_name
from wheelmill._targets.libraries import (
    cuda_major_of,
    is_driver,
    is_toolkit,
    is_torch,
    is_torchs_cuda,
)
from wheelmill._wheel.facts import Library
from wheelmill._wheel.requirements import is_provided

MISSING_LIBRARY = re.compile(r"([\w.+-]+): cannot open shared object file")
UNDEFINED_SYMBOL = re.compile(r"undefined symbol: (\w+)")
MISSING_VERSION = re.compile(r"(\S+): version [`'](\w+?)_([\d.]+)' not found")
MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")
OLD_NUMPY = re.compile(
    r"compiled using NumPy 1\.x|numpy\.core\.multiarray failed to import|_ARRAY_API not found|"
    r"numpy\.dtype size changed|Numpy is not available"
)
EXECUTABLE_STACK = re.compile("cannot enable executable stack")
_FRAME = re.compile(r'File "([^"\n]+)"')
_LIBRARY_PATH = re.compile(r"[^\s'\"(`]*[/\\][\w.+-]+\.(?:so(?:\.\d+)*|pyd|dll)\b")
_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")
_LAST_PYTHON_OF_NUMPY_1 = (3, 12)


def paths_in(text: str) -> list[str]:
    """The files that an error names, the outermost first."""
    return [*_FRAME.findall(text), *_LIBRARY_PATH.findall(text)]


def last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)


@dataclass
class Failure:
    package: Package
    text: str
    environment: Environment
    path: Path | None = None  # of the library that did not load
    # Tries again with those variables, after those modules. None for an error that was pasted.
    is_cured: Callable[[Variables, Sequence[str]], bool] | None = None
    variables: Variables | None = None
    effect: str = "does not import"

    @cached_property
    def missing(self) -> str | None:
        match = last_match(MISSING_LIBRARY, self.text)
        return match[1] if match else None

    @cached_property
    def library(self) -> Library | None:
        environment, package = self.environment, self.package
        named = [environment.relative(path) for path in _LIBRARY_PATH.findall(self.text)]
        paths = [o.root / path for path in named if (o := environment.owner_of(path))]
        paths += [self.path] if self.path else []
        if not paths and self.missing:
            paths = [package.root / path for path in package.needers_of(self.missing)]
        return next(filter(None, map(environment.tables_of, paths)), None)

    @property
    def words(self) -> str:
        """The error, and the libraries that lie behind it."""
        return " ".join([self.text, *(self.library.needed if self.library else ())])

    def fault(self, reason: str, *mends: Mend | None, culprit: str | None = None) -> Fault:
        message = f"{self.package} {self.effect}: {reason}"
        return Fault(culprit or self.package.name, "fails", message, tuple(filter(None, mends)))


def cause_of(failure: Failure, mender: Mender) -> Fault | None:
    """What the files prove comes first, then what a trial shows, then what the error suggests."""
    causes = (
        _torch_without_cuda,
        _symbols_of_another_torch,
        _variable,
        _unmet_requirement,
        _missing_module,
        _old_numpy,
        _system,
        _declared_torch,
        _missing_library,
    )
    return next((fault for cause in causes for fault in cause(failure, mender)), None)


def other_torch(package: Package, mender: Mender, symbol: str | None = None) -> str:
    torch = mender.environment.packages["torch"]
    if wanted := mender.unmet_torch_range(package):
        built_for = f"torch {wanted.pin}" if wanted.pin else str(wanted)
        return f"it is built for {built_for}, and this environment has {torch}."
    lack = f", which lacks its {short_name(demangle(symbol))}" if symbol else ""
    return f"it is built for another torch than {torch.version}{lack}."


def _torch_without_cuda(failure: Failure, mender: Mender) -> Iterator[Fault]:
    torch, library = failure.environment.torch, failure.library
    needs = [*(library.needed if library else ()), failure.missing or ""]
    if torch and torch.lacks_cuda and any(map(is_torchs_cuda, needs)):
        reason = f"it needs a torch with CUDA, and this environment has torch {torch}."
        yield failure.fault(reason, *mender.torch_for_gpu(_cuda_of(needs)), culprit="torch")


def _symbols_of_another_torch(failure: Failure, mender: Mender) -> Iterator[Fault]:
    environment, package = failure.environment, failure.package
    if package.key == "torch" or "torch" not in environment.packages:
        return
    symbols = [name for name in UNDEFINED_SYMBOL.findall(failure.text) if is_torchs_symbol(name)]
    symbols = [name for name in symbols if name not in environment.torch_exports]
    if failure.library and not symbols and environment.owner_of(failure.library.path) is package:
        own = (environment.tables_of(package.root / path) for path in package.libraries)
        lacking = set(lacking_symbols(failure.library, environment.torch_exports))
        symbols = sorted(lacking and lacking.difference(*(lib.exports for lib in own if lib)))
    if symbols:
        reason = other_torch(package, mender, symbols[0])
        yield failure.fault(reason, *mender.for_this_torch(package))


def _declared_torch(failure: Failure, mender: Mender) -> Iterator[Fault]:
    if mender.unmet_torch_range(failure.package):
        reason = other_torch(failure.package, mender)
        yield failure.fault(reason, *mender.for_this_torch(failure.package))


def _variable(failure: Failure, mender: Mender) -> Iterator[Fault]:
    if not (is_cured := failure.is_cured) or not failure.variables:
        return
    if change := curing_change(failure.variables, _VARIABLES, lambda each: is_cured(each, ())):
        reason = (
            f"{change.variable} has {change.removed}, whose files are taken in place of the right "
            "ones. Without that, it loads."
        )
        yield failure.fault(reason, mend_by(change), culprit=change.variable)


def _unmet_requirement(failure: Failure, mender: Mender) -> Iterator[Fault]:
    environment = failure.environment
    asked = environment.all_requirements_of(failure.package)
    unmet = [(asker, each) for asker, each in asked if not environment.meets(each)]
    # Another torch is no matter of one install, since others depend on this one.
    unmet = [pair for pair in unmet if not (pair[1].name == "torch" and environment.torch)]
    if not (involved := [pair for pair in unmet if _is_involved(pair[1], failure)]):
        return
    asker, first = involved[0]
    found = environment.installed_for(first)
    # An import stops at the first that is absent, and would then stop at the next.
    absent = [each for _, each in unmet if not environment.installed_for(each)]
    wanted = dict.fromkeys(map(_spelled, [*(each for _, each in involved), *absent]))
    reason = (
        f"{'it' if asker is failure.package else asker} needs {_spelled(first)}, "
        f"{f'and this environment has {found.version}' if found else 'which is not installed'}."
    )
    yield failure.fault(reason, Mend("Install what it asks for", (mender.add(*wanted),)))


def _spelled(requirement: Requirement) -> str:
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def _is_involved(requirement: Requirement, failure: Failure) -> bool:
    environment, name = failure.environment, canonicalize_name(requirement.name)
    if found := environment.installed_for(requirement):
        is_named = any(posixpath.basename(path) in failure.words for path in found.libraries)
        is_named |= any(re.search(rf"'{re.escape(m)}['.]", failure.text) for m in found.modules)
        return is_named or found in map(environment.owner_of, paths_in(failure.text))
    if module := last_match(MISSING_MODULE, failure.text):
        return is_provided(module[1].partition(".")[0], [name])
    if failure.missing and is_torch(failure.missing):
        return name == "torch"
    return name in packages_with(failure.missing or "") or name in failure.text.split()


def _missing_module(failure: Failure, mender: Mender) -> Iterator[Fault]:
    match = MISSING_MODULE.search(failure.text.strip().rpartition("\n")[2])
    if not match or failure.environment.owners_of_module(top := match[1].partition(".")[0]):
        return
    yield failure.fault(f"it imports {top}, which is not installed.", mender.module(top))


def _old_numpy(failure: Failure, mender: Mender) -> Iterator[Fault]:
    numpy, package = failure.environment.packages.get("numpy"), failure.package
    if not numpy or numpy.version.major < 2 or not OLD_NUMPY.search(failure.text):
        return
    if failure.environment.version.release[:2] <= _LAST_PYTHON_OF_NUMPY_1:
        mend = Mend("Go back to NumPy 1", (mender.add("numpy<2"),))
    else:
        mend = mender.later_release(package)
    yield failure.fault(f"it is built for NumPy 1, and this environment has {numpy}.", mend)


def _system(failure: Failure, mender: Mender) -> Iterator[Fault]:
    def setting(name: str, value: str) -> Mend | None:
        variables = {**(failure.variables or {})}
        variables[name] = os.pathsep.join(filter(None, (value, variables.get(name))))
        if failure.is_cured and not failure.is_cured(variables, ()):
            return None
        return Mend(
            "Set this before Python starts", (f"export {name}={shlex.quote(variables[name])}",)
        )

    package = failure.package
    build = Mend("Use a newer system or container, or build it from source here")
    if match := last_match(MISSING_VERSION, failure.text):
        path, family, version = match.groups()
        glibc = mender.machine.glibc
        if family == "GLIBC" and glibc and glibc < Version(version.strip(".")):
            reason = f"it needs glibc {version}, and this system has {glibc}."
            yield failure.fault(reason, build)
        elif family in ("GLIBCXX", "CXXABI"):
            others = (
                Path(folder, "libstdc++.so.6") for folder in failure.environment.search_folders
            )
            able = (
                other
                for other in others
                if (tables := failure.environment.tables_of(other))
                and f"{family}_{version}" in tables.defined_versions
            )
            mend = next(filter(None, (setting("LD_PRELOAD", str(other)) for other in able)), build)
            yield failure.fault(f"the C++ library {path} is too old for it.", mend)
    if EXECUTABLE_STACK.search(failure.text):
        reason = "it asks for an executable stack, which glibc refuses from 2.41 on."
        allowed = setting("GLIBC_TUNABLES", "glibc.rtld.execstack=2")
        yield failure.fault(reason, allowed or mender.later_release(package))
    if re.search("SIGILL|Illegal instruction", failure.text):
        reason = "it is compiled for instructions that this CPU lacks."
        yield failure.fault(reason, mender.rebuild(package, "Build it on this machine"))


def _missing_library(failure: Failure, mender: Mender) -> Iterator[Fault]:
    environment, name = failure.environment, failure.missing
    if not name or environment.is_on_search_path(name):
        return
    if is_driver(name):
        reason = f"it loads {name}, a part of NVIDIA's driver, which this machine does not have."
        advice = "Install the driver. A container must be started with the GPU, as by `--gpus all`"
        yield failure.fault(reason, Mend(advice), culprit="driver")
    elif is_torch(name) and not environment.torch:
        yield failure.fault("it needs torch.", Mend("Install it", (mender.install("torch"),)))
    elif environment.torch and environment.copies_of(name) and _torch_helps(failure, name):
        message = f"{failure.package} loads only after torch, which brings its {name}."
        yield Fault(
            failure.package.name, "warning", message, (Mend("Put `import torch` before it"),)
        )
    else:
        needed = failure.library.needed if failure.library else ()
        yield lacking_libraries(failure, [name, *filter(is_toolkit, needed)], mender)


def _torch_helps(failure: Failure, name: str) -> bool:
    if not failure.is_cured or failure.variables is None:
        return is_torch(name)
    return failure.package.key != "torch" and failure.is_cured(failure.variables, ["torch"])


def lacking_libraries(failure: Failure, needed: Sequence[str], mender: Mender) -> Fault:
    """The first of `needed` is not found. The mend covers the others too."""
    environment, name = failure.environment, needed[0]
    names = [each for each in dict.fromkeys(needed) if not environment.is_on_search_path(each)]
    torchs = environment.torch.cuda if environment.torch else None
    cuda = _cuda_of(needed) or cuda_in_name(failure.package.key) or torchs
    mend = mender.libraries(names or [name], cuda)
    if copies := environment.copies_of(name):
        reason = (
            f"it needs {name}, which lies in {copies[0].parent}, where the loader does not look."
        )
        return failure.fault(reason, mend)
    if is_toolkit(name) and cuda and torchs and cuda.major != torchs.major:
        reason = (
            f"it is built for CUDA {cuda.major} and needs {name}, but this environment's torch "
            f"brings CUDA {torchs.major}."
        )
        start = "Or install" if mend else "Install"
        return failure.fault(reason, mend, Mend(f"{start} its build for CUDA {torchs.major}"))
    absent = listing(each for each in names or [name] if not environment.copies_of(each))
    other = Mend(f"Install {name} with the system's package manager, or take another release")
    return failure.fault(f"it needs {absent}, which this machine lacks.", mend or other)


def _cuda_of(libraries: Sequence[str]) -> Cuda | None:
    return next((Cuda(major) for major in map(cuda_major_of, libraries) if major), None)
