"""A release, and what each place that it goes to must be able to do."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from packaging.version import Version

from wheelmill._base.git import Commit
from wheelmill._index.catalog import Entry
from wheelmill._plan.variant import Variant
from wheelmill._wheel.evidence import DistFile, Outcome


@dataclass(frozen=True)
class Release:
    dist: Path
    packages: Mapping[str, Version]
    version: Version
    tag: str
    commit: str | None  # of the tag, or of the checkout while there is no tag
    checkout: Commit | None
    is_tagged: bool
    is_nightly: bool
    planned: tuple[str, ...]
    # The planned files that are there. CUDA wheels come first and the sdist last, so that
    # nobody who installs during an upload falls back on a file with no GPU code.
    files: tuple[DistFile, ...]
    variants: Mapping[str, Variant]  # of each planned wheel, by its name
    entries: Mapping[str, Entry]  # of each that is there and can be read
    damage: Mapping[str, str]  # why each of the others cannot

    @property
    def wheels(self) -> tuple[DistFile, ...]:
        """Those that can be read."""
        return tuple(file for file in self.files if file.name in self.entries)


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
    other_files: tuple[str, ...]  # of other releases, unless yanked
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


class Store(Destination, Protocol):
    """A destination that holds the files themselves."""

    holds_every_wheel: bool
    lists_oldest_first: bool  # the survey's other files

    def download(self, name: str, path: Path) -> None:
        """One of the survey's other files."""

    def address_of(self, name: str) -> str: ...


@contextmanager
def fetched(store: Store, name: str) -> Iterator[DistFile]:
    """For a published wheel that no catalog describes."""
    with tempfile.TemporaryDirectory() as folder:
        store.download(name, wheel := Path(folder, Path(name).name))
        yield DistFile.read(wheel)
