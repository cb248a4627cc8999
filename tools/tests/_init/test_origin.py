import json

import pytest

from helpers.projects import commit_all, git
from helpers.verdicts import refused
from wheelmill._base.errors import InputError
from wheelmill._init.automation import given_origin, origin_from

URL = "https://example.invalid/team/wheelmill"


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "a clone"
    folder.mkdir()
    (folder / "pyproject.toml").touch()
    git(folder, "init")
    commit_all(folder)
    return folder


def installed_from(folder):
    return origin_from(json.dumps({"url": folder.as_uri(), "dir_info": {}}))


def test_git_install_is_pinned_to_its_commit():
    vcs = {"vcs": "git", "commit_id": "1" * 40, "requested_revision": "main"}
    assert origin_from(json.dumps({"url": URL, "vcs_info": vcs})) == f"git+{URL}@{'1' * 40}"


def test_downloaded_wheel_is_pinned_to_its_hash():
    record = {"url": f"{URL}.whl", "archive_info": {"hashes": {"sha256": "2" * 64}}}
    assert origin_from(json.dumps(record)) == f"{URL}.whl#sha256={'2' * 64}"


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("https://user:token@example.invalid/team/wheelmill", URL),
        ("git@github.com:team/wheelmill.git", "https://github.com/team/wheelmill.git"),
    ],
)
def test_clone_stands_for_its_remote_only_while_that_has_its_code(clone, remote, address):
    git(clone, "remote", "add", "origin", remote)
    assert installed_from(clone) == clone.as_uri()
    git(clone, "update-ref", "refs/remotes/origin/main", "HEAD")
    assert installed_from(clone) == f"git+{address}@{git(clone, 'rev-parse', 'HEAD').strip()}"
    (clone / "pyproject.toml").write_text("# changed")
    assert installed_from(clone) == clone.as_uri()


def test_unknown_or_vanished_origin_asks_for_the_flag(tmp_path):
    with refused("unknown-origin", r"Nothing records.*--wheelmill"):
        origin_from(None)
    with refused("unknown-origin", r"is gone.*--wheelmill"):
        installed_from(tmp_path / "deleted")


def test_given_address_or_folder_is_taken(clone):
    for address in (f"git+{URL}@v1", "git+ssh://git@example.invalid/wheelmill.git"):
        assert given_origin(address) == address
    assert given_origin(str(clone)) == clone.as_uri()


@pytest.mark.parametrize(
    "text",
    [
        "wheelmill",
        "wheelmill==0.1.0",
        "http://example.invalid/wheelmill",
        "git+https://secret@example.invalid/wheelmill",
        f"{URL}?token=secret",
        "https://example.invalid/a\nimport os",
    ],
)
def test_names_and_unsafe_addresses_are_refused(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--wheelmill") as refusal:
        given_origin(text)
    assert "secret" not in str(refusal.value)
