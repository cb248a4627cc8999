"""What a wheel's tags say of the machines that it is for."""

import re
from collections.abc import Iterable

from packaging.tags import Tag
from packaging.version import Version

ANY_PLATFORM = "any"
_LINUX = re.compile(r"(?:manylinux(_\d+_\d+|1|2010|2014)|linux)_(.+)")
_LEGACY_GLIBC = {"1": "2.5", "2010": "2.12", "2014": "2.17"}


def platforms_of(tags: Iterable[Tag]) -> tuple[str, ...]:
    """As the matrix names them: linux-x86_64, windows-amd64, and likewise macos-arm64."""
    return tuple(sorted({_platform_name(tag.platform) for tag in tags}))


def glibc_floor(tags: Iterable[Tag], used: str | None) -> Version | None:
    """Installers go by the tag and the loader by the symbols, so the higher is the floor."""
    tagged = min(filter(None, (_tagged_glibc(tag.platform) for tag in tags)), default=None)
    return max(filter(None, (tagged, Version(used) if used else None)), default=None)


def _platform_name(tag: str) -> str:
    if match := _LINUX.fullmatch(tag):
        return f"linux-{match[2]}"
    if match := re.fullmatch(r"(macos|musllinux)x?_\d+_\d+_(.+)", tag):
        return f"{match[1]}-{match[2]}"
    return tag.replace("win_", "windows-")


def _tagged_glibc(tag: str) -> Version | None:
    match = _LINUX.fullmatch(tag)
    if not match or not match[1]:
        return None
    return Version(_LEGACY_GLIBC.get(match[1]) or match[1][1:].replace("_", "."))
