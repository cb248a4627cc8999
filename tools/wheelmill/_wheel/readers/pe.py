"""What the Windows loader would see in a DLL or program, and its fatbins."""

import mmap
import struct
from typing import IO

import pefile

from wheelmill._wheel.facts import Library
from wheelmill._wheel.readers.bounded import CorruptError, printable
from wheelmill._wheel.readers.fatbin import read_fatbins

_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64", 0x14C: "i686"}
_FATBIN_SECTION = b".nv_fatb"  # a section's name has eight bytes
_TABLES = [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{name}"] for name in ("IMPORT", "EXPORT")]


def read_pe(path: str, file: IO[bytes]) -> Library:
    # Mapped, so that only the pages that pefile touches take memory.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        size = len(data)
        try:
            pe = pefile.PE(data=data, fast_load=True)
            pe.parse_data_directories(directories=_TABLES)
        except (pefile.PEFormatError, struct.error, LookupError, ValueError, TypeError) as error:
            raise CorruptError(f"its PE tables are damaged: {printable(str(error))}") from None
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
        fatbins=tuple(
            fatbin
            for section in pe.sections
            if section.Name == _FATBIN_SECTION
            for fatbin in read_fatbins(
                file, section.PointerToRawData, min(section.Misc_VirtualSize, section.SizeOfRawData)
            )
        ),
        needed=tuple(printable(dll.dll).lower() for dll in dlls),
        imports=frozenset(printable(row.name) for dll in dlls for row in dll.imports if row.name),
        exports=frozenset(printable(row.name) for row in exports if row.name),
    )
