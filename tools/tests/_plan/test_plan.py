import re

import pytest

from helpers.projects import REPOSITORY, commit_all, git, wheelmill, wheelmill_json
from helpers.verdicts import refused
from wheelmill._base.errors import InputError
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.gpus import format_targets, parse_targets

TEN_TARGETS = "7.0;7.5;8.0;8.6;8.7;8.9;9.0;10.0;10.1;12.0+PTX"
PORTABLE = (
    '[project]\nname = "My.Kernels"\nversion = "2.0"\n[tool.scikit-build]\nwheel.py-api = "py3"\n'
)
UNSTABLE = "import torch\nfrom setuptools import setup\nV = '1.5'\nsetup(name='ops', version=V)\n"


def plan(tmp_path, matrix, **options):
    for folder, name, text in (("a", "pyproject.toml", PORTABLE), ("b", "setup.py", UNSTABLE)):
        if not (tmp_path / folder).exists():
            (tmp_path / folder).mkdir()
            (tmp_path / folder / name).write_text(text)
    (tmp_path / "matrix.yaml").write_text(matrix)
    return make_plan(load_matrix(tmp_path / "matrix.yaml"), **options)


def test_the_shipped_matrix():
    output = wheelmill_json(REPOSITORY, "plan", WHEELMILL_GPUS=" ")
    gpus = {re.sub(r"^tile_attn-[\d.]+", "", v["wheel"]): v["gpus"] for v in output["variants"]}
    tag = "-py3-none-manylinux_2_28_x86_64.whl"
    assert {name: gpus[name] for name in gpus if name.startswith("+cu128")} == {
        f"+cu128.sm80{tag}": "8.0;8.6;8.9",
        f"+cu128.sm90{tag}": "9.0",
        f"+cu128.sm100{tag}": "10.0",
        f"+cu128.sm120{tag}": "12.0",
        f"+cu128{tag}": "8.0;8.6;8.9;9.0;10.0;12.0+PTX",
    }
    assert gpus[f"+cu126{tag}"] == "8.0;8.6;8.9;9.0+PTX"
    assert gpus[tag] == gpus[f"+cu128{tag}"]
    assert gpus["-py3-none-any.whl"] == ""
    (adapter,) = (name for name in gpus if name.startswith("tile_attn_as_flash"))
    assert adapter.endswith("-py3-none-any.whl")
    assert [(cell["cuda"], cell["platform"]) for cell in output["cells"]] == [
        ("12.6", "linux-x86_64"),
        ("12.8", "linux-x86_64"),
        ("13.0", "linux-x86_64"),
        ("13.0", "linux-aarch64"),
    ]


def test_a_group_beyond_a_toolkit_is_an_error_until_it_is_excluded(tmp_path):
    matrix = "packages: a\ncuda: 12.6\ngpus:\n  old: 9.0a\n  new: 12.0\n"
    with refused("unsupported-gpu", r":5: .*12.0 needs CUDA 12.8 or later") as refusal:
        plan(tmp_path, matrix)
    line = str(refusal.value).rpartition("'exclude': ")[2]
    variants = plan(tmp_path, f"{matrix}exclude:\n  {line}\n").variants
    assert [(str(v.label), format_targets(v.targets)) for v in variants] == [
        ("cu126.old", "9.0a"),
        ("cu126", "90-virtual;9.0a"),
    ]


def test_the_ten_target_list(tmp_path):
    (variant,) = plan(tmp_path, f"packages: a\ncuda: 12.8\ngpus: {TEN_TARGETS}\n").variants
    assert variant.wheel == "my_kernels-2.0+cu128-py3-none-manylinux_2_28_x86_64.whl"
    assert format_targets(variant.targets) == TEN_TARGETS
    with refused("unsupported-gpu", r":3: .*7.0 was dropped.*renamed 10.1 to 11.0"):
        plan(tmp_path, f"packages: a\ncuda: 13.0\ngpus: {TEN_TARGETS}\n")


def test_only_an_unstable_package_gets_python_and_torch_axes(tmp_path):
    matrix = """
        packages: [a, {path: b, python: [3.10, 3.12], torch: [2.9.1, 2.10]}]
        cuda: 12.8
        gpus: 9.0
        exclude: [{package: ops, python: 3.10, torch: 2.10}]
    """
    variants = plan(tmp_path, matrix).variants
    assert [(v.wheel.partition("-manylinux")[0], v.pinned_torch) for v in variants] == [
        ("my_kernels-2.0+cu128-py3-none", None),
        ("ops-1.5+cu128.torch2.9-cp310-cp310", "2.9.1"),
        ("ops-1.5+cu128.torch2.9-cp312-cp312", "2.9.1"),
        ("ops-1.5+cu128.torch2.10-cp312-cp312", "2.10.0"),
    ]


def test_an_overridden_list_has_its_own_label_and_no_default(tmp_path):
    matrix = "packages: a\ncuda: 12.8\ngpus: {sm90: 9.0}\ndefault: {cuda: 12.8}\n"
    (variant,) = plan(tmp_path, matrix, targets=parse_targets("8.6+PTX")).variants
    assert variant.full_version == "2.0+cu128.custom.sm86.ptx86"
    assert not variant.label.is_publishable


def test_a_nightly_has_a_dev_version_and_the_commit(tmp_path):
    matrix = "packages: a\ncuda: 12.8\ngpus: 9.0\ndefault: {cuda: 12.8}\n"
    with refused("no-version"):
        plan(tmp_path, matrix, nightly=True)
    git(tmp_path, "init")
    commit_all(tmp_path)
    labelled, default = plan(tmp_path, matrix, nightly=True).variants
    assert re.fullmatch(r"2\.0\.dev\d{14}", default.full_version)
    commit = git(tmp_path, "rev-parse", "HEAD")[:7]
    assert labelled.full_version == f"{default.full_version}+cu128.g{commit}"
    assert labelled.sdist == f"my_kernels-{default.full_version}.tar.gz"


@pytest.mark.parametrize(
    ("packages", "extra", "complaint"),
    [
        ("nowhere", "", r":1: .*has no pyproject.toml or setup.py"),
        ("b", "", r":1: This package builds against torch"),
        ("[a, a]", "", "Two wheels would be named"),
        ("a", "exclude: {package: my-kernel}", r":4: .*Did you mean 'my-kernels'"),
        ("a", "exclude: {python: 3.12}", r":4: No wheel of my-kernels is for one python version"),
        ("a", "exclude: {torch: 2.10}", r":4: No wheel of my-kernels is for one torch version"),
        ("a", "exclude: {cuda: 12.8}", r":4: Every wheel is excluded"),
    ],
)
def test_what_cannot_be_planned(tmp_path, packages, extra, complaint):
    with pytest.raises(InputError, match=complaint):
        plan(tmp_path, f"packages: {packages}\ncuda: 12.8\ngpus: 9.0\n{extra}\n")


def test_a_wrong_declaration_names_its_file(tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"{PORTABLE}[tool.wheelmill.test]\nsmok = 'x'\n")
    with refused("unknown-key", r"pyproject.toml: tool.wheelmill.test.smok: .*mean 'smoke'"):
        plan(tmp_path, "packages: .\ncuda: 12.8\ngpus: 9.0\n")


def test_a_bad_matrix_ends_with_exit_2_and_one_json_object(tmp_path):
    result = wheelmill(tmp_path, "plan", expect=2)
    assert "wheelmill init" in result.stderr
    assert "Traceback" not in result.stderr
    assert wheelmill_json(tmp_path, "plan", expect=2)["ok"] is False


def test_an_exclusion_by_python_spares_a_wheel_that_serves_every_python(tmp_path):
    matrix = "packages: [a, {path: b, python: [3.11, 3.12], torch: 2.10}]\ncuda: 12.8\ngpus: 9.0\n"
    variants = plan(tmp_path, f"{matrix}exclude: {{python: 3.12}}").variants
    assert [(v.name, v.own_python) for v in variants] == [("my-kernels", None), ("ops", "3.11")]


def test_an_exclusion_that_matches_nothing_is_named(tmp_path):
    matrix = "packages: a\ncuda: [12.8, 13.0]\ngpus: 9.0\nexclude:\n- {cuda: 13.0}\n"
    assert plan(tmp_path, matrix).notes == ()
    plan(tmp_path, f"{matrix}- {{platform: aarch64}}\n")
    assert "matrix.yaml:6: This exclusion matches no wheel" in wheelmill(tmp_path, "plan").stderr
