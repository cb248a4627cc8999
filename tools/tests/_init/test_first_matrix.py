import sys

import pytest

from helpers.verdicts import refused
from wheelmill._base.errors import InputError
from wheelmill._init.axes import Wishes, matching_cuda
from wheelmill._init.first_matrix import FirstMatrix
from wheelmill._plan.plan import make_plan
from wheelmill._project.package import load_package
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets

PYTHON = f"cp3{sys.version_info.minor}"
STABLE = (
    '[tool.wheelmill]\ntorch-abi = "stable"\ntorch-headers-only = true\npython-tag = "py3-none"'
)


@pytest.fixture
def plan_for(tmp_path, toolbox):
    def plan(pyproject="", setup="", path=".", **wishes):
        folder = tmp_path / path
        folder.mkdir(exist_ok=True)
        (folder / "pyproject.toml").write_text(f'[project]\nname = "a"\nversion = "1"\n{pyproject}')
        (folder / "setup.py").write_text(setup)
        first = FirstMatrix(tmp_path, load_package(folder), [], Wishes(**wishes), toolbox)
        return make_plan(first.matrix)

    return plan


def names(plan):
    return [variant.wheel.split("-manylinux")[0] for variant in plan.variants]


def test_groups_are_those_that_the_toolkit_can_build(plan_for):
    labels = ("+cu126.sm80", "+cu126.sm90", "+cu126", "")
    assert names(plan_for(cuda=Cuda(12, 6))) == [
        f"a-1{label}-{PYTHON}-{PYTHON}" for label in labels
    ]


@pytest.mark.parametrize(
    ("requires", "label"), [("torch", "cu128.torch2.10"), ("torch==2.11.*", "cu130.torch2.11")]
)
def test_unstable_abi_gets_an_allowed_torch_and_its_cuda(plan_for, requires, label):
    plan = plan_for(
        f'dependencies = ["{requires}"]', "import torch", targets=parse_targets("8.0;9.0+PTX")
    )
    assert names(plan)[0] == f"a-1+{label}-{PYTHON}-{PYTHON}"
    assert plan.variants[0].targets == parse_targets("8.0;9.0+PTX")
    assert len(plan.variants) == 1  # PyPI gets none that would replace a user's torch
    (pair,) = plan.matrix.spec.tests
    assert (pair.python, pair.torch) == (plan.variants[0].python, plan.variants[0].torch)


def test_stable_abi_may_have_any_cuda(plan_for):
    plan = plan_for(STABLE, cuda=Cuda(13, 0))
    assert names(plan)[-2:] == ["a-1+cu130-py3-none", "a-1-py3-none"]
    assert plan.variants[0].torch == "2.10.0"


def test_python_is_one_that_the_package_allows(plan_for):
    assert plan_for('requires-python = "<3.11"').variants[0].python == "3.10"
    variant = plan_for(setup='options = {"bdist_wheel": {"py_limited_api": "cp314"}}').variants[0]
    assert (variant.python, variant.package.python_tag) == ("3.14", "cp314-abi3")


def test_folder_name_stays_text(plan_for):
    assert plan_for(path='my: "ops" #é').packages["a"].folder.name == 'my: "ops" #é'


@pytest.mark.parametrize(
    ("pyproject", "wishes", "message"),
    [
        ("", {"torch": "2.10.0"}, "does not use torch"),
        ('dependencies = ["torch<2.10"]', {"torch": "2.10.0"}, r"requires torch<2\.10"),
        ("", {"cuda": Cuda(13, 0), "targets": parse_targets("7.0")}, "cannot build these GPUs"),
        ('requires-python = "<3.9"', {}, "Widen requires-python"),
        ('requires-python = "three"', {}, "is not a version range"),
    ],
)
def test_refusals(plan_for, pyproject, wishes, message):
    with pytest.raises(InputError, match=message):
        plan_for(pyproject, **wishes)


def test_cuda_must_share_torchs_major_version():
    assert matching_cuda("2.10.0", Cuda(12, 8), Cuda(12, 6)) == Cuda(12, 6)
    assert matching_cuda("2.4.0", Cuda(12, 1), None).major == 12
    with refused("no-such-torch", r"built for CUDA 12\.8.*12\.8.*--cuda"):
        matching_cuda("2.10.0", Cuda(12, 8), Cuda(13, 0))
    with refused("no-such-torch"):
        matching_cuda("2.10.0", None, None)
