"""The kernels in a cubin, and the toolkit that made it.

A wheel can hold thousands of cubins with hundreds of sections each, which is too many for
pyelftools, and only the section table is needed.
"""

import re
import struct
import sys
from dataclasses import dataclass

from wheelmill._targets.cuda import Cuda
from wheelmill._wheel.readers.bounded import CorruptError, string_at

_HEADER = struct.Struct("<8xB11xI16xQ12xHH")  # ABI version, version, table offset, count, names
_SECTION = struct.Struct("<I20xQQI20x")  # name, offset, size, link
_INDEX_IS_IN_FIRST_SECTION = 0xFFFF
_LAST_ABI_WITH_TOOLKIT_IN_HEADER = 7
_RELEASE = re.compile(rb"release (\d{1,2})\.(\d{1,2})")
_CODE_PREFIX = ".text."

# From sm_75 on, an instruction takes 16 bytes and starts with its opcode and predicate. An empty
# kernel sets its stack pointer, exits or traps, and ends in the branch that ends every kernel.
_INSTRUCTION_SIZE = 16
_EXIT, _TRAP, _BRANCH = b"\x4d\x79", b"\x5c\x79", b"\x47\x79"
_LARGEST_EMPTY_KERNEL = 256


@dataclass(frozen=True)
class Cubin:
    toolkit: Cuda | None
    kernels: frozenset[str]
    empty_kernels: frozenset[str]


def read_cubin(data: bytes) -> Cubin:
    try:
        return _read(data)
    except (struct.error, IndexError, OverflowError):
        raise CorruptError("a cubin's section table is damaged") from None


def _read(data: bytes) -> Cubin:
    abi, version, table_offset, count, names_index = _HEADER.unpack_from(data)
    _, _, large_count, large_names_index = _SECTION.unpack_from(data, table_offset)
    table_end = table_offset + (count or large_count) * _SECTION.size
    if table_end > len(data):
        raise CorruptError("a cubin is cut short")
    sections = list(_SECTION.iter_unpack(data[table_offset:table_end]))
    if names_index == _INDEX_IS_IN_FIRST_SECTION:
        names_index = large_names_index
    _, names_offset, names_size, _ = sections[names_index]
    names = data[names_offset : names_offset + names_size]

    toolkit: Cuda | None = None
    if abi <= _LAST_ABI_WITH_TOOLKIT_IN_HEADER and version >= 10:
        toolkit = Cuda(*divmod(version, 10))
    kernels, empty = set(), set()
    wanted = (_CODE_PREFIX.encode(), b".note.nv.tkinfo\0")
    for name_offset, offset, size, _ in sections:
        if not names.startswith(wanted, name_offset):
            continue
        if offset + size > len(data):
            raise CorruptError("a cubin's section lies outside it")
        name = string_at(names, name_offset)
        if name.startswith(_CODE_PREFIX):
            kernel = sys.intern(name.removeprefix(_CODE_PREFIX))
            kernels.add(kernel)
            if size <= _LARGEST_EMPTY_KERNEL and _is_empty(data[offset : offset + size]):
                empty.add(kernel)
        elif release := _RELEASE.search(data, offset, offset + size):
            toolkit = Cuda(int(release[1]), int(release[2]))
    return Cubin(toolkit, frozenset(kernels), frozenset(empty))


def _is_empty(code: bytes) -> bool:
    first, second, third = (code[index * _INSTRUCTION_SIZE :][:2] for index in range(3))
    return first in (_EXIT, _TRAP) or (second in (_EXIT, _TRAP) and third == _BRANCH)
