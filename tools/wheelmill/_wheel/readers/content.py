"""Tell what kind of file a member is, and hand it to the reader for that kind."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from wheelmill._wheel.facts import (
    LOADED_CODE,
    RELOCATABLE_CODE,
    Library,
    LooseCode,
    TritonFolder,
    Unread,
)
from wheelmill._wheel.readers import elf
from wheelmill._wheel.readers.elf import read_elf
from wheelmill._wheel.readers.fatbin import (
    FATBIN_MAGIC,
    is_loose_code,
    read_loose_code,
    size_when_unpacked,
)
from wheelmill._wheel.readers.members import (
    CorruptError,
    Member,
    check_unpacked_size,
    seekable,
    size_of,
)
from wheelmill._wheel.readers.python import MAX_PYTHON_FILE_SIZE, PythonSources
from wheelmill._wheel.triton_manifest import is_manifest, read_manifest

_ELF, _PE = b"\x7fELF", b"MZ"
# Past both of these, all the other members are counted at once.
_USUAL_RATIO, _SMALL_SIZE = 100, 256 << 20
LIBRARY_NAME = re.compile(r"\.(?:so(?:\.\d+)*|pyd|dll|dylib)$", re.IGNORECASE)
MACOS_LIBRARY = "a macOS library"
_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_LFS_POINTER = b"version https://git-lfs"
_LINK_TEXT = re.compile(rb"[\w./+-]+\n?")
_LOCAL_INCLUDE = re.compile(rb'#include "([\w+-]+\.cuh)"')
_INCLUDES_LIE_WITHIN = 16 << 10
_MAX_MANIFEST_SIZE = 64 << 20


class UnpackedSize:
    """Counts the device code that lies compressed in members, before any of it is unpacked."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._uncounted = {member.path: member for member in members}
        self._total = sum(member.size for member in members)
        self._packed = self._unpacked = 0  # of the binaries that were counted

    def count(self, member: Member, file: IO[bytes]) -> None:
        self._add(member, file)
        # Or a small wheel could keep the reader busy for minutes before it reached the limit.
        if self._unpacked > max(_SMALL_SIZE, _USUAL_RATIO * self._packed):
            for other in list(self._uncounted.values()):
                self._look_into(other)

    def _add(self, member: Member, file: IO[bytes]) -> None:
        if self._uncounted.pop(member.path, None):
            size = sum(size_when_unpacked(file, *span) for span in _fatbin_spans(file))
            self._packed += member.stored_size
            self._unpacked += size
            check_unpacked_size(self._total + self._unpacked)

    def _look_into(self, member: Member) -> None:
        with suppress(CorruptError):  # it is reported in its turn
            chunks = member.chunks()
            if (head := next(chunks, b"")).startswith((FATBIN_MAGIC, _ELF, _PE)):
                with seekable(member, chain([head], chunks)) as file:
                    self._add(member, file)
        self._uncounted.pop(member.path, None)


def glance_at(path: Path) -> tuple[bool, list[str]]:
    """Whether a library has device code, and what an ELF file needs, from their headers alone."""
    try:
        with path.open("rb") as file:
            is_elf = file.read(len(_ELF)) == _ELF
            return elf.glance_at(file) if is_elf else (bool(_fatbin_spans(file)), [])
    except OSError:
        return False, []


def _fatbin_spans(file: IO[bytes]) -> list[tuple[int, int]]:
    file.seek(0)
    head = file.read(len(FATBIN_MAGIC))
    if head == _ELF:
        return elf.fatbin_spans(file, LOADED_CODE, RELOCATABLE_CODE)
    if head.startswith(_PE):
        from wheelmill._wheel.readers import pe

        with suppress(CorruptError):
            return pe.fatbin_spans(file, LOADED_CODE, RELOCATABLE_CODE)
    return [(0, size_of(file))] if head == FATBIN_MAGIC else []


@dataclass(frozen=True)
class CudaSource:
    path: str
    includes: tuple[str, ...]  # headers that it expects beside it


Content = Library | LooseCode | TritonFolder | CudaSource | Unread | None


def read_content(
    member: Member, chunks: Iterator[bytes], python: PythonSources, size: UnpackedSize
) -> Content:
    """Always drains `chunks`."""
    head = next(chunks)
    if is_loose_code(member.path, head):
        with seekable(member, chain([head], chunks)) as file:
            if not head.startswith(_ELF):  # nothing in a cubin is unpacked
                size.count(member, file)
            return read_loose_code(member.path, file)
    if is_manifest(member.path) and member.size <= _MAX_MANIFEST_SIZE:
        return read_manifest(member.path, b"".join([head, *chunks]))
    is_named_as_library = LIBRARY_NAME.search(member.path) is not None
    is_program = head.startswith(b"MZ") and member.path.lower().endswith((".exe", ".dll", ".pyd"))
    if head.startswith(b"\x7fELF") or is_program:
        with seekable(member, chain([head], chunks)) as file:
            size.count(member, file)
            try:
                return _read_binary(member.path, file, is_pe=is_program)
            except CorruptError as error:
                # Packages ship damaged ELF files as test data.
                if is_named_as_library or is_program:
                    raise
                return Unread(member.path, f"a corrupt ELF file ({error})", is_library=True)
    if member.path.endswith(".py") and member.size <= MAX_PYTHON_FILE_SIZE:
        python.add(member.path, b"".join([head, *chunks]))
        return None
    for _ in chunks:
        pass
    if member.path.endswith(".py"):
        python.add(member.path, None)
        return None
    if member.path.endswith((".cu", ".cuh")):
        names = _LOCAL_INCLUDE.findall(head, 0, _INCLUDES_LIE_WITHIN)
        return CudaSource(member.path, tuple(name.decode() for name in names))
    if head.startswith(b"!<arch>\n"):
        return Unread(member.path, "a static library")
    if not is_named_as_library:
        return None
    if head.startswith(_MACH_O):
        return Unread(member.path, MACOS_LIBRARY, is_library=True)
    if head.startswith(_LFS_POINTER):
        return Unread(member.path, "a git-LFS pointer", is_placeholder=True)
    if _LINK_TEXT.fullmatch(head):
        return Unread(member.path, "the text of a symbolic link", is_placeholder=True)
    if head and b"\0" not in head and head.isascii():
        return Unread(member.path, "text under a library's name, such as a linker script")
    raise CorruptError("it is named as a library, but has no ELF or PE header")


def _read_binary(path: str, file: IO[bytes], *, is_pe: bool) -> Library | Unread:
    if is_pe:
        from wheelmill._wheel.readers.pe import read_pe

        return read_pe(path, file)
    return read_elf(path, file)
