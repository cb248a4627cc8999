"""The flags that several commands share, and what they open.

The matrix's modules are imported late, since `inspect` and `verify` seldom need them.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from wheelmill._base.units import split_words
from wheelmill._gate.promise import Promise

if TYPE_CHECKING:
    from wheelmill._factory import Project

SUBJECT_HELP = "a wheel, a library, a folder, or an installed package's name or .dist-info"


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="take waivers and exceptions from this file's [tool.wheelmill] table",
    )


def read_config(path: Path | None) -> Promise:
    """What the file's [tool.wheelmill] table promises."""
    if path is None:
        return Promise()
    from wheelmill._project.pyproject import Config, read_toml

    declared = read_toml(path, Config).declared
    return Promise(
        gpu_exceptions=declared.gpu_exceptions,
        stable_abi=declared.torch_abi and declared.torch_abi == "stable",
        driver_waiver=declared.links_driver,
        has_kernels=None if declared.kernels else False,
        waivers=declared.waivers,
    )


def add_matrix_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--matrix", type=Path, metavar="FILE", help="the matrix to read (default: ./matrix.yaml)"
    )


def add_list_flag(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """A flag that may be repeated, or given several values parted by commas."""
    parser.add_argument(
        flag, action="extend", type=split_words, default=[], metavar=metavar, help=help
    )


def add_nightly_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nightly", action="store_true", help="use a dev version, with the commit in its label"
    )


def open_matrix(path: Path | None, is_verbose: bool = False) -> "Project":
    from wheelmill._cli.progress import TerminalReporter
    from wheelmill._factory import open_project

    return open_project(path, TerminalReporter(is_verbose))
