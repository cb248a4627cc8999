import pytest

from helpers.github import github
from helpers.pypi import pypi
from helpers.releases import clock, isolated, project
from helpers.servers import PASSWORD, USER, pypiserver

__all__ = ["clock", "github", "isolated", "project", "pypi", "pypiserver"]


@pytest.fixture
def publish(cli, project):
    return lambda *words: cli("publish", "--matrix", project.matrix, *words)


@pytest.fixture
def login(monkeypatch, isolated):
    monkeypatch.setenv("TWINE_USERNAME", USER)
    monkeypatch.setenv("TWINE_PASSWORD", PASSWORD)
