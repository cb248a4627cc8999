"""The page of commands and flags, from the parser."""

import argparse
import re
from collections.abc import Iterator

from reference.prose import bullet, sentence
from wheelmill._cli.app import COMMANDS, add_flags

_INTRODUCTION = """\
# Commands

`wheelmill COMMAND --help` prints the same as this page. Every command takes `--json`, and then
prints [one object](api.md#results), and nothing else, on standard output. [Errors](errors.md) has
the exit statuses.

A project's `noxfile.py` offers the commands as [sessions](#sessions).
"""
_SESSIONS = """\
## Sessions

`wheelmill.sessions.add_sessions("matrix.yaml")` adds these to a noxfile. Each passes on what
follows `--`, as in `nox -s build-cu128 -- --variant sm90`.

| Session | Runs |
|---|---|
| `plan` | `wheelmill plan` |
| `build-cu128`, and one like it for each CUDA version | `wheelmill build --cuda 12.8` |
| `build-pypi` | `wheelmill build --pypi` |
| `test-wheels` | `wheelmill test` |
| `publish-wheels` | `wheelmill publish` |
| `release` | `wheelmill build --all`, then `test`, then `publish` |
| `index-wheels` | `wheelmill index` |
| `confirm-index` | `wheelmill confirm` |
"""


def page() -> str:
    flags = {name: list(_flags(name)) for name in COMMANDS}
    sections = []
    for name, (summary, example) in COMMANDS.items():
        lines = flags[name]
        if name == "shell" and set(lines) <= set(flags["build"]):
            others = (line.split("`")[1].split()[0] for line in flags["build"] if line not in lines)
            but = ", ".join(f"`{flag}`" for flag in others)
            lines = [f"It takes the arguments of [`build`](#build), other than\n{but}."]
        sections.append(
            f"## {name}\n\n{sentence(summary)}\n\n```sh\nwheelmill {name} {example}\n```\n\n"
            + "".join(f"{line}\n" for line in lines)
        )
    return "\n".join([_INTRODUCTION, *sections, _SESSIONS])


def _flags(command: str) -> Iterator[str]:
    parser = argparse.ArgumentParser(add_help=False)
    add_flags(parser, command)
    for action in parser._actions:
        if action.dest == "json":
            continue
        value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
        names = ", ".join(action.option_strings)
        usage = names if action.nargs == 0 else f"{names} {value}".strip()
        text = re.sub(r"\[tool\.wheelmill\]|\{gpus\}|pkg\.jax\*", r"`\g<0>`", str(action.help))
        required = " It is required." if action.required and names else ""
        yield bullet(f"`{usage}`: {sentence(text)}{required}")
