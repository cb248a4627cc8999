import pytest

from helpers.github import github
from helpers.releases import isolated, project
from helpers.servers import PASSWORD, USER, pypiserver

__all__ = ["github", "isolated", "project", "pypiserver"]


@pytest.fixture
def publish(cli, project):
    return lambda *words: cli("publish", "--matrix", project.matrix, *words)


@pytest.fixture
def login(monkeypatch, isolated):
    monkeypatch.setenv("TWINE_USERNAME", USER)
    monkeypatch.setenv("TWINE_PASSWORD", PASSWORD)
