"""The kinds of value that matrix.yaml holds. Each arrives as the text that was typed."""

import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from wheelmill._base.errors import InputError, suggest
from wheelmill._base.units import parse_size
from wheelmill._project.document import split_words
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target
from wheelmill._targets.platform import Platform, parse_platform
from wheelmill._targets.spelling import parse_targets
from wheelmill._targets.toolkits import parse_build_cuda
from wheelmill._targets.versions import parse_python, parse_torch

T = TypeVar("T")
IN_QUOTES = "Put this value in quotes."


def problem(message: str, *inside: str | int) -> PydanticCustomError:
    """An error about the value being read, or about the entry `inside` it."""
    return PydanticCustomError("problem", "{message}", {"message": message, "inside": inside})


class Section(BaseModel):
    """A table whose keys are spelled with hyphens, and that refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, alias_generator=lambda name: name.replace("_", "-"))

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key in table:
            if key not in known:
                raise problem(f"Unknown key '{key}'. {suggest(key, known)}", key)
        # An optional key with nothing after it, as when its entries are commented out.
        return {key: v for key, v in table.items() if v != "" or known[key].is_required()}


def from_text(parse: Callable[[str], object]) -> PlainValidator:
    def validate(value: object) -> object:
        if not isinstance(value, str):
            is_single = not isinstance(value, list | dict)  # a number, which only TOML has
            raise problem(IN_QUOTES if is_single else "Expected one value, not a list or table.")
        try:
            return parse(value)
        except InputError as error:
            raise problem(str(error)) from None

    return PlainValidator(validate)


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise InputError(f"'{text}' is not {expected}.")
        return text

    return parse


def parse_range(text: str) -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        raise InputError(f"'{text}' is not a version range. Write one like \">=2.9\".") from None


def _target_list(value: object) -> tuple[Target, ...]:
    items = value if isinstance(value, list) and value else [value or ""]
    targets: set[Target] = set()
    for index, item in enumerate(items):
        try:
            targets.update(parse_targets(str(item)))
        except InputError as error:
            raise problem(str(error), index) from None
    return tuple(sorted(targets))


Words = Annotated[tuple[T, ...], BeforeValidator(split_words)]
BuildCuda = Annotated[Cuda, from_text(parse_build_cuda)]
Python = Annotated[str, from_text(parse_python)]
TorchVersion = Annotated[str, from_text(parse_torch)]
Specifiers = Annotated[SpecifierSet, from_text(parse_range)]
PlatformName = Annotated[Platform, from_text(parse_platform)]
Size = Annotated[int, from_text(parse_size)]
TargetList = Annotated[tuple[Target, ...], PlainValidator(_target_list)]
Glibc = Annotated[
    str, from_text(_matching(r"2\.(17|28|34|39)", "a glibc floor. Use 2.17, 2.28, 2.34 or 2.39"))
]
GroupName = Annotated[
    str, from_text(_matching(r"[a-z][a-z0-9]*", "a group name. Use a-z and digits, like sm90"))
]
