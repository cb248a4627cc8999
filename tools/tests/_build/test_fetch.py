import shutil

import pytest

from helpers.projects import SAMPLES, commit_all, git
from wheelmill._base.reporter import Reporter
from wheelmill._build.fetch import fetch
from wheelmill._project.schema import PackageEntry
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.workshop import Workshop


@pytest.fixture
def repository(tmp_path):
    shutil.copytree(SAMPLES / "plain", tmp_path / "repository/sub")
    git(tmp_path / "repository", "init")
    commit_all(tmp_path / "repository")
    return tmp_path / "repository"


def fetched(root, **entry):
    workshop = Workshop(load_settings(root), None, Reporter())
    return fetch(PackageEntry.model_validate(entry), root, workshop).folder


@pytest.mark.parametrize("options", [[], ["--relative"], ["--relative", "--no-prefix"]])
def test_a_patch_to_a_subfolder_applies_however_git_wrote_it(repository, tmp_path, options):
    (repository / "sub/new.h").write_text("new\n")
    git(repository, "add", "--all")
    (tmp_path / "a.patch").write_text(git(repository / "sub", "diff", "--cached", *options))
    git(repository, "reset", "--hard")
    source = f"git+{repository.as_uri()}#subdirectory=sub"
    for place in ({"source": source}, {"path": "repository/sub"}):
        assert (fetched(tmp_path, **place, patches="a.patch") / "new.h").read_text() == "new\n"


def test_an_extra_source_fills_an_empty_submodule(repository, tmp_path):
    git(repository, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub/vendored")
    (tmp_path / "headers").mkdir()
    (tmp_path / "headers/a.h").touch()
    entry = {"path": "repository/sub", "extra-sources": {"vendored": "headers"}}
    assert (fetched(tmp_path, **entry) / "vendored/a.h").exists()
