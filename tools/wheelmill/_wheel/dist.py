"""A wheel or an sdist in dist/, with the evidence for its bytes."""

import re
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import sha256_file
from wheelmill._targets.platform import Platform
from wheelmill._wheel.evidence import Evidence, Level, Outcome, load_evidence, outcome_at
from wheelmill._wheel.facts import Distribution, Facts
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import BuildRecord


@dataclass(frozen=True)
class DistFile:
    path: Path
    sha256: str
    size: int
    results: tuple[Evidence, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError("cannot-read", f"There is no file {path}. Check the path.")
        sha256 = sha256_file(path)
        return cls(path, sha256, path.stat().st_size, tuple(load_evidence(path.parent, sha256)))

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def facts(self) -> Facts:
        return read_facts(self.path)

    @property
    def distribution(self) -> Distribution:
        if not self.facts.distribution:
            raise InputError("wrong-file", f"{self.path} is not a wheel. Name one.")
        return self.facts.distribution

    @property
    def record(self) -> BuildRecord:
        if not self.facts.record:
            raise InputError(
                "wrong-file",
                f"{self.path} was not built by wheelmill. Move it away, or rebuild it.",
            )
        return self.facts.record

    @property
    def platform(self) -> Platform:
        return self.distribution.platforms[0]

    def outcome_at(self, level: Level) -> Outcome | None:
        return outcome_at(self.results, level)

    def require_unchanged(self) -> None:
        if sha256_file(self.path) != self.sha256:
            raise StepError(f"{self.name} changed after it was checked. Test it, and run again.")


def read_wheels(dist: Path) -> list[DistFile]:
    if not (wheels := sorted(dist.glob("*.whl"))):
        raise InputError(
            "no-wheels", f"There are no wheels in {dist}. Build some, or name their folder."
        )
    return list(map(DistFile.read, wheels))


def read_metadata(wheel: Path) -> bytes:
    """The exact bytes, since installers check them against the hash on the page."""
    with zipfile.ZipFile(wheel) as archive:
        names = [n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)]
        if len(names) != 1:
            raise InputError(
                "damaged-file", f"{wheel} has {len(names)} METADATA files, not one. Rebuild it."
            )
        return archive.read(names[0])
