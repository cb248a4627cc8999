import pytest

from wheelmill._base.errors import InputError
from wheelmill._project.package import load_package
from wheelmill._project.snapshot import Tree
from wheelmill._wheel.record import Upstream

PROJECT = '[project]\nname = "a"\nversion = "1"\n'


def load(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(PROJECT + text)
    return load_package(tmp_path)


def test_one_value_stands_for_a_list(tmp_path):
    package = load(tmp_path, '[tool.wheelmill]\ntoolchain = "a >=1"\ntest.requires = "pytest"')
    assert package.declared.toolchain == ("a >=1",)
    assert package.declared.test.requires == ("pytest",)


def test_torch_is_picked_out_however_it_is_spelled(tmp_path):
    text = 'dependencies = ["Torch >= 2.9"]\n[build-system]\nrequires = ["TORCH", "ninja >= 1"]'
    package = load(tmp_path, text)
    assert list(map(str, package.requirements.torch)) == ["torch>=2.9"]
    assert package.build_requires == ("ninja >= 1",)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("requires-python = 3.10", "project.requires-python: .*in quotes"),
        ('dependencies = "torch"', "project.dependencies: .*takes a list"),
        ('dependencies = ["torch >> 2"]', "project.dependencies.0: .*not a requirement"),
        ("[build-system]\nrequires = [1]", "build-system.requires.0: .*in quotes"),
        ("[tool.scikit-build]\nwheel.py-api = 3", "tool.scikit-build.wheel.py-api: .*in quotes"),
        ("[tool]\nwheelmill = 1", "tool.wheelmill: .*entries"),
        ("[tool.wheelmill]\ntorch-headers-only = true", 'needs torch-abi = "stable"'),
        ("[tool.Wheelmill]", r"nothing reads \[tool.Wheelmill\]"),
        ("[tool.wheel-mill.test]", r"nothing reads \[tool.wheel-mill\]"),
        ("[tools.wheelmill]", r"nothing reads \[tools.wheelmill\]"),
        ("[wheelmill]", r"Did you mean \[tool.wheelmill\]"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, complaint):
    with pytest.raises(InputError, match=rf"pyproject\.toml: .*{complaint}"):
        load(tmp_path, text)


def test_other_tools_tables_are_left_alone(tmp_path):
    assert load(tmp_path, "[tool.cibuildwheel]\n[tool.wheel]\n[tool.delvewheel]").identity


def test_only_a_users_own_project_may_ask_for_their_variables(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "p"\nversion = "1"\n'
        '[tool.wheelmill]\npass-env = ["GH_TOKEN"]\ntest.pass-env = ["GH_TOKEN"]\n'
    )
    assert load_package(tmp_path).declared.pass_env == ("GH_TOKEN",)
    fetched = load_package(Tree(tmp_path, tmp_path, Upstream("p==1", "0" * 64))).declared
    assert fetched.pass_env == fetched.test.pass_env == ()
