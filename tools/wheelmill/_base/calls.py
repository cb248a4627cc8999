"""What all functions of the public API share: their input, their progress and their result."""

import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, is_dataclass
from functools import wraps
from inspect import signature
from pathlib import Path
from types import UnionType
from typing import Any, ParamSpec, TypeVar, get_args

from wheelmill._base.environment import PASSED, redacted
from wheelmill._base.errors import JSON_SCHEMA, InputError, StepError, WheelmillError
from wheelmill._base.process import REAPER, Reaper
from wheelmill._base.units import split_words

Progress = Callable[[str], None]
Words = str | Sequence[str]
_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


class Reporter:
    """Stays silent. To see a call's progress, pass it a subclass."""

    def __init__(self) -> None:
        self._noted: set[object] = set()

    @contextmanager
    def step(self, title: str) -> Iterator[Progress]:
        """Time a long step. The yielded function says how far it has got."""
        yield lambda detail: None

    def note(self, message: str) -> None:
        """Say something that the user should know, such as why a fallback was taken."""

    def note_once(self, subject: object, message: str) -> None:
        if subject not in self._noted:
            self._noted.add(subject)
            self.note(message)

    def output(self, line: str) -> None:
        """A line that a project's build printed."""


class Redacting(Reporter):
    """Stands before the caller's reporter for one call, and keeps secrets from it."""

    def __init__(self, reporter: Reporter | None) -> None:
        super().__init__()
        self._reporter = reporter or Reporter()

    @contextmanager
    def step(self, title: str) -> Iterator[Progress]:
        with self._reporter.step(redacted(title)) as progress:
            yield lambda detail: progress(redacted(detail))

    def note(self, message: str) -> None:
        self._reporter.note(redacted(message))

    def output(self, line: str) -> None:
        self._reporter.output(redacted(line))


def public(function: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
    """A call leaves nothing behind in the process, and no secret in its error."""

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        bound = signature(function).bind(*args, **kwargs)
        for name, given in bound.arguments.items():
            parameter = bound.signature.parameters[name]
            for value in given if parameter.kind == parameter.VAR_POSITIONAL else [given]:
                _check_argument(name, value, parameter.annotation)
        with closing(Reaper()) as reaper:
            REAPER.set(reaper)
            PASSED.set({})
            try:
                return function(*args, **kwargs)
            except WheelmillError as error:
                error.args = (redacted(str(error)),)
                raise
            except BrokenPipeError:
                raise
            except FileExistsError as error:
                message = f"{error.filename} is a file, and a folder is needed. Name another."
                raise InputError("cannot-write", message) from None
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                advice = " Free some space for the output or the cache (`wheelmill cache prune`)."
                raise StepError(redacted(f"{error}.{advice if is_full else ''}")) from None

    return wraps(function)(lambda *args, **kwargs: copy_context().run(call, *args, **kwargs))


def _check_argument(name: str, value: object, hint: object) -> None:
    """A number is no text, since 2.10 would be read as 2.1. An empty path is an unset variable."""
    kinds = get_args(hint) if isinstance(hint, UnionType) else ()
    if Path in kinds and value == "":
        raise InputError("bad-usage", f"The path for '{name}' is empty. Give one, or leave it out.")
    if str not in kinds or (value is None and type(None) in kinds):
        return
    parts = value if isinstance(value, list | tuple) and Sequence[str] in kinds else [value]
    if not all(isinstance(part, (str, Path) if Path in kinds else str) for part in parts):
        wanted = "a path, with * before a list" if Path in kinds else "text, in quotes"
        raise InputError("bad-usage", f"'{name}' takes {wanted}, and not {value!r}.")


def as_text(value: Words) -> str:
    return value if isinstance(value, str) else ",".join(value)


def as_words(value: Words) -> list[str]:
    return list(split_words(as_text(value)))


def text_of(value: object) -> str | None:
    return None if value is None else str(value)


class Result:
    """A frozen value, whose attributes are the keys of its command's `--json`."""

    def to_json(self) -> dict[str, Any]:
        """What the command's `--json` prints."""
        return {"schema": JSON_SCHEMA, **_plain(vars(self))}


def _plain(value: Any) -> Any:
    if hasattr(value, "to_json"):
        value = value.to_json()
    elif hasattr(value, "_asdict") or is_dataclass(value):
        value = vars(value) if is_dataclass(value) else value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value


@dataclass(frozen=True)
class Written(Result):
    written: Path  # the file
    next_step: str  # how to put it to use
