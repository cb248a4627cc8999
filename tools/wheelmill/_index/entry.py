"""One wheel as an index lists it."""

import hashlib
import re
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, PlainValidator
from pydantic_core.core_schema import ValidationInfo

from wheelmill._base.errors import InputError
from wheelmill._support.profile import Profile
from wheelmill._targets.label import WheelName
from wheelmill._wheel.dist import DistFile, read_metadata
from wheelmill._wheel.evidence import Level, Result

METADATA_SUFFIX = ".metadata"
_FILE_NAME = re.compile(r"\w[\w.+!-]*\.whl", re.ASCII)


def _checked_name(file: str) -> str:
    if not _FILE_NAME.fullmatch(file):
        raise ValueError("not the name of a wheel")
    WheelName.parse(file)
    return file


def _read_profile(value: Any, entry: ValidationInfo) -> Profile:
    if isinstance(value, Profile):
        return value
    # A bad file name is missing here, and has an error of its own.
    file = entry.data.get("file")
    return Profile.from_json(value, WheelName.parse(file).tags if file else frozenset())


Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class PassedTest(BaseModel, frozen=True):
    level: Level
    on: str = ""


class Entry(BaseModel, frozen=True):
    file: Annotated[str, AfterValidator(_checked_name)]
    sha256: Sha256
    size: int
    summary: str = ""
    profile: Annotated[Profile, PlainValidator(_read_profile), PlainSerializer(Profile.to_json)]
    trials: tuple[PassedTest, ...] = ()
    url: Annotated[str, Field(pattern=r"^(?i:https?)://[!-~]+$")] | None = None  # None: beside
    metadata_sha256: Sha256 | None = None  # None: no metadata file lies beside the wheel
    yanked: str | None = None  # the reason

    @classmethod
    def of(cls, wheel: DistFile) -> Self:
        summary = wheel.distribution.summary
        if not _FILE_NAME.fullmatch(wheel.name):
            raise InputError(f"{wheel.facts.name} has characters that no wheel has. Rename it.")
        passed = (result for result in wheel.results if result.outcome == "passed")
        return cls(
            file=wheel.name,
            sha256=wheel.sha256,
            size=wheel.size,
            summary=summary or "",
            profile=Profile.of(wheel.facts),
            trials=tuple(dict.fromkeys(map(_passed_test, passed))),
            metadata_sha256=hashlib.sha256(read_metadata(wheel.path)).hexdigest(),
        )

    @cached_property
    def wheel(self) -> WheelName:
        return WheelName.parse(self.file)

    @property
    def folder(self) -> str:
        return f"{self.wheel.index_name}/{self.wheel.name}"


def _passed_test(result: Result) -> PassedTest:
    found = result.environment
    words = {"gpu": "{}", "python": "Python {}", "torch": "torch {}", "emulator": "under {}"}
    places = (word.format(found[key]) for key, word in words.items() if found.get(key))
    return PassedTest(level=result.level, on=", ".join(places))
