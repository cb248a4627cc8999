"""What the dynamic loader would see in an ELF file, and its fatbins."""

import re
import struct
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from itertools import islice, repeat
from typing import IO, Any, Literal

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection

from wheelmill._wheel.facts import LOADED_CODE, RELOCATABLE_CODE, Library, Unread
from wheelmill._wheel.readers import x86
from wheelmill._wheel.readers.fatbin import Span, read_linked_fatbins
from wheelmill._wheel.readers.hip import amd_gpus
from wheelmill._wheel.readers.members import (
    CorruptError,
    printable,
    read_exactly,
    samples_of,
    size_of,
    string_at,
)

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
_DEVICE_MACHINES = {"EM_AMDGPU": "code for an AMD GPU", "EM_BPF": "a BPF program"}
_SYMBOL_LAYOUTS = {64: "IBxH16x", 32: "I8xBxH"}  # name, binding and type, section
_LOCAL, _GLOBAL = 0, 1
_VERSION_INDEX, _BASE_VERSION = 0x7FFF, 1
_EXECUTABLE_SEGMENT = 1
_MAX_TABLE_ROWS = 4096  # of dynamic tags and versions, whose counts a damaged file can inflate
# pyelftools lets these out on damaged input, besides its own.
_PARSE_ERRORS = (
    *(ELFError, ConstructError, struct.error, AssertionError, AttributeError, LookupError),
    *(ArithmeticError, ValueError, TypeError, OSError, RecursionError, StopIteration),
)
# The relocations that put thread-local data at a fixed place: TPOFF64, TLS_TPREL and TPREL64.
_STATIC_TLS = {"EM_X86_64": 18, "EM_AARCH64": 1030, "EM_PPC64": 73}
_RELOCATION = struct.Struct("<8xII8x")  # type, symbol

_LIBRARY_NAME = re.compile(rb"lib(?<![\w/ .-]lib)[\w+-]{1,80}\.so[\d.]{0,20}(?=\0)")
# NumPy's import_array() leaves the first. From 2.0 on it also names the second.
_NUMPY_C_API, _NUMPY_2_CORE = b"_ARRAY_API is not PyCapsule", b"numpy._core._multiarray_umath"
_CHUNK, _OVERLAP = 1 << 20, 128
_MOST_SEARCHED = 64 << 20  # beyond that, read-only data is tables and device code


def read_elf(path: str, file: IO[bytes], *, tables_only: bool = False) -> Library | Unread:
    try:
        return _read(path, file, tables_only)
    except _PARSE_ERRORS as error:
        cause = printable(str(error))
        raise CorruptError(f"its ELF tables are damaged: {cause}") from None


def fatbin_spans(file: IO[bytes], *names: str) -> list[Span]:
    """Of the sections with those names. Damage is left for `read_elf` to name."""
    try:
        return _spans(ELFFile(file).iter_sections("SHT_PROGBITS"), *names)
    except _PARSE_ERRORS:
        return []


def glance_at(file: IO[bytes]) -> tuple[bool, list[str]]:
    """Whether it has device code, and what it needs. Damage is left for `read_elf` to name."""
    try:
        sections: list[Any] = list(ELFFile(file).iter_sections())
        dynamic = (section for section in sections if section["sh_type"] == "SHT_DYNAMIC")
        tags = (tag for section in dynamic for tag in section.iter_tags("DT_NEEDED"))
        has_code = bool(_spans(sections, LOADED_CODE, RELOCATABLE_CODE))
        return has_code, [tag.needed for tag in islice(tags, _MAX_TABLE_ROWS)]
    except _PARSE_ERRORS:
        return False, []


def _spans(sections: Iterable[Any], *names: str) -> list[Span]:
    return [(s["sh_offset"], s["sh_size"]) for s in sections if s.name in names]


def _read(path: str, file: IO[bytes], tables_only: bool) -> Library | Unread:
    elf = ELFFile(file)
    size, machine = size_of(file), str(elf["e_machine"])
    if machine in _DEVICE_MACHINES:
        return Unread(path, _DEVICE_MACHINES[machine])
    if not elf["e_shoff"]:
        return Unread(path, "an ELF file with no section table", is_library=True)
    if elf["e_shoff"] + elf.num_sections() * elf["e_shentsize"] > size:
        raise CorruptError("it is cut short: its section table lies past the end")
    segments, all_segments = {}, list(elf.iter_segments())
    for segment in all_segments:
        if segment["p_filesz"] and segment["p_offset"] + segment["p_filesz"] > size:
            raise CorruptError("it is cut short: a segment lies past the end")
        segments[segment["p_type"]] = segment
    sections = [section for section in elf.iter_sections() if section["sh_type"] != "SHT_NOBITS"]
    by_type: dict[object, Any] = {section["sh_type"]: section for section in sections}

    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    if dynamic := by_type.get("SHT_DYNAMIC"):
        for tag in islice(dynamic.iter_tags(), _MAX_TABLE_ROWS):
            if (key := str(tag["d_tag"]).removeprefix("DT_").lower()) in tags:
                tags[key].append(printable(getattr(tag, key)))
    needs = list(_needed_versions(by_type.get("SHT_GNU_verneed")))
    defined = dict(_defined_versions(by_type.get("SHT_GNU_verdef")))
    version_of, exported = _symbols(elf, file, by_type)
    asked = {index: (library, version) for index, library, version in needs}
    versioned = {name: asked[index] for name, index in version_of.items() if index in asked}
    contents = [] if tables_only else sections
    of_x86 = contents if machine == "EM_X86_64" else []
    notes = x86.read_notes(b"".join(_chunks(file, of_x86, ".note.gnu.property")))
    code = (piece for span in _spans(of_x86, ".text") for piece in samples_of(file, *span))
    vectors = x86.read_vectors(code, notes)
    opened_names, numpy_major = _telling_strings(file, contents, version_of.keys())
    loaded = [segment for segment in all_segments if segment["p_type"] == "PT_LOAD"]
    tls = segments["PT_TLS"]["p_memsz"] if "PT_TLS" in segments else 0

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
        fatbins=read_linked_fatbins(
            file, _spans(contents, LOADED_CODE), _spans(contents, RELOCATABLE_CODE)
        ),
        amd_gpus=amd_gpus(file, _spans(contents, ".hip_fatbin")),
        soname=next(iter(tags["soname"]), None),
        needed=tuple(tags["needed"]),
        # The loader ignores an RPATH beside a RUNPATH.
        rpaths=tuple(
            folder
            for text in tags["runpath"] or tags["rpath"]
            if text
            for folder in text.split(":")
        ),
        has_runpath=bool(tags["runpath"]),
        stack=stack,
        largest_page=min(map(_largest_page, loaded), default=None),
        is_off_alignment=any(_largest_page(segment) < segment["p_align"] for segment in loaded),
        static_tls=tls if tls and _has_static_tls(file, machine, sections, exported) else 0,
        needed_x86_level=notes.needed_level,
        uses_avx512=vectors.uses_avx512,
        is_avx_throughout=vectors.is_avx_throughout,
        symbol_versions=tuple(sorted({(library, version) for _, library, version in needs})),
        imports=frozenset(version_of),
        exports=frozenset(name for name, _ in exported.values()),
        import_sources={name: library for name, (library, _) in versioned.items()},
        import_versions={name: version for name, (_, version) in versioned.items()},
        versioned_exports=frozenset(
            (name, defined.get(index, "") if index > _BASE_VERSION else "")
            for name, index in (exported.values() if defined else ())
        ),
        defined_versions=frozenset(defined.values()),
        opened_names=opened_names,
        numpy_major=numpy_major,
    )


def _largest_page(segment: Any) -> int:
    """A segment must be aligned to a page, and lie as far into one in the file as in memory."""
    shift: int = segment["p_vaddr"] - segment["p_offset"]
    alignment: int = segment["p_align"]
    return min(alignment, shift & -shift) if shift else alignment


def _is_program(path: str, segments: dict[str, Any], needed: list[str]) -> bool:
    """Position-independent programs have a library's ELF type. Static ones need nothing."""
    return ".so" not in path.rpartition("/")[2] and ("PT_INTERP" in segments or not needed)


def _needed_versions(section: GNUVerNeedSection | None) -> Iterator[tuple[int, str, str]]:
    """The index that symbols refer to, the library, and the version."""
    rows = (
        (row["vna_other"], printable(str(library.name)), printable(row.name))
        for library, versions in islice(section.iter_versions() if section else (), _MAX_TABLE_ROWS)
        for row in versions
    )
    return islice(rows, _MAX_TABLE_ROWS)


def _defined_versions(section: GNUVerDefSection | None) -> Iterator[tuple[int, str]]:
    for row, names in islice(section.iter_versions() if section else (), _MAX_TABLE_ROWS):
        yield row["vd_ndx"], printable(next(names).name)


def _symbols(
    elf: ELFFile, file: IO[bytes], by_type: dict[object, Any]
) -> tuple[dict[str, int], dict[int, tuple[str, int]]]:
    """Imports by name, and exports by their place in the table, each with its version's index.

    Unpacked in one go, as pyelftools is slow on large tables.
    """
    if (table := by_type.get("SHT_DYNSYM")) is None:
        return {}, {}

    def content(section: Any, what: str) -> bytes:
        return read_exactly(file, section["sh_offset"], section["sh_size"], what)

    order = "<" if elf.little_endian else ">"
    names = content(table.stringtable, "the symbol names")
    rows = struct.iter_unpack(order + _SYMBOL_LAYOUTS[elf.elfclass], content(table, "a table"))
    versions = content(found, "a table") if (found := by_type.get("SHT_GNU_versym")) else None
    indexes = struct.iter_unpack(f"{order}H", versions) if versions else repeat((0,))
    imports, exports = {}, {}
    for number, ((name, info, section), (index,)) in enumerate(zip(rows, indexes, strict=False)):
        binding = info >> 4
        if section and binding != _LOCAL:
            exports[number] = string_at(names, name), index & _VERSION_INDEX
        elif not section and binding == _GLOBAL:
            imports[string_at(names, name)] = index & _VERSION_INDEX
    return imports, exports


def _has_static_tls(
    file: IO[bytes], machine: str, sections: Sequence[Any], exported: Container[int]
) -> bool:
    """Not every linker sets the flag for it. Symbol 0 stands for the file's own hidden data."""
    for offset, size in _spans(sections, ".rela.dyn") if machine in _STATIC_TLS else ():
        rows = _RELOCATION.iter_unpack(read_exactly(file, offset, size, "a table"))
        symbols = (symbol for kind, symbol in rows if kind == _STATIC_TLS[machine])
        if any(not symbol or symbol in exported for symbol in symbols):
            return True
    return False


def _telling_strings(
    file: IO[bytes], sections: Sequence[Any], imports: Set[str]
) -> tuple[frozenset[str], int | None]:
    """The libraries that it may open by name, and the NumPy that it was compiled against."""
    opens, may_use_numpy = "dlopen" in imports, "PyImport_ImportModule" in imports
    names: set[bytes] = set()
    marks: set[bytes] = set()
    for chunk in _chunks(file, sections if opens or may_use_numpy else (), ".rodata"):
        if opens:
            names.update(_LIBRARY_NAME.findall(chunk))
        if may_use_numpy:
            marks.update(mark for mark in (_NUMPY_C_API, _NUMPY_2_CORE) if mark in chunk)
    numpy_major = None
    if _NUMPY_C_API in marks:
        numpy_major = 2 if _NUMPY_2_CORE in marks else 1
    return frozenset(name.decode() for name in names), numpy_major


def _chunks(file: IO[bytes], sections: Sequence[Any], name: str) -> Iterator[bytes]:
    for section in sections:
        size = min(section["sh_size"], _MOST_SEARCHED) if section.name == name else 0
        for start in range(0, size, _CHUNK):
            length = min(_CHUNK + _OVERLAP, size - start)
            yield read_exactly(file, section["sh_offset"] + start, length, name)
