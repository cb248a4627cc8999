"""The symbols and symbol versions that a load asks for and nothing defines."""

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from packaging.version import Version

from wheelmill._loader.policy import is_runtime
from wheelmill._loader.search import Load, Places
from wheelmill._loader.system_symbols import OLDEST_GLIBC, system_symbols
from wheelmill._targets.libraries import is_driver, is_toolkit, is_torch, stem
from wheelmill._targets.platform import host_glibc
from wheelmill._targets.versions import takes
from wheelmill._wheel.facts import GLOBAL_SCOPE, LAZY_BINDING, Library
from wheelmill._wheel.requirements import are_all_known

_FIRST_NAME = re.compile(r"_Z(?:T[VIST]|GV|Th?n?\d+_)?N?[KVRO]*(\d{1,3})")
_OF_CXX_RUNTIME = re.compile(r"__(cxa_|gxx_|dynamic_cast$|once_proxy$|atomic_flag_).*")
# How the system's other libraries name their symbols, which have no versions.
_PREFIXES_OF = {
    "z": r"(in|de)flate|gz|crc32|adler32|(un)?compress|z[A-Z]|zlib|get_crc",
    "expat": "XML_",
    "gomp": "GOMP|omp_",
    "nsl": "yp|nis_|xdr_",
    "atomic": "__atomic_",
    "gl": "gl",
    **dict.fromkeys(("x11", "xext", "xrender", "ice", "sm"), "_?(X|Ice|Sm|DPMS|xcb_)"),
    **dict.fromkeys(("glib-2.0", "gobject-2.0", "gthread-2.0"), "g_|glib_"),
}
_OF_CUDA = re.compile(
    r"(cu(da|blas|dnn|fft|rand|solver|sparse|pti|tensor|dss)?|nccl|nv(rtc|ml|tx|vm|jpeg|comp))[A-Z].*"
    r"|nv(JitLink|Fatbin|shmem|infer).*|npp[is]?[A-Z].*|cudnn|nvcomp"
)
_DRIVER_FUNCTION = re.compile(
    r"cu(?:Ctx|Device|Driver|Event|Func|Get|Graph|Init|Launch|Library|Mem|Module|Occupancy|"
    r"Pointer|Stream|TensorMap)\w*"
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
    why: str = ""  # a clause on where such symbols are to be had
    needs_glibc: Version | None = None  # from which on they are there


def unresolved_in(load: Load, places: Places) -> Iterator[Unresolved]:
    earlier = load.entry.earlier
    for_all = [old for old in load.before if old.entry.path in earlier.shared]
    scope = [*(library for old in for_all for library in old.libraries), *load.libraries]
    outside = load.outside.union(*(old.outside for old in for_all))
    settled = {id(library) for old in load.before for library in old.libraries}
    for library in load.libraries:
        if id(library) in settled or is_runtime(library.name):
            continue
        if library.format == "pe":
            yield from _from_dlls(library, load)
            continue
        yield from _versioned(library, scope, load)
        missing = library.imports - library.import_sources.keys()
        for other in scope:
            missing -= other.exports
        for each in _Process(library, load, outside, places).lacking(missing) if missing else ():
            # Lazy binding puts off functions, and not data.
            yield replace(each, is_sure=False) if _is_lazy(load) else each


def _is_lazy(load: Load) -> bool:
    """A path is opened with its own flags, and a module with those that Python was told."""
    step = load.entry.step
    return LAZY_BINDING in (
        step.words if step and step.kind == "load" else load.entry.earlier.words
    )


def _from_dlls(library: Library, load: Load) -> Iterator[Unresolved]:
    """Windows asks each DLL for its own symbols."""
    for name in library.needed:
        if isinstance(source := load.by_name.get(name), Library) and source.exports:
            asked = {symbol for symbol, dll in library.import_sources.items() if dll == name}
            if absent := asked - source.exports:
                yield Unresolved(library, tuple(sorted(absent)), source)


def _versioned(library: Library, scope: Sequence[Library], load: Load) -> Iterator[Unresolved]:
    for name in dict.fromkeys(name for name, _ in library.symbol_versions):
        if not isinstance(source := load.by_name.get(name), Library):
            continue
        asked = {version for owner, version in library.symbol_versions if owner == name}
        symbols = sorted(
            symbol
            for symbol, version in library.import_versions.items()
            if library.import_sources[symbol] == name
            and not any(_defines(other, symbol, version) for other in (source, *scope))
        )
        if source.defined_versions and (absent := sorted(asked - source.defined_versions)):
            yield Unresolved(library, tuple(absent), source, is_version=True)
        elif symbols:
            yield Unresolved(library, tuple(symbols), source, is_sure=not _is_lazy(load))


def _defines(library: Library, symbol: str, version: str) -> bool:
    """Any library may answer, with that version or with none."""
    if not library.defined_versions:
        return symbol in library.exports
    return not library.versioned_exports.isdisjoint({(symbol, version), (symbol, "")})


@dataclass
class _Process:
    """What a library can have of the interpreter, the system, and libraries that we cannot read."""

    library: Library
    load: Load
    outside: Set[str]
    places: Places

    def lacking(self, missing: Set[str]) -> Iterator[Unresolved]:
        earlier, facts = self.load.entry.earlier, self.places.facts
        # Its host, or a library that went before, may have put them in the global scope.
        has_opener = any(
            "dlopen" in each.imports for old in self.load.before for each in old.libraries
        )
        if has_opener or not earlier.is_whole or self._is_scope_open:
            missing -= facts.exports
        groups: dict[tuple[bool, str, Version | None], list[str]] = {}
        for symbol in sorted(missing):
            if verdict := self._verdict(symbol):
                groups.setdefault(verdict, []).append(symbol)
        is_any_sure = any(is_sure for is_sure, _, _ in groups)
        for (is_sure, why, glibc), names in groups.items():
            if is_sure or not is_any_sure:
                yield Unresolved(self.library, tuple(names), None, False, is_sure, why, glibc)

    def _verdict(self, symbol: str) -> tuple[bool, str, Version | None] | None:
        """None if it will be found. Else whether that is sure, why, and the glibc that has it."""
        table = system_symbols()
        if is_device_link(symbol) or first_name(symbol).lower() in self._own_names:
            return True, "", None
        if self._has_other_libraries:
            return None
        if having := table.pythons_with.get(symbol):
            lacks = sorted(self._pythons - having)
            return (True, f"Python {lacks[0]} does not have that", None) if lacks else None
        if self._is_in_libc(symbol) or self._is_in_unread_library(symbol):
            return None
        is_closed, since = not self._is_scope_open, table.first_glibc.get(symbol)
        if library := table.apart_in.get(symbol):
            return is_closed, f"it does not link {library}", None if self._is_musl else since
        if since:
            why = "musl does not have that" if self._is_musl else f"that came with glibc {since}"
            return is_closed, why, None if self._is_musl else since
        if is_of_cxx_runtime(symbol):
            if "libstdc++.so.6" in self.library.needed:
                return False, "its libstdc++ did not have that", None
            return is_closed, "it does not link libstdc++", None
        if symbol.startswith(("Py", "_Py")):
            return (self._is_scope_known, "", None) if self._is_for_cpython else None
        if first_name(symbol).lower() in self._strangers:
            return None  # it is named after a package that was imported for it
        # The usual fault: a template that is instantiated for some types and not for others.
        return self._is_scope_known or first_name(symbol) in self._namespaces, "", None

    def _is_in_libc(self, symbol: str) -> bool:
        table, policy = system_symbols(), self.places.policy
        if self._is_musl:
            return symbol in table.of_musl
        here = host_glibc() if self.places.facts.installation else None
        oldest = Version(here) if here else policy and policy.glibc
        since = table.first_glibc.get(symbol)
        return bool(since and (not oldest or since <= max(oldest, OLDEST_GLIBC)))

    def _is_in_unread_library(self, symbol: str) -> bool:
        apart = system_symbols().apart_in.get(symbol)
        has_cxx = "libstdc++.so.6" in self.outside or self._may_have_torch
        if apart:
            is_brought = self._may_have_torch or (has_cxx and apart.startswith("libgcc"))
            return apart in self.outside or is_brought
        if is_of_cxx_runtime(symbol):
            if "libstdc++.so.6" in self.library.needed:
                # It has no version, so the linker found it elsewhere: in a library that carries it.
                return any(is_torch(name) or is_toolkit(name) for name in self.outside)
            return has_cxx
        if is_of_torch(symbol):
            return any(map(is_torch, self.outside)) or not self.load.entry.earlier.is_whole
        if is_exported_by_torch(symbol) and self._may_have_torch:
            return True
        if is_of_cuda(symbol.lstrip("_")) or is_of_cuda(first_name(symbol)):
            # A call of the driver's is driver-link's to report.
            has_cuda = any(is_toolkit(name) or is_driver(name) for name in self.outside)
            return has_cuda or self._may_have_torch or is_driver_function(symbol)
        prefixes = filter(None, (_PREFIXES_OF.get(stem(name)) for name in self.outside))
        return any(re.match(prefix, symbol) for prefix in prefixes)

    @cached_property
    def _has_other_libraries(self) -> bool:
        """Unread ones, which may define anything."""
        known = (is_runtime, is_torch, is_toolkit, is_driver)
        unread = (name for name in self.outside if stem(name) not in _PREFIXES_OF)
        return any(not any(is_known(name) for is_known in known) for name in unread)

    @cached_property
    def _may_have_torch(self) -> bool:
        """It loads its CUDA libraries and the C++ runtime for all to use."""
        earlier = self.load.entry.earlier
        return (
            "torch" in earlier.modules or any(map(is_torch, self.outside)) or not earlier.is_whole
        )

    @cached_property
    def _is_scope_open(self) -> bool:
        earlier = self.load.entry.earlier
        return earlier.is_open_ended or GLOBAL_SCOPE in earlier.words

    @cached_property
    def _is_scope_known(self) -> bool:
        """What another package loads for all to use, as TensorFlow and MPI do, cannot be seen."""
        earlier = self.load.entry.earlier
        if earlier.has_strangers or self._is_scope_open:
            return False
        return earlier.is_whole or are_all_known(self.places.dependencies)

    @cached_property
    def _own_names(self) -> set[str]:
        """The package's own namespaces, unless something else goes by such a name too."""
        others = [*self.outside, *self.load.entry.earlier.modules, *self.places.dependencies]
        tops = {name.partition(".")[0].strip("_").lower() for name in self.places.facts.modules}
        return {top for top in tops if top not in " ".join(others).lower()}

    @cached_property
    def _namespaces(self) -> set[str]:
        return {first_name(name) for name in self.library.exports if name[:2] == "_Z"} - {""}

    @cached_property
    def _strangers(self) -> set[str]:
        return {module.lower() for module in self.load.entry.earlier.modules} - {"torch"}

    @cached_property
    def _is_musl(self) -> bool:
        return bool(self.places.policy and not self.places.policy.glibc)

    @cached_property
    def _is_for_cpython(self) -> bool:
        """One that the table knows."""
        distribution = self.places.facts.distribution
        tags = distribution.tags if distribution else frozenset()
        return any(takes(python, tags) for python in system_symbols().pythons)

    @cached_property
    def _pythons(self) -> set[str]:
        """Those of a wheel for single versions. The stable ABI is python-abi's to judge."""
        distribution = self.places.facts.distribution
        tags = [tag for tag in distribution.tags if tag.abi[:3] == "cp3"] if distribution else []
        return {python for python in system_symbols().pythons if tags and takes(python, tags)}


def first_name(symbol: str) -> str:
    """A C symbol's prefix, or a C++ one's outermost namespace or name. Empty for `std`."""
    if not symbol.startswith("_Z"):
        return symbol.partition("_")[0]
    found = _FIRST_NAME.match(symbol)
    return symbol[found.end() :][: int(found[1])] if found else ""


def is_of_cxx_runtime(symbol: str) -> bool:
    if not symbol.startswith("_Z"):
        return _OF_CXX_RUNTIME.fullmatch(symbol) is not None
    return first_name(symbol) in ("", "__gnu_cxx", "__cxxabiv1")


def is_of_cuda(symbol: str) -> bool:
    return _OF_CUDA.fullmatch(symbol) is not None


def is_driver_function(symbol: str) -> bool:
    return _DRIVER_FUNCTION.fullmatch(symbol) is not None


def is_device_link(symbol: str) -> bool:
    return symbol.startswith("__cudaRegisterLinkedBinary")


def is_of_torch(symbol: str) -> bool:
    return _OF_TORCH.fullmatch(first_name(symbol)) is not None


def is_exported_by_torch(symbol: str) -> bool:
    return bool(_WITH_TORCH.fullmatch(first_name(symbol)) or _FORTRAN.fullmatch(symbol))
