"""What x86-64 code asks of the CPU."""

import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

# From the x86-64 psABI. A property is its type, its size and a word of flags, padded to 8 bytes.
_PROPERTY = struct.Struct("<II")
_NOTE_HEADER_SIZE = 16
_ISA_NEEDED, _ISA_USED, _FEATURES_USED = 0xC0008002, 0xC0010002, 0xC0010001
_LEVEL_3, _LEVEL_4, _ZMM_REGISTERS = 1 << 2, 1 << 3, 1 << 5
# Plain code often clears xmm0, with pxor or xorps. Under -mavx, compilers use other encodings.
_CLEARS, _CLEARS_WITH_AVX = (
    (b"\x66\x0f\xef\xc0", b"\x0f\x57\xc0"),
    (b"\xc5\xf9\xef\xc0", b"\xc5\xf8\x57\xc0"),
)
_VZEROUPPER, _CPUID = b"\xc5\xf8\x77", b"\x0f\xa2"
# Moves of vectors in the encoding that AVX-512 brought.
_WIDE_MOVE = re.compile(
    rb"\x62[\xf1\xe1][\x7c-\x7f\xfd-\xff][\x08\x28\x48][\x10\x11\x28\x29\x6f\x7f]"
)
_ENOUGH, _TIMES_AS_MANY = 4, 9


class Vectors(NamedTuple):
    is_avx_throughout: bool
    uses_avx512: bool


class Notes(NamedTuple):
    needed_level: int = 1  # that the loader will demand, as in x86-64-v3
    uses_avx2: bool = False
    uses_avx512: bool = False


def read_notes(note: bytes) -> Notes:
    flags, offset = {}, _NOTE_HEADER_SIZE
    while offset + _PROPERTY.size <= len(note):
        kind, size = _PROPERTY.unpack_from(note, offset)
        offset += _PROPERTY.size
        flags[kind] = int.from_bytes(note[offset : offset + 4], "little")
        offset += size + -size % 8
    used = flags.get(_ISA_USED, 0)
    is_wide = used & _LEVEL_4 or flags.get(_FEATURES_USED, 0) & _ZMM_REGISTERS
    needed = max(flags.get(_ISA_NEEDED, 0).bit_length(), 1)
    return Notes(needed, bool(used & _LEVEL_3), bool(is_wide))


def read_vectors(code: Iterable[bytes], notes: Notes) -> Vectors:
    """Code that chooses by the CPU asks what it has, and has many plain functions besides."""
    plain = with_avx = endings = questions = wide = 0
    for chunk in code:
        plain += sum(map(chunk.count, _CLEARS))
        with_avx += sum(map(chunk.count, _CLEARS_WITH_AVX))
        endings += chunk.count(_VZEROUPPER)
        questions += chunk.count(_CPUID)
        wide += len(_WIDE_MOVE.findall(chunk))
    unasked = 0 if questions else endings
    is_seen = notes.uses_avx2 or with_avx >= _ENOUGH or unasked > 0
    is_throughout = is_seen and with_avx + unasked >= _TIMES_AS_MANY * plain
    return Vectors(is_throughout, notes.uses_avx512 or (is_throughout and wide >= _ENOUGH))
