"""The files in dist/, and what was shown about each, kept against its SHA-256.

Each result is a file of its own under dist/.evidence/, so that results from several machines
merge by copying. A result stands until a later test, in the same place, does at least as much.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, TypeAdapter

from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import digest, sha256_file, write_text
from wheelmill._base.stored import StoredFormat
from wheelmill._targets.platform import Platform
from wheelmill._wheel.facts import Distribution, Facts
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import BuildRecord

EVIDENCE_FOLDER = ".evidence"
_FORMAT = StoredFormat(1, "Delete it and test again.")

# built: an sdist was made. inspected: the gate. imported: the smoke test. gpu: run on a GPU.
Level = Literal["built", "inspected", "imported", "gpu"]
Outcome = Literal["passed", "failed", "skipped"]
# What a trial may do, as its results name it, and as messages do.
STEPS = {
    "install": "installing",
    "gpu-visible": "having a GPU in sight",
    "libraries": "loading each library",
    "imports": "importing",
    "smoke": "the smoke script",
    "suite": "the test suite",
}


def _checked_time(text: str) -> str:
    if not datetime.fromisoformat(text).tzinfo:
        raise ValueError("it has no time zone")
    return text


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Evidence:
    file: str
    sha256: str
    level: Level  # the gate, the imports or a run on a GPU; for an sdist, its build
    outcome: Outcome
    # It has python, torch, gpu, capability and emulator. For an sdist it has commit and dirty.
    environment: Mapping[str, str] = field(default_factory=dict)  # what it really ran on
    detail: str = ""  # what was seen
    time: Annotated[str, AfterValidator(_checked_time)] = field(default_factory=_now)
    steps: tuple[str, ...] | None = None  # those begun, such as install, imports, smoke or suite
    left_out: tuple[str, ...] = ()  # modules that the step `imports` was told to skip
    system: str | None = None  # the platform of the machine

    @property
    def name(self) -> str:
        """Of its file. No copy from another machine may land on a result that says more."""
        parts: list[object] = [sorted(self.environment.items()), self.outcome == "skipped"]
        if self.steps is not None:
            parts += [self.steps, self.left_out, self.system]
        if self.outcome == "failed":
            parts.append(self.time)
        return f"{self.sha256}.{self.level}.{digest(*parts)}.json"

    @property
    def place(self) -> str:
        """For a message: in brackets after a space, or nothing."""
        words = [f"{key} {value}" for key, value in self.environment.items()]
        return f" ({', '.join(filter(None, [*words, self.system]))})" if words else ""

    @property
    def known_steps(self) -> tuple[str, ...]:
        if self.steps is not None:
            return self.steps
        has_smoke = self.detail.startswith("The smoke script") or "and the smoke" in self.detail
        return ("smoke",) if has_smoke else ()

    def repeats(self, earlier: "Evidence") -> bool:
        """Whether it ran at that level and in that place, as far as the earlier one knew it."""
        ours, theirs = self.environment, earlier.environment
        return (
            self.outcome != "skipped"
            and (self.sha256, self.level) == (earlier.sha256, earlier.level)
            and earlier.system in (None, self.system)
            and ours.get("emulator") == theirs.get("emulator")
            # Only an import tells torch's local version, so a failure may lack it.
            and all(
                key in ours and value in (ours[key], ours[key].partition("+")[0])
                for key, value in theirs.items()
            )
        )

    def omissions(self, earlier: "Evidence") -> list[str]:
        """What the earlier test did, and this one did not."""
        steps = [STEPS.get(s, s) for s in earlier.known_steps if s not in self.known_steps]
        skipped = [module for module in self.left_out if module not in earlier.left_out]
        if skipped and "imports" in earlier.known_steps:
            steps.append(f"importing {listing(skipped)}")
        return steps

    def replaces(self, earlier: "Evidence") -> bool:
        return self.repeats(earlier) and not self.omissions(earlier)


_EVIDENCE = TypeAdapter(Evidence)


def save_evidence(dist: Path, result: Evidence) -> None:
    # The build's results replace by their names alone, so that a rebuild mends a damaged one.
    stored = _stored(dist, result.sha256, result.level) if result.steps is not None else ()
    replaced = [path for path, old in stored if result.replaces(old)]
    path = dist / EVIDENCE_FOLDER / result.name
    write_text(path, _FORMAT.to_json(asdict(result)))
    for old_path in set(replaced) - {path}:
        old_path.unlink(missing_ok=True)


def load_evidence(dist: Path, sha256: str) -> list[Evidence]:
    """Those that stand. A copy from another machine can bring back one that was replaced."""
    results = [result for _, result in _stored(dist, sha256)]
    return [
        result
        for result in results
        if not any(_is_later(other, result) and other.replaces(result) for other in results)
    ]


def path_of(dist: Path, result: Evidence) -> Path:
    """Where it was read from."""
    paths = (path for path, stored in _stored(dist, result.sha256) if stored == result)
    return next(paths, dist / EVIDENCE_FOLDER / result.name)


def _stored(dist: Path, sha256: str, level: str = "*") -> Iterator[tuple[Path, Evidence]]:
    for path in sorted((dist / EVIDENCE_FOLDER).glob(f"{sha256}.{level}.*.json")):
        try:
            result = _FORMAT.read(path, path.read_bytes(), _EVIDENCE.validate_python)
        except FileNotFoundError:  # another run has just replaced it
            continue
        if result.sha256 == sha256:
            yield path, result


def _is_later(first: Evidence, second: Evidence) -> bool:
    return datetime.fromisoformat(first.time) > datetime.fromisoformat(second.time)


def outcome_at(results: Iterable[Evidence], level: Level) -> Outcome | None:
    """One failure outweighs any number of passes. None means that nothing was tried."""
    outcomes = {result.outcome for result in results if result.level == level}
    worst_first: tuple[Outcome, ...] = ("failed", "passed", "skipped")
    return next((outcome for outcome in worst_first if outcome in outcomes), None)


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

    @cached_property
    def record(self) -> BuildRecord:
        """For a wheel that another tool built, what its name and its device code say."""
        facts = self.facts
        if facts.record:
            return facts.record
        targets = {image.target for library in facts.libraries for image in library.images}
        return BuildRecord(facts.label, facts.named_cuda, tuple(sorted(targets, key=str)))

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
        message = f"There are no wheels in {dist}. Build some, or name their folder."
        raise InputError("no-wheels", message)
    return list(map(DistFile.read, wheels))
