"""A project's source files. Builds work on a copy, and never write into the project."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import digest, normal_mode, sha256_file
from wheelmill._base.git import git_output, list_files

_NEVER_SOURCE = {".git", ".nox", ".tox", ".venv", ".mypy_cache", ".pytest_cache", "__pycache__"}
_OUTPUT_AT_TOP = {"build", "dist", ".env"}


@dataclass(frozen=True)
class Source:
    folder: Path
    files: tuple[str, ...]
    digest: str

    def copy_to(self, destination: Path) -> None:
        for name in self.files:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.folder / name, destination / name)
        # Lets setuptools-scm and its kin read the version from tags.
        git_dir = git_output(self.folder, "rev-parse", "--absolute-git-dir")
        if git_dir and (self.folder / ".git").exists():
            (destination / ".git").write_text(f"gitdir: {git_dir}\n", encoding="utf-8")


def read_source(folder: Path, outputs: tuple[Path, ...]) -> Source:
    """`outputs` are folders of ours that may lie inside the project."""
    listed = list_files(folder)
    if listed is None:
        _check_submodules_outside_git(folder)
        listed = sorted(path.name for path in folder.iterdir() if path.name not in _OUTPUT_AT_TOP)
    skipped = [folder / "dist", *(path for path in outputs if not folder.is_relative_to(path))]
    files = tuple(
        name
        for name in _expand(folder, listed)
        if name != ".env" and not any((folder / name).is_relative_to(path) for path in skipped)
    )
    contents = [
        (name, normal_mode((folder / name).stat().st_mode), sha256_file(folder / name))
        for name in files
    ]
    return Source(folder, files, digest(contents))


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


def _check_submodules_outside_git(folder: Path) -> None:
    """An archive of a repository has its .gitmodules, and an empty folder for each submodule."""
    listing = git_output(folder, "config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$")
    for entry in filter(None, (listing or "").split("\0")):
        path = folder / entry.split("\n", 1)[-1]
        if path.is_dir() and not any(path.iterdir()):
            raise InputError(
                f"The git submodule {path} is not initialised, so its sources would be missing. "
                "Clone the project with `git clone --recurse-submodules`."
            )
