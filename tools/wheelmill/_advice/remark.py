"""One thing that doctor says of a wheel on a machine."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "unknown", "partly", "fails"]


@dataclass(frozen=True)
class Remark:
    topic: str
    status: Status
    message: str


def failures(remarks: list[Remark]) -> list[str]:
    return [remark.message for remark in remarks if remark.status in ("partly", "fails")]
