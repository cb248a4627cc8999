"""What the Windows loader would see in a DLL or program, and its fatbins."""

import mmap
import struct
from typing import IO

import pefile

from wheelmill._wheel.facts import Library
from wheelmill._wheel.readers.fatbin import read_fatbins
from wheelmill._wheel.readers.members import CorruptError, printable, size_of

_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64", 0x14C: "i686"}
_FATBIN_SECTION = b".nv_fatb"  # a section's name has eight bytes
_TABLES = [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{name}"] for name in ("IMPORT", "EXPORT")]
_SIGNATURE = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_SECURITY"]


def read_pe(path: str, file: IO[bytes]) -> Library:
    pe, size = _parsed(file), size_of(file)
    ends = [s.PointerToRawData + s.SizeOfRawData for s in pe.sections if s.SizeOfRawData]
    if len(pe.sections) != pe.FILE_HEADER.NumberOfSections or max(ends, default=0) > size:
        raise CorruptError("it is cut short: a section lies past the end")
    dlls = getattr(pe, "DIRECTORY_ENTRY_IMPORT", [])
    exports = pe.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(pe, "DIRECTORY_ENTRY_EXPORT") else []
    return Library(
        path=path,
        format="pe",
        role="shared" if pe.FILE_HEADER.IMAGE_FILE_DLL else "executable",
        machine=_MACHINES.get(pe.FILE_HEADER.Machine, f"machine {pe.FILE_HEADER.Machine:#x}"),
        size=size,
        fatbins=tuple(fatbin for span in _spans(pe) for fatbin in read_fatbins(file, *span)),
        needed=tuple(printable(dll.dll).lower() for dll in dlls),
        imports=frozenset(printable(row.name) for dll in dlls for row in dll.imports if row.name),
        exports=frozenset(printable(row.name) for row in exports if row.name),
    )


def fatbin_spans(file: IO[bytes]) -> list[tuple[int, int]]:
    """The offset and size of each section of fatbins."""
    return _spans(_parsed(file))


def is_signed(file: IO[bytes]) -> bool:
    signature = _parsed(file).OPTIONAL_HEADER.DATA_DIRECTORY[_SIGNATURE:][:1]
    return any(0 < table.Size <= size_of(file) - table.VirtualAddress for table in signature)


def _parsed(file: IO[bytes]) -> pefile.PE:
    file.flush()
    # Mapped, so that only the pages that pefile touches take memory.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            pe = pefile.PE(data=data, fast_load=True)
            pe.parse_data_directories(directories=_TABLES)
        except (pefile.PEFormatError, struct.error, LookupError, ValueError, TypeError) as error:
            raise CorruptError(f"its PE tables are damaged: {printable(str(error))}") from None
    return pe


def _spans(pe: pefile.PE) -> list[tuple[int, int]]:
    return [
        (section.PointerToRawData, min(section.Misc_VirtualSize, section.SizeOfRawData))
        for section in pe.sections
        if section.Name == _FATBIN_SECTION
    ]
