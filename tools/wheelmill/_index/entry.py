"""One wheel as an index lists it."""

import hashlib
import re
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    Field,
    PlainSerializer,
    PlainValidator,
)
from pydantic_core.core_schema import ValidationInfo

from wheelmill._base.errors import InputError, StepError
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


def _writable(text: str) -> str:
    """The first catalogs could take a reason that no page can hold."""
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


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
    yanked: Annotated[str, AfterValidator(_writable)] | None = None  # the reason
    yank_decided: AwareDatetime | None = None  # when it was last yanked, or that was taken back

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

    def merged_with(self, other: "Entry") -> Self:
        """What two catalogs know of one file. Whichever comes first, the later decision stands."""
        if self.sha256 != other.sha256:
            raise StepError(
                f"The index already lists {self.file} with other bytes. "
                "A published name never changes: release a new version."
            )
        last = other if _order_of_decision(other) > _order_of_decision(self) else self
        trials = tuple(dict.fromkeys((*self.trials, *other.trials)))
        update = {"yanked": last.yanked, "yank_decided": last.yank_decided, "trials": trials}
        return self.model_copy(update=update)

    @cached_property
    def wheel(self) -> WheelName:
        return WheelName.parse(self.file)

    @property
    def folder(self) -> str:
        return f"{self.wheel.index_name}/{self.wheel.name}"


def _order_of_decision(entry: Entry) -> tuple[datetime, bool, str]:
    """The first catalogs kept no times. Between two of those, a yank wins."""
    decided = entry.yank_decided or datetime.min.replace(tzinfo=UTC)
    return (decided, entry.yanked is not None, entry.yanked or "")


def _passed_test(result: Result) -> PassedTest:
    found = result.environment
    words = {"gpu": "{}", "python": "Python {}", "torch": "torch {}", "emulator": "under {}"}
    places = (word.format(found[key]) for key, word in words.items() if found.get(key))
    return PassedTest(level=result.level, on=", ".join(places))
