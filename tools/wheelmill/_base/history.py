"""A private copy of a git repository, for build scripts that ask git for a version or for files."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import StepError
from wheelmill._base.files import EPOCH, digest
from wheelmill._base.git import LINK_MODE, changed_files, git_output, submodules_of
from wheelmill._base.process import capture

# These decide whether git takes a file for changed.
_KEPT_SETTINGS = ("core.autocrlf", "core.eol", "core.filemode")
_MADE_UP_TAG = "v9999.0.0"


@dataclass(frozen=True)
class History:
    git_dir: Path
    key: str  # stands for what git would say of the checkout

    def attach(self, files: Path, git_dir: Path) -> None:
        """Make `files` a checkout with a repository of its own, which it may do anything to."""
        self._copy_to(git_dir)
        (files / ".git").write_text(f"gitdir: {git_dir}\n", encoding="utf-8")
        # Or else `git diff-index` takes every file for changed.
        _git(git_dir, "-C", str(files), "update-index", "-q", "--unmerged", "--refresh")

    @property
    def is_shallow(self) -> bool:
        return (self.git_dir / "shallow").exists()

    def deepened(self, git_dir: Path) -> "History":
        """A shallow history with a made-up past, to show what depends on the part that it lacks."""
        self._copy_to(git_dir)
        nothing = _git(git_dir, "mktree")
        first = _git(git_dir, "commit-tree", "-m", "First", nothing)
        _git(git_dir, "tag", "--force", "--message=First", _MADE_UP_TAG, first)
        for oldest in (git_dir / "shallow").read_text(encoding="utf-8").split():
            parent = _git(git_dir, "commit-tree", "-m", oldest, "-p", first, nothing)
            _git(git_dir, "replace", "--force", "--graft", oldest, parent)
        (git_dir / "shallow").unlink()
        return History(git_dir, digest(self.key, "deepened"))

    def _copy_to(self, git_dir: Path) -> None:
        shutil.copytree(self.git_dir, git_dir, ignore=_objects_folder)
        shutil.copytree(self.git_dir / "objects", git_dir / "objects", copy_function=_link_or_copy)


def commit_everything(files: Path, git_dir: Path) -> None:
    """Have the last commit of a scratch copy hold its files as they lie.

    Where a history is attached, that commit keeps its name, its parents and its tags.
    """

    def git(*arguments: str) -> str:
        return _git(git_dir, "-C", str(files), f"--work-tree={files}", *arguments)

    if not git_dir.exists():
        git("init", "--template=")
        (files / ".git").write_text(f"gitdir: {git_dir}\n", encoding="utf-8")
    git("read-tree", "--empty")
    git("add", "--all", "--force")
    head, *parents = git("rev-list", "--parents", "-1", "--ignore-missing", "HEAD").split() or [""]
    commit = git(
        "commit-tree", "-m", "Sources", *(f"-p{sha}" for sha in parents), git("write-tree")
    )
    if head:
        git("replace", "--force", head, commit)
    else:
        git("update-ref", "HEAD", commit)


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
    shallow = checkout / ask("rev-parse", "--git-path", "shallow")
    if oldest := shallow.read_bytes() if shallow.is_file() else b"":
        (git_dir / "shallow").write_bytes(oldest)
    refs = ask("for-each-ref", "--format=create %(refname) %(objectname)").splitlines()
    _git(git_dir, "update-ref", "--stdin", given="".join(f"{ref}\n" for ref in refs))
    _git(git_dir, "pack-refs", "--all")
    branch, commit = ask("symbolic-ref", "-q", "HEAD"), ask("rev-parse", "-q", "--verify", "HEAD")
    head = (
        ("symbolic-ref", "HEAD", branch) if branch else ("update-ref", "--no-deref", "HEAD", commit)
    )
    _git(git_dir, *head)
    staged = ask("ls-files", "-z", "--stage")
    _git(git_dir, "update-index", "-z", "--index-info", given=staged)
    # The copy has files in the place of links and of LFS pointers. That is no edit, which would
    # change a version that comes from git.
    entries = (entry.partition("\t") for entry in staged.split("\0"))
    replaced = {name for fields, _, name in entries if fields.startswith(LINK_MODE)}
    replaced.update(ask("ls-files", "-z", ":(attr:filter=lfs)").split("\0")[:-1])
    if replaced := replaced and replaced - changed_files(checkout):
        names = "".join(f"{name}\0" for name in sorted(replaced))
        marking = ("update-index", "--assume-unchanged", "-z", "--stdin")
        _git(git_dir, "-C", str(git_dir), "--work-tree=.", *marking, given=names)
    settings = {name: value for name in _KEPT_SETTINGS if (value := ask("config", name))}
    # Their files are in the copy already, so `git submodule update` has nothing to do.
    settings |= {f"submodule.{name}.update": "none" for name in submodules_of(checkout)}
    for name, value in {**settings, "core.bare": "false"}.items():
        _git(git_dir, "config", name, value)
    tags = [ref for ref in refs if " refs/tags/" in ref]
    return History(git_dir, digest(commit, branch, tags, staged, settings, oldest))


def _git(git_dir: Path, *arguments: str, given: str = "") -> str:
    # In a git hook, the inherited variables would lead to the user's own repository.
    env = inherited_env(without="GIT_.*") | {"GIT_DIR": str(git_dir)}
    # Nor may the user's settings sign, filter or convert anything.
    env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    env |= dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"{EPOCH} +0000")
    author = ("-c", "user.name=wheelmill", "-c", "user.email=")
    result = capture(["git", *author, *arguments], env=env, given=os.fsencode(given))
    if result.returncode:
        raise StepError(f"Cannot copy the git history: {os.fsdecode(result.stderr).strip()}")
    return os.fsdecode(result.stdout).strip()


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
