"""What a user may name: a file, a package, a module, a library, or the text of an error."""

import difflib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from wheelmill._base.errors import InputError
from wheelmill._doctor import causes
from wheelmill._doctor.environment import Environment, python_around
from wheelmill._doctor.mending import Fault, Mend
from wheelmill._doctor.package import Package
from wheelmill._wheel.readers.content import LIBRARY_NAME
from wheelmill._wheel.readers.members import printable

_LONGEST_LOG = 16 << 20
_NAME = re.compile(r"(?:import +)?([\w][\w.+-]*)(?:\[[\w,-]*\])?(?: *== *\S+)?")
_PATH = re.compile(r"^[~./]|\.(?:whl|so|txt|log)$|==")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ANY_ERROR = re.compile(r"Traceback \(|\b\w*(?:Error|Exception):|(?i:\berror\b:)")
_NO_CODE = re.compile(
    "no kernel image|NoKernelImage|NO_BINARY_FOR_GPU|invalid device function|"
    "not compatible with the current PyTorch"
)
_OLD_DRIVER = re.compile(
    "driver version is insufficient|driver on your system is too old|unsupported toolchain"
)
_NO_GPU = re.compile("not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available")
_PYTHON = "Unless you have mended it, run doctor in the environment where it happens"
# What an error means, for when nothing in the environment gives it.
_MEANINGS = (
    (
        _NO_CODE,
        "a package has no code for the GPU",
        "Run doctor on the machine where it happens, or give that GPU with --gpus",
    ),
    (_NO_GPU, "torch has no CUDA, or finds no GPU", "Run doctor on the machine where it happens"),
    (
        _OLD_DRIVER,
        "NVIDIA's driver is older than the CUDA that a package is built with",
        "Update the driver, or run doctor on the machine where it happens",
    ),
    (
        re.compile(
            r"undefined symbol: _Z\w{0,4}(?:2at|3c10|5torch)|operator \w+::\w+ does not exist"
        ),
        "a package is built for another torch than the installed one",
        _PYTHON,
    ),
    (causes.UNDEFINED_SYMBOL, "a library met another version of one that it needs", _PYTHON),
    (causes.MISSING_LIBRARY, "the loader did not find a library", _PYTHON),
    (causes.MISSING_VERSION, "a library of the system is too old", _PYTHON),
    (causes.OLD_NUMPY, "a package is built for NumPy 1, and NumPy 2 is installed", _PYTHON),
    (causes.EXECUTABLE_STACK, "a library asks for what glibc refuses from 2.41 on", _PYTHON),
    (causes.MISSING_MODULE, "a module is not installed", _PYTHON),
    (re.compile("DLL load failed"), "Windows did not find a library, or a symbol in one", _PYTHON),
    (re.compile("Illegal instruction"), "a library is compiled for a newer CPU", _PYTHON),
    (re.compile("Segmentation fault|core dumped"), "compiled code crashed", _PYTHON),
)


def error_among(words: Sequence[str]) -> str | None:
    """Pasted with or without quotes, or saved in a file."""
    text = " ".join(words)
    if len(words) == 1 and os.path.isfile(text) and not LIBRARY_NAME.search(text):  # noqa: PTH113
        with Path(text).open("rb") as file:
            start = file.read(_LONGEST_LOG + 1)
        if b"\0" in start or text.endswith(".whl"):
            return None
        text = start.decode("utf-8", "replace")
    elif any(map(os.path.lexists, words)) and not any(word.endswith(":") for word in words):
        return None
    if len(text) > _LONGEST_LOG:
        message = f"The error is longer than {_LONGEST_LOG >> 20} MiB. Give its last part alone."
        raise InputError("too-large", message)
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    is_sentence = len(words) == 1 and len(words[0].split()) > 2 and not _PATH.search(words[0])
    return text if is_known(text) or _ANY_ERROR.search(text) or is_sentence else None


def is_known(error: str) -> bool:
    return any(pattern.search(error) for pattern, *_ in _MEANINGS)


def is_of_gpu(error: str) -> bool:
    return any(pattern.search(error) for pattern in (_NO_CODE, _NO_GPU, _OLD_DRIVER))


def meaning_of(error: str) -> Fault:
    start = "doctor did not meet this error here"
    for pattern, meaning, advice in _MEANINGS:
        if pattern.search(error):
            return Fault("", "fails", f"{start}. It means that {meaning}.", (Mend(advice),))
    return Fault("", "fails", f"{start}, and does not know its cause.", (Mend(_PYTHON),))


def is_for_files(target: str) -> bool:
    """Whether it cannot stand for an installed package."""
    path = Path(target)
    if not os.path.lexists(target):
        return target.endswith((".whl", ".zip", ".gz")) or not _NAME.fullmatch(target.strip())
    return not (path.suffix == ".dist-info" or LIBRARY_NAME.search(target) or _is_checkout(target))


def _is_checkout(target: str) -> bool:
    """Someone who types a package's name in its checkout means the one that is installed."""
    return bool(_NAME.fullmatch(target)) and not target.endswith("-info") and Path(target).is_dir()


def python_of(targets: Sequence[str], error: str | None) -> Path | None:
    """That of the environment in which the named files lie."""
    paths = reversed(causes.paths_in(error)) if error else targets
    inside = (Path(path) for path in paths if "-packages" in path and os.path.lexists(path))
    return next(filter(None, map(python_around, inside)), None)


def look_up(target: str, environment: Environment) -> dict[Package, list[str]]:
    """Each package that is meant, with the module or library of it that was named."""
    if os.path.lexists(target) and not _is_checkout(target):
        file = Path(target, "METADATA") if target.endswith(".dist-info") else Path(target)
        path = environment.relative(str(file.absolute().parent.resolve() / file.name))
        owner = environment.owner_of(path)
        is_here = owner and (owner.root / path).resolve() == file.resolve()
        return {owner: [path] * (path in owner.libraries)} if owner and is_here else {}
    match = _NAME.fullmatch(target.strip())
    name = match[1] if match else target
    if package := environment.packages.get(canonicalize_name(name)):
        return {package: []}
    if LIBRARY_NAME.search(name):
        found = {
            package: [path for path in package.libraries if posixpath.basename(path) == name]
            for package in environment.packages.values()
        }
        found = {package: paths for package, paths in found.items() if paths}
        return found or {p: [] for p in environment.gpu_packages if p.needers_of(name)}
    owners = environment.owners_of_module(name)
    return {package: [name] * (len(owners) == 1 and "." in name) for package in owners}


def not_installed(target: str, environment: Environment) -> InputError:
    names = {name for p in environment.packages.values() for name in (p.name, *p.modules)}
    near = "".join(f"Did you mean '{n}'? " for n in difflib.get_close_matches(target, names, 1))
    message = (
        f"'{printable(target)}' is no file, and no package, module or library of the environment "
        f"{environment.prefix}. {near}Name another environment with --env, or "
        "leave the name out to examine every GPU package."
    )
    return InputError("cannot-read", message)
