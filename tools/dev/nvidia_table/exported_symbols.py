"""List what a 64-bit shared library exports, from as little of a stream as will do."""

import re
import struct
import tempfile
from collections.abc import Iterable

from elftools.elf.elffile import ELFFile

_KEPT = 16 * 2**20  # bytes at the start and before the section headers, where the tables lie
_SEARCHED = 4 * 2**20
_SYMBOL = struct.Struct("<IBBHQQ")
_ABSOLUTE = 0xFFF1  # the section of the symbols that only name a version
_NULL_SYMBOL = re.compile(rb"\0{24,}")
_STRINGS = re.compile(rb"\0(?:[!-~]+\0)+")
_LIBC = re.compile(rb"\0(?:libc\.so\.6|__cxa_finalize)\0")


def from_start(chunks: Iterable[bytes]) -> list[str] | None:
    """None where the tables are not at the start, as after patchelf has moved them."""
    start = b""
    for chunk in chunks:
        start += chunk
        if (names := _search(start)) is not None:
            return names
        if len(start) > _SEARCHED:
            break
    return None


def from_whole(chunks: Iterable[bytes]) -> list[str]:
    """The middle, which is hundreds of MB of code, is left as a hole in a sparse file."""
    hole, position = range(0), 0
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            if position == 0:
                (section_headers,) = struct.unpack_from("<Q", chunk, 40)
                hole = range(_KEPT, section_headers - _KEPT)
            if position not in hole or position + len(chunk) not in hole:
                file.seek(position)
                file.write(chunk)
            position += len(chunk)
        elf = ELFFile(file)
        symbols = next(elf.iter_sections("SHT_DYNSYM"))
        strings = elf.get_section(symbols["sh_link"])
        for table in (symbols, strings):
            offset = table["sh_offset"]
            if max(offset, hole.start) < min(offset + table["sh_size"], hole.stop):
                raise ValueError(f"{table.name} lies in the middle of the library")
        return _defined(symbols.data(), strings.data())


def _search(start: bytes) -> list[str] | None:
    """What says where the tables are is at the far end, so they are found by their shape.

    The linker writes a null symbol, the other symbols, and then at once their names.
    """
    (sections,) = struct.unpack_from("<H", start, 60)
    for null in _NULL_SYMBOL.finditer(start, 0, _SEARCHED // 8):
        # The next symbol may begin with zeros of its own.
        first = end = null.end() // 8 * 8
        last_name = 0
        while end + _SYMBOL.size <= len(start):
            name, _, other, section, _, size = _SYMBOL.unpack_from(start, end)
            if other > 3 or sections <= section != _ABSOLUTE or size >> 40:
                break
            last_name = max(last_name, name)
            end += _SYMBOL.size
        strings = _STRINGS.match(start, end)
        if strings and 0 < last_name < len(strings[0]) and _LIBC.search(strings[0]):
            return _defined(start[first:end], strings[0])
    return None


def _defined(symbols: bytes, strings: bytes) -> list[str]:
    names = set()
    for name, info, _, section, _, _ in _SYMBOL.iter_unpack(symbols):
        is_local = info >> 4 == 0
        if section not in (0, _ABSOLUTE) and not is_local:
            names.add(strings[name : strings.index(0, name)].decode())
    return sorted(names)
