"""The symbols and symbol versions that a load asks for and nothing defines."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass

from wheelmill._loader.policy import is_system_library
from wheelmill._loader.walk import Load, Places
from wheelmill._targets.libraries import is_driver, is_toolkit, is_torch, stem
from wheelmill._wheel.facts import ANYTHING, GLOBAL_SCOPE, LAZY_BINDING, Library
from wheelmill._wheel.requirements import are_all_known

# These version every symbol, so one that has no version was not found in them at link time.
_VERSIONED_RUNTIME = re.compile(
    r"lib(c|m|dl|rt|util|pthread|stdc\+\+|gcc_s|gomp)\.so\.\d|ld-linux.*"
)
_FIRST_NAME = re.compile(r"_Z(?:T[VIST]|GV|Th?n?\d+_)?N?[KVRO]*(\d{1,3})")
# The interpreter and the libraries that it links give these to every library, linked or not.
_IN_EVERY_PROCESS = re.compile(
    r"_?Py.*|__.*|_(Unwind|ITM|IO)_.*|_(exit|setjmp|longjmp)|_?environ|(open|fork)pty|login_tty"
    r"|(pthread|sem|clock|timer|shm|aio|mq)_.*|dl(m?open|v?sym|close|error|addr1?|info)"
    r"|(a?(sin|cos|tan)h?|atan2|sincos|(exp|log)(2|10|m1|1p|b)?|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma"
    r"|ceil|floor|trunc|l{0,2}(round|rint)|nearbyint|f(mod|max|min|ma|dim|abs)|remainder|remquo"
    r"|next(after|toward)|ilogb|scalbl?n|nan|[jy][01n]|c(abs|arg|exp|log|pow|sqrt|a?(sin|cos|tan)h?))"
    r"[fl]?(_r)?|fe(get|set|test|clear|raise|hold|update|enable|disable)\w+"
)
_OF_LIBC = re.compile(
    r"mem(cpy|set|cmp|move)|str(len|n?cmp)|(m|c|re)alloc|free|abort|v?[fs]?n?printf"
)
_OF_CUDA = re.compile(
    r"(cu(da|blas|dnn|fft|rand|solver|sparse|pti|tensor|dss)?|nccl|nv(rtc|ml|tx|vm|jpeg|comp))[A-Z].*"
    r"|nv(JitLink|Fatbin|shmem|infer).*|npp[is]?[A-Z].*|cudnn|nvcomp"
)
_OF_TORCH = re.compile(r"at|c10d?|caffe2|torch|aoti|THP.*")
# libtorch carries these, and exports them.
_WITH_TORCH = re.compile(
    r"pybind11|gloo|tensorpipe|libkineto|fmt|google|onnx.*|fbgemm|dnnl|mkl|MKL|cblas|LAPACKE|Dfti.*"
    r"|v(ml|sl|m?[sdcz])[A-Z].*|Sleef|cpuinfo|pthreadpool|xnn|nnp|pytorch|TH[A-Z].*|GOMP|omp"
)
_FORTRAN = re.compile(r"[a-z\d]+_")


@dataclass(frozen=True)
class Unresolved:
    needer: Library
    names: tuple[str, ...]
    source: Library | None  # the library that was linked for them
    is_version: bool = False
    is_sure: bool = True


def unresolved_in(load: Load, places: Places) -> Iterator[Unresolved]:
    is_shared = GLOBAL_SCOPE in load.entry.earlier.words
    scope = [*load.libraries, *(load.earlier if is_shared else ())]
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
            yield Unresolved(library, tuple(symbols), source)


def _unversioned(
    library: Library, missing: Set[str], load: Load, places: Places
) -> Iterator[Unresolved]:
    earlier = load.entry.earlier
    # Its host, or a library that went before, may have put them in the global scope.
    if not earlier.is_whole or ANYTHING in earlier.words or GLOBAL_SCOPE in earlier.words:
        missing -= places.facts.exports
    if not missing or LAZY_BINDING in earlier.words:
        return
    homeless = set(_homeless(missing, load))
    sure = _own_named(missing, load, places) | {s for s in missing if is_device_link(s)}
    if _is_scope_known(load, places):
        sure |= homeless
    elif homeless:
        # The usual fault: a template that is instantiated for some types and not for others.
        defined = {first_name(symbol) for symbol in library.exports if "_Z" in symbol[:2]}
        sure |= {symbol for symbol in homeless if first_name(symbol) in defined - {""}}
    if any("dlopen" in other.imports for other in load.earlier):
        sure -= places.facts.exports
    if names := sure or (homeless if earlier.is_whole else set()):
        yield Unresolved(library, tuple(sorted(names)), None, is_sure=bool(sure))


def _own_named(missing: Set[str], load: Load, places: Places) -> set[str]:
    """Those in the package's own namespace, unless something else goes by its name too."""
    others = " ".join([*load.outside, *load.entry.earlier.modules, *places.dependencies]).lower()
    tops = {name.partition(".")[0].strip("_").lower() for name in places.facts.modules}
    own = {top for top in tops if top not in others}
    return {symbol for symbol in missing if first_name(symbol).lower() in own}


def _is_scope_known(load: Load, places: Places) -> bool:
    """What another package loads for all to use, as TensorFlow and MPI do, cannot be seen."""
    earlier = load.entry.earlier
    if earlier.has_strangers or earlier.words & {ANYTHING, GLOBAL_SCOPE}:
        return False
    return earlier.is_whole or are_all_known(places.dependencies)


def _homeless(missing: Set[str], load: Load) -> Iterator[str]:
    """Those that none of the libraries which we cannot read would define."""
    earlier = load.entry.earlier
    unread = [name for name in load.outside if not _VERSIONED_RUNTIME.fullmatch(name)]
    others = [n for n in unread if not (is_torch(n) or is_toolkit(n) or is_driver(n))]
    if not all(map(is_system_library, others)):
        return
    read = [library.name for library in load.libraries]
    may_have_torch = (
        "torch" in earlier.modules or not earlier.is_whole or any(map(is_torch, unread))
    )
    has_cxx = may_have_torch or any(n.startswith("libstdc++") for n in (*load.outside, *read))
    toolkit = tuple(stem(name).removesuffix("rt") for name in read if is_toolkit(name))
    strangers = [module.lower() for module in earlier.modules if module != "torch"]
    # The system's other libraries are C, and have no versions. Nor has a libc that is not linked.
    has_unread_c = bool(others) or any(map(is_of_libc, missing))
    for symbol in missing:
        name = first_name(symbol)
        if symbol.lower().lstrip("_").startswith(toolkit):
            is_excused = may_have_torch
        elif is_of_torch(symbol):
            is_excused = not any(map(is_torch, read))
        elif is_exported_by_torch(symbol):
            is_excused = may_have_torch or has_unread_c
        elif symbol.startswith("_Z"):
            is_excused = has_cxx if is_of_cxx_runtime(symbol) else is_of_cuda(name)
        else:
            is_excused = has_unread_c or is_in_every_process(symbol) or is_of_cuda(symbol)
        if not is_excused and name.lower() not in strangers:
            yield symbol


def first_name(symbol: str) -> str:
    """A C symbol's prefix, or a C++ one's outermost namespace or name. Empty for `std`."""
    if not symbol.startswith("_Z"):
        return symbol.partition("_")[0]
    found = _FIRST_NAME.match(symbol)
    return symbol[found.end() :][: int(found[1])] if found else ""


def is_in_every_process(symbol: str) -> bool:
    return _IN_EVERY_PROCESS.fullmatch(symbol) is not None


def is_of_libc(symbol: str) -> bool:
    """Among those that nearly every library calls."""
    return _OF_LIBC.fullmatch(symbol) is not None


def is_of_cxx_runtime(symbol: str) -> bool:
    return first_name(symbol) in ("", "__gnu_cxx", "__cxxabiv1")


def is_of_cuda(symbol: str) -> bool:
    return _OF_CUDA.fullmatch(symbol) is not None


def is_device_link(symbol: str) -> bool:
    return symbol.startswith("__cudaRegisterLinkedBinary")


def is_of_torch(symbol: str) -> bool:
    return _OF_TORCH.fullmatch(first_name(symbol)) is not None


def is_exported_by_torch(symbol: str) -> bool:
    return bool(_WITH_TORCH.fullmatch(first_name(symbol)) or _FORTRAN.fullmatch(symbol))
