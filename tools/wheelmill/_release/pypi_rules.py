"""What PyPI refuses and `twine check` lets through. It would show only in mid-upload."""

import re
import tarfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta

from packaging.metadata import RawMetadata, parse_email
from packaging.utils import canonicalize_name, canonicalize_version
from pypi_simple import DistributionPackage

from wheelmill._base.errors import suggest
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.pack import read_metadata

_OPEN_FOR = timedelta(days=14)
_MAX_SUMMARY = 512
_MAX_URL_LABEL = 32
_PLATFORM = re.compile(r"any|win32|linux_armv[67]l|(win|manylinux\d*|musllinux|macosx)_.+")
_BEFORE_LICENSE_FILES = ("1.0", "1.1", "1.2", "2.0", "2.1", "2.2", "2.3")


def wheel_refusals(file: DistFile, is_private: bool) -> Iterator[str]:
    """`is_private`: the server only follows PyPI's rules, so `Private ::` is in order."""
    distribution = file.distribution
    if distribution.version.local:
        yield (
            f"{file.name} has a local version, which PyPI refuses. Remove `files: all`, "
            "or set `rules: none` if this repository takes them."
        )
    for platform in sorted({tag.platform for tag in distribution.tags}):
        if not _PLATFORM.fullmatch(platform):
            yield f"{file.name} has the tag {platform}, which PyPI refuses. Repair the wheel."
    for requirement in distribution.requirements.all:
        if requirement.url:
            yield (
                f"{file.name} requires {requirement.name} by its address, which PyPI refuses. "
                "Require it by name."
            )
    fields, _ = parse_email(read_metadata(file.path))
    with zipfile.ZipFile(file.path) as archive:
        members = archive.namelist()
    yield from _metadata_refusals(fields, is_private)
    yield from _missing_licenses(file, fields, f"{distribution.dist_info}/licenses", members)


def sdist_refusals(file: DistFile, is_private: bool) -> Iterator[str]:
    top = file.name.removesuffix(".tar.gz")
    try:
        with tarfile.open(file.path) as archive:
            members = archive.getnames()
            info = archive.extractfile(f"{top}/PKG-INFO")
            fields, _ = parse_email(info.read() if info else b"")
    except (tarfile.TarError, EOFError, KeyError, OSError):
        yield f"{file.name} has no readable {top}/PKG-INFO, which PyPI refuses. Build it again."
        return
    yield from _metadata_refusals(fields, is_private)
    yield from _missing_licenses(file, fields, top, members)


def _metadata_refusals(fields: RawMetadata, is_private: bool) -> Iterator[str]:
    """They name the package, since all of its files have the same fault."""
    package = fields.get("name")
    if (length := len(fields.get("summary", ""))) > _MAX_SUMMARY:
        yield (
            f"The summary of {package} has {length} characters, and PyPI stops at "
            f"{_MAX_SUMMARY}. Shorten the project's `description`."
        )
    for classifier in fields.get("classifiers", ()):
        if fix := _classifier_fix(classifier, is_private):
            yield f"{package} has the classifier '{classifier}', which PyPI refuses. {fix}"
    for label in fields.get("project_urls", ()):
        if len(label) > _MAX_URL_LABEL:
            yield (
                f"{package} names a link '{label}', and PyPI stops at {_MAX_URL_LABEL} "
                "characters. Shorten it."
            )


def _classifier_fix(classifier: str, is_private: bool) -> str | None:
    from trove_classifiers import classifiers, deprecated_classifiers

    if classifier in classifiers:
        return None
    if classifier.lower().startswith("private ::"):
        return None if is_private else "Remove it, if the package is meant to be public."
    if classifier in deprecated_classifiers:
        successors = deprecated_classifiers[classifier]
        return f"Use '{successors[0]}'." if successors else "Remove it."
    nearest = suggest(classifier, classifiers)
    guess = f"{nearest} " if nearest.endswith("?") else "Remove it. "
    return f"{guess}If it is new, upgrade trove-classifiers."


def _missing_licenses(
    file: DistFile, fields: RawMetadata, folder: str, members: Collection[str]
) -> Iterator[str]:
    if fields.get("metadata_version") in _BEFORE_LICENSE_FILES:
        return
    for name in fields.get("license_files", ()):
        if f"{folder}/{name}" not in members:
            yield (
                f"{file.name} names the License-File {name} but lacks {folder}/{name}, which "
                "PyPI refuses. Have the build backend pack it, or correct `license-files`."
            )


def closed_releases(
    new: Iterable[DistFile], listed: Iterable[DistributionPackage]
) -> Iterator[str]:
    """PyPI takes no further file for a version whose first one is older than 14 days."""
    opened: dict[tuple[str, str], datetime] = {}
    for link in listed:
        if link.upload_time:
            key, time = _release_of(link.filename), link.upload_time.astimezone(UTC)
            opened[key] = min(time, opened.get(key, time))
    for file in new:
        since = opened.get(_release_of(file.name))
        if since and datetime.now(UTC) - since > _OPEN_FOR:
            yield (
                f"{file.name} would join a version that was first uploaded on {since:%Y-%m-%d}, "
                f"and PyPI takes no new files after {_OPEN_FOR.days} days. Release a new version."
            )


def _release_of(file: str) -> tuple[str, str]:
    if file.endswith(".whl"):
        name, _, rest = file.partition("-")
        version = rest.partition("-")[0]
    else:
        name, _, version = re.sub(r"\.(tar\.gz|zip)$", "", file).rpartition("-")
    return canonicalize_name(name), canonicalize_version(version)
