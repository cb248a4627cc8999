"""Free-threaded Python, nightly torch, and toolkits that are newer than the table."""

import pytest

from helpers.verdicts import refused
from wheelmill._plan.overview import overview_of
from wheelmill._plan.pairs import Pair, pairs_for_variant
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._project.pyproject import python_tag_for
from wheelmill._targets.label import WheelName
from wheelmill._targets.platform import LINUX_X86_64
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE, NvccAnswers, Pin, Solution, write_lock

NIGHTLY = "2.17.0.dev20261220"
BOTH = "tests: [{python: 3.14}, {python: 3.14t}]"


@pytest.fixture
def plan(tmp_path):
    def make(matrix, declarations="", cuda="13.0"):
        project = f'[project]\nname = "a"\nversion = "1"\n[tool.wheelmill]\n{declarations}'
        (tmp_path / "pyproject.toml").write_text(project)
        (tmp_path / "matrix.yaml").write_text(f"cuda: {cuda}\ngpus: {{sm90: 9.0}}\n{matrix}")
        return make_plan(load_matrix(tmp_path / "matrix.yaml"))

    return make


def pairs(made):
    spec = made.matrix.spec
    return {
        v.tag.rsplit("-", 1)[0]: pairs_for_variant(spec, v, LINUX_X86_64) for v in made.variants
    }


def test_each_build_of_python_has_its_own_wheel_test_and_pin(plan):
    made = plan(f"packages: .\n{BOTH}")
    assert pairs(made) == {"cp314-cp314": [Pair("3.14")], "cp314-cp314t": [Pair("3.14t")]}
    assert overview_of(made).tests[0].pythons == ("3.14", "3.14t")
    specs = {need.specs for need in needs.of_plan(made, LINUX_X86_64)}
    assert {("python 3.14.* *_cp314",), ("python 3.14.* *_cp314t",)} <= specs


@pytest.mark.parametrize("spelling", ["3.14t", "cp314t", "python3.14.2t"])
def test_a_free_threaded_wheel_is_never_tested_with_the_usual_python(plan, spelling):
    made = plan(f"packages: {{path: ., python: {spelling}}}\ntests: {{python: 3.14}}")
    assert pairs(made) == {"cp314-cp314t": [Pair("3.14t")]}


@pytest.mark.parametrize("made", ["cp314-cp314", "cp314-cp314t", "cp311-abi3", "py3-none"])
def test_the_advised_tag_overrides_a_wrong_reading_of_setup_py(plan, tmp_path, made):
    option = '{"bdist_wheel": {"py_limited_api": "cp39"}} if is_limited else {}'
    (tmp_path / "setup.py").write_text(f"setup(options={option})")
    assert list(pairs(plan(f"packages: .\n{BOTH}"))) == ["cp39-abi3"]
    entry = f"{{path: ., python-tag: {python_tag_for([made, 'py2-none'])}}}"
    assert made in pairs(plan(f"packages: {entry}\n{BOTH}"))


def test_a_declared_tag_overrides_the_default_of_a_package_that_is_only_triton(plan, tmp_path):
    (tmp_path / "calls.py").touch()
    triton = 'triton.script = "calls.py"'
    matrix = "packages: .\ntorch: {build: 2.11.0}\ntests: {python: 3.14}"
    assert list(pairs(plan(matrix, triton))) == ["py3-none"]
    assert list(pairs(plan(matrix, f'python-tag = "per-python"\n{triton}'))) == ["cp314-cp314"]


def test_no_tag_is_advised_that_a_matrix_would_refuse():
    assert python_tag_for(["cp312-none", "cp312-cp313"]) is None


def test_abi3_does_not_serve_a_free_threaded_python(plan):
    assert pairs(plan(f"packages: .\n{BOTH}", 'python-tag = "py3-none"')) == {
        "py3-none": [Pair("3.14"), Pair("3.14t")]
    }
    made = plan(f"packages: .\n{BOTH}", abi3 := 'python-tag = "cp310-abi3"')
    assert pairs(made) == {"cp310-abi3": [Pair("3.14")]}
    assert "neither serve Python 3.14t" in made.notes[0]
    with refused("conflict"):
        plan("packages: {path: ., python: 3.14t}", abi3)
    with refused("bad-version", r"3\.12 has no free-threaded build"):
        plan("packages: {path: ., python: 3.12t}")


def test_a_nightly_has_a_label_and_a_job_of_its_own(plan):
    made = plan(f"packages: {{path: ., torch: [2.17.0, {NIGHTLY}]}}", 'torch-abi = "unstable"')
    (variant,) = (v for v in made.variants if v.torch == NIGHTLY and v.group == "sm90")
    name = WheelName.parse(variant.wheel)
    assert (name.label.group, str(name.label.torch)) == ("sm90", "2.17")
    assert name.index_name == "cu130-sm90-torch2.17-dev20261220"
    assert {v.label.group for v in made.variants} == {"sm90", "all"}
    jobs = overview_of(made)
    assert [job.torch for job in (*jobs.cells, *jobs.tests)] == ["2.17.0", NIGHTLY] * 2


def test_the_default_wheel_pins_a_torch_that_pypi_has_for_its_cuda(plan):
    def default(torches, cuda):
        matrix = f"packages: {{path: ., torch: [{torches}]}}\ndefault: {{cuda: {cuda}}}"
        made = plan(matrix, 'torch-abi = "unstable"', cuda)
        return [v.torch for v in made.variants if v.kind == "default"], "".join(made.notes)

    assert default(f"2.9.0, 2.10.0, 2.16.0, {NIGHTLY}", "12.8") == (["2.10.0"], "")
    assert default(f"2.10.0, 2.16.0, {NIGHTLY}", "13.0") == (["2.16.0"], "")
    assert "a plain install of it will not work" in default("2.10.0", "13.0")[1]


def test_a_nightly_is_named_by_its_date(plan):
    with refused("bad-version", f"a nightly like {NIGHTLY}"):
        plan("packages: {path: ., torch: nightly}")


def test_the_targets_of_a_new_toolkit_are_those_in_the_lock(plan, tmp_path, cli):
    assert "driver that came with it is not known" in plan("packages: .", cuda="15.0").notes[0]
    for targets, status in (("9.0;14.0", 0), ("10.0;14.0", 2)):
        solution = Solution((), (Pin("nvcc", "15.0", "0" * 64),), NvccAnswers(targets))
        write_lock(tmp_path / LOCK_FILE, {"cuda-15.0-x86_64 on linux-64": solution})
        code, said = cli("plan", "--matrix", tmp_path / "matrix.yaml")
        assert code == status
    assert "its nvcc does not target 9.0" in said
