import re

import pytest

from helpers.projects import REPOSITORY, wheelmill_json
from helpers.workflow import read_workflow
from wheelmill._plan.overview import overview_of
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.versions import RUNNING_PYTHON

PAIRS = "tests: [{python: 3.10, torch: 2.9.0}, {python: 3.14, torch: 2.10.0}]"
STABLE = 'torch-abi = "stable"\ntorch-headers-only = true\npython-tag = "py3-none"\npure-env = {}'


@pytest.fixture
def jobs_of(tmp_path):
    def plan(declarations, matrix, dependencies='["torch"]'):
        project = f'[project]\nname = "a"\nversion = "1"\ndependencies = {dependencies}\n'
        (tmp_path / "pyproject.toml").write_text(f"{project}[tool.wheelmill]\n{declarations}")
        (tmp_path / "matrix.yaml").write_text(f"gpus: 9.0\ntorch: {{build: 2.10.0}}\n{matrix}")
        return overview_of(make_plan(load_matrix(tmp_path / "matrix.yaml")))

    return plan


def test_stable_abi_builds_once_and_tests_each_torch_apart(jobs_of):
    platforms = "platforms: [linux-x86_64, linux-aarch64, windows-amd64]"
    jobs = jobs_of(STABLE, f"packages: .\ncuda: 13.0\n{platforms}\n{PAIRS}")
    assert [(cell.name, cell.system) for cell in jobs.cells] == [
        ("cu130-linux-x86_64", "linux-x86_64"),
        ("cu130-linux-aarch64", "linux-x86_64"),
        ("cu130-windows-amd64", "windows-amd64"),
    ]
    assert [(job.cell, job.system, job.torch, job.emulated) for job in jobs.tests] == [
        ("cu130-linux-x86_64", "linux-x86_64", "2.9.0", False),
        ("cu130-linux-x86_64", "linux-x86_64", "2.10.0", False),
        ("cu130-linux-aarch64", "linux-x86_64", "2.9.0", True),
        ("cu130-windows-amd64", "windows-amd64", "2.9.0", False),
        ("cu130-windows-amd64", "windows-amd64", "2.10.0", False),
        ("source", "linux-x86_64", "2.9.0", False),
        ("source", "linux-x86_64", "2.10.0", False),
        ("source", "macos", "2.10.0", False),
    ]
    names = [job.name for job in (*jobs.cells, *jobs.tests)]
    assert len(set(names)) == len(names), "each names an artifact"


def test_unstable_abi_gets_a_job_per_torch_on_its_own_cpu(jobs_of):
    package = "packages: [{path: ., python: [3.11, 3.12], torch: [2.9.0, 2.10.0]}]"
    jobs = jobs_of("", f"{package}\ncuda: 13.0\nplatforms: linux-aarch64\n{PAIRS}")
    assert {(cell.torch, cell.system) for cell in jobs.cells} == {
        ("2.9.0", "linux-aarch64"),
        ("2.10.0", "linux-aarch64"),
    }
    assert [(job.cell, job.torch, job.pythons) for job in jobs.tests] == [
        (cell.name, cell.torch, ("3.11", "3.12")) for cell in jobs.cells
    ]


def test_package_without_torch_gets_one_test_job(jobs_of):
    jobs = jobs_of("", f"packages: .\ncuda: 12.8\n{PAIRS}", dependencies="[]")
    assert [(job.torch, job.pythons) for job in jobs.tests] == [("", ("3.10", "3.14"))]


@pytest.mark.parametrize(("job", "key"), [("build", "builds"), ("test", "tests")])
def test_workflow_reads_only_what_the_plan_gives(job, key):
    jobs = read_workflow(REPOSITORY / ".github/workflows/build.yml")["jobs"]
    used = set(re.findall(r"\bmatrix\.(\w+)", str(jobs[job])))
    entries = wheelmill_json(REPOSITORY, "plan")["jobs"][key]
    assert used and entries
    for entry in entries:
        assert used <= entry.keys()
        assert f'"{entry["system"]}":' in jobs["plan"]["outputs"]["runners"]


@pytest.mark.parametrize(
    ("declared", "tests", "python"),
    [
        ('python-tag = "cp310-abi3"', "", RUNNING_PYTHON),
        ('python-tag = "cp328-abi3"', "", "3.28"),
        ('python-tag = "cp313-abi3"', "tests: {python: 3.10}", "3.13"),
        ('python-tag = "py3-none"', "", RUNNING_PYTHON),
    ],
)
def test_a_wheel_that_no_listed_pair_fits_gets_one_that_does(jobs_of, declared, tests, python):
    (job,) = jobs_of(declared, f"packages: .\ncuda: 12.8\n{tests}", dependencies="[]").tests
    assert job.pythons == (python,)


def test_what_cannot_be_cross_built_goes_to_an_arm_runner(jobs_of):
    jobs = jobs_of(STABLE, "packages: .\ncuda: [12.8, 13.0]\nplatforms: linux-aarch64")
    assert [cell.system for cell in jobs.cells] == ["linux-aarch64", "linux-x86_64"]
