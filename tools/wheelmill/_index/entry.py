"""One wheel as an index lists it."""

import hashlib
import re
import zipfile
from collections.abc import Sequence
from email.parser import BytesHeaderParser
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version
from pydantic import AfterValidator, Field

from wheelmill._base.errors import InputError
from wheelmill._support.profile import Profile, Stored
from wheelmill._targets.tags import ANY_PLATFORM, glibc_floor, platforms_of
from wheelmill._wheel.evidence import Level, Result
from wheelmill._wheel.facts import Facts

METADATA_SUFFIX = ".metadata"
_FILE_NAME = re.compile(r"\w[\w.+!-]*\.whl", re.ASCII)


def _checked_name(file: str) -> str:
    if not _FILE_NAME.fullmatch(file):
        raise ValueError("not the name of a wheel")
    parse_wheel_filename(file)
    return file


Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class PassedTest(Stored):
    """A test that the wheel passed."""

    level: Level
    on: str = ""


class Entry(Stored):
    file: Annotated[str, AfterValidator(_checked_name)]
    sha256: Sha256
    size: int
    summary: str = ""
    profile: Profile
    trials: tuple[PassedTest, ...] = ()
    url: Annotated[str, Field(pattern=r"^(?i:https?)://[!-~]+$")] | None = None  # None: beside
    metadata_sha256: Sha256 | None = None  # None: no metadata file lies beside the wheel
    yanked: str | None = None  # the reason

    @classmethod
    def of(cls, wheel: Path, sha256: str, facts: Facts, results: Sequence[Result] = ()) -> Self:
        if not _FILE_NAME.fullmatch(wheel.name):
            raise InputError(f"{facts.name} has characters that no wheel's name has. Rename it.")
        metadata = read_metadata(wheel)
        summary = BytesHeaderParser().parsebytes(metadata).raw_items()
        text = next((value for key, value in summary if key.lower() == "summary"), "")
        return cls(
            file=wheel.name,
            sha256=sha256,
            size=facts.size,
            summary=text.encode("utf-8", "surrogateescape").decode("utf-8", "replace"),
            profile=Profile.of(facts),
            trials=tuple(dict.fromkeys(_trial(r) for r in results if r.outcome == "passed")),
            metadata_sha256=hashlib.sha256(metadata).hexdigest(),
        )

    @cached_property
    def name(self) -> str:
        return parse_wheel_filename(self.file)[0]

    @cached_property
    def version(self) -> Version:
        return parse_wheel_filename(self.file)[1]

    @cached_property
    def tags(self) -> frozenset[Tag]:
        return parse_wheel_filename(self.file)[3]

    @cached_property
    def release(self) -> Version:
        return Version(self.version.public)

    @cached_property
    def index_name(self) -> str:
        """The name of its index: cu128-sm90 for +cu128.sm90, with or without a nightly's commit."""
        label = self.version.local
        if not label:
            return "pure" if self.platforms == (ANY_PLATFORM,) else "default"
        if self.version.is_devrelease:
            label = re.sub(r"\.g[0-9a-f]{7}$", "", label)
        return re.sub(r"\.(?=[a-z])", "-", label)

    @cached_property
    def platforms(self) -> tuple[str, ...]:
        return platforms_of(self.tags)

    @cached_property
    def glibc(self) -> Version | None:
        return glibc_floor(self.tags, self.profile.glibc)

    @property
    def folder(self) -> str:
        return f"{self.index_name}/{self.name}"


def read_metadata(wheel: Path) -> bytes:
    """The exact bytes, since installers check them against the hash on the page."""
    with zipfile.ZipFile(wheel) as archive:
        names = [n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)]
        if len(names) != 1:
            raise InputError(f"{wheel} has {len(names)} METADATA files, not one. Rebuild it.")
        return archive.read(names[0])


def _trial(result: Result) -> PassedTest:
    found = result.environment
    words = {"gpu": "{}", "python": "Python {}", "torch": "torch {}", "emulator": "under {}"}
    places = (word.format(found[key]) for key, word in words.items() if found.get(key))
    return PassedTest(level=result.level, on=", ".join(places))
