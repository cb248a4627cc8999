"""What was shown about a file, kept against its SHA-256.

Each result is a file of its own under dist/.evidence/, so that results from several machines
merge by copying. A later result for the same file, level and environment replaces the earlier.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from wheelmill._base.files import digest, write_text
from wheelmill._base.stored import StoredFormat

EVIDENCE_FOLDER = ".evidence"
_FORMAT = StoredFormat(1, "Delete it and test again.")

# built: an sdist was made. inspected: the gate. imported: the smoke test. gpu: run on a GPU.
Level = Literal["built", "inspected", "imported", "gpu"]
Outcome = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    file: str
    sha256: str
    level: Level
    outcome: Outcome
    # What it ran on: python, torch, gpu, capability, emulator. For an sdist: commit, dirty.
    environment: Mapping[str, str] = field(default_factory=dict)
    detail: str = ""
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


_RESULT = TypeAdapter(Result)


def save_result(dist: Path, result: Result) -> None:
    # A machine that had to skip must not overwrite what another one saw.
    key = digest(sorted(result.environment.items()), result.outcome == "skipped")
    path = dist / EVIDENCE_FOLDER / f"{result.sha256}.{result.level}.{key}.json"
    write_text(path, _FORMAT.to_json(asdict(result)))


def load_results(dist: Path, sha256: str) -> list[Result]:
    paths = sorted((dist / EVIDENCE_FOLDER).glob(f"{sha256}.*.json"))
    results = (_FORMAT.read(path, path.read_bytes(), _RESULT.validate_python) for path in paths)
    return [result for result in results if result.sha256 == sha256]


def outcome_at(results: Iterable[Result], level: Level) -> Outcome | None:
    """One failure outweighs any number of passes. None means that nothing was tried."""
    outcomes = {result.outcome for result in results if result.level == level}
    worst_first: tuple[Outcome, ...] = ("failed", "passed", "skipped")
    return next((outcome for outcome in worst_first if outcome in outcomes), None)
