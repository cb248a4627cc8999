"""Sizes, times and lists, as people type and read them."""

import re
import shlex
import sys
from typing import Any

from wheelmill._base.errors import InputError

_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_DURATION_PART = (
    r"(\d+(?:\.\d+)?|\.\d+)\s*(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"
)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?b)", text.strip().lower())
    if not match or not float(match[1]):
        message = f"'{text}' is not a size. Write one with its unit, like 25 MB or 2 GiB."
        raise InputError("bad-size", message)
    return round(float(match[1]) * _UNITS[match[2]])


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def parse_duration(text: str) -> float:
    """In seconds. A bare number could be any unit, and so is refused."""
    plain = text.strip().lower()
    parts = re.findall(_DURATION_PART, plain) if not re.sub(_DURATION_PART, "", plain) else []
    seconds = sum(float(number) * _SECONDS_IN[unit[0]] for number, unit in parts)
    if not seconds:
        message = f"'{text}' is not a length of time. Write one with its unit, like 5h or 1h30m."
        raise InputError("bad-value", message)
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s"


def split_words(value: object) -> Any:
    """Let `a; b`, `a, b`, `a b` and a YAML list all mean the same list."""
    return re.findall(r"[^;,\s]+", value) if isinstance(value, str) else value


def quoted(word: str) -> str:
    """For a command to paste. Double quotes where they are enough, since cmd knows no others."""
    if re.fullmatch(r"[\w:/.%~-]+", word, re.ASCII):
        return word
    is_plain = re.fullmatch(r"(?:[\w:/.%~=+@<>,;*\[\] -]|\\(?=[\w.]))+", word, re.ASCII)
    is_windows_path = sys.platform == "win32" and "\\" in word
    return f'"{word}"' if is_plain or is_windows_path else shlex.quote(word)
