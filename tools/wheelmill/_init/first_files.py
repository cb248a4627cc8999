"""Set a project up. Every file is worked out before any is written, and none is replaced."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.calls import Redacting, Reporter, Result, Words, as_text, public
from wheelmill._base.errors import InputError, WheelmillError
from wheelmill._base.files import AnyPath, write_text
from wheelmill._base.git import git_output
from wheelmill._build.project import OpenProject
from wheelmill._init import automation
from wheelmill._init.automation import NOXFILE
from wheelmill._init.axes import Wishes
from wheelmill._init.first_matrix import FirstMatrix
from wheelmill._init.first_release import rival_notes
from wheelmill._init.workflows import read_workflows
from wheelmill._project.matrix import (
    MATRIX_FILE,
    SCHEMA_FILE,
    Matrix,
    load_matrix,
    schema_text,
)
from wheelmill._project.package import load_package
from wheelmill._targets.cuda import cuda_label
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.toolkits import parse_build_cuda
from wheelmill._targets.versions import parse_torch
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.pins import Pins
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox


@dataclass(frozen=True)
class Initialised(Result):
    root: Path  # the folder of the matrix
    written: tuple[str, ...]
    kept: tuple[str, ...]  # files that were there already
    session: str  # the nox session to run first
    tag: str  # the form of a tag that starts a release
    setup: tuple[str, ...]  # what is left to do on GitHub and PyPI


@public
def init(
    folder: AnyPath = ".",
    *,
    cuda: str | None = None,
    gpus: Words | None = None,
    torch: str | None = None,
    wheelmill: str | None = None,
    reporter: Reporter | None = None,
) -> Initialised:
    """Write a first matrix, lock, noxfile and workflows for a project. No file is replaced."""
    wishes = Wishes(
        None if cuda is None else parse_build_cuda(cuda),
        None if gpus is None else parse_targets(as_text(gpus)),
        None if torch is None else parse_torch(torch),
    )
    folder, reporter = Path(folder), Redacting(reporter)
    if not folder.is_dir():
        raise InputError("not-a-project", f"{folder} is not a folder. Name the project's folder.")
    folder = folder.resolve()
    root = _find_root(folder)
    files, notes, toolbox = {}, [], Toolbox(load_settings(root), None, reporter)
    if _is_missing(root / NOXFILE, wheelmill=wheelmill):
        source = automation.given_origin(wheelmill) if wheelmill else automation.installed_origin()
        files[NOXFILE] = automation.render_noxfile(source)
        if automation.is_local(source):
            notes.append(
                f"{NOXFILE} installs wheelmill from {source}, which only this machine has. "
                "Before you push, put a git+https:// address of wheelmill in its header."
            )
    workflows, unread = read_workflows(root)
    notes, is_from_project = [*notes, *unread], False
    if _is_missing(root / MATRIX_FILE, cuda=wishes.cuda, gpus=wishes.targets, torch=wishes.torch):
        first = FirstMatrix(root, load_package(folder), workflows, wishes, toolbox)
        files |= {MATRIX_FILE.name: first.text, SCHEMA_FILE: schema_text()}
        matrix, is_from_project = first.matrix, first.is_from_project
        notes += first.notes
    else:
        matrix = load_matrix(root / MATRIX_FILE)
    if _is_missing(root / LOCK_FILE):
        try:
            files[LOCK_FILE] = _render_lock(matrix, toolbox)
        except WheelmillError as error:
            if not is_from_project:
                raise
            # No flag can leave out one pair of a large matrix, so the user needs the file.
            notes.append(
                f"{LOCK_FILE} is not written, since a part of the matrix cannot be pinned. "
                f"Mend that, and run `wheelmill lock`. {error}"
            )
    elif MATRIX_FILE.name in files:
        notes.append(f"{LOCK_FILE} is older than the new matrix. Run `wheelmill lock`.")
    release = matrix.spec.release
    files |= automation.render_repository_files(root, release)

    written = write_new(root, files)
    notes += automation.remaining_work(root, release)
    notes += rival_notes(workflows, release, "wheelmill's release workflow")
    for note in filter(None, (*notes, automation.ignore_site(root, release))):
        reporter.note(note)
    names = {*files, MATRIX_FILE.name, LOCK_FILE, NOXFILE} - set(written)
    kept = {name for name in names if os.path.lexists(root / name)}
    cuda_to_try = next(filter(None, matrix.spec.cuda), None)
    session, tag = f"build-{cuda_label(cuda_to_try)}", release.tag.format(version="VERSION")
    setup = tuple(automation.setup_steps(root, release))
    return Initialised(root, tuple(sorted(written)), tuple(sorted(kept)), session, tag, setup)


def _is_missing(path: Path, **flags: object) -> bool:
    """`flags` shape that file, so they are refused if it is to be kept."""
    if not os.path.lexists(path):
        return True
    if flag := next((flag for flag, value in flags.items() if value is not None), None):
        message = f"{path} exists, and init replaces nothing. Edit it, and drop --{flag}."
        raise InputError("would-overwrite", message)
    return False


def _find_root(folder: Path) -> Path:
    """GitHub reads workflows at the top of a repository only, so a tracked project starts there."""
    top = git_output(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top and git_output(folder, "ls-files") else folder


def _render_lock(matrix: Matrix, toolbox: Toolbox) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        lock = Path(scratch, LOCK_FILE)
        OpenProject(matrix, toolbox).lock(Pins(lock, toolbox.cache, toolbox.settings.channel))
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
