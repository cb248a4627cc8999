"""Bounded reads from a file that nobody vouches for."""

import os
from typing import IO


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
