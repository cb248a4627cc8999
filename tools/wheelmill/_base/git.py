"""What git knows of a source folder. A folder outside git has no commit."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import EPOCH
from wheelmill._base.process import capture, run

_SUBMODULE_MODE, _LINK_MODE = "160000", "120000"


@dataclass(frozen=True)
class Commit:
    sha: str
    timestamp: int
    dirty: bool


def git_output(folder: Path, *arguments: str) -> str | None:
    """Without its last newline. None when git is absent or says no."""
    if not shutil.which("git"):
        return None
    result = capture(["git", "--no-optional-locks", "-C", folder, *arguments])
    return None if result.returncode else os.fsdecode(result.stdout).removesuffix("\n")


def check_git_answers(folder: Path) -> None:
    """Without git, a checkout has no commit, and the files that it ignores look like source."""
    places = (folder, *folder.parents)
    if not (top := next((place for place in places if _is_checkout(place)), None)):
        return
    if not shutil.which("git"):
        raise InputError(f"{top} is a git checkout, but git is not on PATH. Install git.")
    result = capture(["git", "--no-optional-locks", "-C", folder, "ls-files", "--", ".git"])
    if result.returncode:
        reason = os.fsdecode(result.stderr).strip()
        raise InputError(f"git cannot read the checkout {top}. It says:\n{reason}")


def _is_checkout(folder: Path) -> bool:
    return (folder / ".git").is_file() or (folder / ".git/HEAD").exists()


def read_commit(folder: Path) -> Commit | None:
    """Dirty means that a tracked file changed anywhere, or that `folder` has an untracked one."""
    check_git_answers(folder)
    head = git_output(folder, "log", "-1", "--no-show-signature", "--format=%H %ct")
    if not head or not git_output(folder, "ls-files"):
        return None
    sha, timestamp = head.split()
    status = ("status", "--porcelain", "--untracked-files=no", "--ignore-submodules=untracked")
    is_dirty = git_output(folder, *status) != "" or _has_hidden_changes(folder)
    return Commit(sha, int(timestamp), is_dirty)


def _has_hidden_changes(folder: Path) -> bool:
    """What `git status` passes over: new files, and those that it was told not to look at."""
    if git_output(folder, "ls-files", "--others", "--exclude-standard"):
        return True
    for entry in (git_output(folder, "ls-files", "-z", "-v", "--stage") or "").split("\0")[:-1]:
        fields, name = entry.split("\t", 1)
        flag, mode, blob, _ = fields.split()
        if mode == _SUBMODULE_MODE:
            if (folder / name / ".git").exists() and _has_hidden_changes(folder / name):
                return True
            continue
        is_overlooked = flag != "H" and mode != _LINK_MODE and (folder / name).exists()
        if is_overlooked and git_output(folder, "hash-object", "--", name) != blob:
            return True
    return False


def submodules_of(folder: Path) -> dict[str, Path]:
    """By name, as its .gitmodules lists them."""
    listing = git_output(folder, "config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$")
    entries = (entry.partition("\n") for entry in (listing or "").split("\0")[:-1])
    return {key[len("submodule.") : -len(".path")]: folder / path for key, _, path in entries}


def commit_everything(folder: Path) -> None:
    """Make a scratch copy of a project into a repository of its own, with one commit."""
    (folder / ".git").unlink(missing_ok=True)
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    env |= dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"{EPOCH} +0000")
    author = ("-c", "user.name=wheelmill", "-c", "user.email=")
    for arguments in (["init"], ["add", "--all", "--force"], ["commit", "--message=Sources"]):
        run(["git", *author, *arguments], what="Committing the sources", env=env, cwd=folder)


def list_files(folder: Path, is_needed: Callable[[Path], bool]) -> list[str] | None:
    """Every file that git does not ignore, submodules included. None if git tracks nothing here."""
    check_git_answers(folder)
    staged = git_output(folder, "ls-files", "-z", "--stage")
    if not staged:
        return None
    untracked = git_output(folder, "ls-files", "-z", "--others", "--exclude-standard") or ""
    names = untracked.split("\0")[:-1]
    for entry in staged.split("\0")[:-1]:
        mode, name = entry.split(" ", 1)[0], entry.split("\t", 1)[1]
        if mode != _SUBMODULE_MODE:
            names.append(name)
        elif (folder / name / ".git").exists():
            names += [f"{name}/{inner}" for inner in list_files(folder / name, is_needed) or ()]
        elif is_needed(folder / name):
            raise InputError(
                f"The git submodule {folder / name} is not initialised, so its sources would be "
                "missing. Run `git submodule update --init --recursive`."
            )
    return sorted(set(names))
