"""Set a project up. Every file is worked out before any is written, and none is replaced."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import write_text
from wheelmill._base.git import git_output
from wheelmill._base.reporter import Reporter
from wheelmill._factory import Project
from wheelmill._init import automation, origin
from wheelmill._init.automation import NOXFILE
from wheelmill._init.first_matrix import Wishes, render_matrix, render_release
from wheelmill._project.document import parse_document
from wheelmill._project.matrix import (
    MATRIX_FILE,
    SCHEMA_FILE,
    Matrix,
    load_matrix,
    parse_matrix,
    schema_text,
)
from wheelmill._project.package import load_package
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.pins import Pins
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox


@dataclass(frozen=True)
class Initialised:
    matrix: Matrix
    written: list[str]
    kept: list[str]
    setup: list[str]  # what is left to do on GitHub and PyPI


def initialise(
    folder: Path, wishes: Wishes, wheelmill: str | None, reporter: Reporter
) -> Initialised:
    """`wheelmill` says where the noxfile gets it from."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the project's folder.")
    folder = folder.resolve()
    root = _find_root(folder)
    files, notes = {}, []
    if _is_missing(root / NOXFILE, wheelmill=wheelmill):
        source = origin.given_origin(wheelmill) if wheelmill else origin.installed_origin()
        files[NOXFILE] = automation.render_noxfile(source)
        if origin.is_local(source):
            notes.append(
                f"{NOXFILE} installs wheelmill from {source}, which only this machine has. "
                "Before you push, put a git+https:// address of wheelmill in its header."
            )
    if _is_missing(root / MATRIX_FILE, cuda=wishes.cuda, gpus=wishes.targets, torch=wishes.torch):
        path = folder.relative_to(root).as_posix()
        text = render_matrix(load_package(folder), path, wishes) + render_release(root)
        files |= {MATRIX_FILE.name: text, SCHEMA_FILE: schema_text()}
        matrix = parse_matrix(parse_document(text.encode(), root / MATRIX_FILE))
    else:
        matrix = load_matrix(root / MATRIX_FILE)
    if _is_missing(root / LOCK_FILE):
        files[LOCK_FILE] = _render_lock(matrix, reporter)
    elif MATRIX_FILE.name in files:
        notes.append(f"{LOCK_FILE} is older than the new matrix. Run `wheelmill lock`.")
    release = matrix.spec.release
    files |= automation.render_repository_files(root, release)

    written = write_new(root, files)
    notes += automation.remaining_work(root, release)
    for note in filter(None, (*notes, automation.ignore_site(root, release))):
        reporter.note(note)
    kept = {*files, MATRIX_FILE.name, LOCK_FILE, NOXFILE} - set(written)
    return Initialised(matrix, sorted(written), sorted(kept), list(automation.setup_steps(release)))


def _is_missing(path: Path, **flags: object) -> bool:
    """`flags` shape that file, so they are refused if it is to be kept."""
    if not os.path.lexists(path):
        return True
    if flag := next((flag for flag, value in flags.items() if value is not None), None):
        raise InputError(f"{path} exists, and init replaces nothing. Edit it, and drop --{flag}.")
    return False


def _find_root(folder: Path) -> Path:
    """GitHub reads workflows at the top of a repository only, so a tracked project starts there."""
    top = git_output(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top and git_output(folder, "ls-files") else folder


def _render_lock(matrix: Matrix, reporter: Reporter) -> str:
    toolbox = Toolbox(load_settings(matrix.root), None, reporter)
    with tempfile.TemporaryDirectory() as scratch:
        lock = Path(scratch, LOCK_FILE)
        Project(matrix, toolbox).lock(Pins(lock, toolbox.cache, toolbox.settings.channel))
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
