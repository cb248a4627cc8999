"""Every way a command can end, with its exit code, and the phrases that messages share."""

import difflib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

JSON_SCHEMA = 1
# Users' programs go by these, so none may change. docs/reference/errors.md explains each.
ErrorCode = Literal[
    "ambiguous", "bad-address", "bad-cuda", "bad-gpu", "bad-platform", "bad-setting", "bad-size",
    "bad-syntax", "bad-usage", "bad-value", "bad-version", "cannot-read", "cannot-write",
    "conflict", "damaged-file", "duplicate", "git-unusable", "login-in-address", "missing-key",
    "missing-submodule", "needs-torch", "newer-format", "no-index", "no-sdist", "no-such-torch",
    "no-toolchain", "no-version", "no-wheels", "not-a-project", "nothing-to-slice", "patch-failed",
    "shallow-clone", "stale-lock", "too-large", "unknown-key", "unknown-name", "unknown-origin",
    "unsupported-gpu", "would-overwrite", "wrong-file", "wrong-machine",
]  # fmt: skip


class WheelmillError(Exception):
    """An expected end, shown without a traceback. The message names the cause and the fix."""

    exit_code = 1
    code: str = "failed"

    def to_json(self) -> dict[str, object]:
        """What a command's `--json` prints when it ends so."""
        return {"schema": JSON_SCHEMA, "ok": False, "code": self.code, "error": str(self)}


class InputError(WheelmillError):
    """Bad usage, or input that cannot be read."""

    exit_code = 2

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code: ErrorCode = code

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, str(self))


class Postponed(Exception):
    """A step ends early, and is run again after another. It never ends a command."""


class OutOfTime(Postponed):
    """A build's time limit ended a step, which the next build takes up."""


class StepError(WheelmillError):
    """A build, check, test or upload failed."""


def suggest(typed: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(typed, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def listing(things: Iterable[object], limit: int = 4) -> str:
    """`a, b and c`, or past the limit `a, b, c, d and 7 more`."""
    words = [str(thing) for thing in things]
    if len(words) > limit:
        words[limit:] = [f"{len(words) - limit} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


@contextmanager
def ignoring(category: type[Warning] = Warning, module: str = "<unknown>") -> Iterator[None]:
    """By default, the parser's warnings. `catch_warnings` would undo what another thread sets."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", None, category, re.compile(module), 0))
    try:
        yield
    finally:
        filters.remove(entry)
