import pytest

from helpers.projects import replace_in, wheelmill
from wheelmill._build.engines.choose import choose_engines
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix


@pytest.fixture(scope="module")
def project(sample_project):
    folder = sample_project()
    replace_in(folder / "matrix.yaml", "gpus:", "platforms: [linux-x86_64, windows-amd64]\ngpus:")
    return folder


@pytest.mark.parametrize(
    ("name", "on_linux"), [("native", "NativeEngine"), ("cibuildwheel", "ContainerEngine")]
)
def test_only_linux_wheels_follow_the_choice(project, workshop, name, on_linux):
    variants = make_plan(load_matrix(project / "matrix.yaml")).variants
    engines = choose_engines(name, variants, workshop)
    chosen = {(v.tag, type(engines[v.wheel]).__name__) for v in variants}
    assert chosen == {
        ("py3-none-manylinux_2_28_x86_64", on_linux),
        ("py3-none-win_amd64", "WindowsEngine"),
        ("py3-none-any", "NativeEngine"),
    }


@pytest.mark.usefixtures("workshop")
def test_windows_wheel_is_refused_on_linux_before_any_work(project):
    result = wheelmill(project, "build", "--platform", "windows-amd64", expect=2)
    assert "can be built on Windows only" in result.stderr
    assert "sdist" not in result.stderr
