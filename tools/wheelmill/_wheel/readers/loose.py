"""Device code in a file of its own."""

from typing import IO

from wheelmill._targets.gpus import Target
from wheelmill._wheel.facts import Fatbin, Image, LooseCode, Unread
from wheelmill._wheel.readers.bounded import CorruptError, read_exactly, size_of
from wheelmill._wheel.readers.cubin import read_cubin
from wheelmill._wheel.readers.fatbin import FATBIN_MAGIC, MAX_ENTRY_SIZE, read_fatbins
from wheelmill._wheel.readers.ptx import ptx_kernels, read_ptx_header

_SUFFIXES = (".cubin", ".fatbin", ".ptx")
_ELF = b"\x7fELF"
_EM_CUDA = (190).to_bytes(2, "little")


def is_loose_code(path: str, head: bytes) -> bool:
    if head.startswith(_ELF):
        return head[18:20] == _EM_CUDA
    return head.startswith(FATBIN_MAGIC) or path.endswith(_SUFFIXES)


def read_loose_code(path: str, file: IO[bytes]) -> LooseCode | Unread:
    """No loader opens such a file unasked, so damage does not make the whole wheel unreadable."""
    size = size_of(file)
    try:
        return LooseCode(path, size, _read(file, size))
    except CorruptError as error:
        return Unread(path, f"loose device code that cannot be read ({error})")


def _read(file: IO[bytes], size: int) -> tuple[Fatbin, ...]:
    # The bytes decide, as the driver takes any of the three under any name.
    if read_exactly(file, 0, min(size, len(FATBIN_MAGIC)), "it") == FATBIN_MAGIC:
        return tuple(read_fatbins(file, 0, size))
    if size > MAX_ENTRY_SIZE:
        raise CorruptError("it is past the limit of 1 GiB")
    data = read_exactly(file, 0, size, "it")
    image = _read_cubin(data) if data.startswith(_ELF) else _read_ptx(data)
    return (Fatbin((image,)),)


def _read_cubin(data: bytes) -> Image:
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


def _read_ptx(text: bytes) -> Image:
    header = read_ptx_header(text)
    if not header:
        raise CorruptError("it is no cubin or fatbin, nor PTX with a plain .version and .target")
    target, kernels = Target(header.arch, "ptx"), ptx_kernels(text)
    return Image(target, len(text), header.toolkit, kernels=kernels, is_debug=header.is_debug)
