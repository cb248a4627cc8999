import pytest

from helpers.compiling import compiler, compiler_for
from helpers.github import github
from helpers.releases import isolated, project, wheels
from helpers.servers import PASSWORD, USER, pypiserver, serve
from helpers.wheelcraft import cli

__all__ = [
    "cli",
    "compiler",
    "compiler_for",
    "github",
    "isolated",
    "project",
    "pypiserver",
    "serve",
    "wheels",
]


@pytest.fixture
def publish(cli, project):
    return lambda *words: cli("publish", "--matrix", project.matrix, *words)


@pytest.fixture
def login(monkeypatch, isolated):
    monkeypatch.setenv("TWINE_USERNAME", USER)
    monkeypatch.setenv("TWINE_PASSWORD", PASSWORD)
