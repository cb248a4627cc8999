"""What checks and comparisons yield, and how their sentences list things."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]
ChangeKind = Literal[
    "gpu", "driver", "platform", "glibc", "cuda", "python", "torch", "module", "library", "size"
]


@dataclass(frozen=True)
class Finding:
    """The message says what is wrong, where, what the user would see, and the fix."""

    check: str
    severity: Severity
    path: str  # a member, a file in the source folder, or the wheel's own name
    message: str
    source_line: int | None = None  # set only when `path` is in the source folder

    def to_json(self) -> dict[str, str]:
        return {
            "check": self.check,
            "severity": self.severity,
            "path": self.path,
            "message": self.message,
        }


@dataclass(frozen=True)
class Skipped:
    """A check, or a part of one, that could not be made. It has not passed."""

    check: str
    reason: str


@dataclass(frozen=True)
class Change:
    """A difference between two wheels."""

    kind: ChangeKind
    breaking: bool  # some user of the old wheel could not run the new one
    message: str

    def to_json(self) -> dict[str, object]:
        return {"kind": self.kind, "breaking": self.breaking, "message": self.message}


Outcomes = Iterator[Finding | Skipped]


def error_if(is_certain: object) -> Severity:
    return "error" if is_certain else "warning"
