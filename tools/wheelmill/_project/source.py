"""A project's source files, and their hashes."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wheelmill._base.cache import Scratch
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import EPOCH, digest, normal_mode, sha256_file
from wheelmill._base.git import Commit, list_files, submodules_of
from wheelmill._base.history import History

_NEVER_SOURCE = {".git", ".nox", ".tox", ".venv", ".mypy_cache", ".pytest_cache", "__pycache__"}
_OUTPUT_AT_TOP = {"build", "dist", ".env"}


class ChangedError(StepError):
    """A file is not what it was when it was hashed."""


@dataclass(frozen=True)
class Source:
    folder: Path
    contents: Mapping[str, tuple[int, str]]  # each file's mode and SHA-256

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(self.contents)

    @cached_property
    def digest(self) -> str:
        return digest(list(self.contents.items()))

    @property
    def sha256(self) -> str:
        """Of the names and bytes, as locks and records hold it."""
        lines = (f"{sha256} {name}\n" for name, (_, sha256) in self.contents.items())
        return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()

    def copy_to(self, destination: Path) -> None:
        """The copy has just the bytes that were hashed."""
        for name, (mode, sha256) in self.contents.items():
            copy = destination / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, copy)
            if sha256_file(copy) != sha256:
                raise ChangedError(f"{self.folder / name} changed while it was read. Run again.")
            copy.chmod(mode)
            os.utime(copy, (EPOCH, EPOCH))


@dataclass(frozen=True)
class Snapshot:
    """Files that nothing else changes, and what git said of just those files."""

    source: Source
    subfolder: Path  # the project's, within them
    commit: Commit | None
    history: History | None
    scratch: Scratch  # the copies last as long as this does

    @property
    def project(self) -> Path:
        return self.source.folder / self.subfolder


def read_whole(folder: Path) -> Source:
    """A folder that wheelmill filled, so that nothing in it is output."""
    names = _expand(folder, sorted(path.name for path in folder.iterdir()))
    return hash_files(folder, [name for name in names if (folder / name).exists()])


def read_source(folder: Path, outputs: Sequence[Path]) -> Source:
    return hash_files(folder, list_source(folder, outputs, lambda _: True)[0])


def list_source(
    folder: Path, outputs: Sequence[Path], is_needed: Callable[[Path], bool]
) -> tuple[list[str], list[str]]:
    """The files, and the links that lead nowhere.

    `outputs` are folders of ours that may lie inside. A needed submodule must not be empty.
    """
    listed = list_files(folder, is_needed)
    if listed is None:
        _check_submodules_outside_git(folder, is_needed)
        listed = sorted(path.name for path in folder.iterdir() if path.name not in _OUTPUT_AT_TOP)
    skipped = [folder / "dist", *(path for path in outputs if not folder.is_relative_to(path))]
    files: list[str] = []
    dangling: list[str] = []
    for name in _expand(folder, listed):
        if name != ".env" and not any((folder / name).is_relative_to(path) for path in skipped):
            (files if (folder / name).exists() else dangling).append(name)
    return files, dangling


def hash_files(folder: Path, files: Sequence[str]) -> Source:
    contents = {
        name: (normal_mode((folder / name).stat().st_mode), sha256_file(folder / name))
        for name in files
    }
    return Source(folder, contents)


def _expand(folder: Path, names: Sequence[str]) -> Iterator[str]:
    """Files and dangling links. Other links are followed, and what was deleted is dropped."""
    for name in names:
        path = folder / name
        if _NEVER_SOURCE.intersection(Path(name).parts) or (path / "pyvenv.cfg").is_file():
            continue
        if path.is_file() or (path.is_symlink() and not path.exists()):
            yield name
        elif path.is_dir() and not path.parent.resolve().is_relative_to(path.resolve()):
            yield from _expand(folder, sorted(f"{name}/{child.name}" for child in path.iterdir()))


def _check_submodules_outside_git(folder: Path, is_needed: Callable[[Path], bool]) -> None:
    """An archive of a repository has its .gitmodules, and an empty folder for each submodule."""
    for path in submodules_of(folder).values():
        if path.is_dir() and not any(path.iterdir()) and is_needed(path):
            raise InputError(
                f"The git submodule {path} is not initialised, so its sources would be missing. "
                "Clone the project with `git clone --recurse-submodules`."
            )
