"""What git knows of a source folder. A folder outside git has no commit."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.process import capture

_SUBMODULE_MODE, LINK_MODE = "160000", "120000"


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
        raise InputError(
            "git-unusable", f"{top} is a git checkout, but git is not on PATH. Install git."
        )
    result = capture(["git", "--no-optional-locks", "-C", folder, "ls-files", "--", ".git"])
    if result.returncode:
        reason = os.fsdecode(result.stderr).strip()
        raise InputError("git-unusable", f"git cannot read the checkout {top}. It says:\n{reason}")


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
        is_overlooked = flag != "H" and mode != LINK_MODE and (folder / name).exists()
        if is_overlooked and git_output(folder, "hash-object", "--", name) != blob:
            return True
    return False


def submodules_of(folder: Path) -> dict[str, Path]:
    """By name, as its .gitmodules lists them."""
    listing = git_output(folder, "config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$")
    entries = (entry.partition("\n") for entry in (listing or "").split("\0")[:-1])
    return {key[len("submodule.") : -len(".path")]: folder / path for key, _, path in entries}


def changed_files(top: Path) -> set[str]:
    """The tracked files of a checkout that differ from its commit."""
    options = ("--porcelain", "-z", "--no-renames", "--untracked-files=no", "--ignore-submodules")
    return {entry[3:] for entry in (git_output(top, "status", *options) or "").split("\0")[:-1]}


def commit_order(folder: Path) -> dict[Path, tuple[int, ...]]:
    """For each unchanged file of the repository, a value that is greater if it was committed later.

    It is the order that pulling one commit after another leaves. A clone's own times are chance.
    """
    if not (answer := git_output(folder, "rev-parse", "--show-toplevel")):
        return {}
    top, last_change = Path(answer).resolve(), dict[str, int]()
    # A clone with no trees would download those of every commit.
    if not git_output(top, "config", "--get-regexp", "partialclonefilter$", "^tree:"):
        options = ("--first-parent", "-m", "--root", "--no-renames", "--no-show-signature")
        log = git_output(top, "log", *options, "--name-only", "-z", "--format=%x00/") or ""
        for number, names in enumerate(log.split("\0/\0")):
            for name in names.removeprefix("\n").split("\0"):
                last_change.setdefault(name, -number)
    order: dict[Path, tuple[int, ...]] = {}
    changed = changed_files(top)
    for entry in (git_output(top, "ls-files", "-z", "--stage") or "").split("\0")[:-1]:
        name = entry.split("\t", 1)[1]
        place: tuple[int, ...] = (last_change.get(name, 0),)
        if entry.startswith(_SUBMODULE_MODE) and (top / name / ".git").exists():
            order |= {path: place + inner for path, inner in commit_order(top / name).items()}
        elif name not in changed:
            order[top / name] = place
    return order


def is_ignored(path: Path) -> bool:
    """Whether the checkout that the file lies in, if any, is told to ignore it."""
    return git_output(path.parent, "check-ignore", "--", f"./{path.name}") is not None


def fence_in(folder: Path) -> dict[str, str]:
    """Keep git below the folder from finding a repository above it. Returns variables to set."""
    # For a script that drops the variable: an empty repository with no files is all that it finds.
    if any((above / ".git").exists() for above in folder.resolve().parents):
        for name in ("objects", "refs"):
            (folder / ".git" / name).mkdir(parents=True, exist_ok=True)
        (folder / ".git/HEAD").write_bytes(b"ref: refs/heads/none\n")
        (folder / ".git/config").write_bytes(b"[core]\nrepositoryformatversion = 0\nbare = true\n")
    return {"GIT_CEILING_DIRECTORIES": str(folder)}


def tracked_files(folder: Path) -> set[str]:
    return set((git_output(folder, "ls-files", "-z", "--recurse-submodules") or "").split("\0"))


def untracked_files(folder: Path) -> list[str] | None:
    """Those that git does not ignore. None outside a checkout."""
    names = git_output(folder, "ls-files", "-z", "--others", "--exclude-standard")
    return None if names is None else [name.rstrip("/") for name in names.split("\0")[:-1]]


def list_files(folder: Path, is_needed: Callable[[Path], bool]) -> list[str] | None:
    """Every file that git does not ignore, submodules included. None if git tracks nothing here."""
    check_git_answers(folder)
    staged = git_output(folder, "ls-files", "-z", "--stage")
    if not staged:
        return None
    names = untracked_files(folder) or []
    for entry in staged.split("\0")[:-1]:
        mode, name = entry.split(" ", 1)[0], entry.split("\t", 1)[1]
        if mode != _SUBMODULE_MODE:
            names.append(name)
        elif (folder / name / ".git").exists():
            names += [f"{name}/{inner}" for inner in list_files(folder / name, is_needed) or ()]
        elif is_needed(folder / name):
            raise InputError(
                "missing-submodule",
                f"The git submodule {folder / name} is not initialised, so its sources would be "
                "missing. Run `git submodule update --init --recursive`.",
            )
    return sorted(set(names))
