"""macOS in the plan, from any machine."""

import subprocess
import sys

import pytest

from helpers.projects import REPOSITORY
from helpers.workflow import read_workflow
from wheelmill._base.errors import InputError
from wheelmill._plan.overview import overview_of
from wheelmill._plan.plan import make_plan
from wheelmill._project.macos import build_identifier
from wheelmill._project.matrix import load_matrix
from wheelmill.sessions import _cuda_versions

BOTH = "platforms: [linux-x86_64, macos-arm64]\n"
MAC = "[tool.cibuildwheel.macos]\n"
TWO_TORCHES = ", torch: [2.9.0, 2.10.0]"


@pytest.fixture
def planned(tmp_path):
    def plan(matrix=BOTH, toml="", keys="", cuda="[12.8, 13.0]", python="3.12"):
        (tmp_path / "pyproject.toml").write_text(f'[project]\nname = "a"\nversion = "1"\n{toml}')
        package = f"packages: {{path: ., python: {python}{keys}}}"
        (tmp_path / "matrix.yaml").write_text(f"{package}\ncuda: {cuda}\ngpus: 9.0\n{matrix}")
        return make_plan(load_matrix(tmp_path / "matrix.yaml"))

    return plan


def for_macs(plan):
    return [variant.wheel for variant in plan.variants if variant.platform.is_macos]


@pytest.mark.parametrize("cuda", ["[12.8, 13.0]", "[cpu, 12.8]"])
@pytest.mark.parametrize("more", ["", "default: {cuda: 12.8}", "label: 'my{cuda.label}'"])
def test_a_mac_gets_one_wheel_for_each_python_with_no_label(planned, cuda, more):
    plan = planned(BOTH + more, cuda=cuda, python="[3.12, 3.14t]")
    assert for_macs(plan) == [
        "a-1-cp312-cp312-macosx_11_0_arm64.whl",
        "a-1-cp314-cp314t-macosx_11_0_arm64.whl",
    ]
    without = planned(more, cuda=cuda, python="[3.12, 3.14t]")
    others = [variant.wheel for variant in plan.variants if not variant.platform.is_macos]
    assert others == [variant.wheel for variant in without.variants]


@pytest.mark.parametrize(
    ("more", "versions"),
    [
        ("", ["1+cpu.torch2.9", "1+cpu.torch2.10"]),
        ("label: 'pt{torch.short}{cuda.label}'", ["1+pt29cpu", "1+pt210cpu"]),
        ("default: {cuda: 12.8}", ["1+cpu.torch2.9", "1+cpu.torch2.10", "1"]),
    ],
)
def test_a_label_tells_its_torches_apart(planned, more, versions):
    plan = planned(BOTH + more, '[tool.wheelmill]\ntorch-abi = "unstable"', TWO_TORCHES)
    assert [name.split("-")[1] for name in for_macs(plan)] == versions
    assert [v for v in plan.variants if v.platform.is_macos][-1].torch == "2.10.0"


@pytest.mark.parametrize(
    ("toml", "keys", "tags"),
    [
        ("", "", ["10_9", "10_15"]),
        ("", ", env: {MACOSX_DEPLOYMENT_TARGET: 10.14}", ["10_14", "10_15"]),
        (f"{MAC}environment = 'V=14.2 MACOSX_DEPLOYMENT_TARGET=$V'", "", ["14_0", "14_0"]),
        (
            f"{MAC}environment.MACOSX_DEPLOYMENT_TARGET = '12.0'\n[[tool.cibuildwheel.overrides]]\n"
            "select = 'cp314-macosx_*'\nenvironment.MACOSX_DEPLOYMENT_TARGET = '13'",
            ", env: {MACOSX_DEPLOYMENT_TARGET: 15.0}",
            ["12_0", "13_0"],
        ),
        ("[tool.cibuildwheel.ios]\nenvironment.MACOSX_DEPLOYMENT_TARGET = '12'", "", None),
    ],
    ids=range(5),
)
def test_the_tag_has_the_projects_own_deployment_target(planned, toml, keys, tags):
    plan = planned("platforms: macos-x86_64", toml, keys, python="[3.11, 3.14]")
    expected = [f"macosx_{tag}_x86_64.whl" for tag in tags or ("10_9", "10_15")]
    assert [name.rpartition("-")[2] for name in for_macs(plan)] == expected
    assert "No wheel gets CUDA" in plan.notes[0]


def test_planning_runs_none_of_the_projects_commands(planned, tmp_path):
    mark = (tmp_path / "ran").as_posix()
    assert for_macs(planned(toml=f"{MAC}environment.OTHER = '$(touch {mark})'"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("matrix", "toml", "said"),
    [
        ("platforms: {macos-arm64: 12.8}", "", "macOS has no CUDA"),
        ("platforms: {macos-arm64: cpu, linux-x86_64: cpu}", "", "cpu is not under 'cuda'"),
        (BOTH, f"{MAC}environment.MACOSX_DEPLOYMENT_TARGET = '$(sw_vers)'", "during the build"),
        (BOTH, f"{MAC}environment.MACOSX_DEPLOYMENT_TARGET = '1$OUTER'", "during the build"),
        (BOTH, f"{MAC}environment.MACOSX_DEPLOYMENT_TARGET = 'sonoma'", "is 'sonoma'"),
        (BOTH, f"{MAC}befor-all = 'x'", "'befor-all' not supported"),
        (BOTH, f"{MAC}environment = 'A=\"'", "cibuildwheel refuses"),
        (BOTH, f"{MAC}build-frontend = 'make'", "cibuildwheel refuses"),
        (BOTH, "[tool.cibuildwheel]\nmacos = 3", "cibuildwheel refuses"),
        (BOTH, f"{MAC}before-build = 1.5", "cibuildwheel refuses"),
    ],
    ids=range(10),
)
def test_what_cannot_be_planned_is_refused_with_its_line(planned, matrix, toml, said):
    with pytest.raises(InputError, match=r"matrix.yaml:\d") as caught:
        planned(matrix, toml)
    assert said in str(caught.value)


def test_cpu_names_it_though_cuda_does_not_list_that(planned):
    keys = ", for-cuda: {cpu: {env: {NO_CUDA: 1}}}"
    more = "exclude: {cuda: cpu, python: 3.11}"
    plan = planned(f"platforms: {{linux-x86_64: all, macos: cpu}}\n{more}", "", keys)
    assert [v.platform.is_macos for v in plan.variants if v.package.declared.env] == [True]
    assert not for_macs(planned(BOTH + more, python="3.11"))


def test_a_package_that_is_excluded_there_needs_no_settings_for_it(planned):
    assert not for_macs(planned(f"{BOTH}exclude: {{platform: macos-arm64}}", f"{MAC}odd = 1"))


def test_each_mac_has_its_job_its_runner_and_its_session(planned, tmp_path):
    more = "ci: {runner: {linux-x86_64: big, macos-x86_64: old-mac}, timeout: 10h}"
    jobs = overview_of(planned(f"platforms: [macos-arm64, macos-x86_64]\n{more}")).jobs
    assert [(j.name, j.session, j.system, j.runner, j.timeout) for j in jobs.builds] == [
        ("cpu-macos-arm64", "build-cpu", "macos-arm64", (), 360),
        ("cpu-macos-x86_64", "build-cpu", "macos-x86_64", ("old-mac",), 600),
    ]
    assert [(job.system, job.emulated) for job in jobs.tests] == [
        (job.system, False) for job in jobs.builds
    ]
    workflow = read_workflow(REPOSITORY / ".github/workflows/build.yml")
    assert all(
        f'"{j.system}":' in workflow["jobs"]["plan"]["outputs"]["runners"] for j in jobs.builds
    )
    assert None in _cuda_versions(tmp_path / "matrix.yaml")


def test_cibuildwheel_knows_each_build_by_our_name_for_it(planned, tmp_path):
    plan = planned("platforms: [macos-arm64, macos-x86_64]", python="[3.10, 3.14, 3.14t]")
    ours = {build_identifier(v.python, f"macosx_{v.platform.machine}") for v in plan.variants}
    command = [sys.executable, "-m", "cibuildwheel", "--print-build-identifiers"]
    command += ["--platform", "macos", "--archs", "arm64,x86_64"]
    theirs = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert len(ours) == 6 and ours <= set(theirs)
