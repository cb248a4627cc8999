"""A release, and what each place that it goes to must be able to do."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from packaging.version import Version

from wheelmill._base.errors import StepError
from wheelmill._base.files import sha256_file
from wheelmill._index.entry import Entry
from wheelmill._plan.variant import Variant
from wheelmill._wheel.evidence import Outcome, Result
from wheelmill._wheel.facts import Facts


@dataclass(frozen=True)
class Artifact:
    """Only a wheel has a variant, and only one that can be read has facts and an entry."""

    path: Path
    sha256: str
    size: int
    results: tuple[Result, ...] = ()
    variant: Variant | None = None
    facts: Facts | None = None
    entry: Entry | None = None
    damage: str | None = None

    @property
    def name(self) -> str:
        return self.path.name

    def require_unchanged(self) -> None:
        if sha256_file(self.path) != self.sha256:
            raise StepError(f"{self.name} changed after it was checked. Test it, and run again.")


@dataclass(frozen=True)
class Release:
    dist: Path
    packages: tuple[str, ...]
    version: Version
    tag: str
    commit: str | None  # of the tag, or of the checkout while there is no tag
    is_tagged: bool
    is_nightly: bool
    planned: tuple[str, ...]
    # The planned files that are there. CUDA wheels come first and the sdist last, so that
    # nobody who installs during an upload falls back on a file with no GPU code.
    artifacts: tuple[Artifact, ...]

    @property
    def entries(self) -> list[Entry]:
        return [artifact.entry for artifact in self.artifacts if artifact.entry]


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
    files: tuple[Artifact, ...]

    @property
    def address(self) -> str: ...

    def broken_rules(self) -> Iterator[str]:
        """What it would refuse. This needs no network."""

    def survey(self) -> Survey: ...

    def read_wheel(self, name: str) -> Entry:
        """One of the survey's other files."""
