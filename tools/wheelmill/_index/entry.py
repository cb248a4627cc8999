"""What an index knows of one wheel, so that nobody has to fetch it."""

import hashlib
import posixpath
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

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

from wheelmill._advice.diagnosis import pinned_major
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest
from wheelmill._index.old_pages import Sha256, SitePath
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import AUTO, Label, WheelName, torch_label
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.wheel_variants import Properties
from wheelmill._wheel.evidence import DistFile, Evidence, Level
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.pack import read_info_file, read_metadata

METADATA_SUFFIX = ".metadata"
# In a copy's .dist-info, it holds the name of the wheel that the copy is made from.
SOURCE_FILE = "wheelmill-source.txt"
_FILE_NAME = re.compile(r"\w[\w.+!-]*\.whl", re.ASCII)
_OTHER_GPUS = re.compile(r"(?<![a-z])(rocm|hip|xpu|sycl|metal|vulkan)(?![a-z])")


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


def _checked_version(text: str) -> str:
    return str(Version(text))


VersionText = Annotated[str, AfterValidator(_checked_version)]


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
    # Each of these two is kept only where its name and its requirements do not tell.
    meaning: Annotated[str, Field(pattern=r"^[a-z0-9.]+$")] | None = None  # of its label
    torches: tuple[VersionText, ...] = ()  # those that it is built for
    recipe: str | None = None  # a hash of somebody else's sources, and of what was laid over them
    # Its places, from the folder `nightly` on. It lies in the first index.
    indexes: tuple[SitePath | Literal["."], ...] = ()  # none: the one that is named after its label
    pages: tuple[SitePath, ...] = ()  # for --find-links
    nightly: SitePath | None = None

    @classmethod
    def of(cls, wheel: DistFile) -> Self:
        summary = wheel.distribution.summary
        if not _FILE_NAME.fullmatch(wheel.name):
            message = f"{wheel.facts.name} has characters that no wheel has. Rename it."
            raise InputError("wrong-file", message)
        passed = (result for result in wheel.results if result.outcome == "passed")
        profile, record = Profile.of(wheel.facts), wheel.facts.record
        torches = _torches_in_record(wheel.facts)
        return cls(
            file=wheel.name,
            sha256=wheel.sha256,
            size=wheel.size,
            summary=summary or "",
            profile=profile,
            meaning=_meaning(wheel.facts),
            torches=() if torches == _pinned(profile) else torches,
            recipe=digest(record.upstream, record.recipe) if record and record.upstream else None,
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
        known = {k: getattr(self, k) or getattr(other, k) for k in ("meaning", "torches", "recipe")}
        whole = self.following(other).model_copy(update={"trials": trials, **known})
        indexes = (*self.index_folders, *other.index_folders)
        return whole.listed_in(indexes, (*self.pages, *other.pages))

    def listed_in(self, indexes: Iterable[str], pages: Iterable[str]) -> Self:
        folders = tuple(dict.fromkeys(indexes))
        places = {"indexes": () if folders == (self.wheel.index_name,) else folders}
        return self.model_copy(update=places | {"pages": tuple(dict.fromkeys(pages))})

    def following(self, other: "Entry") -> Self:
        """With the other's yank or unyank, if that is the later one."""
        if _order_of_decision(other) <= _order_of_decision(self):
            return self
        return self.model_copy(update={"yanked": other.yanked, "yank_decided": other.yank_decided})

    @cached_property
    def wheel(self) -> WheelName:
        return WheelName.parse(self.file)

    @property
    def label(self) -> Label:
        """What it is, in our own spelling if its record has that."""
        return Label(self.meaning) if self.meaning else self.wheel.label

    @property
    def is_for_cpu(self) -> bool:
        """Of the build that a project offers in place of one for CUDA."""
        return self.label.is_for_cpu and not self.profile.code

    @property
    def other_gpus(self) -> str | None:
        """Such as rocm, for a wheel that is made for GPUs that are not NVIDIA's."""
        found = _OTHER_GPUS.search(self.label.text)
        return found[1] if found and not self.profile.code else None

    @property
    def own_torches(self) -> tuple[str, ...]:
        return self.torches or _pinned(self.profile)

    @property
    def tested_torches(self) -> list[str]:
        found = (re.search(r"\btorch (\d+\.\d+\.\d+)(?![\w.])", test.on) for test in self.trials)
        return [match[1] for match in found if match]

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
            # A matrix's own label may give each patch release a wheel.
            if self.meaning and pin and named.micro and not named.is_devrelease:
                parts.append(str(named.micro))
        elif self.label.torch:
            parts.append(torch_label(self.label.torch))
        if wheel.label.cxx11_abi is not None:
            parts.append(f"cxx11abi{wheel.label.cxx11_abi}")
        nightly_commit = (wheel.version.local or "").removeprefix(wheel.label.text)
        return Version(f"{wheel.release}+{'.'.join(parts)}{nightly_commit}")

    @property
    def is_pure(self) -> bool:
        return self.wheel.platforms == (ANY_PLATFORM,)

    @property
    def index_folders(self) -> tuple[str, ...]:
        return self.indexes or (self.wheel.index_name,)

    def in_site(self, *parts: str) -> str:
        """One of its places, as a path from the site's top."""
        return posixpath.normpath(posixpath.join(self.nightly or "", *parts))

    @property
    def folder(self) -> str:
        """Where it lies, unless that is elsewhere."""
        return self.in_site(self.index_folders[0], self.wheel.name)

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.file}"


def _meaning(facts: Facts) -> str | None:
    wheel = facts.distribution
    if not wheel or wheel.is_auto:
        return None
    if facts.record:
        return facts.label.text if facts.label.text not in ("", wheel.label.text) else None
    links_hip = any("amdhip64" in name for library in facts.libraries for name in library.needed)
    return "rocm" if links_hip and not wheel.label.text else None


def _torches_in_record(facts: Facts) -> tuple[str, ...]:
    record = facts.record
    if not record or not record.label.torch or "torch" not in record.toolchain:
        return ()
    # Not its `pinned_torches`: a wheel that turned out to need no pin is still one of several.
    return tuple(Version(t).public for t in (record.toolchain["torch"], *record.later_torches))


def _pinned(profile: Profile) -> tuple[str, ...]:
    return (pin,) if profile.needs_torch and (pin := profile.torch[0].pin) else ()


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
