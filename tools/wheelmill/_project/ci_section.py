"""The keys under `ci` in matrix.yaml, and a package's `shards`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from wheelmill._base.errors import InputError
from wheelmill._base.units import parse_duration
from wheelmill._project import fields
from wheelmill._project.fields import PlatformName, Section, Words, problem
from wheelmill._targets.platform import LINUX_X86_64

# GitHub's limits: the jobs of one matrix, and the minutes of a job on its runners and on others.
MOST_JOBS = 256
HOSTED_MINUTES, _MOST_MINUTES = 6 * 60, 5 * 24 * 60
_FEWEST_MINUTES = 20
_LABEL = fields.matching(
    r"[\w.+/=:@-]+", "'{text}' is not a runner's label. Write one like big-16, or a list of them."
)


def _parse_shards(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MOST_JOBS):
        message = f"'{text}' is not a number of shards. Write auto, or one from 1 to {MOST_JOBS}."
        raise InputError("bad-value", message)
    return int(text)


def _parse_minutes(text: str) -> int:
    if not _FEWEST_MINUTES * 60 <= (seconds := parse_duration(text)) <= _MOST_MINUTES * 60:
        message = f"A job cannot have {text}. Give it from {_FEWEST_MINUTES} minutes to 120 hours."
        raise InputError("bad-value", message)
    return round(seconds / 60)


def _by_machine(value: Any) -> Any:
    return value if isinstance(value, dict) else {str(LINUX_X86_64): value}


Shards = Annotated[int | None, fields.from_text(_parse_shards)]


class CiSection(Section):
    runner: Annotated[
        dict[PlatformName, Words[Annotated[str, _LABEL]]], BeforeValidator(_by_machine)
    ] = Field(default_factory=dict)
    timeout: Annotated[int, fields.from_text(_parse_minutes)] = HOSTED_MINUTES
    pull_requests: Annotated[str, fields.one_of("sample", "all")] = "sample"

    @model_validator(mode="after")
    def _check_runners(self) -> Self:
        if self.timeout > HOSTED_MINUTES and not any(self.runner.values()):
            message = "GitHub's own runners stop a job after 6h. Lower this, or name a 'runner'."
            raise problem("conflict", message, "timeout")
        return self
