import os
import shutil
import zipfile

import pytest

from helpers.projects import SAMPLES, commit_all, git
from helpers.verdicts import refused
from wheelmill._base.calls import Reporter
from wheelmill._build.sources.archives import unpack_archive
from wheelmill._build.sources.fetch import fetch
from wheelmill._project.schema import PackageEntry
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox


@pytest.fixture
def repository(tmp_path):
    shutil.copytree(SAMPLES / "plain", tmp_path / "repository/sub")
    git(tmp_path / "repository", "init")
    commit_all(tmp_path / "repository")
    return tmp_path / "repository"


def fetched(root, **entry):
    toolbox = Toolbox(load_settings(root), None, Reporter())
    return fetch(PackageEntry.model_validate(entry), root, toolbox).folder


@pytest.mark.parametrize("options", [[], ["--relative"], ["--relative", "--no-prefix"]])
def test_a_patch_to_a_subfolder_applies_however_git_wrote_it(repository, tmp_path, options):
    (repository / "sub/new.h").write_text("new\n")
    git(repository, "add", "--all")
    (tmp_path / "a.patch").write_text(git(repository / "sub", "diff", "--cached", *options))
    git(repository, "reset", "--hard")
    source = f"git+{repository.as_uri()}#subdirectory=sub"
    for place in ({"source": source}, {"path": "repository/sub"}):
        assert (fetched(tmp_path, **place, patches="a.patch") / "new.h").read_text() == "new\n"


def patched(repository, patch):
    (repository.parent / "a.patch").write_bytes(patch)
    return fetched(repository.parent, path="repository/sub", patches="a.patch")


@pytest.mark.parametrize(
    "header",
    [
        b"--- /dev/null\n+++ plain/new.h\n",
        b"--- /dev/null\n+++ b/plain/new.h\n",
        b"--- /dev/null\n+++ sub/plain/new.h\n",
        b"--- old/plain/new.h\t1970-01-01 00:00:00.0 +0000\n+++ new/plain/new.h\t2020-01-01\n",
        b"diff --git plain/new.h plain/new.h\nnew file mode 100644\n"
        b"--- /dev/null\n+++ plain/new.h\n",
        b"diff --git c/plain/new.h i/plain/new.h\nnew file mode 100644\n"
        b"--- /dev/null\n+++ i/plain/new.h\n",
    ],
)
def test_an_added_file_lands_in_its_folder(repository, header):
    folder = patched(repository, header + b"@@ -0,0 +1 @@\n+new\n")
    assert list(folder.rglob("new.h")) == [folder / "plain/new.h"]


@pytest.mark.parametrize("of_file", [b"\n", b"\r\n"])
@pytest.mark.parametrize("of_hunk", [b"\n", b"\r\n"])
@pytest.mark.parametrize("of_header", [b"\n", b"\r\n"])
def test_a_patched_file_keeps_its_line_ends(repository, of_file, of_hunk, of_header):
    git(repository, "config", "core.autocrlf", "false")
    (repository / "sub/a.h").write_bytes(of_file.join([b"one", b"two", b"last"]))
    header = b"--- a/a.h\n+++ b/a.h\n@@ -1,3 +1,3 @@\n".replace(b"\n", of_header)
    hunk = b" one\n-two\n+2\n".replace(b"\n", of_hunk) + b" last\n\\ No newline at end of file\n"
    content = (patched(repository, header + hunk) / "a.h").read_bytes()
    assert content == of_file.join([b"one", b"2", b"last"])


@pytest.mark.parametrize(
    "patch", [b"no patch\n", b"", b"--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,3 @@\n if a:\n+  c\n   b\n"]
)
def test_a_patch_that_does_not_match_exactly_is_refused(repository, patch):
    (repository / "sub/a.py").write_text("if a:\n    b\n")
    with refused("patch-failed", r"Applying a\.patch failed"):
        patched(repository, patch)


def test_what_is_laid_over_is_newer_than_what_was_there(repository, tmp_path):
    (repository / "sub/edited.h").touch()
    (tmp_path / "extra.h").touch()
    for name in "ba":
        (tmp_path / name).write_text(f"--- /dev/null\n+++ b/{name}.h\n@@ -0,0 +1 @@\n+new\n")
    entry = {"path": "repository/sub", "patches": ["b", "a"], "extra-sources": {"x.h": "extra.h"}}
    toolbox = Toolbox(load_settings(tmp_path), None, Reporter())
    ranks = fetch(PackageEntry.model_validate(entry), tmp_path, toolbox).snapshot.ranks
    assert ranks["kernel.cu"] < ranks["edited.h"] < ranks["x.h"] < ranks["b.h"] < ranks["a.h"]


def test_a_zip_keeps_its_modes_and_times(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, year, mode in (("configure", 2021, 0o755), ("configure.ac", 2020, 0o644)):
            member = zipfile.ZipInfo(name, (year, 1, 1, 0, 0, 0))
            member.external_attr = mode << 16
            archive.writestr(member, "")
    unpack_archive(tmp_path / "a.zip", tmp_path / "a")
    script, source = tmp_path / "a/configure", tmp_path / "a/configure.ac"
    assert os.access(script, os.X_OK)
    assert script.stat().st_mtime > source.stat().st_mtime


def test_an_extra_archive_is_taken_whole(repository, tmp_path):
    for name in ("dist/a.js", "build/b.h"):
        (tmp_path / "extra" / name).parent.mkdir(parents=True)
        (tmp_path / "extra" / name).touch()
    shutil.make_archive(tmp_path / "extra", "gztar", tmp_path / "extra")
    folder = fetched(tmp_path, path="repository/sub", **{"extra-sources": {"x": "extra.tar.gz"}})
    assert (folder / "x/dist/a.js").exists() and (folder / "x/build/b.h").exists()


def test_an_extra_source_fills_an_empty_submodule(repository, tmp_path):
    git(repository, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub/vendored")
    (tmp_path / "headers").mkdir()
    (tmp_path / "headers/a.h").touch()
    entry = {"path": "repository/sub", "extra-sources": {"vendored": "headers"}}
    assert (fetched(tmp_path, **entry) / "vendored/a.h").exists()
