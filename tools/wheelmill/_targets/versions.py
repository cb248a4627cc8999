"""Versions of Python and torch, and ranges of them."""

import operator
import re
import sys
from collections.abc import Iterable
from functools import reduce

from packaging.ranges import VersionRange
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag

from wheelmill._base.errors import InputError

RUNNING_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OLDEST_PYTHON = "3.10"
# Far enough that a range which holds the last one has no upper end.
PYTHONS = tuple(f"3.{minor}" for minor in range(6, 30))


def parse_python(text: str) -> str:
    match = re.fullmatch(r"(?:cp|py|python ?)?3\.?([1-9][0-9])(?:\.[0-9]+)?", text.lower())
    if not match:
        raise InputError(f"'{text}' is not a Python version from 3.10 on. Write one like 3.12.")
    return f"3.{match[1]}"


def parse_torch(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", text, re.ASCII):
        raise InputError(f"'{text}' is not a torch release. Write one like 2.10.0.")
    return text if text.count(".") == 2 else f"{text}.0"


def is_nightly(torch: str) -> bool:
    return ".dev" in torch


def series(prefix: object) -> VersionRange:
    """Every version that starts so, such as 3.12.0rc1 and 3.12.7 for 3.12."""
    return SpecifierSet(f"=={prefix}.*").to_range()


def union(ranges: Iterable[VersionRange]) -> VersionRange:
    return reduce(operator.or_, ranges, VersionRange.empty())


def allowed_pythons(tags: Iterable[Tag], required: SpecifierSet | None = None) -> VersionRange:
    """Those on which an installer takes a wheel. With no tags, only `required` limits them."""
    tagged = [_pythons_of(tag) for tag in tags] or [VersionRange.full()]
    return union(tagged) & (required or SpecifierSet()).to_range()


def _pythons_of(tag: Tag) -> VersionRange:
    match = re.fullmatch(r"([a-z]{2})([0-9])([0-9]{0,3})", tag.interpreter)
    if not match:
        return VersionRange.empty()
    version = f"{match[2]}.{match[3]}".rstrip(".")
    if match[1] == "py" or tag.abi.startswith("abi3"):
        return SpecifierSet(f">={version}.dev0,=={match[2]}.*").to_range()
    return series(version)


def pythons_in(allowed: VersionRange) -> list[str]:
    return [python for python in PYTHONS if not allowed.is_disjoint(series(python))]


def choose_python(allowed: VersionRange, preferred: str) -> str | None:
    """That one, or else the oldest that wheelmill can install."""
    choices = (preferred, *PYTHONS[PYTHONS.index(OLDEST_PYTHON) :])
    # Its latest patch release is the one that gets installed.
    return next((python for python in choices if f"{python}.99" in allowed), None)
