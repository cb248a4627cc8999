"""Set a project up. Every file is worked out before any is written, and none is replaced."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from wheelmill._base.files import write_text
from wheelmill._base.git import git_output
from wheelmill._plan.plan import Plan
from wheelmill._project.document import read_document
from wheelmill._project.matrix import Matrix, parse_matrix
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.pins import Pins
from wheelmill._toolchain.workshop import Workshop, linux_host


def find_root(folder: Path) -> Path:
    """GitHub reads workflows at the top of a repository only, so a tracked project starts there."""
    top = git_output(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top and git_output(folder, "ls-files") else folder


def parse_unwritten(text: str, path: Path) -> Matrix:
    """Read the text as if it were at `path`."""
    with tempfile.TemporaryDirectory() as scratch:
        write_text(Path(scratch, path.name), text)
        return parse_matrix(replace(read_document(Path(scratch, path.name)), path=path))


def render_lock(plan: Plan, workshop: Workshop) -> str:
    host = linux_host()
    with tempfile.TemporaryDirectory() as scratch:
        lock = Path(scratch, LOCK_FILE)
        pins = Pins(lock, workshop.cache, workshop.settings.channel)
        pins.refresh(needs.of_plan(plan, host), host.conda_subdir, upgrade=False)
        return lock.read_text(encoding="utf-8")


def write_new(root: Path, files: Mapping[str, str]) -> list[str]:
    """Write those that do not exist, and name them. After a failure, all is as it was."""
    new = [name for name in files if not os.path.lexists(root / name)]
    with contextlib.ExitStack() as undo:
        for name in new:
            for folder in reversed((root / name).parents):
                if not folder.exists():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            write_text(root / name, files[name])
            undo.callback((root / name).unlink)
        undo.pop_all()
    return new
