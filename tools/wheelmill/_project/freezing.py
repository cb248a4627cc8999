"""Take a project's files, their hash and their commit together, once.

Everything after this works on the copy, so a build never sees a later edit or another branch.
"""

import shutil
import tempfile
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.errors import StepError, listing
from wheelmill._base.files import change_mark, empty_folder
from wheelmill._base.git import commit_order, git_output, read_commit
from wheelmill._base.history import copy_history
from wheelmill._project.build_files import BuildFiles
from wheelmill._project.package import Tree, check_is_project
from wheelmill._project.snapshot import (
    ChangedError,
    Snapshot,
    hash_files,
    list_source,
    read_whole,
)

_DEEPEST_SUBFOLDER = 2
_ATTEMPTS = 3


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
    source = replace(read_whole(top), subfolder=tree.folder.relative_to(top))
    # An archive is no checkout, though it may hold a part of one, or lie in the user's.
    if not (tree.upstream and tree.upstream.commit):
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

    def state() -> tuple[Path, Mapping[str, object], list[str], str | None]:
        top = _top_above(folder) if BuildFiles(folder).needs_repository() else folder
        files, dangling = list_source(top, outputs, is_needed)
        marks = {name: change_mark(top / name) for name in files}
        return top, marks, dangling, git_output(top, "rev-parse", "HEAD")

    # If nothing differs afterwards, then git spoke of the very files that were copied.
    before = top, marks, dangling, _ = state()
    scratch = cache.scratch()
    committed = commit_order(top)
    source = hash_files(top, list(marks)).in_order(committed)
    copy = scratch.folder / "files" / top.name
    source.copy_to(empty_folder(copy))
    commit, history = read_commit(top), copy_history(top, scratch.folder / "git")
    if (after := state()) != before or (commit and commit.sha != before[-1]):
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
    source = replace(source, folder=copy, subfolder=folder.relative_to(top))
    return replace(source, commit=commit, history=history, scratch=scratch)


def _has_new_files(source: Snapshot, committed: Container[Path]) -> bool:
    """A link may lead to a part of the repository whose untracked files git was not asked for."""
    repository = Path(git_output(source.folder, "rev-parse", "--show-toplevel") or "").resolve()
    paths = ((source.folder / name).resolve() for name in source.files)
    return any(path.is_relative_to(repository) and path not in committed for path in paths)


def _top_above(folder: Path) -> Path:
    if top := git_output(folder, "rev-parse", "--show-toplevel"):
        return Path(top).resolve() if git_output(folder, "ls-files") else folder
    if not BuildFiles(folder).looks_upwards():
        return folder
    # An archive of a repository has no other mark of its top.
    above = folder.parents[:_DEEPEST_SUBFOLDER] if not (folder / "PKG-INFO").exists() else ()
    shared = (Path.home(), Path(tempfile.gettempdir()))
    tops = (top for top in above if not any(place.is_relative_to(top) for place in shared))
    return next((top for top in tops if any(top.glob("README*"))), folder)
