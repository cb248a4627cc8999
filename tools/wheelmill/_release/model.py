"""A release, and what each place that it goes to must be able to do."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

from packaging.tags import Tag
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._base.git import Commit
from wheelmill._index.entry import Entry
from wheelmill._plan.variant import Variant
from wheelmill._targets.label import WheelName, wheels_among
from wheelmill._targets.platform import Platform, tagged_libc
from wheelmill._wheel.evidence import DistFile, Outcome

NIGHTLY_TAG = "nightly"


@dataclass(frozen=True)
class Release:
    dist: Path
    packages: Mapping[str, Version]  # by each name that a file of the release may have
    version: Version
    tag: str
    commit: str | None  # of the tag, or of the checkout while there is no tag
    checkout: Commit | None
    is_tagged: bool
    is_nightly: bool
    ref: str | None  # set where files are added to that tag's release
    planned: tuple[str, ...]
    variants: Mapping[str, Variant]  # of each planned wheel, by its name
    # The files at hand. Compiled wheels come first and the sdist last, so that nobody who
    # installs during an upload falls back on a file with no GPU code.
    files: tuple[DistFile, ...] = ()
    entries: Mapping[str, Entry] = field(default_factory=dict)  # of each wheel that can be read
    damage: Mapping[str, str] = field(default_factory=dict)  # why each of the others cannot
    matches: Mapping[str, list[Path]] = field(default_factory=dict)  # of `extra-wheels`' patterns
    copies: tuple[DistFile, ...] = ()  # for the index `auto`
    fetched: frozenset[str] = frozenset()  # the files and copies that came from a destination

    @property
    def wheels(self) -> tuple[DistFile, ...]:
        """Those that can be read."""
        return tuple(file for file in self.files if file.name in self.entries)

    @property
    def built(self) -> tuple[DistFile, ...]:
        """The planned files in dist/."""
        planned = (file for file in self.files if file.name in self.planned)
        return tuple(file for file in planned if file.name not in self.fetched)

    @property
    def built_wheels(self) -> tuple[DistFile, ...]:
        return tuple(file for file in self.built if file.name in self.entries)

    @property
    def extras(self) -> tuple[DistFile, ...]:
        """The wheels of other tools that join it now."""
        unplanned = (file for file in self.wheels if file.name not in self.planned)
        return tuple(file for file in unplanned if file.name not in self.fetched)

    @property
    def matched(self) -> list[Path]:
        return [path for paths in self.matches.values() for path in paths]

    @property
    def is_farm(self) -> bool:
        return any(variant.package.tree.upstream for variant in self.variants.values())

    def includes(self, wheel: WheelName) -> bool:
        return (wheel.name, wheel.release) in self._releases

    def has_file(self, name: str) -> bool:
        """Whether a wheel or an sdist is of this release, be it planned or not."""
        return release_of(name) in self._releases

    def planned_like(self, name: str) -> str | None:
        """The planned file that this one is, or stands for.

        Other tools spell a name otherwise, and tag a wheel `linux` or for an older glibc.
        """
        if name in self.planned:
            return name
        if wheel := wheels_among([name]).get(name):
            planned = self._planned_wheels
            return next((file for file in planned if _stands_for(wheel, planned[file])), None)
        sdists = (file for file in self.planned if file not in self.variants)
        return next((file for file in sdists if release_of(file) == release_of(name)), None)

    @cached_property
    def _planned_wheels(self) -> dict[str, WheelName]:
        return wheels_among(self.variants)

    @cached_property
    def _releases(self) -> set[tuple[str, Version]]:
        variants = self.variants.values()
        return {(name, Version(v.version)) for v in variants for name in (v.name, v.distribution)}


def release_of(file: str) -> tuple[str, Version] | None:
    """The package and the public version of a wheel or an sdist."""
    with suppress(ValueError):
        if file.endswith(".whl"):
            wheel = WheelName.parse(file)
            return wheel.name, wheel.release
        if sdist := re.fullmatch(r"(.+)-(.+?)\.(tar\.gz|zip)", file):
            return canonicalize_name(sdist[1]), Version(sdist[2])
    return None


def _stands_for(wheel: WheelName, planned: WheelName) -> bool:
    if (wheel.name, wheel.version, wheel.variant) != (planned.name, planned.version, None):
        return False
    return all(any(_serves(tag, wanted) for tag in wheel.tags) for wanted in planned.tags)


def _serves(tag: Tag, wanted: Tag) -> bool:
    ours, theirs = ((t.interpreter, t.abi, Platform.of_tag(t.platform)) for t in (wanted, tag))
    libc, wanted_libc = tagged_libc(tag.platform), tagged_libc(wanted.platform)
    return ours == theirs and not (libc and wanted_libc and libc > wanted_libc)


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    messages: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, problems: Iterable[str], remarks: Iterable[str] = ()) -> "Check":
        messages = tuple(dict.fromkeys(problems))
        return cls(name, "failed" if messages else "passed", messages or tuple(remarks))


@dataclass(frozen=True)
class Survey:
    """What a destination holds already."""

    published: Mapping[str, str]  # SHA-256 by name, of the files that we would send
    other_files: tuple[str, ...]  # of this release and of others, unless yanked
    problems: tuple[str, ...] = ()
    pending: tuple[str, ...] = ()  # what an upload needs, but a rehearsal may lack
    remarks: tuple[str, ...] = ()


class Destination(Protocol):
    name: str
    files: tuple[DistFile, ...]

    @property
    def address(self) -> str: ...

    def broken_rules(self) -> Iterator[str]:
        """What it would refuse. This needs no network."""

    def survey(self) -> Survey: ...

    def read_wheel(self, name: str) -> Entry:
        """One of the survey's other files."""

    def download(self, name: str, path: Path) -> None:
        """Any file that it holds."""


class Store(Destination, Protocol):
    """A destination that holds the files themselves."""

    holds_every_wheel: bool
    lists_oldest_first: bool  # the survey's other files

    def holdings(self) -> Mapping[str, str | None]:
        """The files that count as this release's, each with its SHA-256 where that is listed."""

    def address_of(self, name: str) -> str: ...


@contextmanager
def fetched(store: Store, name: str) -> Iterator[DistFile]:
    """For a published wheel that no catalog describes."""
    with tempfile.TemporaryDirectory() as folder:
        store.download(name, wheel := Path(folder, Path(name).name))
        yield DistFile.read(wheel)
