"""What every command that works from a matrix starts with."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from wheelmill._cli.progress import TerminalReporter
from wheelmill._plan.plan import Plan, make_plan
from wheelmill._plan.variant import Variant
from wheelmill._project.document import split_words
from wheelmill._project.matrix import Matrix, load_matrix
from wheelmill._project.package import Package
from wheelmill._targets.gpus import Target
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.workshop import Workshop

MATRIX_FILE = Path("matrix.yaml")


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


@dataclass(frozen=True)
class Project:
    matrix: Matrix
    workshop: Workshop

    @property
    def dist(self) -> Path:
        return self.matrix.document.path.parent / "dist"

    def plan(self, *, nightly: bool = False, targets: tuple[Target, ...] | None = None) -> Plan:
        return make_plan(self.matrix, nightly=nightly, targets=targets, identify=self._identify)

    def _identify(self, variant: Variant) -> Package:
        from wheelmill._build.sdist import identify

        return identify(variant, self.workshop)


def open_project(matrix_file: Path | None) -> Project:
    matrix = load_matrix(matrix_file or MATRIX_FILE)
    settings = load_settings(matrix.root)
    return Project(matrix, Workshop(settings, matrix.root / LOCK_FILE, TerminalReporter()))
