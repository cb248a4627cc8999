"""Everything that an index has ever listed. It lies beside the front page."""

import hashlib
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.utils import canonicalize_name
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
from wheelmill._base import http
from wheelmill._base.addresses import as_folder, check_address, is_address
from wheelmill._base.errors import InputError, StepError, suggest
from wheelmill._base.stored import DamagedError, StoredFormat
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import AUTO, WheelName, torch_label
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.wheel_variants import Properties
from wheelmill._wheel.evidence import DistFile, Evidence, Level
from wheelmill._wheel.pack import read_info_file, read_metadata

METADATA_SUFFIX = ".metadata"
# In a copy's .dist-info, it holds the name of the wheel that the copy is made from.
SOURCE_FILE = "wheelmill-source.txt"
_FILE_NAME = re.compile(r"\w[\w.+!-]*\.whl", re.ASCII)
CATALOG_FILE = "wheelmill-index.json"
REBUILD = "make it anew from the published files with `wheelmill index --rebuild`"
_FORMAT = StoredFormat(1, f"Restore it from the last deployed site, or {REBUILD}.")
# Control characters other than white space, and what Python makes of bytes that are not UTF-8.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

# A folder, or a web address.
SiteLocation = Path | str
SiteAddress = Annotated[str, Field(pattern=r"^(?i:https?)://[!-~]+/$")]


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
            message = f"{wheel.facts.name} has characters that no wheel has. Rename it."
            raise InputError("wrong-file", message)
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


class Catalog(BaseModel, frozen=True):
    url: SiteAddress | None = None
    wheels: tuple[Entry, ...]
    auto: tuple[AutoEntry, ...] = ()

    def to_json(self) -> str:
        unused = None if self.auto else {"auto"}
        fields = self.model_dump(mode="json", exclude_none=True, exclude=unused)
        return _FORMAT.to_json(fields, indent=1)

    @property
    def files(self) -> tuple[Entry, ...]:
        return (*self.wheels, *self.auto)

    @property
    def offered(self) -> tuple[Entry, ...]:
        """Every file, with the yank that its page shows."""
        return (*self.wheels, *_as_offered(self.auto))

    @property
    def names(self) -> list[str]:
        return sorted({entry.wheel.name for entry in self.wheels})

    def releases(self, name: str) -> dict[Version, list[Entry]]:
        """Newest first."""
        releases: dict[Version, list[Entry]] = {}
        for entry in self.wheels:
            if entry.wheel.name == name:
                releases.setdefault(entry.wheel.release, []).append(entry)
        return dict(sorted(releases.items(), reverse=True))

    def current(self, name: str) -> list[Entry]:
        """The newest release that is not yanked. A pre-release counts only if there is no other."""
        offered = [e for e in self.wheels if e.wheel.name == name and e.yanked is None]
        final = [entry for entry in offered if not entry.wheel.release.is_prerelease]
        newest = max((entry.wheel.release for entry in final or offered), default=None)
        return [entry for entry in offered if entry.wheel.release == newest]

    def current_auto(self, name: str) -> list[AutoEntry]:
        """What `auto` offers of the current release."""
        releases = {(name, entry.wheel.release) for entry in self.current(name)}
        copies = (e for e in self.auto if (e.wheel.name, e.wheel.release) in releases)
        return [entry for entry in _as_offered(copies) if entry.yanked is None]

    def adding(self, entries: Iterable[Entry]) -> Self:
        """Nothing is ever dropped, and a name never changes its bytes."""
        files = {entry.file: entry for entry in self.files}
        for entry in entries:
            files[entry.file] = files.get(entry.file, entry).merged_with(entry)
        listed = [files[file] for file in sorted(files)]
        wheels = tuple(entry for entry in listed if not isinstance(entry, AutoEntry))
        # A copy is yanked with the wheel that it is made from.
        copies = (entry for entry in listed if isinstance(entry, AutoEntry))
        auto = tuple(copy.following(files.get(copy.source, copy)) for copy in copies)
        return self.model_copy(update={"wheels": wheels, "auto": auto})

    def yanking(self, what: str, reason: str | None) -> Self:
        """No reason takes a yank back."""
        named = self._named(what)
        if reason and (found := _NOT_TEXT.search(reason)):
            raise InputError(
                "bad-value",
                f"The reason is not plain text: it holds {found[0]!a} at position "
                f"{found.start() + 1}. Write it in UTF-8, with no control characters.",
            )
        # Later than every decision so far, even if the machine that took one had a fast clock.
        earlier = (e.yank_decided + timedelta.resolution for e in self.files if e.yank_decided)
        decision = {"yanked": reason, "yank_decided": max([datetime.now(UTC), *earlier])}
        return self.adding(entry.model_copy(update=decision) for entry in named)

    def _named(self, what: str) -> list[Entry]:
        """By a file's name or NAME==VERSION. A version alone must be that of one package."""
        name, _, version = map(str.strip, what.rpartition("=="))
        entries = [e for e in self.files if not name or e.wheel.name == canonicalize_name(name)]
        if name and not entries:
            names = sorted({entry.wheel.name for entry in self.files})
            message = f"The index has no package '{name}'. {suggest(name, names)}"
            raise InputError("unknown-name", message)
        named = [e for e in entries if version == e.file or version in _versions_of(e)]
        if not named:
            start = name and f"{name}=="
            known = dict.fromkeys(start + text for e in entries for text in _versions_of(e))
            message = f"The index has no version or file '{what}'. {suggest(what, known)}"
            raise InputError("unknown-name", message)
        choices = sorted({f"{entry.wheel.name}=={version}" for entry in named})
        if len(choices) > 1:
            raise InputError(
                "ambiguous",
                f"{len(choices)} packages have the version {version}, so nothing was changed. "
                f"Name the one that you mean: {', '.join(choices)}.",
            )
        return named


def _versions_of(entry: Entry) -> tuple[str, str]:
    """With its label, and without."""
    return str(entry.wheel.version), str(entry.wheel.release)


def _as_offered(copies: Iterable[AutoEntry]) -> list[AutoEntry]:
    """Where a yank leaves no plain wheel, installers must not slip to the one with no GPU code."""
    copies = list(copies)
    plain = [entry for entry in copies if not entry.properties and not entry.is_pure]
    served = {(e.wheel.name, e.wheel.version, e.audience) for e in plain if e.yanked is None}
    gone = {
        (entry.wheel.name, entry.wheel.release): entry
        for entry in plain
        if (entry.wheel.name, entry.wheel.version, entry.audience) not in served
    }
    offered = []
    for entry in copies:
        lost = gone.get((entry.wheel.name, entry.wheel.release))
        is_held_back = lost and entry.is_pure and entry.yanked is None
        offered.append(
            entry.model_copy(update={"yanked": lost.yanked}) if lost and is_held_back else entry
        )
    return offered


def by_index(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    indexes: dict[str, list[Entry]] = {}
    for entry in entries:
        indexes.setdefault(entry.wheel.index_name, []).append(entry)
    return indexes


def locate(text: str) -> SiteLocation:
    """A site as people name it: by its folder or its front page, on disk or on the web."""
    text = text.removesuffix("index.html") or "."
    if is_address(text):
        return as_folder(check_address(text))
    return Path(url2pathname(urlsplit(text).path) if text.startswith("file:") else text)


def address_of(site: SiteLocation) -> str:
    return as_folder(site.resolve().as_uri() if isinstance(site, Path) else site)


def read_catalog(location: SiteLocation) -> Catalog | None:
    """None only where there is plainly no index. One that cannot be read is an error."""
    if isinstance(location, str):
        where = as_folder(location) + CATALOG_FILE
        text = http.read_page(where)
        return None if text is None else _FORMAT.read(where, text, Catalog.model_validate)
    # Looked for first: another run may be starting the site, and it writes the pages last.
    pages = [*location.glob("index.html"), *location.glob("*/*/index.html")]
    path = location / CATALOG_FILE
    try:
        return _FORMAT.read(path, path.read_bytes(), Catalog.model_validate)
    except FileNotFoundError:
        if pages:
            raise DamagedError(
                "damaged-file",
                f"{location} holds pages ({pages[0].relative_to(location)}) but no {CATALOG_FILE}, "
                f"which lists its releases. Restore that file, name another folder, or {REBUILD}.",
            ) from None
        return None
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. Name an index's folder."
        raise InputError("cannot-read", message) from None


def intact_catalog(location: SiteLocation) -> Catalog | None:
    """For a rebuild, to which a damaged catalog is as good as none."""
    try:
        return read_catalog(location)
    except DamagedError:
        return None


def merged(*catalogs: Catalog | None) -> Catalog:
    """All that any of them lists, under the address of the last that has one."""
    whole = Catalog(wheels=())
    for catalog in filter(None, catalogs):
        hashes = {copy.file: copy.sha256 for copy in whole.auto}
        labels = {copy.label_key: copy.properties for copy in whole.auto}
        # Two sites that got different wheels of a release may have given two copies one name.
        # The first keeps it, and the other is made again under a new name when it is next at hand.
        copies = (
            copy
            for copy in catalog.auto
            if hashes.get(copy.file, copy.sha256) == copy.sha256
            and labels.get(copy.label_key, copy.properties) == copy.properties
        )
        whole = whole.adding([*catalog.wheels, *copies])
        whole = whole.model_copy(update={"url": catalog.url or whole.url})
    return whole
