"""Know a library again after it has been stripped, renamed or given another RPATH."""

import hashlib
import struct
from collections.abc import Iterator
from typing import IO

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ10xHH")  # the section table's offset, entry size and count
_SECTION = struct.Struct("<4xIQ8xQQ")  # type, flags, offset and size
_HOLDS_BYTES, _EXECUTABLE = 1, 4
_DOS_HEADER = struct.Struct("<60xI")  # the offset of the next header
_PE_HEADER = struct.Struct("<6xH12xH2x")  # the count of sections, and the size of what follows
_PE_SECTION = struct.Struct("<16xII12xI")  # size, offset and flags
_PE_EXECUTABLE = 0x20000000


def code_fingerprint(file: IO[bytes]) -> str:
    """A hash of its machine code. It is empty for any other kind of file."""
    header = file.read(_DOS_HEADER.size)
    is_elf, is_pe = header.startswith(_ELF_64_LITTLE_ENDIAN), header.startswith(b"MZ")
    if len(header) < _DOS_HEADER.size or not (is_elf or is_pe):
        return ""
    code = hashlib.sha256()
    for offset, size in list((_code_of_elf if is_elf else _code_of_pe)(file, header)):
        file.seek(offset)
        code.update(file.read(size))
    return code.hexdigest()


def _code_of_elf(file: IO[bytes], header: bytes) -> Iterator[tuple[int, int]]:
    start, entry_size, count = _HEADER.unpack_from(header)
    file.seek(start)
    table = file.read(entry_size * count)
    for number in range(count):
        kind, flags, offset, size = _SECTION.unpack_from(table, number * entry_size)
        if kind == _HOLDS_BYTES and flags & _EXECUTABLE:
            yield offset, size


def _code_of_pe(file: IO[bytes], header: bytes) -> Iterator[tuple[int, int]]:
    file.seek(*_DOS_HEADER.unpack_from(header))
    count, optional = _PE_HEADER.unpack(file.read(_PE_HEADER.size))
    table = file.read(optional + count * _PE_SECTION.size)[optional:]
    for size, offset, flags in _PE_SECTION.iter_unpack(table):
        if flags & _PE_EXECUTABLE:
            yield offset, size
