"""The flags of the commands that work from a matrix."""

import argparse
from pathlib import Path

from wheelmill._build.project import Project, open_project
from wheelmill._cli.progress import TerminalReporter
from wheelmill._project.document import split_words
from wheelmill._project.matrix import MATRIX_FILE


def add_matrix_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--matrix", type=Path, metavar="FILE", help=f"default: ./{MATRIX_FILE}")


def add_list_flag(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """A flag that may be repeated, or given several values parted by commas."""
    parser.add_argument(
        flag, action="extend", type=split_words, default=[], metavar=metavar, help=help
    )


def add_nightly_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nightly", action="store_true", help="add a dev version, and the commit to the label"
    )


def open_matrix(path: Path | None, *, strict_lock: bool = True) -> Project:
    return open_project(path or MATRIX_FILE, TerminalReporter(), strict_lock=strict_lock)
