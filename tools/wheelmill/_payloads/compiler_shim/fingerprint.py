"""Know a library again after it has been stripped, renamed or given another RPATH."""

import hashlib
import struct
from typing import IO

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ10xHH")  # the section table's offset, entry size and count
_SECTION = struct.Struct("<4xIQ8xQQ")  # type, flags, offset and size
_HOLDS_BYTES, _EXECUTABLE = 1, 4


def code_fingerprint(file: IO[bytes]) -> str:
    """A hash of its machine code. It is empty for any other kind of file."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_ELF_64_LITTLE_ENDIAN):
        return ""
    start, entry_size, count = _HEADER.unpack(header)
    file.seek(start)
    table = file.read(entry_size * count)
    sections = (_SECTION.unpack_from(table, n * entry_size) for n in range(count))
    code = hashlib.sha256()
    for kind, flags, offset, size in sections:
        if kind == _HOLDS_BYTES and flags & _EXECUTABLE:
            file.seek(offset)
            code.update(file.read(size))
    return code.hexdigest()
