"""The AMD GPUs that a library's HIP code is for, from the headers of clang's offload bundles.

The format is in clang's manual, under "Clang Offload Bundler".
"""

import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

import zstandard

from wheelmill._wheel.readers.fatbin import Span
from wheelmill._wheel.readers.members import CorruptError, read_exactly

_PLAIN, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_COUNT, _ENTRY = struct.Struct("<Q"), struct.Struct("<QQQ")  # offset, size, length of its name
# By version: the method, and the size of it all, which the first did not state.
_COMPRESSED_HEADERS = {
    1: struct.Struct("<6xH12x"),
    2: struct.Struct("<6xHI12x"),
    3: struct.Struct("<6xHQ16x"),
}
_ZLIB = 0
_ALIGNMENT = 4096
_LONGEST_HEADER, _ENOUGH_TO_UNPACK_IT = 16 << 10, 256 << 10
_GPU = re.compile(rb"-(gfx[\w-]+|amdgcnspirv)(?::|$)")


def amd_gpus(file: IO[bytes], spans: Sequence[Span]) -> tuple[str, ...]:
    try:
        return tuple(sorted({gpu for span in spans for gpu in _gpus_in(file, *span)}))
    except (struct.error, KeyError, zlib.error, zstandard.ZstdError):
        raise CorruptError("the header of its HIP code is damaged, or of a later kind") from None


def _gpus_in(file: IO[bytes], offset: int, size: int) -> Iterator[str]:
    end = offset + size
    while offset < end:
        head, length = read_exactly(file, offset, min(_ALIGNMENT, end - offset), "HIP code"), 1
        if head.startswith((_PLAIN, _COMPRESSED)):
            head = read_exactly(file, offset, min(_ENOUGH_TO_UNPACK_IT, end - offset), "HIP code")
            is_plain = head.startswith(_PLAIN)
            head, length = (head, 1) if is_plain else _unpacked(head)
            for name, entry_end in _entries(head):
                length = max(length, entry_end * is_plain)
                yield from (gpu.decode() for gpu in _GPU.findall(name))
        offset += length + -length % _ALIGNMENT


def _unpacked(head: bytes) -> tuple[bytes, int]:
    header = _COMPRESSED_HEADERS[int.from_bytes(head[4:6], "little")]
    method, *sizes = header.unpack_from(head)
    packed, length = head[header.size :], max([1, *sizes])
    if method == _ZLIB:
        return zlib.decompressobj().decompress(packed, _LONGEST_HEADER), length
    unpacker = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    return next(unpacker.read_to_iter(packed, write_size=_LONGEST_HEADER), b""), length


def _entries(bundle: bytes) -> Iterator[tuple[bytes, int]]:
    """The name of each, and where it ends."""
    (count,), at = _COUNT.unpack_from(bundle, len(_PLAIN)), len(_PLAIN) + _COUNT.size
    for _ in range(count):
        offset, size, length = _ENTRY.unpack_from(bundle, min(at, len(bundle)))
        at += _ENTRY.size + length
        yield bundle[at - length : at], offset + size
