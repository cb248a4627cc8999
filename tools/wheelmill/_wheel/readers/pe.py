"""What the Windows loader would see in a DLL or program, and its fatbins."""

import mmap
import struct
from typing import IO

import pefile

from wheelmill._wheel.facts import LOADED_CODE, RELOCATABLE_CODE, Library
from wheelmill._wheel.readers.fatbin import Span, read_linked_fatbins
from wheelmill._wheel.readers.hip import amd_gpus
from wheelmill._wheel.readers.members import CorruptError, printable, samples_of, size_of
from wheelmill._wheel.readers.x86 import Notes, read_vectors

_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64", 0x14C: "i686"}
_NAME_SIZE = 8  # a section's name is cut to that
_MOST_EXPORTS = 1 << 16  # the format's limit; pefile's own is lower
_TABLES = [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{name}"] for name in ("IMPORT", "EXPORT")]
_SIGNATURE = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_SECURITY"]


def read_pe(path: str, file: IO[bytes]) -> Library:
    pe, size = _parsed(file), size_of(file)
    ends = [s.PointerToRawData + s.SizeOfRawData for s in pe.sections if s.SizeOfRawData]
    if len(pe.sections) != pe.FILE_HEADER.NumberOfSections or max(ends, default=0) > size:
        raise CorruptError("it is cut short: a section lies past the end")
    dlls = getattr(pe, "DIRECTORY_ENTRY_IMPORT", [])
    machine = _MACHINES.get(pe.FILE_HEADER.Machine, f"machine {pe.FILE_HEADER.Machine:#x}")
    sources = {
        printable(row.name): printable(dll.dll).lower()
        for dll in dlls
        for row in dll.imports
        if row.name and not row.import_by_ordinal
    }
    code = (piece for span in _spans(pe, ".text") for piece in samples_of(file, *span))
    vectors = read_vectors(code if machine == "x86_64" else (), Notes())
    return Library(
        path=path,
        format="pe",
        role="shared" if pe.FILE_HEADER.IMAGE_FILE_DLL else "executable",
        machine=machine,
        size=size,
        fatbins=read_linked_fatbins(file, _spans(pe, LOADED_CODE), _spans(pe, RELOCATABLE_CODE)),
        amd_gpus=amd_gpus(file, _spans(pe, ".hip_fatbin")),
        needed=tuple(printable(dll.dll).lower() for dll in dlls),
        uses_avx512=vectors.uses_avx512,
        is_avx_throughout=vectors.is_avx_throughout,
        imports=frozenset(sources),
        exports=_exports(pe),
        import_sources=sources,
    )


def exported_names(file: IO[bytes]) -> frozenset[str]:
    return _exports(_parsed(file))


def _exports(pe: pefile.PE) -> frozenset[str]:
    rows = pe.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(pe, "DIRECTORY_ENTRY_EXPORT") else []
    return frozenset(printable(row.name) for row in rows if row.name)


def fatbin_spans(file: IO[bytes], *names: str) -> list[Span]:
    """Of the sections with those names."""
    return _spans(_parsed(file), *names)


def constants_of(data: bytes) -> bytes:
    spans = _spans(pefile.PE(data=data, fast_load=True), ".rdata")
    return b"".join(data[start : start + size] for start, size in spans)


def is_signed(file: IO[bytes]) -> bool:
    signature = _parsed(file).OPTIONAL_HEADER.DATA_DIRECTORY[_SIGNATURE:][:1]
    return any(0 < table.Size <= size_of(file) - table.VirtualAddress for table in signature)


def _parsed(file: IO[bytes]) -> pefile.PE:
    file.flush()
    # Mapped, so that only the pages that pefile touches take memory.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            pe = pefile.PE(data=data, fast_load=True, max_symbol_exports=_MOST_EXPORTS)
            pe.parse_data_directories(directories=_TABLES)
        except (pefile.PEFormatError, struct.error, LookupError, ValueError, TypeError) as error:
            raise CorruptError(f"its PE tables are damaged: {printable(str(error))}") from None
    return pe


def _spans(pe: pefile.PE, *names: str) -> list[Span]:
    wanted = [name[:_NAME_SIZE].encode() for name in names]
    return [
        (section.PointerToRawData, min(section.Misc_VirtualSize, section.SizeOfRawData))
        for section in pe.sections
        if section.Name.rstrip(b"\0") in wanted
    ]
