"""The files of a wheel or a folder as streams, and bounded reads: nobody vouches for them."""

import os
import re
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO

from zlib_ng import zlib_ng

from wheelmill._base.errors import InputError

MAX_UNPACKED_SIZE = 32 << 30
MAX_MEMBERS = 200_000

_CHUNK = 256 << 10  # small enough to stay in the CPU's cache from inflating to hashing
_SAMPLE, _MOST_SAMPLES = 16 << 10, 256
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, sizes of the name and the extra field
_ENCRYPTED = 1
_ESCAPES = re.compile(r"^[/\\]|^[A-Za-z]:|(?:^|[/\\])\.\.(?:[/\\]|$)")


class CorruptError(Exception):
    """The bytes contradict their format. The caller knows which file they came from."""


def size_of(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)


def read_exactly(file: IO[bytes], offset: int, size: int, what: str) -> bytes:
    # Checked first, so that a false size cannot claim memory.
    if offset + size > size_of(file):
        raise CorruptError(f"{what} runs past the end of the file")
    file.seek(offset)
    return file.read(size)


def samples_of(file: IO[bytes], offset: int, size: int) -> Iterator[bytes]:
    """All of a small part of a file, and evenly spaced pieces of a large one."""
    for start in range(0, size, max(_SAMPLE, size // _MOST_SAMPLES)):
        yield read_exactly(file, offset + start, min(_SAMPLE, size - start), "its code")


def string_at(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset)
    if end < 0:
        raise CorruptError("a name lies outside its string table")
    return printable(table[offset:end])


def printable(text: str | bytes) -> str:
    """Escape what a terminal or a CI log would take as a command."""
    if isinstance(text, bytes):
        text = text.decode("utf-8", "backslashreplace")
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@dataclass(frozen=True)
class Member:
    path: str
    size: int
    stored_size: int
    chunks: Callable[[], Iterator[bytes]]
    is_executable: bool
    on_disk: Path | None = None


def wheel_members(file: IO[bytes]) -> list[Member]:
    try:
        entries = zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, struct.error) as error:
        raise CorruptError(f"it is not a complete zip file ({printable(str(error))})") from None
    _check_limits([entry.file_size for entry in entries])
    _check_layout(entries)
    return [
        Member(
            path=printable(entry.filename),
            size=entry.file_size,
            stored_size=entry.compress_size,
            chunks=partial(_checked_chunks, file, entry),
            is_executable=bool(entry.external_attr >> 16 & 0o111),
        )
        for entry in entries
        if not entry.is_dir()
    ]


def disk_members(root: Path, paths: Iterable[str]) -> list[Member]:
    files = [(path, root / path) for path in sorted(paths) if (root / path).is_file()]
    sized = [(path, file, file.stat().st_size) for path, file in files]
    members = [
        Member(
            path=printable(path),
            size=size,
            stored_size=size,
            chunks=partial(_file_chunks, file),
            is_executable=os.access(file, os.X_OK),
            on_disk=file,
        )
        for path, file, size in sized
    ]
    _check_limits([member.size for member in members])
    return members


@contextmanager
def seekable(member: Member, chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """A library's tables point back and forth, and it can be too large to hold in memory."""
    with member.on_disk.open("rb") if member.on_disk else tempfile.TemporaryFile() as file:
        for chunk in chunks:
            if not member.on_disk:
                file.write(chunk)
        file.seek(0)
        yield file


def _check_limits(sizes: Sequence[int]) -> None:
    if len(sizes) > MAX_MEMBERS:
        message = f"it has {len(sizes):,} members, past the limit of {MAX_MEMBERS:,}. Split it up."
        raise InputError("too-large", message)
    check_unpacked_size(sum(sizes))


def check_unpacked_size(size: int) -> None:
    if size > MAX_UNPACKED_SIZE:
        raise InputError(
            "too-large",
            f"it unpacks to at least {size / 2**30:,.1f} GiB, past the limit of "
            f"{MAX_UNPACKED_SIZE >> 30} GiB. Split it up.",
        )


def _check_layout(entries: Sequence[zipfile.ZipInfo]) -> None:
    seen = set()
    for entry in entries:
        name = printable(entry.orig_filename)
        if _ESCAPES.search(entry.orig_filename) or not entry.filename:
            raise CorruptError(f"the member path '{name}' escapes the folder that it installs into")
        parts = tuple(
            part for part in entry.filename.replace("\\", "/").split("/") if part not in ("", ".")
        )
        if parts in seen and not entry.is_dir():
            raise CorruptError(f"it has duplicate members named '{name}'")
        seen.add(parts)
        if entry.flag_bits & _ENCRYPTED:
            raise CorruptError(f"'{name}' is encrypted")
    for entry, following in pairwise(sorted(entries, key=lambda entry: entry.header_offset)):
        if entry.header_offset + _LOCAL_HEADER.size + entry.compress_size > following.header_offset:
            raise CorruptError(f"'{printable(entry.filename)}' overlaps the next member")


def _file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK), b"")


def _checked_chunks(file: IO[bytes], entry: zipfile.ZipInfo) -> Iterator[bytes]:
    size = checksum = 0
    for chunk in _unpacked_chunks(file, entry):
        size += len(chunk)
        if size > entry.file_size:
            raise CorruptError("it unpacks to more than its stated size")
        checksum = zlib_ng.crc32(chunk, checksum)
        yield chunk
    if (size, checksum) != (entry.file_size, entry.CRC):
        raise CorruptError("its bytes do not match the zip's size and checksum")


def _unpacked_chunks(file: IO[bytes], entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Inflating is most of the cost of a pass, and zlib-ng does it faster than zipfile can."""
    if entry.compress_type == zipfile.ZIP_STORED:
        yield from _stored_chunks(file, entry)
        return
    if entry.compress_type != zipfile.ZIP_DEFLATED:
        raise CorruptError(
            f"it uses zip method {entry.compress_type}, and only deflate works with every installer"
        )
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    try:
        for packed in _stored_chunks(file, entry):
            while not inflater.eof and (chunk := inflater.decompress(packed, 4 * _CHUNK)):
                yield chunk
                packed = inflater.unconsumed_tail
    except zlib_ng.error as error:  # type: ignore[misc]  # its stub declares an instance
        raise CorruptError(f"it does not inflate ({error})") from None


def _stored_chunks(file: IO[bytes], entry: zipfile.ZipInfo) -> Iterator[bytes]:
    if entry.header_offset < 0:
        raise CorruptError("it lies before the start of the file")
    header = read_exactly(file, entry.header_offset, _LOCAL_HEADER.size, "its zip header")
    signature, name_size, extra_size = _LOCAL_HEADER.unpack(header)
    name = file.read(name_size)
    if signature != b"PK\3\4" or entry.orig_filename not in _spellings(name):
        raise CorruptError("its zip header disagrees with the zip's directory")
    start = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
    end = start + entry.compress_size
    for offset in range(start, end, _CHUNK):
        yield read_exactly(file, offset, min(_CHUNK, end - offset), "it")


def _spellings(name: bytes) -> tuple[str, str]:
    return name.decode("utf-8", "replace"), name.decode("cp437")
