import pytest

from helpers.projects import replace_in, wheelmill
from wheelmill._build.engines.choose import choose_engine
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.platform import WINDOWS


@pytest.fixture(scope="module")
def project(sample_project):
    folder = sample_project()
    replace_in(folder / "matrix.yaml", "gpus:", "platforms: [linux-x86_64, windows-amd64]\ngpus:")
    return folder


@pytest.mark.parametrize("name", ["native", "cibuildwheel"])
def test_only_compiled_wheels_follow_the_choice(project, toolbox, name, tmp_path, monkeypatch):
    (tmp_path / "podman").touch(0o755)  # found, and never run
    monkeypatch.setenv("PATH", str(tmp_path))
    variants = make_plan(load_matrix(project / "matrix.yaml")).variants
    variants = [variant for variant in variants if variant.platform != WINDOWS]
    chosen = {(v.tag, choose_engine(name, v, toolbox).name.split()[0]) for v in variants}
    assert chosen == {("py3-none-manylinux_2_28_x86_64", name), ("py3-none-any", "pure")}


@pytest.mark.usefixtures("toolbox")
def test_windows_wheel_is_refused_on_linux_before_any_work(project):
    result = wheelmill(project, "build", "--platform", "windows-amd64", expect=2)
    assert "Build it on windows-amd64" in result.stderr
    assert "sdist" not in result.stderr
