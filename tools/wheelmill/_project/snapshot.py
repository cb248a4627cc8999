"""Take a project's files, their hashes and their commit together, once.

Everything after this works on the copy, so a build never sees a later edit or another branch.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from wheelmill._base.cache import Cache, Scratch
from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import EPOCH, change_mark, digest, empty_folder, normal_mode, sha256_file
from wheelmill._base.git import (
    Commit,
    Conversions,
    History,
    commit_order,
    conversions_in,
    copy_history,
    git_output,
    has_part_of_git,
    is_ignored,
    list_files,
    read_commit,
    submodules_of,
    tracked_files,
    untracked_files,
)
from wheelmill._project.build_files import BuildFiles
from wheelmill._wheel.record import Recipe, Upstream

_CACHES = {".nox", ".tox", ".venv", ".mypy_cache", ".pytest_cache", "__pycache__"}
_BUILD_SCRIPTS = (".py", ".sh", ".cmake", ".mk", ".in", "CMakeLists.txt", "Makefile")
_DEEPEST_SUBFOLDER = 2
_ATTEMPTS = 3


class ChangedError(StepError):
    """A file is not what it was when it was hashed."""


@dataclass(frozen=True)
class Snapshot:
    """Files by their hashes, and what git said of just those files."""

    folder: Path
    contents: Mapping[str, tuple[int, str]]  # each file's mode and SHA-256
    # Which files are newer than others, as make asks: 0 for the oldest, and counting up.
    ranks: Mapping[str, int] = field(default_factory=dict)
    empty_folders: tuple[str, ...] = ()
    subfolder: Path = Path()  # the project's, within them
    commit: Commit | None = None
    history: History | None = None
    nightly: str | None = None  # the version to build it under
    scratch: Scratch | None = None  # copies that were made there last as long as this does
    # `contents` are what Linux would have checked out, and these say how `folder` differs.
    conversions: Conversions = field(default_factory=Conversions)

    @property
    def project(self) -> Path:
        return self.folder / self.subfolder

    @property
    def project_names(self) -> set[str]:
        return set(self.project_modes)

    @property
    def project_modes(self) -> dict[str, int]:
        """By each file's path from the project's folder."""
        return {
            Path(os.path.relpath(name, self.subfolder)).as_posix(): mode
            for name, (mode, _) in self.contents.items()
        }

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(self.contents)

    @cached_property
    def digest(self) -> str:
        """Of all that a build can see."""
        files = list(self.contents.items()), list(self.ranks.items()), self.empty_folders
        return digest(
            files, self.subfolder.as_posix(), self.nightly, self.history and self.history.key
        )

    @property
    def sha256(self) -> str:
        """Of the names and bytes, as locks and records hold it."""
        lines = (f"{sha256} {name}\n" for name, (_, sha256) in self.contents.items())
        return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()

    def path_of(self, name: str) -> Path:
        return _real(self.folder / name, self.conversions)

    def in_order(self, committed: Mapping[Path, tuple[int, ...]]) -> "Snapshot":
        """With ranks: first the files that `committed` orders, then the rest by their times."""

        def age(name: str) -> tuple[int, ...]:
            path = self.path_of(name)
            place = committed.get(path.resolve()) if committed else None
            return (0, *place) if place else (1, path.stat().st_mtime_ns)

        ages = {name: age(name) for name in self.contents}
        rank_of = {age: rank for rank, age in enumerate(sorted(set(ages.values())))}
        return replace(self, ranks={name: rank_of[age] for name, age in ages.items()})

    def copy_to(self, destination: Path, oldest: int = EPOCH) -> None:
        """The copy has just the bytes that were hashed. Each rank is a second after the last."""
        for name in self.empty_folders:
            (destination / name).mkdir(parents=True, exist_ok=True)
        for name, (mode, sha256) in self.contents.items():
            copy = destination / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if (path := self.path_of(name)) in self.conversions.with_crlf:
                copy.write_bytes(self.conversions.read(path))
            else:
                shutil.copyfile(path, copy)
            if sha256_file(copy) != sha256:
                raise ChangedError(f"{self.folder / name} changed while it was read. Run again.")
            copy.chmod(mode)
            time = oldest + self.ranks.get(name, 0)
            os.utime(copy, (time, time))


@dataclass(frozen=True)
class Tree:
    """A project's files on this machine, fetched and patched."""

    folder: Path
    root: Path | None = None  # the checkout that `folder` lies in, where wheelmill made that
    upstream: Upstream | None = None  # None: it is the user's own project
    recipe: Recipe | None = None  # what was laid over it
    origin: Path | None = None  # the user's own folder, where `folder` is a copy of it
    snapshot: Snapshot | None = None  # set once `folder` can no longer change
    is_own: bool = False  # a matrix lists it by `path`, so its sdist is the user's concern

    @property
    def is_archive(self) -> bool:
        return bool(self.upstream and not self.upstream.commit)

    def in_users_words(self, message: str) -> str:
        """With the user's own folder in place of its copy."""
        return message.replace(str(self.folder), str(self.origin)) if self.origin else message


def check_is_project(tree: Tree) -> None:
    folder = tree.folder
    if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
        where = tree.upstream.source if tree.upstream else folder
        message = f"{where} has no pyproject.toml or setup.py. Name the project's folder."
        raise InputError("not-a-project", message)


def read_whole(folder: Path, with_git: bool = False, is_checkout: bool = False) -> Snapshot:
    """A folder that wheelmill filled, so that nothing in it is output.

    `with_git` is for an sdist, where what it holds of a .git is among its files.
    """
    converted = conversions_in(folder) if is_checkout else Conversions()

    def is_left_out(name: str) -> bool:
        return (_is_in_git(name) and not with_git) or _is_broken_link(folder / name, converted)

    names = _expand(folder, _children(folder), is_left_out, _children, converted)
    return hash_files(folder, list(names), converted)


def read_source(folder: Path, outputs: Sequence[Path]) -> Snapshot:
    """As locks and recipes hash it: without caches and dist/, even where git tracks them."""
    converted = conversions_in(folder)
    names = list_source(folder, outputs, lambda _: True, converted)[0]
    kept = (name for name in names if _CACHES.isdisjoint(name.split("/")))
    return hash_files(folder, [name for name in kept if not name.startswith("dist/")], converted)


def list_source(
    folder: Path, outputs: Sequence[Path], is_needed: Callable[[Path], bool], converted: Conversions
) -> tuple[list[str], list[str]]:
    """The files and empty folders, and the links that are not followed.

    `outputs` are folders of ours that may lie inside. A needed submodule must not be empty.
    """
    listed = list_files(folder, is_needed)
    in_git = listed is not None
    tracked = tracked_files(folder) if in_git else set()
    if listed is None:
        _check_submodules_outside_git(folder, is_needed)
        listed = _children(folder)
    skipped = [folder / "dist", *(path for path in outputs if not folder.is_relative_to(path))]
    skipped += [folder / "build"] if _is_build_output(folder / "build") else []

    broken: list[str] = []
    with_git = has_part_of_git(folder)

    def is_left_out(name: str) -> bool:
        if _is_in_git(name):
            return not with_git
        path = folder / name
        is_output = any(map(path.is_relative_to, skipped))
        if name == ".env" or (name not in tracked and (is_output or _is_cache(folder, name))):
            return True
        is_link = in_git and _is_link(path, converted)
        if _is_broken_link(path, converted) or (
            is_link and is_ignored(_real(path, converted).resolve())
        ):
            broken.append(name)
            return True
        return False

    inside = _unignored if in_git else _children
    return list(_expand(folder, listed, is_left_out, inside, converted)), broken


def hash_files(folder: Path, names: Sequence[str], converted: Conversions) -> Snapshot:
    def describe(path: Path) -> tuple[int, str]:
        mode = normal_mode(converted.modes.get(path) or path.stat().st_mode)
        if path in converted.with_crlf:
            return mode, hashlib.sha256(converted.read(path)).hexdigest()
        return mode, sha256_file(path)

    paths = {name: _real(folder / name, converted) for name in names}
    empty = dict.fromkeys(name for name, path in paths.items() if path.is_dir())
    contents = {name: describe(path) for name, path in paths.items() if name not in empty}
    return Snapshot(folder, contents, empty_folders=tuple(empty), conversions=converted)


def _real(path: Path, converted: Conversions) -> Path:
    """Where the bytes lie. To resolve takes time, and is needed only where git has converted."""
    return (converted.follow(path) or path) if converted else path


def _expand(
    folder: Path,
    names: Sequence[str],
    is_left_out: Callable[[str], bool],
    inside: Callable[[Path], list[str]],
    converted: Conversions,
) -> Iterator[str]:
    """Files and empty folders. Links are followed, and what was deleted is dropped."""
    for name in names:
        if is_left_out(name):
            continue
        path = _real(folder / name, converted)
        if path.is_file() or (path.is_dir() and not any(path.iterdir())):
            yield name
        elif path.is_dir():
            inner = [f"{name}/{each}" for each in inside(path)]
            yield from _expand(folder, inner, is_left_out, inside, converted)


def _is_in_git(name: str) -> bool:
    return ".git" in name.split("/")


def _children(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def _unignored(folder: Path) -> list[str]:
    """What git ignores stays out, also where a link or a nested checkout leads to it."""
    listed = list_files(folder.resolve(), lambda _: True)
    if listed is None and (listed := untracked_files(folder.resolve())) is None:
        return _children(folder)
    return sorted(listed, key=lambda name: name.split("/"))


def _is_link(path: Path, converted: Conversions) -> bool:
    if not converted.links:
        return path.is_symlink()
    place = _real(path.parent, converted) / path.name
    return place in converted.links or place.is_symlink()


def _is_broken_link(path: Path, converted: Conversions) -> bool:
    """It leads to nothing, or to a folder that it lies in, of which a copy would have no end."""
    if not _is_link(path, converted):
        return False
    if not (_real(path, converted).exists() and (target := converted.follow(path))):
        return True
    return any(_real(above, converted).resolve().is_relative_to(target) for above in path.parents)


def _is_cache(folder: Path, name: str) -> bool:
    path = Path(name)
    places = (path, *path.parents[:-1])
    return any(p.name in _CACHES or (folder / p / "pyvenv.cfg").is_file() for p in places)


def _is_build_output(folder: Path) -> bool:
    """Some projects keep their build's scripts in a folder of that name."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    is_configured = "CMakeCache.txt" in names or "build.ninja" in names
    return folder.is_dir() and (is_configured or not any(n.endswith(_BUILD_SCRIPTS) for n in names))


def _check_submodules_outside_git(folder: Path, is_needed: Callable[[Path], bool]) -> None:
    """An archive of a repository has its .gitmodules, and an empty folder for each submodule."""
    for path in submodules_of(folder).values():
        if path.is_dir() and not any(path.iterdir()) and is_needed(path):
            raise InputError(
                "missing-submodule",
                f"The git submodule {path} is not initialised, so its sources would be missing. "
                "Clone the project with `git clone --recurse-submodules`.",
            )


def frozen(
    tree: Tree, cache: Cache, outputs: Sequence[Path] = (), supplied: Sequence[Path] = ()
) -> Tree:
    """The same project, in files that nothing else changes.

    `outputs` are folders of ours that may lie inside it. `supplied` are submodules that may be
    empty, since their files will come from elsewhere.
    """
    if tree.snapshot:
        return tree
    if tree.root:
        return replace(tree, snapshot=_of_fetched(tree, tree.root, cache))
    check_is_project(tree)
    for _ in range(_ATTEMPTS):
        try:
            snapshot = _of_checkout(tree.folder, cache, (*outputs, cache.root), supplied)
        except (ChangedError, FileNotFoundError, shutil.Error) as error:
            cause = error
        else:
            return replace(tree, folder=snapshot.project, origin=tree.folder, snapshot=snapshot)
    raise StepError(
        f"The files of {tree.folder} kept changing while they were copied ({cause}). Wait for "
        "whatever writes there, or have git ignore those files, and run again."
    )


def _of_fetched(tree: Tree, root: Path, cache: Cache) -> Snapshot:
    """What wheelmill fetched lies in its cache, and needs no copy."""
    top = root if root == tree.folder or BuildFiles(tree.folder).needs_repository() else tree.folder
    # An archive is no checkout, though it may hold a part of one, or lie in the user's.
    source = read_whole(top, with_git=tree.is_archive, is_checkout=not tree.is_archive)
    source = replace(source, subfolder=tree.folder.relative_to(top))
    if tree.is_archive:
        return source.in_order({})
    scratch = cache.scratch()
    commit, history = read_commit(tree.folder), copy_history(top, scratch.folder / "git")
    return replace(
        source.in_order(commit_order(top)), commit=commit, history=history, scratch=scratch
    )


def _of_checkout(
    folder: Path, cache: Cache, outputs: Sequence[Path], supplied: Sequence[Path]
) -> Snapshot:
    def is_needed(submodule: Path) -> bool:
        is_supplied = any(place.is_relative_to(submodule) for place in supplied)
        return submodule.is_relative_to(folder) and not is_supplied

    converted = conversions_in(folder)

    def state() -> tuple[Path, Mapping[str, object], list[str], str | None]:
        top = _top_above(folder) if BuildFiles(folder).needs_repository() else folder
        files, dangling = list_source(top, outputs, is_needed, converted)
        marks = {name: change_mark(_real(top / name, converted)) for name in files}
        return top, marks, dangling, git_output(top, "rev-parse", "HEAD")

    # If nothing differs afterwards, then git spoke of the very files that were copied.
    before = top, marks, dangling, _ = state()
    scratch = cache.scratch()
    committed = commit_order(top)
    source = hash_files(top, list(marks), converted).in_order(committed)
    copy = scratch.folder / "files" / top.name
    source.copy_to(empty_folder(copy))
    commit, history = read_commit(top), copy_history(top, scratch.folder / "git")
    is_other_commit = commit and commit.sha != before[-1]
    if (after := state()) != before or is_other_commit or conversions_in(folder) != converted:
        changed = {name for name, _ in set(marks.items()) ^ set(after[1].items())}
        raise ChangedError(listing(sorted(changed)) or "the commit")
    if commit and _has_new_files(source, committed):
        commit = replace(commit, dirty=True)
    if dangling:
        cache.reporter.note_once(
            (top, "dangling"),
            "Left out of the sources, as each links to nothing, to what git ignores, or to a "
            f"folder around it: {listing(dangling, 8)}.",
        )
    source = replace(
        source, folder=copy, subfolder=folder.relative_to(top), conversions=Conversions()
    )
    return replace(source, commit=commit, history=history, scratch=scratch)


def _has_new_files(source: Snapshot, committed: Container[Path]) -> bool:
    """A link may lead to a part of the repository whose untracked files git was not asked for."""
    repository = Path(git_output(source.folder, "rev-parse", "--show-toplevel") or "").resolve()
    paths = (source.path_of(name).resolve() for name in source.files)
    return any(path.is_relative_to(repository) and path not in committed for path in paths)


def _top_above(folder: Path) -> Path:
    if has_part_of_git(folder):
        return folder
    if top := git_output(folder, "rev-parse", "--show-toplevel"):
        return Path(top).resolve() if git_output(folder, "ls-files") else folder
    if not BuildFiles(folder).looks_upwards():
        return folder
    # An archive of a repository has no other mark of its top.
    above = folder.parents[:_DEEPEST_SUBFOLDER] if not (folder / "PKG-INFO").exists() else ()
    shared = (Path.home(), Path(tempfile.gettempdir()))
    tops = (top for top in above if not any(place.is_relative_to(top) for place in shared))
    return next((top for top in tops if any(top.glob("README*"))), folder)
