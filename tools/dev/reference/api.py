"""The page of wheelmill's API and of each command's JSON, from the types and their comments."""

import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

import wheelmill
from wheelmill._cli.app import COMMANDS

_INTRODUCTION = """\
# The Python API, and each command's JSON

Each command calls the function or method of its name, and `--json` prints what that returns.
[The guide](../guides/api.md) shows them in use.

An argument means what [the flag](commands.md) of the same name does, with `_` in place of `-`.
Values are text, as you would type them, but a switch is a bool and `older_than` a number. Where a
flag takes values parted by commas, pass that text or a list.

A [result](#results) is frozen. Its attributes are the keys of its JSON, which `result.to_json()`
gives as a dict, together with a `schema` number. A list in JSON is a tuple in Python, a path is a
`Path`, and null is `None`. Later versions may add keys, and keep these. For what is raised, see
[Errors](errors.md).
"""
_FINDING = """\
### Finding

| Key | Type | Meaning |
|---|---|---|
| `code` | text | What [a check](checks.md) found, such as `gpu-coverage/gap`. |
| `check` | text | The part of the code before the slash. |
| `severity` | text | `error`, `unknown` or `warning`. |
| `wheel` | text | The wheel's name. |
| `path` | text | A file in the wheel or in the source folder, or the wheel's own name. |
| `message` | text | What is wrong, what a user would see, and the fix. |
| `other_paths` | list of text | Other files with the same fault. Omitted if there are none. |
| `source_line` | number | Set if `path` is in the source folder, and otherwise omitted. |
| `reason` | text | Set if it is waived, and otherwise omitted. |
"""
_SIMPLE = {str: "text", int: "number", float: "number", bool: "true or false", Path: "path"}
_OPENERS = ("open", "of_source", "without_matrix")


def page() -> str:
    kinds: list[type] = []
    parts = [_INTRODUCTION, "## Functions\n"]
    parts += (_call(n, getattr(wheelmill, n), kinds) for n in COMMANDS if n in dir(wheelmill))
    parts.append(f"## Project\n\n{inspect.getdoc(wheelmill.Project)}\n")
    for name in (*_OPENERS, *(name for name in COMMANDS if name not in dir(wheelmill))):
        parts.append(_call(f"Project.{name}", getattr(wheelmill.Project, name), kinds))
    parts.append("## Results\n")
    for kind in kinds:  # which grows as each names others
        parts.append(_FINDING if kind is wheelmill.Finding else "".join(_table(kind, kinds)))
    return "\n".join(parts)


def _call(name: str, function: Callable[..., Any], kinds: list[type]) -> str:
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    call = textwrap.fill(f"{name}{inspect.Signature(bare)}", 96, subsequent_indent="    ")
    returned = signature.return_annotation
    returned = getattr(wheelmill, returned) if isinstance(returned, str) else returned
    result = "" if returned is typing.Self else f"\nIts result: {_type(returned, kinds)}.\n"
    return f"### {name}\n\n```text\n{call}\n```\n\n{inspect.getdoc(function)}\n{result}"


def _table(kind: type, kinds: list[type]) -> Iterator[str]:
    owners = (each for each in kind.__mro__ if each.__module__.startswith("wheelmill"))
    source = "".join(map(inspect.getsource, owners))
    comments = dict(re.findall(r"(?m)^    (\w+): .*?  # (?!type: )(.*)", source))
    yield f"### {kind.__name__}\n\n| Key | Type | Meaning |\n|---|---|---|\n"
    for name, hint in typing.get_type_hints(kind).items():
        text = comments.get(name, "")
        meaning = f"{text[0].upper()}{text[1:]}. " if text else ""
        yield f"| `{name}` | {_type(hint, kinds)} | {meaning}|\n"


def _type(hint: Any, kinds: list[type]) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union):
        return " or ".join("null" if each is NoneType else _type(each, kinds) for each in arguments)
    if origin is typing.Literal:
        return " or ".join(f"`{value}`" for value in arguments)
    if origin in (tuple, list):
        return f"list of {_type(arguments[0], kinds)}"
    if origin is Mapping:
        return f"table of {_type(arguments[1], kinds)}"
    if hint in _SIMPLE:
        return _SIMPLE[hint]
    if hint not in kinds:
        kinds.append(hint)
    return f"[{hint.__name__}](#{hint.__name__.lower()})"
