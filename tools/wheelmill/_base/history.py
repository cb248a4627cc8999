"""A private copy of a git repository, for build scripts that ask git for a version or for files."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import StepError
from wheelmill._base.files import digest
from wheelmill._base.git import git_output, submodules_of
from wheelmill._base.process import capture

# These decide whether git takes a file for changed.
_KEPT_SETTINGS = ("core.autocrlf", "core.eol", "core.filemode")


@dataclass(frozen=True)
class History:
    git_dir: Path
    key: str  # stands for what git would say of the checkout

    def attach(self, files: Path, git_dir: Path) -> None:
        """Make `files` a checkout with a repository of its own, which it may do anything to."""
        shutil.copytree(self.git_dir, git_dir, ignore=_objects_folder)
        shutil.copytree(self.git_dir / "objects", git_dir / "objects", copy_function=_link_or_copy)
        (files / ".git").write_text(f"gitdir: {git_dir}\n", encoding="utf-8")


def copy_history(checkout: Path, git_dir: Path) -> History | None:
    """The commits, refs and index, but no remote or hook. None unless it is a checkout's top."""

    def ask(*arguments: str) -> str:
        return git_output(checkout, *arguments) or ""

    if not (checkout / ".git").exists() or not (
        objects := ask("rev-parse", "--git-path", "objects")
    ):
        return None
    hashing = ask("rev-parse", "--show-object-format")
    _git(git_dir, "init", "--bare", "--template=", f"--object-format={hashing}")
    shutil.copytree(
        checkout / objects, git_dir / "objects", copy_function=_link_or_copy, dirs_exist_ok=True
    )
    if (shallow := checkout / ask("rev-parse", "--git-path", "shallow")).is_file():
        shutil.copyfile(shallow, git_dir / "shallow")
    refs = ask("for-each-ref", "--format=%(objectname) %(refname)").splitlines()
    (git_dir / "packed-refs").write_bytes(os.fsencode("".join(f"{ref}\n" for ref in refs)))
    branch, commit = ask("symbolic-ref", "-q", "HEAD"), ask("rev-parse", "-q", "--verify", "HEAD")
    (git_dir / "HEAD").write_bytes(os.fsencode(f"ref: {branch}\n" if branch else f"{commit}\n"))
    staged = ask("ls-files", "-z", "--stage")
    _git(git_dir, "update-index", "-z", "--index-info", given=staged)
    settings = {name: value for name in _KEPT_SETTINGS if (value := ask("config", name))}
    # Their files are in the copy already, so `git submodule update` has nothing to do.
    settings |= {f"submodule.{name}.update": "none" for name in submodules_of(checkout)}
    for name, value in {**settings, "core.bare": "false"}.items():
        _git(git_dir, "config", name, value)
    tags = [ref for ref in refs if " refs/tags/" in ref]
    return History(git_dir, digest(commit, branch, tags, staged, settings))


def _git(git_dir: Path, *arguments: str, given: str = "") -> None:
    # In a git hook, the inherited variables would lead to the user's own repository.
    env = inherited_env(without="GIT_.*") | {"GIT_DIR": str(git_dir)}
    result = capture(["git", *arguments], env=env, given=os.fsencode(given))
    if result.returncode:
        raise StepError(f"Cannot copy the git history: {os.fsdecode(result.stderr).strip()}")


def _objects_folder(folder: str, names: list[str]) -> list[str]:
    return ["objects"] if "HEAD" in names else []


def _link_or_copy(source: str, destination: str) -> None:
    """Git never changes an object's file, so a link is as good as a copy."""
    if Path(source).parent.name == "info":  # lists, which it does change
        shutil.copyfile(source, destination)
        return
    try:
        os.link(source, destination)
    except OSError:  # another disk, or another owner
        shutil.copyfile(source, destination)
