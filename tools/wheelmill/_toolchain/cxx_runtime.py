"""A libstdc++ to link against that leaves a process with one C++ runtime, within a manylinux tag.

The compiler's library is newer than the tag allows. So all that the tag has is taken from the
system's libstdc++.so.6, through a stub, and only what came later is linked in from the archive.
"""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from wheelmill._base.cache import Cache
from wheelmill._base.files import code_digest, digest
from wheelmill._base.process import run
from wheelmill._loader.policy import Policy, policy_for
from wheelmill._toolchain.toolchain import Toolchain

_SONAME = "libstdc++.so.6"
_SHARED_STATE = Path(__file__).with_name("shared_state.cpp")
# shared_state.cpp defines these, and calls the archive's own by another name where it must.
_REPLACED = {
    "_ZNKSt13random_device13_M_getentropyEv": "wheelmill_own_entropy",
    "_ZSt21ios_base_library_initv": "wheelmill_own_library_init",
    "_ZNSt3pmr19new_delete_resourceEv": "wheelmill_own_new_delete",
    "_ZNSt3pmr20null_memory_resourceEv": "wheelmill_own_null_memory",
    "_ZNSt3pmr20get_default_resourceEv": "wheelmill_own_get_default",
    "_ZNSt3pmr20set_default_resourceEPNS_15memory_resourceE": "wheelmill_own_set_default",
}
_SECTION_FOR = {"STT_FUNC": ".text", "STT_OBJECT": ".data", "STT_TLS": '.section .tbss,"awT"'}
_TYPE_FOR = {"STT_FUNC": "function", "STT_OBJECT": "object", "STT_TLS": "tls_object"}
_DYNAMIC_SECTIONS = ("DYNSYM", "GNU_versym", "GNU_verdef")
_SYMBOL = struct.Struct("<IBBHQQ")  # name, binding and type, visibility, section, value, size
_GLOBAL, _HIDDEN = 1, 2
_OLD_VERSION = 0x8000  # marks a version that new programs are not linked to
_ARCHIVE_MAGIC, _MEMBER_HEADER = 8, 60


@dataclass(frozen=True)
class _Export:
    name: str
    version: str
    kind: str
    size: int


def cxx_runtime(toolchain: Toolchain, glibc: str, cache: Cache) -> Path:
    """A folder whose libstdc++.so is that runtime. It goes first on the linker's path."""
    policy = policy_for(toolchain.target.wheel_tag(glibc))
    assert policy

    def fill(folder: Path) -> None:
        def tool(name: str, *arguments: str | Path) -> str:
            command, env = [toolchain.tool(name), *arguments], {"PATH": str(toolchain.cc.parent)}
            return run(command, what="Preparing the C++ runtime", env=env, cwd=folder).strip()

        exports = list(_allowed(Path(tool("g++", f"-print-file-name={_SONAME}")), policy))
        (folder / "stub.s").write_text("".join(map(_definition, exports)), encoding="utf-8")
        (folder / "versions").write_text(_version_script(exports), encoding="utf-8")
        tool("as", "stub.s", "-o", "stub.o")
        tool(
            "ld",
            "-shared",
            "-soname",
            _SONAME,
            "--version-script=versions",
            "stub.o",
            "-o",
            "stub.so",
        )

        renames = (f"--redefine-sym={old}={new}" for old, new in _REPLACED.items())
        tool(
            "objcopy",
            "--strip-debug",
            *renames,
            tool("g++", "-print-file-name=libstdc++.a"),
            "later.a",
        )
        later = folder / "later.a"
        later.write_bytes(_without(later.read_bytes(), {export.name for export in exports}))
        for part in ("STREAMS", "RESOURCES", "ENTROPY"):
            flags = ("-std=c++17", "-O2", "-fPIC", "-w", f"-D{part}")
            tool("g++", *flags, "-c", _SHARED_STATE, "-o", f"{part}.o")
            tool("ar", "rs", later, f"{part}.o")
        script = f'INPUT("{folder}/stub.so" "{later}" AS_NEEDED(-ldl))\n'
        (folder / "libstdc++.so").write_text(script, encoding="utf-8")

    key = digest(toolchain.prefix.name, policy.tag, policy.versions, code_digest("_toolchain"))
    return cache.entry("toolchains", f"cxx-runtime-{key}", fill)


def _allowed(library: Path, policy: Policy) -> Iterator[_Export]:
    elf = ELFFile(io.BytesIO(library.read_bytes()))
    symbols, numbers, versions = (_section(elf, f"SHT_{kind}") for kind in _DYNAMIC_SECTIONS)
    names = {entry["vd_ndx"]: next(aux).name for entry, aux in versions.iter_versions()}
    indexes = struct.iter_unpack("<H", numbers.data())
    for symbol, (index,) in zip(symbols.iter_symbols(), indexes, strict=True):
        is_defined = symbol.name and symbol["st_shndx"] not in ("SHN_UNDEF", "SHN_ABS")
        if is_defined and not index & _OLD_VERSION and policy.allows(names[index]):
            yield _Export(symbol.name, names[index], symbol["st_info"]["type"], symbol["st_size"])


def _definition(export: _Export) -> str:
    """A program copies an object into its own memory, so the size must be the real one."""
    name, size = export.name, 4 if export.kind == "STT_FUNC" else export.size
    return (
        f"{_SECTION_FOR[export.kind]}\n.balign 16\n.globl {name}\n"
        f".type {name}, %{_TYPE_FOR[export.kind]}\n.size {name}, {size}\n{name}: .zero {size}\n"
    )


def _version_script(exports: list[_Export]) -> str:
    names = defaultdict(list)
    for export in exports:
        names[export.version].append(export.name)
    return "".join(f"{version} {{ {'; '.join(names[version])}; }};\n" for version in names)


def _without(archive: bytes, shared: Set[str]) -> bytes:
    """Make the archive ask for the `shared` symbols where it defined them, and hide the others.

    A member that is linked for one new function would otherwise bring its own copy of old ones,
    such as the terminate handler.
    """
    edited, start = bytearray(archive), _ARCHIVE_MAGIC
    while start < len(archive):
        size = int(archive[start + 48 : start + 58])
        start += _MEMBER_HEADER
        if archive.startswith(b"\x7fELF", start):
            for offset, name in _symbols_in(archive[start : start + size]):
                label, info, other, section, *place = _SYMBOL.unpack_from(archive, start + offset)
                if not section or not info >> 4:  # undefined, or local
                    continue
                if name in shared:
                    entry = (label, _GLOBAL << 4 | info & 15, 0, 0, 0, 0)
                else:
                    entry = (label, info, other & ~3 | _HIDDEN, section, *place)
                _SYMBOL.pack_into(edited, start + offset, *entry)
        start += size + size % 2
    return bytes(edited)


def _symbols_in(member: bytes) -> Iterator[tuple[int, str]]:
    """Where each entry of its symbol table lies, and its name."""
    if table := _section(ELFFile(io.BytesIO(member)), "SHT_SYMTAB"):
        for number, symbol in enumerate(table.iter_symbols()):
            yield table["sh_offset"] + number * _SYMBOL.size, symbol.name


def _section(elf: ELFFile, kind: str) -> Any:
    return next(elf.iter_sections(kind), None)
