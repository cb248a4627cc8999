"""The flags that several commands share."""

from __future__ import annotations

import argparse
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wheelmill
from wheelmill import InputError
from wheelmill._cli.output import TerminalReporter

MATRIX = Path("matrix.yaml")
SUBJECT_HELP = "a wheel, a library, a folder, or an installed package's name or .dist-info"
_SOURCE_HELP = "a folder, an sdist, NAME==VERSION or a git address, to build with no matrix"
# Each may be repeated: its flags, what it takes, and what it is.
_LEVERS = (
    (["--env"], "NAME=VALUE", "set a variable, in which {gpus} stands for the GPU list"),
    (["-C", "--config-settings", "--config-setting"], "KEY=VALUE", "pass a setting to the backend"),
    (["--build-requires"], "REQUIREMENT", "add a Python package to the build"),
    (["--toolchain"], "PACKAGE", "add a conda-forge package, like libcublas-dev"),
    (["--patch"], "FILE", "apply a patch to a copy of the sources"),
    (["--extra-source"], "PLACE=SOURCE", "put files at that place in the project"),
    (["--no-adjust"], "NAME", "turn off something that is changed unasked, like strip"),
    (["--set"], "KEY=VALUE", "set any key of [tool.wheelmill], like kernels=false"),
)


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    about = "take waivers and exceptions from this file's [tool.wheelmill] table"
    parser.add_argument("--config", metavar="FILE", help=about)


def add_matrix_flag(parser: argparse.ArgumentParser) -> None:
    about = "the matrix to read (default: ./matrix.yaml)"
    parser.add_argument("--matrix", metavar="FILE", help=about)
    about = "take your own packages from this tag, and the matrix and the lock from here"
    parser.add_argument("--ref", metavar="TAG", help=about)


def add_list_flag(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """A flag that may be repeated, or given several values parted by commas."""
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help)


def add_nightly_flag(parser: argparse.ArgumentParser) -> None:
    about = "use a dev version, with the commit in its label"
    parser.add_argument("--nightly", action="store_true", help=about)


def given(args: argparse.Namespace, names: str) -> dict[str, Any]:
    """These flags, as the API's arguments of the same names. One that is absent has its default."""
    return {name: value for name in names.split() if (value := vars(args).get(name)) is not None}


def open_matrix(args: argparse.Namespace) -> wheelmill.Project:
    file = MATRIX if args.matrix is None else args.matrix
    reporter = TerminalReporter(vars(args).get("verbose", False))
    return wheelmill.Project.open(file, ref=args.ref, reporter=reporter)


def add_project_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", metavar="SOURCE", help=_SOURCE_HELP)
    add_matrix_flag(parser)
    add_list_flag(
        parser, "--cuda", "VERSION", "the CUDA version, or cpu (default: all in the matrix)"
    )
    add_list_flag(
        parser, "--variant", "GROUP", "only this GPU group, or all (the all-GPU wheel) or pure"
    )
    add_list_flag(parser, "--package", "NAME", "only this package of the matrix")
    add("--gpus", metavar="LIST", help='the GPUs, like "8.0;9.0", in place of the matrix\'s groups')
    add_list_flag(parser, "--torch", "VERSION", "the torch for SOURCE, or one of the matrix's")
    about = "the Python for SOURCE (default: the running one), or one of the matrix's"
    add_list_flag(parser, "--python", "VERSION", about)
    add("-v", "--verbose", action="store_true", help="show the build's output as it runs")
    levers = parser.add_argument_group("levers on the build of a SOURCE")
    for flags, metavar, summary in _LEVERS:
        levers.add_argument(*flags, action="append", default=[], metavar=metavar, help=summary)
    levers.add_argument("--gcc", metavar="MAJOR", help="use this version of GCC, like 12")
    about = "compile with debug symbols, and strip nothing"
    levers.add_argument("--debug-symbols", action="store_true", help=about)


def open_chosen(args: argparse.Namespace) -> tuple[wheelmill.Project, dict[str, Any]]:
    """The project, and the arguments that choose among its wheels."""
    choice = given(args, "package cuda variant torch python gpus platform scope")
    levers = _levers(args)
    if args.source is None:
        if levers:
            advice = "In a matrix, set that key in the package's entry."
            message = f"The flag for '{next(iter(levers))}' goes with SOURCE. {advice}"
            raise InputError("bad-usage", message)
        return open_matrix(args), choice
    flags = [flag for flag in ("matrix", "ref", "variant", "package") if getattr(args, flag)]
    if flag := next(iter(flags), choice.get("scope")):
        message = f"--{flag} chooses from a matrix, and SOURCE builds without one. Drop either."
        raise InputError("bad-usage", message)
    if not args.cuda or not (args.gpus or {cuda.lower() for cuda in args.cuda} == {"cpu"}):
        message = "Without a matrix, say what to build for, like `--cuda 12.8 --gpus 9.0`."
        raise InputError("bad-usage", message)
    axes, reporter = given(args, "source cuda gpus torch platform"), TerminalReporter(args.verbose)
    axes.setdefault("gpus", ())
    return wheelmill.Project.of_source(**axes, settings=levers, reporter=reporter), {}


def _levers(args: argparse.Namespace) -> dict[str, Any]:
    """As a package's entry in a matrix would have them."""
    env: dict[str, str] = {}
    for name, value in _pairs("--env", args.env):
        is_added = name in env and name.endswith(("FLAGS", "_ARGS"))
        env[name] = f"{env[name]} {value}" if is_added else value
    settings: dict[str, list[str]] = {}
    for key, value in _pairs("-C", args.config_settings):
        settings.setdefault(key, []).append(value)
    keys = {
        "python": "" if args.source is None else ",".join(args.python),
        "env": env,
        "config-settings": settings,
        "build-requires": args.build_requires,
        "toolchain": [name for text in args.toolchain for name in _packages_in(text)],
        "patches": [str(Path(name)) for name in args.patch],
        "extra-sources": dict(_pairs("--extra-source", args.extra_source)),
        "no-adjust": ",".join(args.no_adjust),
        "gcc": args.gcc,
        "debug-symbols": args.debug_symbols,
    }
    entry = {key: value for key, value in keys.items() if value}
    for key, value in _pairs("--set", args.set):
        _set(entry, key.removeprefix("tool.wheelmill."), _value(value))
    return entry


def _packages_in(text: str) -> list[str]:
    """A comma parts packages, unless a version follows it, as in `cutlass>=3,<4`."""
    return re.split(r"\s*,\s*(?=[A-Za-z_])", text.strip())


def _pairs(flag: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    pairs = []
    for text in texts:
        key, has_value, value = text.partition("=")
        if not key.strip() or not has_value:
            message = f"{flag} takes KEY=VALUE, not '{text}'. Add the part that it lacks."
            raise InputError("bad-usage", message)
        pairs.append((key.strip(), value))
    return pairs


def _value(text: str) -> object:
    """A list, a table or a quoted text is read as TOML. Anything else is plain text."""
    if not re.match(r"""\s*([\["']|\{\s*[\w"'-]+\s*=)""", text):
        return text.strip()
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        message = f"--set cannot read {text} as TOML: {error}. Check its quotes."
        raise InputError("bad-usage", message) from None


def _set(table: dict[str, Any], key: str, value: object) -> None:
    """A key that is given twice gathers a list."""
    outer, _, inner = key.partition(".")
    outer = outer.replace("_", "-")
    if inner:
        if not isinstance(inside := table.setdefault(outer, {}), dict):
            raise InputError("bad-usage", f"--set {key}: '{outer}' is no table. Drop '.{inner}'.")
        table, outer = inside, inner
    if outer in table:
        parts = (table[outer], value)
        value = [item for part in parts for item in (part if isinstance(part, list) else [part])]
    table[outer] = value
