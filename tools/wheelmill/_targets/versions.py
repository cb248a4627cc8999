"""Versions of Python and torch, and ranges of them."""

import operator
import re
import sys
from collections.abc import Collection, Iterable
from functools import reduce

from packaging.ranges import VersionRange
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.version import InvalidVersion, Version

from wheelmill._base.errors import InputError

RUNNING_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OLDEST_PYTHON = "3.10"
# Far enough that a range which holds the last one has no upper end.
PYTHONS = tuple(f"3.{minor}" for minor in range(6, 30))
_FIRST_FREE_THREADED_MINOR = 13


def parse_python(text: str) -> str:
    """Such as 3.12, or 3.14t for the free-threaded build."""
    match = re.fullmatch(r"(?:cp|py|python ?)?3\.?([1-9][0-9])(?:\.[0-9]+)?(t?)", text.lower())
    if not match:
        message = f"'{text}' is not a Python version from 3.10 on. Write one like 3.12."
        raise InputError("bad-version", message)
    if match[2] and int(match[1]) < _FIRST_FREE_THREADED_MINOR:
        message = f"Python 3.{match[1]} has no free-threaded build. Use 3.13t or later."
        raise InputError("bad-version", message)
    return f"3.{match[1]}{match[2]}"


def is_free_threaded(python: str) -> bool:
    return python.endswith("t")


def cpython_tag(python: str) -> str:
    """Of a wheel for that Python alone, such as cp312-cp312 or cp314-cp314t."""
    abi = f"cp{python.replace('.', '')}"
    return f"{abi.removesuffix('t')}-{abi}"


def takes(python: str, tags: Collection[Tag]) -> bool:
    """Whether an installer in that Python takes a wheel with these tags, on their platform."""
    version = tuple(map(int, python.removesuffix("t").split(".")))
    interpreter, abi = cpython_tag(python).split("-")
    platforms = [tag.platform for tag in tags]
    # None lets packaging add the suffixes that old versions had.
    abis = [abi] if version >= (3, 8) else None
    accepted = {
        *cpython_tags(version, abis, platforms),
        *compatible_tags(version, interpreter, platforms),
    }
    return not accepted.isdisjoint(tags)


def parse_torch(text: str) -> str:
    match = re.fullmatch(r"(\d+\.\d+)(\.\d+)?(\.dev\d+)?", text, re.ASCII)
    if not match:
        raise InputError(
            "bad-version",
            f"'{text}' is not a torch release. Write one like 2.10.0, or a nightly like "
            "2.17.0.dev20261220, with no label: the CUDA version chooses that.",
        )
    return f"{match[1]}{match[2] or '.0'}{match[3] or ''}"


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


def parse_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise InputError(
            "bad-version", f"'{text}' is not a version. Write one like 1.0.0."
        ) from None
