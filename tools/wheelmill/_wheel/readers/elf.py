"""What the dynamic loader would see in an ELF file, and its fatbins."""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, Literal

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from wheelmill._wheel.facts import Library, Unread
from wheelmill._wheel.readers import bounded
from wheelmill._wheel.readers.fatbin import read_fatbins

_MACHINES = {
    "EM_X86_64": "x86_64",
    "EM_AARCH64": "aarch64",
    "EM_386": "i686",
    "EM_ARM": "armv7l",
    "EM_PPC64": "ppc64le",
    "EM_S390": "s390x",
    "EM_RISCV": "riscv64",
    "EM_LOONGARCH": "loongarch64",
}
_DEVICE_MACHINES = {
    "EM_AMDGPU": "code for an AMD GPU",
    "EM_BPF": "a BPF program",
}
_SYMBOL_LAYOUTS = {64: "IBxH16x", 32: "I8xBxH"}  # name, binding and type, section
_LOCAL, _GLOBAL = 0, 1
_EXECUTABLE_SEGMENT = 1
_MAX_TABLE_ROWS = 4096  # of dynamic tags and versions, whose counts a damaged file can inflate
# pyelftools lets these out on damaged input, besides its own.
_PARSE_ERRORS = (
    *(ELFError, ConstructError, struct.error, AssertionError, AttributeError, LookupError),
    *(ArithmeticError, ValueError, TypeError, OSError, RecursionError, StopIteration),
)


def read_elf(path: str, file: IO[bytes]) -> Library | Unread:
    try:
        return _read(path, file)
    except _PARSE_ERRORS as error:
        cause = bounded.printable(str(error))
        raise bounded.CorruptError(f"its ELF tables are damaged: {cause}") from None


def _read(path: str, file: IO[bytes]) -> Library | Unread:
    elf = ELFFile(file)
    size, machine = bounded.size_of(file), str(elf["e_machine"])
    if machine in _DEVICE_MACHINES:
        return Unread(path, _DEVICE_MACHINES[machine])
    if not elf["e_shoff"]:
        return Unread(path, "an ELF file with no section table", is_library=True)
    if elf["e_shoff"] + elf.num_sections() * elf["e_shentsize"] > size:
        raise bounded.CorruptError("it is cut short: its section table lies past the end")
    segments = {}
    for segment in elf.iter_segments():
        if segment["p_filesz"] and segment["p_offset"] + segment["p_filesz"] > size:
            raise bounded.CorruptError("it is cut short: a segment lies past the end")
        segments[segment["p_type"]] = segment
    sections = [section for section in elf.iter_sections() if section["sh_type"] != "SHT_NOBITS"]
    by_type: dict[object, Any] = {section["sh_type"]: section for section in sections}

    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    if dynamic := by_type.get("SHT_DYNAMIC"):
        for tag in islice(dynamic.iter_tags(), _MAX_TABLE_ROWS):
            if (key := str(tag["d_tag"]).removeprefix("DT_").lower()) in tags:
                tags[key].append(bounded.printable(getattr(tag, key)))
    imports, exports = _symbols(elf, file, by_type.get("SHT_DYNSYM"))

    role: Literal["shared", "executable", "object"] = "shared"
    if elf["e_type"] == "ET_REL" or not segments.get("PT_LOAD"):
        role = "object"
    elif not dynamic or elf["e_type"] == "ET_EXEC" or _is_program(path, segments, tags["needed"]):
        role = "executable"
    stack: Literal["fixed", "executable", "unmarked"] = "unmarked"
    if marker := segments.get("PT_GNU_STACK"):
        stack = "executable" if marker["p_flags"] & _EXECUTABLE_SEGMENT else "fixed"
    return Library(
        path=path,
        format="elf",
        role=role,
        machine=_MACHINES.get(machine, machine).removesuffix("" if elf.little_endian else "le"),
        size=size,
        # Relocatable code (__nv_relfatbin) is input to the device linker, and is never loaded.
        fatbins=tuple(
            fatbin
            for section in sections
            if section.name == ".nv_fatbin"
            for fatbin in read_fatbins(file, section["sh_offset"], section["sh_size"])
        ),
        soname=next(iter(tags["soname"]), None),
        needed=tuple(tags["needed"]),
        rpaths=tuple(
            folder for text in tags["rpath"] + tags["runpath"] if text for folder in text.split(":")
        ),
        stack=stack,
        symbol_versions=tuple(sorted(set(_versions(by_type.get("SHT_GNU_verneed"))))),
        imports=imports,
        exports=exports,
    )


def _is_program(path: str, segments: dict[str, Any], needed: list[str]) -> bool:
    """Position-independent programs have a library's ELF type. Static ones need nothing."""
    return ".so" not in path.rpartition("/")[2] and ("PT_INTERP" in segments or not needed)


def _versions(section: GNUVerNeedSection | None) -> Iterator[tuple[str, str]]:
    rows = (
        (bounded.printable(str(library.name)), bounded.printable(version.name))
        for library, versions in islice(section.iter_versions() if section else (), _MAX_TABLE_ROWS)
        for version in versions
    )
    return islice(rows, _MAX_TABLE_ROWS)


def _symbols(elf: ELFFile, file: IO[bytes], table: Any) -> tuple[frozenset[str], frozenset[str]]:
    """Imports and exports. Unpacked in one go, as pyelftools is slow on large tables."""
    if table is None:
        return frozenset(), frozenset()
    strings = table.stringtable
    names = bounded.read_exactly(file, strings["sh_offset"], strings["sh_size"], "the symbol names")
    rows = bounded.read_exactly(file, table["sh_offset"], table["sh_size"], "the symbol table")
    layout = ("<" if elf.little_endian else ">") + _SYMBOL_LAYOUTS[elf.elfclass]
    imports, exports = set(), set()
    for name, info, section in struct.iter_unpack(layout, rows):
        binding = info >> 4
        if section and binding != _LOCAL:
            exports.add(bounded.string_at(names, name))
        elif not section and binding == _GLOBAL:
            imports.add(bounded.string_at(names, name))
    return frozenset(imports), frozenset(exports)
