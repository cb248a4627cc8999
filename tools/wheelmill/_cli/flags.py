"""The flags that several commands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import wheelmill
from wheelmill._cli.output import TerminalReporter

MATRIX = Path("matrix.yaml")
SUBJECT_HELP = "a wheel, a library, a folder, or an installed package's name or .dist-info"


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="take waivers and exceptions from this file's [tool.wheelmill] table",
    )


def add_matrix_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--matrix", type=Path, metavar="FILE", help="the matrix to read (default: ./matrix.yaml)"
    )


def add_list_flag(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """A flag that may be repeated, or given several values parted by commas."""
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help)


def add_nightly_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nightly", action="store_true", help="use a dev version, with the commit in its label"
    )


def given(args: argparse.Namespace, names: str) -> dict[str, Any]:
    """These flags, as the API's arguments of the same names. One that is absent has its default."""
    return {name: value for name in names.split() if (value := vars(args).get(name)) is not None}


def open_matrix(path: Path | None, is_verbose: bool = False) -> wheelmill.Project:
    return wheelmill.Project.open(path or MATRIX, reporter=TerminalReporter(is_verbose))
