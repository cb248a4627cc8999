"""Everything that an index has ever listed. It lies beside the front page."""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlsplit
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
from wheelmill._base.files import digest
from wheelmill._base.stored import DamagedError, StoredFormat
from wheelmill._index.old_pages import Decision, Sha256, SitePath, TakenOver, name_and_version
from wheelmill._profile.profile import Profile
from wheelmill._project.release_section import CATALOG_FILE as CATALOG_FILE
from wheelmill._project.release_section import (
    FRONT_PAGE_ASIDE,
    PAGE,
    parse_find_links,
    parse_layout,
)
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import AUTO, Label, WheelName, expired_nightlies, torch_label
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.wheel_variants import Properties
from wheelmill._wheel.evidence import DistFile, Evidence, Level
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.pack import read_info_file, read_metadata

METADATA_SUFFIX = ".metadata"
# In a copy's .dist-info, it holds the name of the wheel that the copy is made from.
SOURCE_FILE = "wheelmill-source.txt"
_FILE_NAME = re.compile(r"\w[\w.+!-]*\.whl", re.ASCII)
REBUILD = "make it anew from the published files with `wheelmill index --rebuild`"
_FORMAT = StoredFormat(2, f"Restore it from the last deployed site, or {REBUILD}.")
# A reader of schema 1 would drop these keys. A catalog that has none of them keeps that number.
_LATER_KEYS = frozenset(("shape", "old", "expired"))
_LATER_ENTRY_KEYS = frozenset(("meaning", "torches", "recipe", "indexes", "pages", "nightly"))
_OTHER_GPUS = re.compile(r"(?<![a-z])(rocm|hip|xpu|sycl|metal|vulkan)(?![a-z])")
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


def is_nightly(version: Version) -> bool:
    """Whether wheelmill numbered it as one, so that the next would make it expire."""
    tomorrow = Version(f"{version.base_version}.post999.dev{'9' * 14}")
    return version in expired_nightlies([version, tomorrow], 1)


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


class Shape(BaseModel, frozen=True):
    """The templates that the last run was given."""

    layout: Annotated[str, AfterValidator(parse_layout)] | None = None
    find_links: tuple[Annotated[str, AfterValidator(parse_find_links)], ...] = ()


class Catalog(BaseModel, frozen=True):
    url: SiteAddress | None = None
    wheels: tuple[Entry, ...]
    auto: tuple[AutoEntry, ...] = ()
    shape: Shape = Shape()
    old: TakenOver = TakenOver()
    expired: dict[str, VersionText] = {}  # of each package, the last nightly that was removed

    def to_json(self) -> str:
        empty = Catalog(wheels=())
        unused = {
            key for key in ("auto", *_LATER_KEYS) if getattr(self, key) == getattr(empty, key)
        }
        fields = self.model_dump(mode="json", exclude_none=True, exclude=unused)
        entries = [*fields["wheels"], *fields.get("auto", ())]
        for entry in entries:
            for key in _LATER_ENTRY_KEYS:
                if entry.get(key) == []:
                    del entry[key]
        is_later = _LATER_KEYS & set(fields) or any(_LATER_ENTRY_KEYS & set(e) for e in entries)
        return _FORMAT.to_json({"schema": 2 if is_later else 1, **fields}, indent=1)

    @property
    def nightly_folders(self) -> list[str]:
        return sorted({entry.nightly for entry in self.wheels if entry.nightly})

    def part(self, nightly: str | None) -> "Catalog":
        """The releases, or one folder of nightlies, as if that were a site by itself."""
        update = {"nightly": None}
        return Catalog(
            url=self.url and self.url + (as_folder(nightly) if nightly else ""),
            wheels=tuple(e.model_copy(update=update) for e in self.wheels if e.nightly == nightly),
            auto=tuple(e.model_copy(update=update) for e in self.auto if e.nightly == nightly),
        )

    def has_expired(self, wheel: WheelName) -> bool:
        last = self.expired.get(wheel.name)
        return bool(last and is_nightly(wheel.release) and wheel.release <= Version(last))

    def expiring(self, last: Mapping[str, str]) -> Self:
        """The mark stays, so that a merge with an older catalog brings no nightly back."""
        marks = sorted([*self.expired.items(), *last.items()], key=lambda row: Version(row[1]))
        return self.model_copy(update={"expired": dict(sorted(dict(marks).items()))}).adding(())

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
        """Nothing but an expired nightly is ever dropped, and a name never changes its bytes."""
        files = {entry.file: entry for entry in self.files}
        for entry in entries:
            files[entry.file] = files.get(entry.file, entry).merged_with(entry)
        listed = [files[file] for file in sorted(files)]
        listed = [e for e in listed if not (e.nightly and self.has_expired(e.wheel))]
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
        decided = [entry.yank_decided for entry in self.files]
        decided += [decision.yank_decided for decision in self.old.decisions.values()]
        time = max([datetime.now(UTC), *(each + timedelta.resolution for each in decided if each)])
        decision = Decision(yanked=reason, yank_decided=time)
        old = TakenOver(decisions=dict.fromkeys(named & set(self.old.files), decision))
        entries = (e.model_copy(update=dict(decision)) for e in self.files if e.file in named)
        return self.adding(entries).model_copy(update={"old": self.old.merged_with(old)})

    def _named(self, what: str) -> set[str]:
        """By a file's name or NAME==VERSION. A version alone must be that of one package."""
        name, _, version = map(str.strip, what.rpartition("=="))
        if not name and version in self.old.files:
            return {version}
        everything = (*(entry.file for entry in self.files), *self.old.files)
        known = {file: found for file in everything if (found := name_and_version(file))}
        files = [file for file in known if not name or known[file][0] == canonicalize_name(name)]
        if name and not files:
            names = sorted({package for package, _ in known.values()})
            message = f"The index has no package '{name}'. {suggest(name, names)}"
            raise InputError("unknown-name", message)
        # With its label, and without.
        versions = {file: (str(known[file][1]), known[file][1].public) for file in files}
        named = {file for file in files if version == file or version in versions[file]}
        if not named:
            start = name and f"{name}=="
            texts = dict.fromkeys(start + text for file in files for text in versions[file])
            message = f"The index has no version or file '{what}'. {suggest(what, texts)}"
            raise InputError("unknown-name", message)
        choices = sorted({f"{known[file][0]}=={version}" for file in named})
        if len(choices) > 1:
            raise InputError(
                "ambiguous",
                f"{len(choices)} packages have the version {version}, so nothing was changed. "
                f"Name the one that you mean: {', '.join(choices)}.",
            )
        return named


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
    """By the folder of each simple index."""
    indexes: dict[str, list[Entry]] = {}
    for entry in entries:
        for folder in entry.index_folders:
            indexes.setdefault(entry.in_site(folder), []).append(entry)
    return indexes


def by_page(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """By the path of each page that links to them, be it a project's or for --find-links."""
    pages: dict[str, list[Entry]] = {}
    for entry in entries:
        of_projects = (f"{index}/{entry.wheel.name}/{PAGE}" for index in entry.index_folders)
        for page in dict.fromkeys(map(entry.in_site, (*of_projects, *entry.pages))):
            pages.setdefault(page, []).append(entry)
    return pages


def page_address(page: str) -> str:
    """As a link from the site's top spells it."""
    return quote(re.sub(rf"(^|/){PAGE}$", r"\1", page))


def locate(text: str) -> SiteLocation:
    """A site as people name it: by its folder or its front page, on disk or on the web."""
    text = text.removesuffix(PAGE).removesuffix(FRONT_PAGE_ASIDE) or "."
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
                f"which lists its releases. Restore that file, name another folder, or {REBUILD}. "
                "If another tool made those pages, take them over with --take-over.",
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
    """All that any of them lists, with the address and the templates of the last that has any."""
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
        whole = whole.adding([*catalog.wheels, *copies]).expiring(catalog.expired)
        shape = whole.shape if catalog.shape == Shape() else catalog.shape
        old = whole.old.merged_with(catalog.old)
        whole = whole.model_copy(
            update={"url": catalog.url or whole.url, "shape": shape, "old": old}
        )
    return whole
