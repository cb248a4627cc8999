"""An operating system on a kind of CPU, and how the matrix, wheel tags and conda each name it."""

import platform
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from packaging.tags import Tag
from packaging.version import Version

from wheelmill._base.errors import InputError, suggest

_TAG = re.compile(
    r"(?P<system>manylinux|musllinux|linux|macosx|win)"
    r"(?:_(?P<version>\d{1,3}_\d{1,3})|(?P<legacy>1|2010|2014))?_(?P<machine>.+)"
)
_LEGACY_GLIBC = {"1": "2.5", "2010": "2.12", "2014": "2.17"}
_SYSTEMS = {"manylinux": "linux", "macosx": "macos", "darwin": "macos", "win": "windows"}
_CPUS = {"amd64": "x86_64", "arm64": "aarch64", "x86": "i686"}


@dataclass(frozen=True)
class Platform:
    system: str  # linux, musllinux, windows, macos, any, or the whole of a tag that is none of them
    machine: str | None = None  # as that system spells it

    @classmethod
    def of_tag(cls, tag: str) -> Self:
        match = _TAG.fullmatch("win_x86" if tag == "win32" else tag)
        if not match:
            return cls(tag)
        return cls(_SYSTEMS.get(match["system"], match["system"]), match["machine"])

    @classmethod
    def host(cls) -> Self:
        system = sys.platform.removesuffix("32")
        if system == "linux" and not host_glibc():
            system = "musllinux"
        return cls(_SYSTEMS.get(system, system), platform.machine().lower())

    @property
    def cpu(self) -> str | None:
        """As Linux spells it."""
        return _CPUS.get(self.machine, self.machine) if self.machine else None

    @property
    def is_linux(self) -> bool:
        return self.system == "linux"

    @property
    def is_windows(self) -> bool:
        return self.system == "windows"

    @property
    def is_macos(self) -> bool:
        return self.system == "macos"

    @property
    def library_format(self) -> str | None:
        return {"linux": "elf", "musllinux": "elf", "windows": "pe"}.get(self.system)

    @property
    def conda_subdir(self) -> str:
        system = {"windows": "win", "macos": "osx"}.get(self.system, self.system)
        return f"{system}-{'64' if self.cpu == 'x86_64' else self.machine}"

    def runs_wheels_for(self, other: "Platform") -> bool:
        return other in (self, ANY_PLATFORM, Platform(self.system, "universal2"))

    def wheel_tag(self, oldest: str) -> str:
        """`oldest` is the glibc, or the macOS, that the wheel needs."""
        if self.is_linux:
            return f"manylinux_{oldest.replace('.', '_')}_{self.machine}"
        if self.is_macos:
            macos = Version(oldest)
            # Since macOS 11, installers know only tags whose second number is 0.
            return f"macosx_{macos.major}_{macos.minor if macos.major < 11 else 0}_{self.machine}"
        return f"win_{self.machine}"

    def __str__(self) -> str:
        return f"{self.system}-{self.machine}" if self.machine else self.system


ANY_PLATFORM = Platform("any")
LINUX_X86_64 = Platform("linux", "x86_64")
LINUX_AARCH64 = Platform("linux", "aarch64")
WINDOWS = Platform("windows", "amd64")
MACOS_ARM64 = Platform("macos", "arm64")
MACOS_X86_64 = Platform("macos", "x86_64")
BUILD_PLATFORMS = (LINUX_X86_64, LINUX_AARCH64, WINDOWS, MACOS_ARM64, MACOS_X86_64)
_NICKNAMES = {"x86_64": LINUX_X86_64, "aarch64": LINUX_AARCH64, "windows": WINDOWS}
_NICKNAMES |= {"linux-arm64": LINUX_AARCH64, "linux-amd64": LINUX_X86_64, "win-amd64": WINDOWS}
_NICKNAMES |= {"macos": MACOS_ARM64, "macos-aarch64": MACOS_ARM64}


def parse_platform(text: str, among: Sequence[Platform] = BUILD_PLATFORMS) -> Platform:
    known = {str(choice): choice for choice in among}
    for name, choice in (known | _NICKNAMES).items():
        if name.replace("_", "-") == text.lower().replace("_", "-"):
            return choice
    raise InputError("bad-platform", f"Unknown platform '{text}'. {suggest(text, known)}")


def platforms_of(tags: Iterable[Tag]) -> tuple[Platform, ...]:
    return tuple(sorted({Platform.of_tag(tag.platform) for tag in tags}, key=str))


def tagged_libc(tag: str) -> Version | None:
    """The oldest glibc that a manylinux tag promises, or the oldest musl of a musllinux one."""
    match = _TAG.fullmatch(tag)
    if not match or match["system"] not in ("manylinux", "musllinux"):
        return None
    version = match["version"] or _LEGACY_GLIBC.get(match["legacy"])
    return Version(version.replace("_", ".")) if version else None


def oldest_macos(python: str, mac: Platform) -> str:
    """That python.org's build of this Python runs on. It is cibuildwheel's usual target."""
    if mac == MACOS_ARM64:
        return "11.0"
    minor = Version(python.removesuffix("t")).minor
    return "10.15" if minor >= 14 else "10.13" if minor >= 12 else "10.9"


def host_glibc() -> str | None:
    library, version = platform.libc_ver()
    return version if library == "glibc" else None
