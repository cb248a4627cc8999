"""Write the library that a linker needs to link against an x64 DLL, as the PE format describes."""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

_AMD64 = 0x8664
_WRITABLE_DATA = 0xC0000040
_RELATIVE_ADDRESS = 3  # a kind of relocation
_EXTERNAL, _STATIC, _SECTION = 2, 3, 0x68  # storage classes
_CODE_BY_NAME = 4  # a kind of import
_LAST_DESCRIPTOR = "__NULL_IMPORT_DESCRIPTOR"
_MAGIC, _LONGEST_NAME = b"!<arch>\n", 15


class _Section(NamedTuple):
    name: str
    alignment: int
    data: bytes
    relocations: Sequence[tuple[int, int]] = ()  # an offset, and a symbol's index


class _Member(NamedTuple):
    defines: tuple[str, ...]
    data: bytes


def import_library(dll: str, functions: Iterable[str]) -> bytes:
    """`dll` is a file name, like cublas64_13.dll."""
    members = _descriptors(dll)
    for name in sorted(functions):
        names = f"{name}\0{dll}\0".encode()
        header = struct.pack("<4H2I2H", 0, 0xFFFF, 0, _AMD64, 0, len(names), 0, _CODE_BY_NAME)
        members.append(_Member((f"__imp_{name}", name), header + names))
    return _archive(dll, members)


def _descriptors(dll: str) -> list[_Member]:
    """The DLL's row in a program's import table, the row that ends that, and the end of its own."""
    stem = dll.rpartition(".")[0]
    own, last_thunk = f"__IMPORT_DESCRIPTOR_{stem}", f"\x7f{stem}_NULL_THUNK_DATA"
    # The row points to the DLL's name, to the names of its functions and to their addresses.
    row = _Section(".idata$2", 4, bytes(20), ((12, 2), (0, 3), (16, 4)))
    symbols = (
        *((own, 1, _EXTERNAL), (".idata$2", 1, _SECTION), (".idata$6", 2, _STATIC)),
        *((".idata$4", 0, _SECTION), (".idata$5", 0, _SECTION)),
        *((_LAST_DESCRIPTOR, 0, _EXTERNAL), (last_thunk, 0, _EXTERNAL)),
    )
    ends = {
        _LAST_DESCRIPTOR: [_Section(".idata$3", 4, bytes(20))],
        last_thunk: [_Section(name, 8, bytes(8)) for name in (".idata$5", ".idata$4")],
    }
    return [
        _Member((own,), _object([row, _Section(".idata$6", 2, f"{dll}\0".encode())], symbols)),
        *(_Member((name,), _object(ends[name], [(name, 1, _EXTERNAL)])) for name in ends),
    ]


def _object(sections: Sequence[_Section], symbols: Sequence[tuple[str, int, int]]) -> bytes:
    """A symbol is a name, the number of its section or 0, and its storage class."""
    start, headers, body = 20 + 40 * len(sections), b"", b""
    for name, alignment, data, relocations in sections:
        at = start + len(body)
        places = (len(data), at, at + len(data) if relocations else 0, 0)
        flags = _WRITABLE_DATA | alignment.bit_length() << 20
        headers += struct.pack("<8s6I2HI", name.encode(), 0, 0, *places, len(relocations), 0, flags)
        body += data + b"".join(struct.pack("<2IH", *r, _RELATIVE_ADDRESS) for r in relocations)
    table = long_names = b""
    for name, section, storage in symbols:
        if len(field := name.encode()) > 8:
            field = struct.pack("<2I", 0, 4 + len(long_names))
            long_names += f"{name}\0".encode()
        table += struct.pack("<8sI2H2B", field, 0, section, 0, storage, 0)
    header = struct.pack("<2H3I2H", _AMD64, len(sections), 0, start + len(body), len(symbols), 0, 0)
    return header + headers + body + table + struct.pack("<I", 4 + len(long_names)) + long_names


def _archive(dll: str, members: Sequence[_Member]) -> bytes:
    """It begins with two indexes of its symbols: in the members' order, and by name."""
    is_long = len(dll) > _LONGEST_NAME
    long_names = _entry("//", f"{dll}\0".encode()) if is_long else b""
    entries = [_entry("/0" if is_long else f"{dll}/", member.data) for member in members]
    symbols = [(name.encode(), n) for n, member in enumerate(members) for name in member.defines]

    def indexes(start: int) -> bytes:
        offsets = list(accumulate(map(len, entries[:-1]), initial=start))
        count, by_name = len(symbols), sorted(symbols)
        first = struct.pack(f">{1 + count}I", count, *(offsets[n] for _, n in symbols))
        first += b"".join(name + b"\0" for name, _ in symbols)
        second = struct.pack(f"<{2 + len(offsets)}I", len(offsets), *offsets, count)
        second += struct.pack(f"<{count}H", *(n + 1 for _, n in by_name))
        second += b"".join(name + b"\0" for name, _ in by_name)
        return b"".join(_entry("/", index + bytes(len(index) % 2)) for index in (first, second))

    start = len(_MAGIC + indexes(0) + long_names)
    return b"".join([_MAGIC, indexes(start), long_names, *entries])


def _entry(name: str, data: bytes) -> bytes:
    """It has no time and no owner. The table of long names has not even a mode."""
    padding = b"\n" * (len(data) % 2)
    if name == "//":
        return f"{name:48}{len(data + padding):<10}`\n".encode() + data + padding
    mode = 0 if name == "/" else 644
    return f"{name:16}{0:<12}{0:<6}{0:<6}{mode:<8}{len(data):<10}`\n".encode() + data + padding
