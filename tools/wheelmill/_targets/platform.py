"""The systems that wheels are built for, and how each tool names them."""

import platform
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    name: str
    machine: str
    conda_subdir: str

    @property
    def is_linux(self) -> bool:
        return self.name.startswith("linux")

    @property
    def triplet(self) -> str:
        return f"{self.machine}-conda-linux-gnu"

    def can_build(self, target: "Platform") -> bool:
        return self == target or (self.name, target.name) == ("linux-x86_64", "linux-aarch64")

    def wheel_tag(self, glibc: str) -> str:
        if self.is_linux:
            return f"manylinux_{glibc.replace('.', '_')}_{self.machine}"
        return f"win_{self.machine}"


PLATFORMS = {
    entry.name: entry
    for entry in (
        Platform("linux-x86_64", "x86_64", "linux-64"),
        Platform("linux-aarch64", "aarch64", "linux-aarch64"),
        Platform("windows-amd64", "amd64", "win-64"),
    )
}
_NICKNAMES = {"x86_64": "linux-x86_64", "aarch64": "linux-aarch64", "windows": "windows-amd64"}


def find_platform(name: str) -> Platform | None:
    return PLATFORMS.get(_NICKNAMES.get(name.lower(), name.lower()))


def host_platform() -> Platform | None:
    """None where CUDA wheels cannot be built, as on macOS."""
    system = "windows" if sys.platform == "win32" else sys.platform
    return PLATFORMS.get(f"{system}-{platform.machine().lower()}")
