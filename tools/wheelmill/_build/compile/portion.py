"""How much of the work one build does: a shard of it, or what fits into a time limit."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from wheelmill._base.errors import InputError, OutOfTime
from wheelmill._base.units import parse_duration
from wheelmill._project.ci_section import MOST_JOBS
from wheelmill._project.compile_times import Times, read_times

SHARDS_FOLDER = ".shards"


class Shard(NamedTuple):
    number: int  # from 1
    total: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:/|-?of-?)\s*(\d{1,9})\s*", text.lower())
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            message = f"'{text}' is not a shard. Write I/N, with I from 1 to N, like 2/4."
            raise InputError("bad-value", message)
        if int(found[2]) > MOST_JOBS:
            raise InputError("too-large", f"A build has at most {MOST_JOBS} shards. Use fewer.")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


@dataclass(frozen=True)
class Portion:
    folder: Path | None = None  # where shares lie. None: none is taken, and none is left
    shard: Shard | None = None
    deadline: float | None = None  # by `time.monotonic`
    times: Mapping[str, Times] = field(default_factory=dict)  # the project's, by package

    @classmethod
    def of(cls, shard: str | None, time_limit: str | None, root: Path, dist: Path) -> Self:
        """The time runs from this call."""
        if (folder := dist / SHARDS_FOLDER).is_file():
            raise InputError("cannot-write", f"{folder} must be a folder. Delete that file.")
        try:
            times = read_times(root)
        except InputError:
            if shard is not None:
                raise
            times = {}  # only an estimate would use them
        return cls(
            folder,
            None if shard is None else Shard.parse(shard),
            None if time_limit is None else time.monotonic() + parse_duration(time_limit),
            times,
        )

    def check_time(self) -> None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise OutOfTime
