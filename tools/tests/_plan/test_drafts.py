"""A matrix is checked before any backend is asked, since asking installs a toolchain."""

import pytest

from helpers.projects import wheelmill_json
from wheelmill._base.errors import InputError
from wheelmill._plan.plan import make_plan, sdist_maker
from wheelmill._project.matrix import load_matrix
from wheelmill._project.package import Identity
from wheelmill._targets.platform import LINUX_X86_64, Platform

SCRIPT = "import torch\nfrom setuptools import setup\nsetup(name=name(), version=version())\n"
START = "packages: [ops]\ntorch: {build: 2.10.0}\n"
GROUPS = "cuda: [12.6, 12.8]\ngpus: {old: 8.0, new: 12.0}\n"


def write(folder, matrix):
    for name in ("ops", "more"):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "setup.py").write_text(SCRIPT)
    (folder / "matrix.yaml").write_text(matrix)
    return folder / "matrix.yaml"


@pytest.mark.parametrize(
    ("matrix", "code"),
    [
        (START + GROUPS, "unsupported-gpu"),
        (START + GROUPS + "exclude: [{package: real, cuda: 12.8}]", "unsupported-gpu"),
        (START + "cuda: [12.6, 12.8]\ngpus: 9.0\nlabel: cu126", "bad-value"),
        (START + "cuda: [12.6, 12.8]\ngpus: 9.0\nlabel: gpu", "duplicate"),
        (START + "cuda: 12.8\ngpus: 9.0\nexclude: [{cuda: 12.8}]", "no-wheels"),
        ("packages: [{path: ops, torch: 2.10.0}, more]\ncuda: 12.8\ngpus: 9.0", "needs-torch"),
        ("packages: [ops, gone]\ntorch: {build: 2.10.0}\ncuda: 12.8\ngpus: 9.0", "not-a-project"),
    ],
)
def test_an_error_comes_before_any_install(tmp_path, matrix, code):
    write(tmp_path, matrix)
    cache = tmp_path / "cache"
    assert wheelmill_json(tmp_path, "plan", expect=2, WHEELMILL_CACHE_DIR=cache)["code"] == code
    assert not {"toolchains", "envs", "downloads"} & {path.name for path in cache.glob("*")}


def test_an_exclusion_may_name_a_package_that_only_its_backend_knows(tmp_path):
    exclusion = "exclude: [{package: real, cuda: 12.6, gpus: new}]"
    matrix = load_matrix(write(tmp_path, START + GROUPS + exclusion))
    plan = make_plan(matrix, identify=lambda _: Identity("real", "1.0"))
    assert {variant.name for variant in plan.variants} == {"real"}
    with pytest.raises(InputError):
        make_plan(matrix, identify=lambda _: Identity("other", "1.0"))


def test_the_backend_is_asked_with_the_tools_of_a_planned_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(Platform, "host", lambda: LINUX_X86_64)
    more = "tests: [{python: '3.11', torch: 2.10.0}]\nexclude: [{cuda: 12.6}]"
    asked = []
    matrix = load_matrix(write(tmp_path, START + GROUPS + more))
    plan = make_plan(matrix, identify=lambda setup: asked.append(setup) or Identity("real", "1.0"))
    (setup,), maker = asked, sdist_maker(plan.variants[0], plan)
    assert (str(setup.cuda), setup.python, setup.targets) == ("12.8", "3.11", maker.targets)
