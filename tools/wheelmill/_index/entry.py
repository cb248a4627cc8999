"""One wheel as an index lists it."""

import hashlib
import re
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Self

from packaging.version import Version
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    Field,
    PlainSerializer,
    PlainValidator,
)
from pydantic_core.core_schema import ValidationInfo

from wheelmill._advice.torch_fit import pinned_major
from wheelmill._base.errors import InputError, StepError
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import AUTO, WheelName, torch_label
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.wheel_variants import Properties
from wheelmill._wheel.dist import DistFile, read_metadata
from wheelmill._wheel.evidence import Evidence, Level
from wheelmill._wheel.pack import read_info_file

METADATA_SUFFIX = ".metadata"
# In a copy's .dist-info, it holds the name of the wheel that the copy is made from.
SOURCE_FILE = "wheelmill-source.txt"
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


def _read_properties(value: Any) -> Properties:
    return value if isinstance(value, Properties) else Properties.from_json(value)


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
            raise InputError(
                "wrong-file", f"{wheel.facts.name} has characters that no wheel has. Rename it."
            )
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
        trials = tuple(dict.fromkeys((*self.trials, *other.trials)))
        return self.following(other).model_copy(update={"trials": trials})

    def following(self, other: "Entry") -> Self:
        """With the other's yank or unyank, if that is the later one."""
        if _order_of_decision(other) <= _order_of_decision(self):
            return self
        return self.model_copy(update={"yanked": other.yanked, "yank_decided": other.yank_decided})

    @cached_property
    def wheel(self) -> WheelName:
        return WheelName.parse(self.file)

    @cached_property
    def audience(self) -> frozenset[tuple[str, str, Platform]]:
        """The Pythons and platforms that it is for, whatever its glibc."""
        return frozenset(
            (t.interpreter, t.abi, Platform.of_tag(t.platform)) for t in self.wheel.tags
        )

    @cached_property
    def auto_version(self) -> Version:
        """That of its copies in the index `auto`, such as 1.0+auto or 1.0+auto.cu12.torch2.10."""
        profile, wheel = self.profile, self.wheel
        parts = [AUTO]
        if major := max(profile.linked_cuda or profile.brought_cuda, default=pinned_major(profile)):
            parts.append(Cuda(major).label)
        if profile.needs_torch and profile.torch[0].is_one_series:
            pin = profile.torch[0].pin
            named = Version(pin) if pin else Version(min(profile.torch[0].named).base_version)
            parts.append(torch_label(named))
        elif wheel.label.torch:
            parts.append(torch_label(wheel.label.torch))
        if wheel.label.cxx11_abi is not None:
            parts.append(f"cxx11abi{wheel.label.cxx11_abi}")
        nightly_commit = (wheel.version.local or "").removeprefix(wheel.label.text)
        return Version(f"{wheel.release}+{'.'.join(parts)}{nightly_commit}")

    @property
    def is_pure(self) -> bool:
        return self.wheel.platforms == (ANY_PLATFORM,)

    @property
    def folder(self) -> str:
        return f"{self.wheel.index_name}/{self.wheel.name}"


class AutoEntry(Entry, frozen=True):
    """A file of the index `auto`: a copy of a listed wheel, as a wheel variant or a plain one."""

    source: Annotated[str, AfterValidator(_checked_name)]  # the name of that wheel
    properties: (
        Annotated[Properties, PlainValidator(_read_properties), PlainSerializer(Properties.to_json)]
        | None
    ) = None

    @property
    def label_key(self) -> tuple[object, ...]:
        """Files that share this must share their properties."""
        return (self.wheel.name, self.wheel.version, self.wheel.variant)


def read_entry(wheel: DistFile) -> Entry:
    return read_auto_entry(wheel) if wheel.distribution.is_auto else Entry.of(wheel)


def read_auto_entry(wheel: DistFile) -> AutoEntry:
    source = (read_info_file(wheel.path, SOURCE_FILE) or b"").decode("ascii", "replace").strip()
    if not _FILE_NAME.fullmatch(source):
        raise InputError(
            "wrong-file",
            f"{wheel.facts.name} has the local version +{AUTO}, which is kept for the copies that "
            "`wheelmill index` makes. Give it another.",
        )
    properties = wheel.distribution.variant_properties
    return AutoEntry(**dict(Entry.of(wheel)), source=source, properties=properties)


def _order_of_decision(entry: Entry) -> tuple[datetime, bool, str]:
    """The first catalogs kept no times. Between two of those, a yank wins."""
    decided = entry.yank_decided or datetime.min.replace(tzinfo=UTC)
    return (decided, entry.yanked is not None, entry.yanked or "")


def _passed_test(result: Evidence) -> PassedTest:
    found = result.environment
    words = {"gpu": "{}", "python": "Python {}", "torch": "torch {}", "emulator": "under {}"}
    places = (word.format(found[key]) for key, word in words.items() if found.get(key))
    return PassedTest(level=result.level, on=", ".join(places))
