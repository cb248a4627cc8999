"""What a Linux platform tag lets a library ask of the system, from auditwheel's policy files."""

import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

_TAG = re.compile(r"(manylinux|musllinux)_(\d{1,3})_(\d{1,3})_(.+)")
_OLD_NAMES = {"manylinux1": "2_5", "manylinux2010": "2_12", "manylinux2014": "2_17"}
_LOADER = re.compile(r"ld-linux.*|ld64\.so\..*|ld-musl-.*|libc\.musl-.*")


@dataclass(frozen=True)
class Policy:
    tag: str
    glibc: tuple[int, int] | None  # None for musl
    libraries: frozenset[str]
    versions: Mapping[str, list[str]]  # "GLIBCXX" -> ["3.4", "3.4.1", ...]

    def provides(self, library: str) -> bool:
        return library in self.libraries or _LOADER.fullmatch(library) is not None

    def allows(self, symbol_version: str) -> bool:
        family, _, version = symbol_version.partition("_")
        if family == "GLIBC":
            if self.glibc is None:
                return False
            if number := re.match(r"(\d{1,3})\.(\d{1,3})", version):
                return (int(number[1]), int(number[2])) <= self.glibc
        return family not in self.versions or version in self.versions[family]


def policy_for(platform: str) -> Policy | None:
    """None for a tag that promises nothing about the system, such as linux_x86_64."""
    old_name, _, machine = platform.partition("_")
    spelled = f"manylinux_{_OLD_NAMES[old_name]}_{machine}" if old_name in _OLD_NAMES else platform
    match = _TAG.fullmatch(spelled)
    if not match:
        return None
    family, version, machine = match[1], (int(match[2]), int(match[3])), match[4]
    rows = [row for row in _rows(family) if machine in row["symbol_versions"]] or _rows(family)
    # A tag between two policies gets the later one, so that no sound wheel is refused.
    row = next((row for row in rows if _version(row) >= version), None)
    return Policy(
        tag=platform,
        glibc=version if family == "manylinux" else None,
        libraries=frozenset((row or rows[-1])["lib_whitelist"]),
        versions=row["symbol_versions"].get(machine, {}) if row else {},
    )


def _version(row: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, row["name"].split("_")[1:]))


@cache
def _rows(family: str) -> list[dict[str, Any]]:
    # Found without an import: auditwheel's own policy code runs only on Linux.
    spec = importlib.util.find_spec("auditwheel")
    assert spec and spec.origin, "auditwheel is a dependency"
    text = (Path(spec.origin).parent / "policy" / f"{family}-policy.json").read_bytes()
    return sorted((row for row in json.loads(text) if row["name"] != "linux"), key=_version)
