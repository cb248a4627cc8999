"""What a Linux platform tag lets a library ask of the system, from auditwheel's policy files."""

import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from wheelmill._targets.platform import Platform, tagged_libc

_LOADER = re.compile(r"ld-linux.*|ld64\.so\..*|ld-musl-.*|libc\.musl-.*")
# These version every symbol, so one that has no version was not found in them at link time.
_RUNTIME = re.compile(r"lib(c|m|mvec|dl|rt|anl|resolv|util|pthread|stdc\+\+|gcc_s)\.so\.\d")


@dataclass(frozen=True)
class Policy:
    tag: str
    glibc: Version | None  # None for musl
    libraries: frozenset[str]
    versions: Mapping[str, list[str]]  # "GLIBCXX" -> ["3.4", "3.4.1", ...]

    def provides(self, library: str) -> bool:
        return library in self.libraries or _LOADER.fullmatch(library) is not None

    def allows(self, symbol_version: str) -> bool:
        family, _, version = symbol_version.partition("_")
        if family == "GLIBC":
            if self.glibc is None:
                return False
            if number := re.match(r"[0-9]{1,3}\.[0-9]{1,3}", version):
                return Version(number[0]) <= self.glibc
        return family not in self.versions or version in self.versions[family]


def policy_for(tag: str) -> Policy | None:
    """None for a tag that promises nothing about the system, such as linux_x86_64."""
    if not (version := tagged_libc(tag)):
        return None
    platform = Platform.of_tag(tag)
    family, machine = "manylinux" if platform.is_linux else "musllinux", platform.machine
    rows = [row for row in _rows(family) if machine in row["symbol_versions"]] or _rows(family)
    # A tag between two policies gets the later one, so that no sound wheel is refused.
    row = next((row for row in rows if _version(row) >= version), None)
    return Policy(
        tag=tag,
        glibc=version if family == "manylinux" else None,
        libraries=frozenset((row or rows[-1])["lib_whitelist"]),
        versions=row["symbol_versions"].get(machine, {}) if row else {},
    )


def is_system_library(name: str) -> bool:
    """Whether the newest policy counts on every Linux system to have it."""
    return name in _rows("manylinux")[-1]["lib_whitelist"] or _LOADER.fullmatch(name) is not None


def is_runtime(name: str) -> bool:
    """The loader, a part of the C library, or the C++ runtime."""
    return bool(_RUNTIME.fullmatch(name) or _LOADER.fullmatch(name))


def _version(row: Mapping[str, Any]) -> Version:
    return Version(".".join(row["name"].split("_")[1:]))


@cache
def _rows(family: str) -> list[dict[str, Any]]:
    # Found without an import: auditwheel's own policy code runs only on Linux.
    spec = importlib.util.find_spec("auditwheel")
    assert spec and spec.origin, "auditwheel is a dependency"
    text = (Path(spec.origin).parent / "policy" / f"{family}-policy.json").read_bytes()
    return sorted((row for row in json.loads(text) if row["name"] != "linux"), key=_version)
