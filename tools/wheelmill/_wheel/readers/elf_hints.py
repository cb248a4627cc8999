"""What an ELF file's notes and strings give away of its needs."""

import re
import struct
from collections.abc import Iterator, Sequence, Set
from typing import IO, Any

from wheelmill._wheel.readers.bounded import read_exactly

# From the x86-64 psABI. A property is its type, its size and a word of flags, padded to 8 bytes.
_PROPERTY = struct.Struct("<II")
_NOTE_HEADER_SIZE = 16
_ISA_NEEDED, _ISA_USED, _FEATURES_USED = 0xC0008002, 0xC0010002, 0xC0010001
_LEVEL_4, _ZMM_REGISTERS = 1 << 3, 1 << 5

_LIBRARY_NAME = re.compile(rb"lib(?<![\w/ .-]lib)[\w+-]{1,80}\.so[\d.]{0,20}(?=\0)")
# NumPy's import_array() leaves the first. From 2.0 on it also names the second.
_NUMPY_C_API, _NUMPY_2_CORE = b"_ARRAY_API is not PyCapsule", b"numpy._core._multiarray_umath"
_CHUNK, _OVERLAP = 1 << 20, 128
_MOST_SEARCHED = 64 << 20  # beyond that, read-only data is tables and device code


def x86_notes(file: IO[bytes], sections: Sequence[Any]) -> tuple[int, bool]:
    """The level that the loader will demand of the CPU, and whether AVX-512 is used at all."""
    flags: dict[int, int] = {}
    for note in _chunks(file, sections, ".note.gnu.property"):
        offset = _NOTE_HEADER_SIZE
        while offset + _PROPERTY.size <= len(note):
            kind, size = _PROPERTY.unpack_from(note, offset)
            offset += _PROPERTY.size
            flags[kind] = int.from_bytes(note[offset : offset + 4], "little")
            offset += size + -size % 8
    is_wide = flags.get(_ISA_USED, 0) & _LEVEL_4 or flags.get(_FEATURES_USED, 0) & _ZMM_REGISTERS
    return max(flags.get(_ISA_NEEDED, 0).bit_length(), 1), bool(is_wide)


def telling_strings(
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
