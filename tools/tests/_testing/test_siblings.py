"""A matrix with two packages, of which a pure one requires the other. No index has either."""

import pytest

from helpers.projects import commit_all, git, replace_in, wheelmill, wheelmill_json

ADAPTER = """
[build-system]
requires = ["hatchling>=1.27"]
build-backend = "hatchling.build"
[project]
name = "adapter"
version = "1.0.0"
readme = { text = "A sample.", content-type = "text/plain" }
dependencies = ["tiny==1.0.0.*"]
[tool.wheelmill]
pure = true
"""


@pytest.fixture
def project(sample_project, scratch_cache):
    folder = sample_project()
    (folder / ".env").write_text(f"WHEELMILL_CACHE_DIR={scratch_cache}\n")
    (folder / "adapter").mkdir()
    (folder / "adapter/pyproject.toml").write_text(ADAPTER)
    (folder / "adapter/adapter.py").write_text("import tiny\n")
    replace_in(folder / "matrix.yaml", "packages: [.]", "packages: [., adapter]")
    commit_all(folder)
    return folder


def test_a_wheel_is_tested_with_the_one_that_was_built_beside_it(project):
    built = wheelmill_json(project, "build", "--variant", "pure")["wheels"]
    tiny, adapter = (project / wheel["path"] for wheel in built)
    said = wheelmill(project, "test", adapter, UV_OFFLINE=1).stderr
    assert "it was installed with tiny-1.0.0-py3-none-any.whl" in said
    tiny.unlink()
    alone = wheelmill(project, "test", "--current-torch", expect=1).stderr
    assert "no wheel of tiny that fits lies beside it" in alone


@pytest.mark.integration
@pytest.mark.parametrize("flags", [(), ("--nightly",)])
def test_a_release_of_both(project, flags):
    replace_in(project / "matrix.yaml", "tests:", "release: {index: site}\ntests:")
    commit_all(project)
    git(project, "tag", "v1.0.0")
    wheelmill(project, "build", "--all", *flags)
    said = wheelmill(project, "test").stderr
    (sibling,) = (line for line in said.splitlines() if "installed with" in line)
    assert "manylinux" in sibling and ".sm" not in sibling
    rehearsal = wheelmill(project, "publish", *flags).stdout
    version = "1.0.1.dev" if flags else "1.0.0"
    assert all(f"{name}-{version}" in rehearsal for name in ("adapter", "tiny"))
