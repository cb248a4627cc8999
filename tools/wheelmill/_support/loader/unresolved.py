"""The symbols and symbol versions that a load asks for and nothing defines."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass

from wheelmill._support.libraries import is_driver, is_toolkit, is_torch
from wheelmill._support.loader.places import Places
from wheelmill._support.loader.walk import Load
from wheelmill._wheel.facts import LAZY_BINDING, Library
from wheelmill._wheel.imports import are_all_known

# These version every symbol, so one that has no version was not found in them at link time.
_VERSIONED_RUNTIME = re.compile(
    r"lib(c|m|dl|rt|util|pthread|stdc\+\+|gcc_s|gomp)\.so\.\d|ld-linux.*"
)
# What the interpreter and the libraries that it links give to every library, linked or not.
_IN_EVERY_PROCESS = re.compile(
    r"_?Py.*|_[^Z].*|(pthread|sem|clock|timer|shm|aio|mq)_.*|dl\w+|(open|fork)pty|login_tty|environ"
    r"|(a?(sin|cos|tan)h?|atan2|sincos|(exp|log)(2|10|m1|1p|b)?|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma"
    r"|ceil|floor|trunc|l{0,2}(round|rint)|nearbyint|f(mod|max|min|ma|dim|abs)|remainder|remquo"
    r"|next(after|toward)|ilogb|scalbl?n|nan|[jy][01n]|c(abs|arg|exp|log|pow|sqrt|a?(sin|cos|tan)h?))"
    r"[fl]?(_r)?|fe(get|set|test|clear|raise|hold|update|enable|disable)\w+"
)
_OF_THE_C_LIBRARY = re.compile(r"(mem|str)\w+|(m|c|re)alloc|free|abort|\w*printf")
_DEVICE_LINK = "__cudaRegisterLinkedBinary"
_OF_CUDA_OR_TORCH = re.compile(r"cu[A-Z].*|cuda[A-Z].*|nv[A-Za-z].*|(aoti_)?torch_.*")
_FIRST_NAME = re.compile(r"_Z(?:T[VIST]|GV|Th?n?\d+_)?N?[KVRO]*(\d{1,3})")
_TORCH_NAMESPACES = frozenset(
    [
        "at",
        "c10",
        "c10d",
        "caffe2",
        "torch",
        "pybind11",
        "gloo",
        "tensorpipe",
        "libkineto",
        "fmt",
        "google",
        "onnx_torch",
    ]
)


@dataclass(frozen=True)
class Unresolved:
    needer: Library
    names: tuple[str, ...]
    source: Library | None  # the library that was linked for them
    is_version: bool


def unresolved_in(load: Load, places: Places) -> Iterator[Unresolved]:
    scope = [*load.libraries, *load.earlier]
    for library in load.libraries:
        if library.format != "elf":
            continue
        missing = library.imports
        for other in scope:
            missing -= other.exports
        yield from _versioned(library, missing, load)
        if library.path in places.own:
            yield from _unversioned(library, missing - library.import_sources.keys(), load, places)


def _versioned(library: Library, missing: Set[str], load: Load) -> Iterator[Unresolved]:
    for name in dict.fromkeys(name for name, _ in library.symbol_versions):
        source = load.by_name.get(name)
        if not isinstance(source, Library):
            continue
        asked = {version for owner, version in library.symbol_versions if owner == name}
        symbols = sorted(symbol for symbol in missing if library.import_sources.get(symbol) == name)
        if source.defined_versions and (absent := sorted(asked - source.defined_versions)):
            yield Unresolved(library, tuple(absent), source, is_version=True)
        elif symbols and LAZY_BINDING not in load.entry.earlier.words:
            yield Unresolved(library, tuple(symbols), source, is_version=False)


def _unversioned(
    library: Library, missing: Set[str], load: Load, places: Places
) -> Iterator[Unresolved]:
    earlier = load.entry.earlier
    if not earlier.is_whole or earlier.words:
        missing -= places.facts.exports  # its host may have put them in the global scope
    if not missing or LAZY_BINDING in earlier.words:
        return
    names = {s for s in missing if s.startswith(_DEVICE_LINK)} | _own_named(missing, load, places)
    if _is_scope_known(load, places):
        names.update(_homeless(missing, load))
    if names:
        yield Unresolved(library, tuple(sorted(names)), None, is_version=False)


def _own_named(missing: Set[str], load: Load, places: Places) -> set[str]:
    """Those in the package's own namespace, unless something else goes by its name too."""
    others = " ".join([*load.outside, *load.entry.earlier.modules, *places.dependencies]).lower()
    tops = {name.partition(".")[0].strip("_").lower() for name in places.facts.modules}
    own = {top for top in tops if top not in others}
    return {symbol for symbol in missing if _first_name(symbol).lower() in own}


def _is_scope_known(load: Load, places: Places) -> bool:
    """What another package loads for all to use, as TensorFlow and MPI do, cannot be seen."""
    earlier = load.entry.earlier
    if earlier.words or earlier.has_strangers:
        return False
    return earlier.is_whole or are_all_known(places.dependencies)


def _homeless(missing: Set[str], load: Load) -> Iterator[str]:
    """Those that none of the libraries which we cannot read would define."""
    unread = [name for name in load.outside if not _VERSIONED_RUNTIME.fullmatch(name)]
    if not all(is_torch(name) or is_toolkit(name) or is_driver(name) for name in unread):
        return
    has_real_torch = any(is_torch(other.name) for other in load.libraries)
    may_have_torch = "torch" in load.entry.earlier.modules or not load.entry.earlier.is_whole
    has_cxx = may_have_torch or any(
        n.startswith("libstdc++") for n in (*load.outside, *load.by_name)
    )
    is_libc_unlinked = any(map(_OF_THE_C_LIBRARY.fullmatch, missing))
    is_torch_unread = not has_real_torch and (may_have_torch or any(map(is_torch, unread)))
    for symbol in missing:
        name = _first_name(symbol)
        if not symbol.startswith("_Z"):
            is_known = _IN_EVERY_PROCESS.fullmatch(symbol) or _OF_CUDA_OR_TORCH.fullmatch(symbol)
            is_omp = symbol.startswith(("GOMP_", "omp_")) and may_have_torch
            if not (is_known or is_omp or unread or is_libc_unlinked):
                yield symbol
        elif name in _TORCH_NAMESPACES or name.startswith("THP"):
            if has_real_torch or not (is_torch_unread or name in ("at", "c10", "torch")):
                yield symbol
        elif not name or name in ("__gnu_cxx", "__cxxabiv1"):
            if not has_cxx:
                yield symbol
        elif not any(map(is_toolkit, unread)) or not name.startswith(("cu", "nv", "nccl")):
            yield symbol


def _first_name(symbol: str) -> str:
    """A C++ symbol's outermost namespace, class or function. Empty for those of `std`."""
    if not symbol.startswith("_Z"):
        return symbol.partition("_")[0]
    found = _FIRST_NAME.match(symbol)
    return symbol[found.end() :][: int(found[1])] if found else ""
