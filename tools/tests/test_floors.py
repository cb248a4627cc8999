"""The oldest versions that pyproject.toml allows must work."""

import subprocess
import sys

import pytest

from helpers.projects import REPOSITORY
from wheelmill._toolchain.uv import run_uv


@pytest.mark.integration
def test_every_command_works_with_the_oldest_dependencies(tmp_path):
    python = tmp_path / "env/bin/python"
    run_uv("venv", "--no-project", "--python", sys.executable, tmp_path / "env", what="venv")
    install = ("pip", "install", "--python", python, "--resolution", "lowest-direct")
    group = f"--group={REPOSITORY / 'pyproject.toml'}:quick"
    run_uv(*install, "--editable", REPOSITORY, group, what="install")
    # The quick tier, and the one test that builds, tests and publishes with every command.
    for selection in (("-m", "not (toolchain or integration)"), ("-k", "every_json_key")):
        command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection]
        command += [f"--basetemp={tmp_path / 'run'}", "tools/tests"]
        result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
