"""What the file name and the .dist-info folder say. Contradictions are left for the gate."""

import base64
import csv
import io
from collections.abc import Callable, Iterable, Mapping
from configparser import ConfigParser
from configparser import Error as ConfigError
from contextlib import suppress
from itertools import chain
from typing import TypeVar

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelmill._base.errors import InputError
from wheelmill._targets.label import WheelName
from wheelmill._targets.platform import ANY_PLATFORM
from wheelmill._targets.versions import allowed_pythons
from wheelmill._targets.wheel_variants import VARIANT_FILE, read_variant
from wheelmill._wheel.facts import Distribution
from wheelmill._wheel.readers.members import CorruptError, printable
from wheelmill._wheel.requirements import Requirements

_Value = TypeVar("_Value")
ENTRY_POINTS = "entry_points.txt"


def find_dist_infos(paths: Iterable[str]) -> list[str]:
    folders = {path.partition("/")[0] for path in paths if "/" in path}
    return sorted(folder for folder in folders if folder.endswith(".dist-info"))


def read_distribution(
    wheel_name: str | None, dist_infos: list[str], texts: Mapping[str, bytes]
) -> Distribution:
    """`texts` holds the first .dist-info's files by their names in it."""
    headers = read_headers(texts.get("METADATA", b""))
    headers["tag"] = read_headers(texts.get("WHEEL", b"")).get("tag", [])
    invalid: list[str] = []

    def parse_all(field: str, parse: Callable[[str], _Value]) -> list[_Value]:
        values = []
        for text in headers.get(field.lower(), []):
            line = printable(" ".join(text.split()))
            try:
                values.append(parse(line))
            except (ValueError, RecursionError):
                invalid.append(f"{field}: {line}")
        return values

    wheel_tags = frozenset().union(*parse_all("Tag", parse_tag))
    required = tuple(parse_all("Requires-Dist", Requirement))
    requires_python = next(iter(parse_all("Requires-Python", SpecifierSet)), None)
    variant, properties, variant_fault = None, None, None
    try:
        if VARIANT_FILE in texts:
            variant, properties = read_variant(texts[VARIANT_FILE])
    except ValueError as error:
        variant_fault = printable(str(error))
    try:
        if wheel_name:
            named = WheelName.parse(printable(wheel_name))
        else:
            stem, _, version = dist_infos[0].removesuffix(".dist-info").rpartition("-")
            named = WheelName(
                canonicalize_name(stem), Version(version), wheel_tags, variant=variant
            )
    except InvalidVersion:
        message = f"'{dist_infos[0]}' is not named NAME-VERSION.dist-info."
        raise InputError("damaged-file", message) from None
    except ValueError as error:
        message = f"{error}. Name it NAME-VERSION-PYTHON-ABI-PLATFORM.whl."
        raise InputError("wrong-file", message) from None
    platform = next(iter(named.platforms), ANY_PLATFORM)
    return Distribution(
        **vars(named),
        requirements=Requirements(required, platform, allowed_pythons(named.tags, requires_python)),
        dist_info=next(iter(dist_infos), None),
        dist_info_count=len(dist_infos),
        metadata_name=next(iter(parse_all("Name", str)), None),
        metadata_version=next(iter(parse_all("Version", str)), None),
        summary=next(iter(parse_all("Summary", str)), None),
        wheel_tags=wheel_tags,
        requires_python=requires_python,
        invalid_fields=tuple(invalid),
        manifest=parse_manifest(texts["RECORD"]) if "RECORD" in texts else None,
        commands=_command_modules(texts.get(ENTRY_POINTS, b"")),
        stated_variant=variant,
        variant_properties=properties,
        variant_fault=variant_fault,
    )


def _command_modules(text: bytes) -> tuple[str, ...]:
    groups = ConfigParser(delimiters="=", interpolation=None, strict=False)
    with suppress(ConfigError):  # it keeps what it could read
        groups.read_string(text.decode("utf-8", "replace"))
    lines = (groups[name].values() for name in ("console_scripts", "gui_scripts") if name in groups)
    return tuple(sorted({line.partition(":")[0].strip() for line in chain.from_iterable(lines)}))


def spelled_hash(algorithm: str, digest: bytes) -> str:
    """As RECORD has it."""
    return f"{algorithm}={base64.urlsafe_b64encode(digest).rstrip(b'=').decode()}"


def parse_manifest(text: bytes) -> dict[str, tuple[str, str]]:
    try:
        rows = list(csv.reader(io.StringIO(text.decode("utf-8", "replace"), newline="")))
    except csv.Error as error:
        raise CorruptError(f"its RECORD is not CSV ({error})") from None
    padded = ([*map(printable, row), "", ""] for row in rows if row)
    return {row[0]: (row[1], row[2]) for row in padded}


def read_headers(text: bytes) -> dict[str, list[str]]:
    """The values of each field of a METADATA, PKG-INFO or WHEEL file, by its name in lower case."""
    known, others = parse_email(text.decode("utf-8", "replace"))
    for key, value in known.items():
        if isinstance(value, str | list):
            others[key.replace("_", "-")] = [value] if isinstance(value, str) else value
    return others
