"""What PyPI refuses and `twine check` lets through. It would show only in mid-upload."""

import re
import tarfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from email.utils import parseaddr

from packaging.metadata import RawMetadata, parse_email
from pypi_simple import DistributionPackage

from wheelmill._base.errors import suggest
from wheelmill._base.units import format_size
from wheelmill._release.model import release_of
from wheelmill._targets.label import wheels_among
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.pack import read_metadata

OPEN_FOR = timedelta(days=14)
_MAX_RATIO, _RATIO_COUNTS_FROM = 50, 64 * 2**20  # of a wheel's unpacked size to its own
_WEB_ADDRESS = re.compile(
    r"https?:(//([^/?#]*@)?(\[[^/]+\]|[\w.~%!$&'()*+,;=-]*)(:\d*)?([/?#].*)?|(?!//).*)",
    re.ASCII | re.IGNORECASE | re.DOTALL,
)
_MAIL_ADDRESS = re.compile(r"[^@\s]+@([\w-]+\.)+(?P<top>[\w-]*[^\W\d_])")
_RESERVED_DOMAINS = ("arpa", "invalid", "local", "localhost", "onion", "test")
_MAX_SUMMARY = 512
_MAX_URL_LABEL = 32
_PLATFORM = re.compile(
    r"any|win32|linux_armv[67]l|(win|manylinux\d*|musllinux|macosx|ios|android|pyemscripten)_.+"
)
_BEFORE_LICENSE_FILES = ("1.0", "1.1", "1.2", "2.0", "2.1", "2.2", "2.3")


def name_refusals(name: str) -> list[str]:
    if not (wheel := wheels_among([name]).get(name)):
        return []
    refusals = [
        f"{name} has the tag {platform}, which PyPI refuses. Repair the wheel."
        for platform in sorted({tag.platform for tag in wheel.tags})
        if not _PLATFORM.fullmatch(platform)
    ]
    if wheel.version.local:
        refusals.append(
            f"{name} has a local version, which PyPI refuses. Remove `files: all`, "
            "or set `rules: none` if this repository takes them."
        )
    return refusals


def wheel_refusals(file: DistFile, is_private: bool) -> Iterator[str]:
    """`is_private`: the server only follows PyPI's rules, so `Private ::` is in order."""
    distribution = file.distribution
    yield from name_refusals(file.name)
    for requirement in distribution.requirements.all:
        if requirement.url:
            yield (
                f"{file.name} requires {requirement.name} by its address, which PyPI refuses. "
                "Require it by name."
            )
    fields, _ = parse_email(read_metadata(file.path))
    with zipfile.ZipFile(file.path) as archive:
        members = archive.namelist()
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(_RATIO_COUNTS_FROM, _MAX_RATIO * file.size):
        yield (
            f"{file.name} unpacks to {format_size(unpacked)}, over {_MAX_RATIO} times its size, "
            "which PyPI refuses. If it is sliced, that leaves zeros: set `slice = false`, or make "
            "the all-GPU wheel the default."
        )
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
    links = [fields.get("home_page"), fields.get("download_url")]
    for link in [*filter(None, links), *fields.get("project_urls", {}).values()]:
        if not _WEB_ADDRESS.fullmatch(link):
            yield (
                f"{package} links to '{link}', which PyPI refuses. "
                "Give a whole address that starts with https://, or remove it."
            )
    for text in filter(None, (fields.get("author_email"), fields.get("maintainer_email"))):
        found = _MAIL_ADDRESS.fullmatch(address := parseaddr(text)[1])
        if address and (not found or found["top"].lower() in _RESERVED_DOMAINS):
            yield (
                f"{package} gives the e-mail address '{address}', which PyPI refuses. "
                "Correct it, or remove it."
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


def closed_since(name: str, listed: Iterable[DistributionPackage]) -> datetime | None:
    """PyPI takes no further file for a version whose first one is older than 14 days."""
    same = (link for link in listed if release_of(link.filename) == release_of(name))
    times = (link.upload_time.astimezone(UTC) for link in same if link.upload_time)
    since = min(times, default=None)
    return since if since and datetime.now(UTC) - since > OPEN_FOR else None


def closed_releases(
    new: Iterable[DistFile], listed: Collection[DistributionPackage]
) -> Iterator[str]:
    for file in new:
        if since := closed_since(file.name, listed):
            yield (
                f"{file.name} would join a version that was first uploaded on {since:%Y-%m-%d}, "
                f"and PyPI takes no new files after {OPEN_FOR.days} days. Release a new version."
            )
