"""What the file name and the .dist-info folder say. Contradictions are left for the gate."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping
from email.message import Message
from email.parser import HeaderParser
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from wheelmill._base.errors import InputError
from wheelmill._wheel.facts import Distribution
from wheelmill._wheel.readers.bounded import CorruptError, printable

_Value = TypeVar("_Value")


def find_dist_infos(paths: Iterable[str]) -> list[str]:
    folders = {path.partition("/")[0] for path in paths if "/" in path}
    return sorted(folder for folder in folders if folder.endswith(".dist-info"))


def read_distribution(
    wheel_name: str | None, dist_infos: list[str], texts: Mapping[str, bytes]
) -> Distribution:
    """`texts` holds the first .dist-info's files by their names in it."""
    metadata, wheel = (_headers(texts.get(name, b"")) for name in ("METADATA", "WHEEL"))
    invalid: list[str] = []

    def parse_all(headers: Message, field: str, parse: Callable[[str], _Value]) -> list[_Value]:
        values = []
        for text in headers.get_all(field, []):
            line = printable(" ".join(str(text).split()))
            try:
                values.append(parse(line))
            except (ValueError, RecursionError):
                invalid.append(f"{field}: {line}")
        return values

    wheel_tags = frozenset().union(*parse_all(wheel, "Tag", parse_tag))
    requirements = tuple(parse_all(metadata, "Requires-Dist", Requirement))
    requires_python = next(iter(parse_all(metadata, "Requires-Python", SpecifierSet)), None)
    try:
        if wheel_name:
            name, version, _, tags = parse_wheel_filename(printable(wheel_name))
        else:
            stem, _, version_text = dist_infos[0].removesuffix(".dist-info").rpartition("-")
            name, version, tags = canonicalize_name(stem), Version(version_text), wheel_tags
    except InvalidVersion:
        raise InputError(f"'{dist_infos[0]}' is not named NAME-VERSION.dist-info.") from None
    except ValueError as error:
        raise InputError(f"{error}. Name it NAME-VERSION-PYTHON-ABI-PLATFORM.whl.") from None
    return Distribution(
        name=name,
        version=version,
        tags=tags,
        dist_info=next(iter(dist_infos), None),
        dist_info_count=len(dist_infos),
        metadata_name=next(iter(parse_all(metadata, "Name", str)), None),
        metadata_version=next(iter(parse_all(metadata, "Version", str)), None),
        wheel_tags=wheel_tags,
        requires_python=requires_python,
        requirements=requirements,
        invalid_fields=tuple(invalid),
        manifest=parse_manifest(texts["RECORD"]) if "RECORD" in texts else None,
    )


def parse_manifest(text: bytes) -> dict[str, tuple[str, str]]:
    try:
        rows = list(csv.reader(io.StringIO(text.decode("utf-8", "replace"), newline="")))
    except csv.Error as error:
        raise CorruptError(f"its RECORD is not CSV ({error})") from None
    padded = ([*map(printable, row), "", ""] for row in rows if row)
    return {row[0]: (row[1], row[2]) for row in padded}


def _headers(text: bytes) -> Message:
    return HeaderParser().parsestr(text.decode("utf-8", "replace"))
