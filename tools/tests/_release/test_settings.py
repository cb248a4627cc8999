"""The matrix's release section, and what is derived where it is silent."""

import pytest

from helpers.projects import git
from wheelmill._base.environment import redacted
from wheelmill._base.errors import InputError
from wheelmill._project.matrix import load_matrix
from wheelmill._release.gh import find_repository


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("gihub: public", "Did you mean 'github'?"),
        ("github: drafted", "Did you mean 'draft'?"),
        ("github: {repository: demo}", "OWNER/NAME"),
        ("repository: pipy", "Write pypi, or testpypi, or one that starts with https://"),
        ("repository: https://me:hunter2@example.invalid/", "keep credentials in the environment"),
        ("repository: {url: pypi, rules: none}", "PyPI enforces its own rules"),
        ("index: {files: github}", "Add `github: public`"),
        ("tag: v1", 'like "v{version}"'),
        ("gpu-evidence: [{gpu: 8.0;9.0}]", "Name one GPU"),
    ],
)
def test_a_mistake_gets_its_line_and_a_fix(tmp_path, line, complaint):
    path = tmp_path / "matrix.yaml"
    path.write_text(f"packages: .\ncuda: 12.8\ngpus: 9.0\nrelease:\n  {line}\n")
    with pytest.raises(InputError) as raised:
        load_matrix(path)
    assert str(raised.value).startswith(f"{path}:5: ")
    assert complaint in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("remote", "slug"),
    [
        ("git@github.com:owner/my.demo.git", "owner/my.demo"),
        ("https://user:token@github.com/owner/demo", "owner/demo"),
        ("ssh://git@github.com:22/owner/demo.git/", "owner/demo"),
        ("https://example.invalid/owner/demo.git", None),
        ("/srv/git/demo", None),
    ],
)
def test_the_github_repository_is_the_remote(tmp_path, isolated, remote, slug):
    git(tmp_path, "init")
    git(tmp_path, "remote", "add", "origin", remote)
    assert find_repository(tmp_path) == slug


def test_an_echoed_credential_is_hidden(monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "first")
    assert redacted("bad token first, bad password second", "second").count("***") == 2
