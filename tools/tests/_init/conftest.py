import pytest

from helpers.projects import REPOSITORY
from wheelmill._toolchain.uv import run_uv


@pytest.fixture(scope="session")
def our_wheel(tmp_path_factory):
    """wheelmill's own, made from its sdist."""
    folder = tmp_path_factory.mktemp("ours")
    run_uv("build", "--out-dir", folder, REPOSITORY, what="Building wheelmill")
    return next(folder.glob("*.whl"))
