"""wheelmill.lock: for each need, the names, versions, builds and hashes that satisfy it."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import write_text

LOCK_FILE = "wheelmill.lock"
_SCHEMA = 1
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    sha256: str  # a requirement has one per file, parted by spaces
    build: str = ""
    subdir: str = ""
    archive: str = ""  # conda's older format, tar.bz2, where a package has no other
    marker: str = ""
    headers_sha256: str = ""


@dataclass(frozen=True)
class Solution:
    specs: tuple[str, ...]
    pins: tuple[Pin, ...]


def read_lock(path: Path) -> dict[str, Solution]:
    try:
        stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if stored["schema"] > _SCHEMA:
            raise InputError(f"{path} is from a newer wheelmill. Upgrade wheelmill.")
        return {
            key: Solution(tuple(entry["specs"]), tuple(map(_read_pin, entry["pins"])))
            for key, entry in stored.get("needs", {}).items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged: {error}. Restore it, or delete it and run `wheelmill lock`."
        ) from None


def _read_pin(table: dict[str, str]) -> Pin:
    pin = Pin(**table)
    if not all(_SHA256.fullmatch(value) for value in pin.sha256.split(" ")):
        raise ValueError(f"the sha256 of {pin.name} is not 64 hex digits")
    return pin


def write_lock(path: Path, solutions: Mapping[str, Solution]) -> None:
    lines = ["# Written by `wheelmill lock`. Commit it; do not edit it.", f"schema = {_SCHEMA}"]
    for key, solution in sorted(solutions.items()):
        lines += ["", f"[needs.{json.dumps(key)}]", f"specs = {json.dumps(solution.specs)}"]
        lines += ["pins = [", *(f"    {{ {_inline(pin)} }}," for pin in solution.pins), "]"]
    write_text(path, "\n".join(lines) + "\n")


def _inline(pin: Pin) -> str:
    fields = sorted(asdict(pin).items(), key=lambda field: field[0].endswith("sha256"))
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in fields if value)
