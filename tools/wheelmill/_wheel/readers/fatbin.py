"""Read fatbins, in a library or as loose files, holding one entry in memory at a time.

NVIDIA does not document the format. This layout was worked out from nvcc's output, and the tests
hold it against cuobjdump. A fatbin is a header and then entries. An entry is a header, which may
name the source file, and then a cubin or PTX text, which may be compressed.
"""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO, Literal, NamedTuple
from urllib.parse import unquote_to_bytes

import lz4.block
import zstandard
from zlib_ng import zlib_ng

from wheelmill._targets.gpus import Arch, Target
from wheelmill._targets.toolkits import toolkit_of_ptx
from wheelmill._wheel.facts import Compression, Fatbin, Image, LooseCode, Unread
from wheelmill._wheel.readers.images import ptx_kernels, read_cubin, read_ptx_header
from wheelmill._wheel.readers.members import CorruptError, printable, read_exactly, size_of

MAX_ENTRY_SIZE = 1 << 30
FATBIN_MAGIC = b"\x50\xed\x55\xba"

_FATBIN = struct.Struct("<4sHHQ")  # magic, version, header size, size of the entries
_FATBIN_VERSION = 1
_ENTRY = struct.Struct("<H2xIQI4xHHIIIQ8xQ")
_PADDING_STEP = 4096
_LARGEST_ARCH = 999
# delvewheel writes the new names of DLLs into the padding at the end of any section.
_DLL_NAME = re.compile(rb"[ -~]+\.dll", re.IGNORECASE)

_KINDS: dict[int, Literal["cubin", "ptx"]] = {1: "ptx", 2: "cubin"}
_UNREAD_KINDS = {8: "LTO IR", 0x100: "concatenated cubins"}
_SUFFIXES = {0: "", 0x100000: "a", 0x200000: "f"}
_SUFFIX_FLAGS = 0x300000
_COMPRESSIONS: dict[int, Compression | None] = {0: None, 0x2000: "lz4", 0x8000: "zstd"}
_ENCODING_FLAGS = 0x1F000  # the two above, older compressions, and obfuscation

_ELF64 = b"\x7fELF\x02\x01"
_LOOSE_SUFFIXES = (".cubin", ".fatbin", ".ptx")
_ELF = b"\x7fELF"
_EM_CUDA = (190).to_bytes(2, "little")


Span = tuple[int, int]  # an offset in a file, and a size


class _Entry(NamedTuple):
    kind: int
    header_size: int
    payload_size: int
    compressed_size: int
    version_minor: int
    version_major: int
    arch: int
    name_offset: int
    name_size: int
    flags: int
    unpacked_size: int


class EntryPlace(NamedTuple):
    offset: int
    size: int
    target: Target


class FatbinPlace(NamedTuple):
    """Where a fatbin's parts lie in its file."""

    offset: int
    entries_start: int
    end: int
    entries: tuple[EntryPlace, ...]
    unknown_entries: tuple[str, ...]

    def header_for(self, entries_size: int) -> bytes:
        """What to write at `offset`, once its entries have that size."""
        header_size = self.entries_start - self.offset
        return _FATBIN.pack(FATBIN_MAGIC, _FATBIN_VERSION, header_size, entries_size)


def read_fatbins(file: IO[bytes], offset: int, size: int) -> Iterator[Fatbin]:
    for _, start, end, unknown in _spans(file, offset, size):
        yield Fatbin((), unknown_entries=unknown) if unknown else _read_fatbin(file, start, end)


def read_linked_fatbins(
    file: IO[bytes], loaded: Sequence[Span], relocatable: Sequence[Span]
) -> tuple[Fatbin, ...]:
    """A library's fatbins. Each that a device link made gets the PTX of the link's inputs.

    With -rdc, PTX stays in the relocatable code, and the driver compiles and links it from there.
    """
    fatbins = tuple(fatbin for span in loaded for fatbin in read_fatbins(file, *span))
    inputs = [fatbin for span in relocatable for fatbin in read_fatbins(file, *span)]
    with_ptx = [[i for i in each.images if i.target.kind == "ptx"] for each in inputs]
    if not inputs or not all(with_ptx):
        return fatbins
    oldest = max(min(image.target for image in images) for images in with_ptx)
    ptx = {
        i.target: replace(i, is_relocatable=True)
        for images in with_ptx
        for i in images
        if i.target >= oldest
    }
    kernels = frozenset().union(*(each.kernels for each in inputs))
    return tuple(
        replace(fatbin, images=(*fatbin.images, *ptx.values()))
        if fatbin.kernels & kernels and all(target.kind == "cubin" for target in fatbin.targets)
        else fatbin
        for fatbin in fatbins
    )


def locate_fatbins(file: IO[bytes], offset: int, size: int) -> Iterator[FatbinPlace]:
    """The same fatbins in the same order, from their headers alone."""
    for header, start, end, unknown in _spans(file, offset, size):
        entries = [] if unknown else list(_entries(file, start, end))
        places = tuple(
            EntryPlace(at, entry.header_size + entry.payload_size, _target_of(entry))
            for at, entry in entries
            if not _why_unknown(entry)
        )
        reasons = filter(None, (_why_unknown(entry) for _, entry in entries))
        yield FatbinPlace(header, start, end, places, (*unknown, *reasons))


def size_when_unpacked(file: IO[bytes], offset: int, size: int) -> int:
    """Of the compressed entries, from their headers alone. `read_fatbins` unpacks no more."""
    total = 0
    with suppress(CorruptError):  # reading stops at the same place, and says why
        for _, start, end, unknown in _spans(file, offset, size):
            for _, entry in () if unknown else _entries(file, start, end):
                total += entry.unpacked_size if entry.flags & _ENCODING_FLAGS else 0
    return total


def _spans(
    file: IO[bytes], offset: int, size: int
) -> Iterator[tuple[int, int, int, tuple[str, ...]]]:
    """Each fatbin's offset, where its entries start and end, and why they cannot be read."""
    end = offset + size
    if end > size_of(file):
        raise CorruptError("the device code runs past the end of the file")
    while (offset := _skip_padding(file, offset, end)) < end:
        if end - offset <= _PADDING_STEP and _is_dll_names(file, offset, end):
            return
        header = read_exactly(file, offset, _FATBIN.size, "a fatbin")
        magic, version, header_size, entries_size = _FATBIN.unpack(header)
        if magic != FATBIN_MAGIC:
            raise CorruptError(f"there is no fatbin at byte {offset}, where one must start")
        fatbin_end = offset + header_size + entries_size
        if header_size < _FATBIN.size or fatbin_end > end:
            raise CorruptError(f"the fatbin at byte {offset} does not fit its section")
        unknown = () if version == _FATBIN_VERSION else (f"a fatbin of format version {version}",)
        yield offset, offset + header_size, fatbin_end, unknown
        offset = fatbin_end


def _is_dll_names(file: IO[bytes], offset: int, end: int) -> bool:
    names = read_exactly(file, offset, end - offset, "padding").split(b"\0")
    return all(map(_DLL_NAME.fullmatch, filter(None, names)))


def _skip_padding(file: IO[bytes], offset: int, end: int) -> int:
    while offset < end:
        block = read_exactly(file, offset, min(_PADDING_STEP, end - offset), "padding")
        rest = block.lstrip(b"\0")
        offset += len(block) - len(rest)
        if rest:
            break
    return offset


def _read_fatbin(file: IO[bytes], start: int, end: int) -> Fatbin:
    entries = list(_entries(file, start, end))
    # Searching PTX text for kernels is slow, and a cubin beside it names the same ones.
    has_cubin = any(_KINDS.get(e.kind) == "cubin" and not _why_unknown(e) for _, e in entries)
    images, unknown, source, checksum = [], [], None, 0
    for offset, entry in entries:
        header = read_exactly(file, offset, entry.header_size, "a fatbin entry")
        payload = read_exactly(file, offset + len(header), entry.payload_size, "a fatbin entry")
        checksum = zlib_ng.crc32(payload, zlib_ng.crc32(header, checksum))
        if reason := _why_unknown(entry):
            unknown.append(reason)
            continue
        images.append(_read_image(entry, payload, find_ptx_kernels=not has_cubin))
        if name := header[entry.name_offset :][: entry.name_size].strip(b"\0 "):
            source = printable(unquote_to_bytes(name)).replace("\\", "/")
    return Fatbin(tuple(images), source, tuple(unknown), f"{end - start}:{checksum:08x}")


def _entries(file: IO[bytes], offset: int, end: int) -> Iterator[tuple[int, _Entry]]:
    while offset < end:
        entry = _Entry(*_ENTRY.unpack(read_exactly(file, offset, _ENTRY.size, "a fatbin entry")))
        size = entry.header_size + entry.payload_size
        if entry.header_size < _ENTRY.size or offset + size > end:
            raise CorruptError(f"the entry at byte {offset} does not fit its fatbin")
        if max(size, entry.unpacked_size) > MAX_ENTRY_SIZE:
            raise CorruptError(f"the fatbin entry at byte {offset} claims more than 1 GiB")
        yield offset, entry
        offset += size


def _why_unknown(entry: _Entry) -> str | None:
    if entry.kind not in _KINDS:
        kind = _UNREAD_KINDS.get(entry.kind, f"an entry of kind {entry.kind:#x}")
        return f"{kind} for sm_{entry.arch}" if entry.arch else kind
    if not 10 <= entry.arch <= _LARGEST_ARCH:
        return f"{_KINDS[entry.kind]} for architecture {entry.arch}"
    is_plain = entry.flags & _ENCODING_FLAGS in _COMPRESSIONS
    if not is_plain or entry.flags & _SUFFIX_FLAGS not in _SUFFIXES:
        return f"{_KINDS[entry.kind]} for sm_{entry.arch} with flags {entry.flags:#x}"
    return None


def _target_of(entry: _Entry) -> Target:
    arch = Arch.from_number(entry.arch, _SUFFIXES[entry.flags & _SUFFIX_FLAGS])
    return Target(arch, _KINDS[entry.kind])


def _read_image(entry: _Entry, payload: bytes, *, find_ptx_kernels: bool) -> Image:
    target = _target_of(entry)
    arch = target.arch
    size = entry.header_size + entry.payload_size
    compression = _COMPRESSIONS[entry.flags & _ENCODING_FLAGS]
    data = _unpack(entry, payload, compression) if compression else payload
    if target.kind == "ptx":
        if b".version" not in data:
            raise CorruptError(f"the PTX for sm_{arch.code} is not PTX text")
        header = read_ptx_header(data)
        return Image(
            target,
            size,
            toolkit_of_ptx(entry.version_major, entry.version_minor),
            compression,
            kernels=ptx_kernels(data) if find_ptx_kernels else frozenset(),
            is_debug=bool(header and header.is_debug),
            stated_target=_if_other(header.arch if header else None, target),
        )
    if not data.startswith(_ELF64):
        raise CorruptError(f"the cubin for sm_{arch.code} is not a 64-bit ELF file")
    cubin = read_cubin(data)
    return Image(
        target,
        size,
        cubin.toolkit,
        compression,
        kernels=cubin.kernels,
        empty_kernels=cubin.empty_kernels,
        is_debug=cubin.is_debug,
        stated_target=_if_other(cubin.arch, target),
    )


def _if_other(stated: Arch | None, target: Target) -> Target | None:
    """Not every cubin keeps its suffix, so one counts only where the entry hides an `a`."""
    if not stated:
        return None
    hides_suffix = stated.suffix == "a" and target.arch.suffix != "a"
    return (
        Target(stated, target.kind) if stated.plain != target.arch.plain or hides_suffix else None
    )


def _unpack(entry: _Entry, payload: bytes, compression: Compression) -> bytes:
    packed = memoryview(payload)[: entry.compressed_size]
    try:
        if compression == "lz4":
            data: bytes = lz4.block.decompress(packed, uncompressed_size=entry.unpacked_size)
        else:
            # A stream stops at the size asked for, whatever size the frame claims.
            data = zstandard.ZstdDecompressor().stream_reader(packed).read(entry.unpacked_size + 1)
    except (lz4.block.LZ4BlockError, zstandard.ZstdError, ValueError):
        raise CorruptError(f"the {compression} data for sm_{entry.arch} is damaged") from None
    if len(data) != entry.unpacked_size:
        raise CorruptError(f"the {compression} data for sm_{entry.arch} has the wrong size")
    return data


def is_loose_code(path: str, head: bytes) -> bool:
    if head.startswith(_ELF):
        return head[18:20] == _EM_CUDA
    return head.startswith(FATBIN_MAGIC) or path.endswith(_LOOSE_SUFFIXES)


def read_loose_code(path: str, file: IO[bytes]) -> LooseCode | Unread:
    """No loader opens such a file unasked, so damage does not make the whole wheel unreadable."""
    size = size_of(file)
    try:
        return LooseCode(path, size, _loose_fatbins(file, size))
    except CorruptError as error:
        return Unread(path, f"loose device code that cannot be read ({error})")


def _loose_fatbins(file: IO[bytes], size: int) -> tuple[Fatbin, ...]:
    # The bytes decide, as the driver takes any of the three under any name.
    if read_exactly(file, 0, min(size, len(FATBIN_MAGIC)), "it") == FATBIN_MAGIC:
        return tuple(read_fatbins(file, 0, size))
    if size > MAX_ENTRY_SIZE:
        raise CorruptError("it is past the limit of 1 GiB")
    data = read_exactly(file, 0, size, "it")
    image = _loose_cubin(data) if data.startswith(_ELF) else _loose_ptx(data)
    return (Fatbin((image,)),)


def _loose_cubin(data: bytes) -> Image:
    cubin = read_cubin(data)
    if not cubin.arch:
        raise CorruptError("its header names no GPU in a known way")
    return Image(
        Target(cubin.arch),
        len(data),
        cubin.toolkit,
        kernels=cubin.kernels,
        empty_kernels=cubin.empty_kernels,
        is_debug=cubin.is_debug,
    )


def _loose_ptx(text: bytes) -> Image:
    header = read_ptx_header(text)
    if not header:
        raise CorruptError("it is no cubin or fatbin, nor PTX with a plain .version and .target")
    target, kernels = Target(header.arch, "ptx"), ptx_kernels(text)
    return Image(target, len(text), header.toolkit, kernels=kernels, is_debug=header.is_debug)
