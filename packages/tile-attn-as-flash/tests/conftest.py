import os
import subprocess
import sys

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "integration: slow, or needs more than the test packages")


@pytest.fixture(autouse=True)
def _repeatable():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """The options of a new tensor."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    dtype = torch.float16 if request.param == "cuda" else torch.float32
    return {"device": request.param, "dtype": dtype}


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter away from the sources, and gives what it printed."""

    def run(*arguments, program=sys.executable, **env):
        result = subprocess.run(
            [program, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in env.items()},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    return run
