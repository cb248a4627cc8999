"""What x86-64 code asks of the CPU."""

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
_ENOUGH_CLEARS, _TIMES_AS_MANY = 4, 9


class Notes(NamedTuple):
    needed_level: int  # that the loader will demand, as in x86-64-v3
    uses_avx2: bool
    uses_avx512: bool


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


def is_avx_throughout(code: Iterable[bytes], is_noted: bool = False) -> bool:
    """Code that chooses by the CPU has many plain functions beside its AVX ones."""
    plain = with_avx = 0
    has_avx = asks_cpu = False
    for chunk in code:
        plain += sum(map(chunk.count, _CLEARS))
        with_avx += sum(map(chunk.count, _CLEARS_WITH_AVX))
        has_avx, asks_cpu = has_avx or _VZEROUPPER in chunk, asks_cpu or _CPUID in chunk
    is_seen = is_noted or with_avx >= _ENOUGH_CLEARS or (has_avx and not asks_cpu)
    return is_seen and with_avx >= _TIMES_AS_MANY * plain
