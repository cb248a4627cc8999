"""What checks yield."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from packaging.specifiers import SpecifierSet

from wheelmill._wheel.record import FINDING_CODES

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """The message says what is wrong, where, what the user would see, and the fix."""

    code: str  # CHECK/KIND
    severity: Severity
    path: str  # a member, a file in the source folder, or the wheel's own name
    message: str
    source_line: int | None = None  # set only when `path` is in the source folder
    stops_import: bool = False  # on every machine, whatever its driver, glibc, Python and torch
    is_on_import_path: bool = False  # importing the package loads or runs the file at `path`
    needs_python: SpecifierSet | None = None  # the file loads in these Pythons alone
    needs_torch: bool = False  # the import stops where the user has not installed one
    cause: str | None = None  # findings with the same are shown once; by default, the same words
    other_paths: tuple[str, ...] = ()  # of those that it stands for
    wheel: str = ""
    reason: str | None = None  # why it is waived

    def __post_init__(self) -> None:
        assert self.code in FINDING_CODES, self.code

    @property
    def check(self) -> str:
        return self.code.partition("/")[0]

    def __str__(self) -> str:
        place = "" if self.path in self.message else f"{self.path}: "
        return f"[{self.code}] {place}{self.message}"

    def to_json(self) -> dict[str, object]:
        keys = ["code", "check", "severity", "wheel", "path", "message"]
        keys += (key for key in ("other_paths", "source_line", "reason") if getattr(self, key))
        return {key: getattr(self, key) for key in keys}


@dataclass(frozen=True)
class Skipped:
    """A check, or a part of one, that could not be made. It has not passed."""

    check: str
    reason: str
    wheel: str = ""


Outcomes = Iterator[Finding | Skipped]


def error_if(is_certain: object) -> Severity:
    return "error" if is_certain else "warning"
