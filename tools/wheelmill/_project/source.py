"""A project's source files. Builds work on a copy, and never write into the project."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import EPOCH, digest, normal_mode, sha256_file
from wheelmill._base.git import git_output, list_files
from wheelmill._project.build_files import BuildFiles
from wheelmill._project.package import Tree

_NEVER_SOURCE = {".git", ".nox", ".tox", ".venv", ".mypy_cache", ".pytest_cache", "__pycache__"}
_OUTPUT_AT_TOP = {"build", "dist", ".env"}
_DEEPEST_SUBFOLDER = 2


@dataclass(frozen=True)
class Source:
    folder: Path
    files: tuple[str, ...]
    digest: str

    def copy_to(self, destination: Path, with_git: bool = True) -> None:
        for name in self.files:
            copy = destination / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, copy)
            copy.chmod(normal_mode((self.folder / name).stat().st_mode))
            os.utime(copy, (EPOCH, EPOCH))
        # Lets setuptools-scm and its kin read the version from tags.
        if with_git and (self.folder / ".git").exists():
            git_dir = git_output(self.folder, "rev-parse", "--absolute-git-dir")
            if git_dir:
                (destination / ".git").write_text(f"gitdir: {git_dir}\n", encoding="utf-8")


def read_tree(tree: Tree, outputs: tuple[Path, ...], supplied: Sequence[Path] = ()) -> Source:
    """The project's files, or for one that looks upwards, those of the repository around it.

    `supplied` are submodules that may be empty, since their files will come from elsewhere.
    """
    top = tree.folder
    if tree.root != top and BuildFiles(top).looks_upwards():
        top = tree.root or _top_above(top)
    if tree.root:
        return read_whole(top)

    def is_needed(submodule: Path) -> bool:
        is_supplied = any(place.is_relative_to(submodule) for place in supplied)
        return submodule.is_relative_to(tree.folder) and not is_supplied

    return read_source(top, outputs, is_needed)


def _top_above(folder: Path) -> Path:
    if top := git_output(folder, "rev-parse", "--show-toplevel"):
        return Path(top).resolve() if git_output(folder, "ls-files") else folder
    # An archive of a repository has no other mark of its top.
    above = folder.parents[:_DEEPEST_SUBFOLDER] if not (folder / "PKG-INFO").exists() else ()
    shared = (Path.home(), Path(tempfile.gettempdir()))
    tops = (top for top in above if not any(place.is_relative_to(top) for place in shared))
    return next((top for top in tops if any(top.glob("README*"))), folder)


def read_whole(folder: Path) -> Source:
    """A folder that wheelmill filled, so that nothing in it is output."""
    return _hashed(folder, _expand(folder, sorted(path.name for path in folder.iterdir())))


def read_source(
    folder: Path, outputs: tuple[Path, ...], is_needed: Callable[[Path], bool] = lambda _: True
) -> Source:
    """`outputs` are folders of ours that may lie inside. A needed submodule must not be empty."""
    listed = list_files(folder, is_needed)
    if listed is None:
        _check_submodules_outside_git(folder, is_needed)
        listed = sorted(path.name for path in folder.iterdir() if path.name not in _OUTPUT_AT_TOP)
    skipped = [folder / "dist", *(path for path in outputs if not folder.is_relative_to(path))]
    files = [
        name
        for name in _expand(folder, listed)
        if name != ".env" and not any((folder / name).is_relative_to(path) for path in skipped)
    ]
    return _hashed(folder, files)


def _hashed(folder: Path, files: list[str]) -> Source:
    contents = [
        (name, normal_mode((folder / name).stat().st_mode), sha256_file(folder / name))
        for name in files
    ]
    return Source(folder, tuple(files), digest(contents))


def _expand(folder: Path, names: list[str]) -> list[str]:
    """Files alone: links are followed, and what was deleted is dropped."""
    files = []
    for name in names:
        path = folder / name
        if _NEVER_SOURCE.intersection(Path(name).parts) or (path / "pyvenv.cfg").is_file():
            continue
        if path.is_file():
            files.append(name)
        elif path.is_dir() and not path.parent.resolve().is_relative_to(path.resolve()):
            files += _expand(folder, sorted(f"{name}/{child.name}" for child in path.iterdir()))
    return files


def _check_submodules_outside_git(folder: Path, is_needed: Callable[[Path], bool]) -> None:
    """An archive of a repository has its .gitmodules, and an empty folder for each submodule."""
    listing = git_output(folder, "config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$")
    for entry in filter(None, (listing or "").split("\0")):
        path = folder / entry.split("\n", 1)[-1]
        if path.is_dir() and not any(path.iterdir()) and is_needed(path):
            raise InputError(
                f"The git submodule {path} is not initialised, so its sources would be missing. "
                "Clone the project with `git clone --recurse-submodules`."
            )
