"""What a library asks of torch and of CPython, by torch-abi-audit's and abi3audit's tables."""

import re
from dataclasses import dataclass

from packaging.version import Version

from wheelmill._wheel.facts import Facts, Library

_MENTIONS_TORCH = re.compile(r"^(?:aoti_)?torch_|^_Z.*(?:2at|3c10|5torch)")
_IS_TORCHS = re.compile(r"(?:aoti_)?torch_|_Z(?:T[IVS])?NK?(?:2at|3c10|5torch|6caffe2)")
_UNSTABLE_ON_WINDOWS = re.compile(r"^\?.*@(?:at|c10|torch)@@")
_OLD_STRING = re.compile(r"std::(?:basic_)?string\b")


@dataclass(frozen=True)
class TorchUse:
    unstable: tuple[str, ...] = ()  # demangled, shortest first
    stable_since: Version | None = None
    newest_stable: tuple[str, ...] = ()  # the symbols that set `stable_since`
    unknown_stable: tuple[str, ...] = ()  # newer than the tables
    cxx11_abi: bool | None = None  # None where no torch symbol tells


def torch_use(facts: Facts, library: Library) -> TorchUse:
    names = sorted(library.imports - facts.exports)
    on_windows = [name for name in names if _UNSTABLE_ON_WINDOWS.match(name)]
    candidates = [name for name in names if _MENTIONS_TORCH.match(name)]
    if not on_windows and not candidates:
        return TorchUse()
    from torch_abi_audit.torch_abi import classify_symbols

    verdict = classify_symbols([demangle(name) for name in candidates])
    since = None
    if verdict.min_torch_version and verdict.stable_shim_count:
        since = Version(verdict.min_torch_version.rpartition(".")[0])
    stable = (name for name in candidates if not name.startswith("_Z"))
    known = tuple(name for name in stable if name not in verdict.unknown_shim_symbols)
    return TorchUse(
        unstable=tuple(sorted([*verdict.unstable_symbols, *on_windows], key=len)),
        stable_since=since if known else None,
        newest_stable=verdict.version_defining_symbols or known,
        unknown_stable=verdict.unknown_shim_symbols,
        cxx11_abi=cxx11_abi_of(verdict.unstable_symbols),
    )


def is_torchs_symbol(name: str) -> bool:
    """One of its own namespaces, and not another library's function that takes a tensor."""
    return _IS_TORCHS.match(name) is not None


def cxx11_abi_of(demangled: tuple[str, ...]) -> bool | None:
    if any("cxx11" in name for name in demangled):
        return True
    return False if any(map(_OLD_STRING.search, demangled)) else None


def demangle(name: str) -> str:
    from torch_abi_audit.demangle import demangle_symbol

    return demangle_symbol(name)


def short_name(demangled: str) -> str:
    """`ns::kernel` for `void ns::kernel<int>(float*)`."""
    text = demangled.replace("(anonymous namespace)::", "")
    words = re.split(r"(?<!operator)[<(]", text, maxsplit=1)[0].split()
    return (words[-1] if words else text)[:80]


def python_imports(facts: Facts, library: Library) -> dict[str, Version | None]:
    """Each CPython symbol, with the version that made it stable, or None if none has."""
    names = sorted(n for n in library.imports - facts.exports if n.startswith(("Py", "_Py")))
    if not names:
        return {}
    import abi3info

    rows = [*abi3info.FUNCTIONS.items(), *abi3info.DATAS.items()]
    added = {symbol.name: f"{row.added.major}.{row.added.minor}" for symbol, row in rows}
    return {name: Version(added[name]) if name in added else None for name in names}
