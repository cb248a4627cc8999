"""What git knows of a source folder, and a private copy of that for build scripts to ask."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import EPOCH, digest
from wheelmill._base.process import capture

_SUBMODULE_MODE, LINK_MODE = "160000", "120000"
# These decide whether git takes a file for changed.
_KEPT_SETTINGS = ("core.autocrlf", "core.eol", "core.filemode")
_MADE_UP_TAG = "v9999.0.0"
UNSHALLOW = "Run `git fetch --unshallow --tags`, or give actions/checkout `fetch-depth: 0`."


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


def _entries(folder: Path, *arguments: str) -> list[str]:
    """Of a listing that was asked for with -z."""
    return (git_output(folder, *arguments) or "").split("\0")[:-1]


def check_git_answers(folder: Path) -> None:
    """Without git, a checkout has no commit, and the files that it ignores look like source."""
    places = (folder, *folder.parents)
    if not (top := next((place for place in places if _is_checkout(place)), None)):
        return
    if not shutil.which("git"):
        message = f"{top} is a git checkout, but git is not on PATH. Install git."
        raise InputError("git-unusable", message)
    result = capture(["git", "--no-optional-locks", "-C", folder, "ls-files", "--", ".git"])
    if result.returncode:
        reason = os.fsdecode(result.stderr).strip()
        raise InputError("git-unusable", f"git cannot read the checkout {top}. It says:\n{reason}")


def _is_checkout(folder: Path) -> bool:
    has_git = (folder / ".git").is_file() or (folder / ".git/HEAD").exists()
    return has_git and not has_part_of_git(folder)


def has_part_of_git(folder: Path) -> bool:
    """An unpacked sdist may hold a few files of .git, from which its scripts read the commit."""
    if not ((folder / "PKG-INFO").is_file() and (folder / ".git").exists()):
        return False
    return git_output(folder, "--git-dir=.git", "rev-parse", "--verify", "HEAD^{tree}") is None


def read_commit(folder: Path) -> Commit | None:
    """Dirty means that a tracked file changed anywhere, or that `folder` has an untracked one."""
    if has_part_of_git(folder):
        return None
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
    for entry in _entries(folder, "ls-files", "-z", "-v", "--stage"):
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
    listing = _entries(folder, "config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$")
    entries = (entry.partition("\n") for entry in listing)
    return {key[len("submodule.") : -len(".path")]: folder / path for key, _, path in entries}


def changed_files(top: Path) -> set[str]:
    """The tracked files of a checkout that differ from its commit."""
    options = ("--porcelain", "-z", "--no-renames", "--untracked-files=no", "--ignore-submodules")
    return {entry[3:] for entry in _entries(top, "status", *options)}


def commit_order(folder: Path) -> dict[Path, tuple[int, ...]]:
    """For each unchanged file of the repository, a value that is greater if it was committed later.

    It is the order that pulling one commit after another leaves. A clone's own times are chance.
    """
    answer = git_output(folder, "rev-parse", "--show-toplevel")
    if not answer or has_part_of_git(folder):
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
    for entry in _entries(top, "ls-files", "-z", "--stage"):
        name = entry.split("\t", 1)[1]
        place: tuple[int, ...] = (last_change.get(name, 0),)
        if entry.startswith(_SUBMODULE_MODE) and (top / name / ".git").exists():
            order |= {path: place + inner for path, inner in commit_order(top / name).items()}
        elif name not in changed:
            order[top / name] = place
    return order


@dataclass
class Conversions:
    """The files that git has written otherwise than it does on Linux, by their resolved paths."""

    with_crlf: set[Path] = field(default_factory=set)  # where Linux gets LF
    links: set[Path] = field(default_factory=set)  # plain files, which hold where the link leads
    modes: dict[Path, int] = field(default_factory=dict)  # where the disk keeps none

    def __bool__(self) -> bool:
        return bool(self.with_crlf or self.links or self.modes)

    def read(self, path: Path) -> bytes:
        content = path.read_bytes()
        return content.replace(b"\r\n", b"\n") if path.resolve() in self.with_crlf else content

    def follow(self, path: Path) -> Path | None:
        """As `resolve` would with real links. None for a loop."""
        path, seen = Path(os.path.realpath(path)), set()
        while link := next((p for p in (path, *path.parents) if p in self.links), None):
            if link in seen:
                return None
            seen.add(link)
            target = link.parent / os.fsdecode(link.read_bytes())
            path = Path(os.path.realpath(target / path.relative_to(link)))
        return path


def conversions_in(folder: Path) -> Conversions:
    """Of the whole repository, and with what a commit would convert in new and edited files."""
    listing = _entries(folder, "config", "-z", "--get-regexp", r"^core\.")
    settings = dict(entry.lower().partition("\n")[::2] for entry in listing)

    def is_on(name: str, default: str) -> bool:
        return settings.get(f"core.{name}", default) in ("true", "yes", "on", "1", "")

    is_automatic, has_modes = is_on("autocrlf", "no"), is_on("filemode", "yes")
    has_crlf = is_automatic or settings.get("core.eol") == "crlf" or sys.platform == "win32"
    found, has_links = Conversions(), is_on("symlinks", "yes")
    if (has_modes and has_links and not has_crlf) or has_part_of_git(folder):
        return found
    if not (answer := git_output(folder, "rev-parse", "--show-toplevel")):
        return found
    top = Path(answer).resolve()
    for entry in _entries(top, "ls-files", "-z", "--stage"):
        mode, path = entry.split(" ", 1)[0], top / entry.split("\t", 1)[1]
        if mode == _SUBMODULE_MODE:
            inner = conversions_in(path) if (path / ".git").exists() else Conversions()
            found.with_crlf |= inner.with_crlf
            found.links |= inner.links
            found.modes |= inner.modes
        elif mode == LINK_MODE:
            if not has_links and path.is_file() and not path.is_symlink():
                found.links.add(path)
        elif not has_modes:
            found.modes[path] = int(mode, 8)
    every = ("--cached", "--others", "--exclude-standard")
    for entry in _entries(top, "ls-files", "-z", "--eol", *every) if has_crlf else ():
        fields, name = entry.split("\t", 1)
        in_git, on_disk, rule, *line_end = fields.split()
        is_text = rule.startswith("attr/text") or (rule == "attr/" and is_automatic)
        is_lf_in_git = in_git in ("i/lf", "i/none", "i/") and line_end != ["eol=crlf"]
        if is_text and is_lf_in_git and on_disk in ("w/crlf", "w/mixed"):
            found.with_crlf.add(top / name)
    return found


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
    return set(_entries(folder, "ls-files", "-z", "--recurse-submodules"))


def untracked_files(folder: Path) -> list[str] | None:
    """Those that git does not ignore. None outside a checkout."""
    names = git_output(folder, "ls-files", "-z", "--others", "--exclude-standard")
    return None if names is None else [name.rstrip("/") for name in names.split("\0")[:-1]]


def list_files(folder: Path, is_needed: Callable[[Path], bool]) -> list[str] | None:
    """Every file that git does not ignore, submodules included. None if git tracks nothing here."""
    if has_part_of_git(folder):
        return None
    check_git_answers(folder)
    if not (staged := _entries(folder, "ls-files", "-z", "--stage")):
        return None
    names = untracked_files(folder) or []
    for entry in staged:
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
    commit = git("commit-tree", "-mSources", *(f"-p{sha}" for sha in parents), git("write-tree"))
    if head:
        git("replace", "--force", head, commit)
    else:
        git("update-ref", "HEAD", commit)


def copy_history(checkout: Path, git_dir: Path) -> History | None:
    """The commits, refs and index, but no remote or hook. None unless it is a checkout's top."""

    def ask(*arguments: str) -> str:
        return git_output(checkout, *arguments) or ""

    objects = ask("rev-parse", "--git-path", "objects") if _is_checkout(checkout) else ""
    if not objects:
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
    point = ["symbolic-ref"] if branch else ["update-ref", "--no-deref"]
    _git(git_dir, *point, "HEAD", branch or commit)
    staged = ask("ls-files", "-z", "--stage")
    _git(git_dir, "update-index", "-z", "--index-info", given=staged)
    # The copy has files in the place of links and of LFS pointers. That is no edit, which would
    # change a version that comes from git.
    entries = (entry.partition("\t") for entry in staged.split("\0"))
    replaced = {name for fields, _, name in entries if fields.startswith(LINK_MODE)}
    replaced.update(_entries(checkout, "ls-files", "-z", ":(attr:filter=lfs)"))
    if replaced := replaced and replaced - changed_files(checkout):
        names = "".join(f"{name}\0" for name in sorted(replaced))
        marking = ("update-index", "--assume-unchanged", "-z", "--stdin")
        _git(git_dir, "-C", str(git_dir), "--work-tree=.", *marking, given=names)
    settings = {name: value for name in _KEPT_SETTINGS if (value := ask("config", name))}
    # Their files are in the copy already, so `git submodule update` has nothing to do.
    settings |= {f"submodule.{name}.update": "none" for name in submodules_of(checkout)}
    # A build sets the access times of its files, which changes their ctime too.
    for name, value in {**settings, "core.bare": "false", "core.trustctime": "false"}.items():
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
