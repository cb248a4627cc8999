"""What a cubin takes for granted of a launch's arguments, and whether a launch keeps to that.

A guard is JSON, in one of three forms:

    {"constant": "64"}                                    compiled in, and not passed
    {"kind": "an int32", "multiple": 16, "format": "i"}   passed, in that format of `struct`
    {"kind": "a tuple of 2", "parts": [...]}

A tensor's multiple is that of its address. A constant has a kind too, unless it is a constexpr
parameter's or an option's.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, dtype

Guard = Mapping[str, Any]
MULTIPLE = 16  # the only one that Triton notices
_PLAIN = (type(None), bool, int, float, str, enum.Enum, dtype)


class MissError(Exception):
    """No precompiled code suits this launch. The text says why."""


class Default:
    """Stands for an argument that was left out, if its default is no plain value."""


def is_tritons(value: object) -> bool:
    """Whether Triton defines this module, function or class."""
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0] == "triton"


def describe(value: Any) -> str | None:
    """Text that differs for constants that compile differently. None if there is no such text."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple):
        parts = [describe(part) for part in value]
        return None if None in parts else f"{_fields_of(value)}({', '.join(map(str, parts))})"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, (types.FunctionType, type)):
        return _describe_definition(value)
    if not is_tritons(type(value)):
        return None
    if type(value).__name__ == "constexpr":
        return describe(value.value)
    if type(value).__name__ == "dtype":
        return f"tl.{value.name}"
    return describe(value.fn) if hasattr(value, "fn") else None


def _describe_definition(value: Any) -> str | None:
    if is_tritons(value):  # its lines move from version to version
        return f"{value.__module__}.{value.__name__}"
    name = f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, type):
        return name
    captured = (*(value.__defaults__ or ()), *(c.cell_contents for c in value.__closure__ or ()))
    if (text := describe(captured)) is None:
        return None
    return f"{name}{text} of line {value.__code__.co_firstlineno}"


def _fields_of(value: tuple[Any, ...]) -> str:
    return "/".join(getattr(value, "_fields", ()))


def kind_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype}"
    if isinstance(value, tuple):
        return f"a tuple of {_fields_of(value) or len(value)}"
    if type(value) is int:
        if -(2**31) <= value < 2**31:
            return "an int32"
        if -(2**63) <= value < 2**63:
            return "an int64"
        return "a uint64" if 0 < value < 2**64 else "too large"
    if value is None:
        return "None"
    return f"a {type(value).__name__}" if type(value) in (float, bool) else "an object"


def is_passable(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value) in (int, float, bool)


def flatten(values: Iterable[Any], traits: list[Any], numbers: list[Any]) -> None:
    """Add to `traits` all that a guard could ask, and to `numbers` whatever could be passed.

    This runs for every launch. Launches with equal traits share one answer.
    """
    for value in values:
        kind = type(value)
        if kind is int:
            numbers.append(value)
            if value == 1:
                traits.append("one")
            elif -(2**31) <= value < 2**31:
                traits.append(value % MULTIPLE == 0)
            else:
                traits.append((kind_of(value), value % MULTIPLE == 0))
        elif kind is float or kind is bool:
            numbers.append(value)
            traits.append(kind)
        elif isinstance(value, tuple):
            traits.append((kind, len(value)))
            flatten(value, traits, numbers)
        elif isinstance(value, Tensor):
            address = value.data_ptr()
            numbers.append(address)
            traits.append((value.dtype, address % MULTIPLE == 0, value.get_device()))
        else:
            traits.append((kind, describe(value)))


def mismatches(guard: Guard, value: Any, name: str) -> Iterator[str]:
    if "kind" in guard and kind_of(value) != guard["kind"]:
        yield f"{name} is {kind_of(value)}, not {guard['kind']}"
    elif "constant" in guard:
        if (text := describe(value)) != guard["constant"]:
            yield f"{name} is {text or kind_of(value)}, not {guard['constant']}"
    elif "parts" in guard:
        for index, part in enumerate(guard["parts"]):
            yield from mismatches(part, value[index], f"{name}[{index}]")
    elif "multiple" in guard:
        if not isinstance(value, Tensor):
            if value % guard["multiple"]:
                yield f"{name} is no multiple of {guard['multiple']}"
        elif value.data_ptr() % guard["multiple"]:
            yield f"{name} is not aligned to {guard['multiple']} bytes"


def formats(guard: Guard, value: Any) -> Iterator[str]:
    """One for each number that `flatten` finds in a matching value. It is empty if not passed."""
    if isinstance(value, tuple):
        for index, part in enumerate(value):
            yield from formats(guard["parts"][index], part)
    elif is_passable(value):
        yield guard.get("format", "")


def assumptions(guard: Guard) -> int:
    """The more a cubin assumes, the faster it is likely to be."""
    return sum(map(assumptions, guard.get("parts", ()))) + bool({"constant", "multiple"} & {*guard})


def passable_in(values: Iterable[Any]) -> Iterator[Any]:
    """One for each number that `flatten` finds."""
    for value in values:
        if isinstance(value, tuple):
            yield from passable_in(value)
        elif is_passable(value):
            yield value
