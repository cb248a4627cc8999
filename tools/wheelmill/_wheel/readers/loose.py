"""Device code in a file of its own."""

from typing import IO

from wheelmill._wheel.facts import LooseCode, Unread

_SUFFIXES = (".cubin", ".fatbin", ".ptx")
_EM_CUDA = (190).to_bytes(2, "little")


def is_loose_code(path: str, head: bytes) -> bool:
    if head.startswith(b"\x7fELF"):
        return head[18:20] == _EM_CUDA
    return path.endswith(_SUFFIXES)


def read_loose_code(path: str, file: IO[bytes]) -> LooseCode | Unread:
    return Unread(path, "loose device code, which the package must load itself")
