"""What a cubin or PTX says of itself: its kernels, its GPU, and the toolkit that made it.

A wheel can hold thousands of cubins with hundreds of sections each, which is too many for
pyelftools, and only the section table is needed.
"""

import re
import struct
import sys
from dataclasses import dataclass
from itertools import dropwhile

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.toolkits import toolkit_of_ptx
from wheelmill._wheel.readers.members import CorruptError, printable, string_at

# ABI version, version, table offset, flags, count of sections, index of their names
_HEADER = struct.Struct("<8xB11xI16xQI8xHH")
_SECTION = struct.Struct("<I20xQQI20x")  # name, offset, size, link
_INDEX_IS_IN_FIRST_SECTION = 0xFFFF
_LAST_ABI_WITH_TOOLKIT_IN_HEADER = 7
_RELEASE = re.compile(rb"release (\d{1,2})\.(\d{1,2})")
_CODE_PREFIX = ".text."
_TOOL_NOTE = ".note.nv.tkinfo"
_DEBUG_SECTION = ".debug_info"  # -lineinfo leaves .debug_line alone
_WANTED = (_CODE_PREFIX.encode(), f"{_TOOL_NOTE}\0".encode(), f"{_DEBUG_SECTION}\0".encode())

# By ABI version: the bit at which the GPU's number starts in the flags, and the flag for `a`.
_FLAG_LAYOUTS = {7: (0, 0x800), 8: (8, 0x8)}
_FIRST_WITH_SUFFIX = 90  # on older GPUs, that flag means something else
# CUDA 13 sets no flag for a suffix. The assembler's command line, in the note, has it.
_SUFFIX_IN_NOTE = re.compile(rb"-arch[ =]sm_\d+([af])\b")

# From sm_75 on, an instruction takes 16 bytes and starts with its opcode and predicate. An empty
# kernel sets its stack pointer, exits or traps, and ends in the branch that ends every kernel.
_INSTRUCTION_SIZE = 16
_EXIT, _TRAP, _BRANCH = b"\x4d\x79", b"\x5c\x79", b"\x47\x79"
# On sm_87, every kernel first clears its barriers: a test, a jump, and moves of three kinds.
_CLEARING = (b"\x0c\x7c", b"\x47\x09", b"\x56\x79", b"\x55\x7f", b"\x82\x78")
_LARGEST_EMPTY_KERNEL = 640
_VERSION = re.compile(rb"^[ \t]*\.version\s+(\d{1,2})\.(\d{1,2})\b", re.MULTILINE)
_TARGET = re.compile(
    rb"^[ \t]*\.target\s+(?:sm|compute)_([1-9]\d{1,2})([af]?)(?![^\s,/])([\w, \t]*)", re.MULTILINE
)
_KERNEL = re.compile(rb"\.entry\s+([\w$]+)")


@dataclass(frozen=True)
class Cubin:
    arch: Arch | None  # None where the flags have a layout that is not known
    toolkit: Cuda | None
    is_debug: bool
    kernels: frozenset[str]
    empty_kernels: frozenset[str]


def read_cubin(data: bytes) -> Cubin:
    try:
        return _read(data)
    except (struct.error, IndexError, OverflowError):
        raise CorruptError("a cubin's section table is damaged") from None


def _read(data: bytes) -> Cubin:
    abi, version, table_offset, flags, count, names_index = _HEADER.unpack_from(data)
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
    note, is_debug = b"", False
    for name_offset, offset, size, _ in sections:
        if not names.startswith(_WANTED, name_offset):
            continue
        if offset + size > len(data):
            raise CorruptError("a cubin's section lies outside it")
        name = string_at(names, name_offset)
        if name.startswith(_CODE_PREFIX):
            kernel = sys.intern(name.removeprefix(_CODE_PREFIX))
            kernels.add(kernel)
            if size <= _LARGEST_EMPTY_KERNEL and _is_empty(data[offset : offset + size]):
                empty.add(kernel)
        elif name == _TOOL_NOTE:
            note = data[offset : offset + size]
        elif size:
            is_debug = True
    if release := _RELEASE.search(note):
        toolkit = Cuda(int(release[1]), int(release[2]))
    return Cubin(_arch(abi, flags, note), toolkit, is_debug, frozenset(kernels), frozenset(empty))


def _arch(abi: int, flags: int, note: bytes) -> Arch | None:
    if abi not in _FLAG_LAYOUTS:
        return None
    shift, specific = _FLAG_LAYOUTS[abi]
    number = flags >> shift & 0xFF
    if number < 10:
        return None
    if noted := _SUFFIX_IN_NOTE.search(note):
        return Arch.from_number(number, noted[1].decode())
    is_specific = flags & specific and number >= _FIRST_WITH_SUFFIX
    return Arch.from_number(number, "a" if is_specific else "")


def _is_empty(code: bytes) -> bool:
    opcodes = (code[offset : offset + 2] for offset in range(0, len(code), _INSTRUCTION_SIZE))
    first, second, third, *_ = *dropwhile(_CLEARING.__contains__, opcodes), b"", b"", b""
    return first in (_EXIT, _TRAP) or (second in (_EXIT, _TRAP) and third == _BRANCH)


@dataclass(frozen=True)
class PtxHeader:
    arch: Arch
    toolkit: Cuda
    is_debug: bool


def read_ptx_header(text: bytes) -> PtxHeader | None:
    """None where a directive is missing, or holds a template's placeholder."""
    version, target = _VERSION.search(text), _TARGET.search(text)
    if not version or not target:
        return None
    return PtxHeader(
        arch=Arch.from_number(int(target[1]), target[2].decode()),
        toolkit=toolkit_of_ptx(int(version[1]), int(version[2])),
        is_debug=b"debug" in target[3],
    )


def ptx_kernels(text: bytes) -> frozenset[str]:
    return frozenset(map(printable, _KERNEL.findall(text)))
