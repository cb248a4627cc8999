"""Files, hash and commit are taken together, and the checkout is left alone afterwards."""

import gc
import os
import re
import shutil
import subprocess

import pytest

from helpers.projects import commit_all, git
from helpers.verdicts import refused
from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import remove_folder
from wheelmill._base.git import commit_everything
from wheelmill._project import snapshot
from wheelmill._project.package import load_package
from wheelmill._project.snapshot import Tree


class Notes(Reporter):
    def __init__(self):
        super().__init__()
        self.notes = []

    def note(self, message):
        self.notes.append(message)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", Notes())


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "demo"
    folder.mkdir()
    (folder / "pyproject.toml").write_text('[project]\nname = "demo"\nversion = "1"\n')
    (folder / ".gitignore").write_text("secret\n")
    (folder / "secret").write_text("a password")
    git(folder, "init", "--initial-branch=main")
    git(folder, "config", "core.symlinks", "true")
    for text in ("old", "new"):
        (folder / "a.cu").write_text(text)
        commit_all(folder)
        git(folder, "tag", text)
    return folder


def head(folder):
    return git(folder, "rev-parse", "HEAD").strip()


def everything_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def laid_out(tree, work):
    tree.snapshot.copy_to(work / "src")
    tree.snapshot.history.attach(work / "src", work / "git")
    return work / "src"


def test_it_outlives_the_checkout(checkout, cache, tmp_path):
    commit, tree = head(checkout), snapshot.frozen(Tree(checkout), cache)
    remove_folder(checkout)
    taken = load_package(tree).commit()
    assert (taken.sha, taken.dirty) == (commit, False)
    copy = laid_out(tree, tmp_path / "work")
    assert sorted(path.name for path in copy.iterdir()) == [
        ".git",
        ".gitignore",
        "a.cu",
        "pyproject.toml",
    ]
    assert git(copy, "describe", "--tags", "--dirty") == "new\n"
    assert git(copy, "show", "old:a.cu") == "old"


@pytest.mark.parametrize("kind", ["shallow", "worktree", "detached"])
def test_git_answers_alike_in_other_kinds_of_checkout(checkout, cache, tmp_path, kind):
    other = tmp_path / "other"
    if kind == "worktree":
        git(checkout, "worktree", "add", other)
    else:
        git(tmp_path, "clone", *["--depth=1"] * (kind == "shallow"), checkout.as_uri(), other)
    if kind == "detached":
        git(other, "checkout", "old")
    copy = laid_out(snapshot.frozen(Tree(other), cache), tmp_path / "work")
    for question in ("describe --tags --dirty", "log --oneline", "status --short", "ls-files"):
        assert git(copy, *question.split()) == git(other, *question.split())


@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize("moment", ["hash_files", "read_commit", "copy_history"])
def test_a_switch_of_branch_while_it_is_taken(checkout, cache, monkeypatch, moment, is_undone):
    original = getattr(snapshot, moment)

    def switching(*arguments):
        monkeypatch.setattr(snapshot, moment, original)
        git(checkout, "checkout", "old")
        answer = original(*arguments)
        if is_undone:
            git(checkout, "checkout", "main")
        return answer

    monkeypatch.setattr(snapshot, moment, switching)
    tree = snapshot.frozen(Tree(checkout), cache)
    assert (tree.snapshot.commit.sha, tree.snapshot.commit.dirty) == (head(checkout), False)
    assert (tree.folder / "a.cu").read_text() == ("new" if is_undone else "old")


def test_a_file_that_never_rests_is_named(checkout, cache, monkeypatch):
    def writing(folder):
        with (checkout / "a.cu").open("a") as file:
            file.write("more")

    monkeypatch.setattr(snapshot, "read_commit", writing)
    with pytest.raises(StepError, match=r"kept changing .*\(a\.cu\)"):
        snapshot.frozen(Tree(checkout), cache)


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_is_told_to_overlook_is_dirty(checkout, cache, flag):
    git(checkout, "update-index", flag, "a.cu")
    assert not snapshot.frozen(Tree(checkout), cache).snapshot.commit.dirty
    (checkout / "a.cu").write_text("edited")
    assert snapshot.frozen(Tree(checkout), cache).snapshot.commit.dirty


def test_no_git_command_of_a_build_reaches_the_checkout(checkout, cache, tmp_path):
    git(tmp_path, "clone", checkout, "library")
    git(checkout, "-c", "protocol.file.allow=always", "submodule", "add", "../library", "lib")
    commit_all(checkout)
    before = everything_in(checkout)
    copy = laid_out(snapshot.frozen(Tree(checkout), cache), tmp_path / "work")
    for command in ("submodule update --init --recursive", "tag -d old", "checkout -b mine", "gc"):
        git(copy, *command.split())
    assert (copy / "lib/a.cu").read_text() == "new"
    assert everything_in(checkout) == before


@pytest.mark.usefixtures("symlinks")
def test_a_dangling_link_is_named(checkout, cache):
    (checkout / "kernel.cuh").symlink_to("../gone/kernel.cuh")
    assert "kernel.cuh" not in snapshot.frozen(Tree(checkout), cache).snapshot.files
    assert cache.reporter.notes[0].endswith(": kernel.cuh.")


def taken(folder, cache):
    return snapshot.frozen(Tree(folder), cache).snapshot


@pytest.mark.usefixtures("symlinks")
def test_files_are_as_new_as_their_commits_in_any_clone(checkout, cache, tmp_path):
    (checkout / "link.cu").symlink_to("a.cu")
    (checkout / "0.txt").touch()
    commit_all(checkout)
    git(tmp_path, "clone", "--config=core.symlinks=true", checkout, "clone")
    os.utime(tmp_path / "clone/pyproject.toml", (2e9, 2e9))
    copy = taken(checkout, cache)
    source = copy
    assert source.digest == taken(tmp_path / "clone", cache).digest
    source.copy_to(tmp_path / "copy")
    times = {path.name: path.stat().st_mtime for path in (tmp_path / "copy").iterdir()}
    assert times[".gitignore"] == times["pyproject.toml"] < times["a.cu"] < times["0.txt"]
    assert times["link.cu"] == times["a.cu"]


def test_edits_are_newest_and_their_order_is_in_the_key(checkout, cache):
    digests = set()
    for older, newer in (("a.cu", "new.h"), ("new.h", "a.cu")):
        for name, time in ((older, 1000), (newer, 2000)):
            (checkout / name).write_text("edited")
            os.utime(checkout / name, (time, time))
        source = taken(checkout, cache)
        assert source.ranks["pyproject.toml"] < source.ranks[older] < source.ranks[newer]
        digests.add(source.digest)
    assert len(digests) == 2


def test_outside_git_times_scripts_and_empty_folders_are_kept(checkout, cache):
    remove_folder(checkout / ".git")
    for name in ("build", "generated"):
        (checkout / name).mkdir()
    (checkout / "build/options.cmake").touch()
    os.utime(checkout / "a.cu", (2e9, 2e9))
    copy = taken(checkout, cache)
    assert max(copy.ranks, key=copy.ranks.get) == "a.cu"
    assert (copy.project / "generated").is_dir() and (copy.project / "build/options.cmake").exists()


def test_only_untracked_files_are_left_out_by_name(checkout, cache):
    for name in ("dist/app.js", "dist/a.whl", "build/lib/stale.py"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()
    git(checkout, "add", "dist/app.js")
    assert [name for name in taken(checkout, cache).files if "/" in name] == ["dist/app.js"]


@pytest.mark.usefixtures("symlinks")
def test_a_link_leads_to_nothing_that_git_ignores(checkout, cache):
    for name in ("csrc", "python"):
        (checkout / name).mkdir()
    (checkout / "csrc/k.cu").touch()
    shutil.copy(checkout / "pyproject.toml", checkout / "python")
    (checkout / "python/csrc").symlink_to("../csrc")
    (checkout / "python/key").symlink_to("../secret")
    commit_all(checkout)
    (checkout / "csrc/secret").write_text("a password")
    copy = taken(checkout / "python", cache)
    assert (copy.files, copy.commit.dirty) == (("csrc/k.cu", "pyproject.toml"), False)
    assert cache.reporter.notes[0].endswith(": key.")
    (checkout / "csrc/untracked.cu").touch()
    assert taken(checkout / "python", cache).commit.dirty


@pytest.mark.usefixtures("symlinks")
def test_a_link_that_became_a_file_is_no_edit(checkout, cache, tmp_path):
    (checkout / "link.cu").symlink_to("a.cu")
    commit_all(checkout)
    git(checkout, "tag", "v1")
    copy = laid_out(snapshot.frozen(Tree(checkout), cache), tmp_path / "work")
    assert git(copy, "diff-index", "HEAD") == ""
    assert git(copy, "describe", "--tags", "--dirty") == "v1\n"


def test_a_subfolder_that_asks_git_gets_an_answer(checkout, cache, tmp_path):
    (checkout / "python").mkdir()
    (checkout / "python/setup.py").write_text("check_output(['git', 'rev-parse', 'HEAD'])")
    commit_all(checkout)
    copy = laid_out(snapshot.frozen(Tree(checkout / "python"), cache), tmp_path / "work")
    assert head(copy / "python") == head(checkout)


@pytest.mark.parametrize("has_history", [True, False])
def test_the_files_are_committed_under_the_projects_tags(checkout, cache, tmp_path, has_history):
    (checkout / "a.cu").write_text("edited")
    copy, work = taken(checkout, cache), tmp_path / "work"
    copy.copy_to(work / "src")
    if has_history:
        copy.history.attach(work / "src", work / "git")
    commit_everything(work / "src", work / "git")
    assert git(work / "src", "show", "HEAD:a.cu") == "edited"
    assert git(work / "src", "tag", "--points-at", "HEAD") == "new\n" * has_history


def test_without_git_a_checkout_is_refused(checkout, cache, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with refused("git-unusable"):
        snapshot.frozen(Tree(checkout), cache)
    remove_folder(checkout / ".git")
    assert snapshot.frozen(Tree(checkout), cache).snapshot.commit is None


def test_a_refusal_of_gits_is_passed_on(checkout, cache, monkeypatch):
    # git's own switch for its tests, since only root can give a folder to another user.
    settings = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    for name, value in {**settings, "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(subprocess.CalledProcessError):
        head(checkout)
    with refused("git-unusable", r"(?s)dubious ownership.*safe\.directory"):
        snapshot.frozen(Tree(checkout), cache)


def test_errors_name_the_users_file_and_not_the_copy(checkout, cache):
    (checkout / "pyproject.toml").write_text("[project")
    with refused("bad-syntax", "^" + re.escape(f"{checkout / 'pyproject.toml'} is not valid")):
        load_package(snapshot.frozen(Tree(checkout), cache))


def test_copies_last_just_as_long_as_they_are_used(checkout, cache):
    (cache.area("work") / "scratch-of-a-killed-run/files").mkdir(parents=True)
    first, second = (snapshot.frozen(Tree(checkout), cache) for _ in range(2))
    assert first.folder.is_dir() and second.folder.is_dir()
    del first, second
    gc.collect()
    assert list(cache.area("work").iterdir()) == []
