"""What PTX text says of itself."""

import re
from dataclasses import dataclass

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.toolkits import toolkit_of_ptx
from wheelmill._wheel.readers.bounded import printable

_VERSION = re.compile(rb"^[ \t]*\.version\s+(\d{1,2})\.(\d{1,2})\b", re.MULTILINE)
_TARGET = re.compile(
    rb"^[ \t]*\.target\s+(?:sm|compute)_([1-9]\d{1,2})([af]?)(?![^\s,/])([\w, \t]*)", re.MULTILINE
)
_KERNEL = re.compile(rb"\.entry\s+([\w$]+)")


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
