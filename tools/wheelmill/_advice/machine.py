"""A machine, as far as a wheel cares, and the remarks that doctor makes of the two."""

import mmap
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Literal, Self

from packaging.version import Version

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import Arch, Target
from wheelmill._targets.label import Label
from wheelmill._targets.platform import Platform

_BINDINGS = ("torch/lib/libtorch_python.so", "torch/lib/torch_python.dll")
_ARCH_LIST = re.compile(rb"sm_\d{2,3}[af]?(?: (?:sm|compute)_\d{2,3}[af]?)*(?=\0)")
_ARCH = re.compile(r"(sm|compute)_(\d+)([af]?)")
Status = Literal["ok", "warning", "unknown", "partly", "fails"]


@dataclass(frozen=True)
class Torch:
    version: Version
    cuda: Cuda | None
    lacks_cuda: bool  # False with no `cuda`: the build is not known
    code: tuple[Target, ...] = ()  # what it was built for, where that is known

    @classmethod
    def named(cls, version: Version) -> Self:
        label = Label.in_version(version)
        return cls(version, label.cuda, label.text.startswith(("cpu", "rocm", "xpu")))

    @classmethod
    def described(cls, version: Version, version_py: str) -> Self:
        """From the text of its torch/version.py."""
        match = re.search(r"^cuda\b[^=\n]*= *(?:['\"](\d+\.\d+)|None)", version_py, re.MULTILINE)
        if not match:
            return cls.named(version)
        return cls(version, Cuda.parse(match[1]) if match[1] else None, lacks_cuda=not match[1])

    @classmethod
    def installed(cls, folders: Iterable[Path | str]) -> Self | None:
        """Read from its files: an import takes seconds, and may be the very thing that fails."""
        for found in metadata.distributions(name="torch", path=list(map(str, folders))):
            if not found.read_text("METADATA"):
                continue  # what a broken uninstall leaves
            path, version = Path(str(found.locate_file("torch/version.py"))), Version(found.version)
            text = path.read_text(encoding="utf-8") if path.is_file() else ""
            torch = cls.described(version, text)
            if not torch.cuda:
                return torch
            bindings = (Path(str(found.locate_file(name))) for name in _BINDINGS)
            code = tuple(target for file in bindings for target in _built_for(file))
            return replace(torch, code=code)
        return None

    def __str__(self) -> str:
        if self.cuda:
            return f"{self.version} (CUDA {self.cuda})"
        return f"{self.version} (no CUDA)" if self.lacks_cuda else str(self.version)


def _built_for(bindings: Path) -> list[Target]:
    """The text behind torch.cuda.get_arch_list(). The kernels' own library is 30 times as large."""
    try:
        with bindings.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as m:
            lists: list[bytes] = _ARCH_LIST.findall(m)
    except (OSError, ValueError):  # absent or empty
        return []
    return [
        Target(Arch.from_number(int(number), suffix), "cubin" if kind == "sm" else "ptx")
        for kind, number, suffix in _ARCH.findall(max(lists, key=len, default=b"").decode())
    ]


@dataclass(frozen=True)
class Machine:
    """None stands for absent or not known."""

    platform: Platform
    devices: tuple[Device, ...]
    driver: Version | None = None
    glibc: Version | None = None
    python: Version | None = None
    torch: Torch | None = None
    is_free_threaded: bool = False  # its Python

    @property
    def python_name(self) -> str:
        return f"{self.python}{'t' if self.is_free_threaded else ''}"


@dataclass(frozen=True)
class Remark:
    topic: str
    status: Status
    message: str
    code: str | None = None  # of the gate's finding that it comes from


def failures(remarks: list[Remark]) -> list[str]:
    return [remark.message for remark in remarks if remark.status in ("partly", "fails")]
