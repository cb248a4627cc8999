"""A machine, as far as a wheel cares."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Self

from packaging.version import Version

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.label import Label
from wheelmill._targets.platform import Platform


@dataclass(frozen=True)
class Torch:
    version: Version
    cuda: Cuda | None
    lacks_cuda: bool  # False with no `cuda`: the build is not known

    @classmethod
    def named(cls, version: Version) -> Self:
        label = Label.in_version(version)
        return cls(version, label.cuda, label.text.startswith(("cpu", "rocm", "xpu")))

    @classmethod
    def installed(cls, folders: Iterable[Path | str]) -> Self | None:
        """Read from its files: an import takes seconds, and may be the very thing that fails."""
        for found in metadata.distributions(name="torch", path=list(map(str, folders))):
            path, version = Path(str(found.locate_file("torch/version.py"))), Version(found.version)
            text = path.read_text(encoding="utf-8") if path.is_file() else ""
            match = re.search(r"^cuda\b[^=\n]*= *(?:['\"](\d+\.\d+)|None)", text, re.MULTILINE)
            if not match:
                return cls.named(version)
            return cls(version, Cuda.parse(match[1]) if match[1] else None, not match[1])
        return None

    def __str__(self) -> str:
        if self.cuda:
            return f"{self.version} (CUDA {self.cuda})"
        return f"{self.version} (no CUDA)" if self.lacks_cuda else str(self.version)


@dataclass(frozen=True)
class Machine:
    """None stands for absent or not known."""

    platform: Platform
    devices: tuple[Device, ...]
    driver: Version | None = None
    glibc: Version | None = None
    python: Version | None = None
    torch: Torch | None = None
