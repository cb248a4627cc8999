"""How the plan parts large cells among jobs, and what a pull request builds."""

from collections import Counter
from fnmatch import fnmatchcase

import pytest

from helpers.projects import wheelmill
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError
from wheelmill._plan import jobs as jobs_module
from wheelmill._plan.overview import overview_of
from wheelmill._plan.plan import make_plan
from wheelmill._plan.selection import Selection
from wheelmill._project.compile_times import write_times
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.platform import LINUX_X86_64

CELL = "cu128-linux-x86_64"
FIVE = "3.10, 3.11, 3.12, 3.13, 3.14"
TORCH = 'torch-abi = "unstable"'


class Farm:
    def __init__(self, folder):
        self.folder, self.entries = folder, []

    def add(self, name, kernels=1, keys="", declared="", requires=(), text=""):
        (package := self.folder / name).mkdir()
        project = f'name = "{name}"\nversion = "1"\ndependencies = {list(requires)}'
        (package / "pyproject.toml").write_text(
            f"[project]\n{project}\n[tool.wheelmill]\n{declared}"
        )
        for number in range(kernels):
            (package / f"{number}.cu").write_text(text)
        self.entries.append(f"{{path: {name}, {keys}}}")
        return package

    def write(self, more="", cuda="12.8", gpus="9.0", pythons="3.12"):
        tests = ", ".join(f"{{python: {python}}}" for python in pythons.split(", "))
        axes = f"cuda: [{cuda}]\ngpus: [{gpus}]\ntorch: {{build: 2.10.0}}\ntests: [{tests}]"
        (matrix := self.folder / "matrix.yaml").write_text(
            f"packages: [{', '.join(self.entries)}]\n{axes}\n{more}"
        )
        return matrix

    def overview(self, *more, files=None, pull_request=False, **axes):
        self.plan = make_plan(load_matrix(self.write(*more, **axes)))
        return overview_of(self.plan, files, pull_request)

    def chosen_by(self, job):
        """The wheels that the workflow's command builds."""
        axes = (job.packages, job.cuda, (), job.platform, job.torch)
        selection = Selection.of(*axes, scope="all", pythons=job.pythons)
        return [v.wheel for v in selection.variants(self.plan, LINUX_X86_64, Reporter())]

    def jobs(self, *more, **options):
        """Each wheel is built by one job, which is tested, and each shard is taken."""
        overview = self.overview(*more, **options)
        jobs = overview.jobs
        built = Counter(wheel for job in jobs.builds for wheel in self.chosen_by(job))
        assert built == Counter(variant.wheel for variant in overview.variants)
        assert {job.cell for job in jobs.tests} == {job.name for job in jobs.builds}
        for shard in jobs.shards:
            takers = [job for job in jobs.builds if fnmatchcase(shard.name, job.takes)]
            assert {*self.chosen_by(shard)} <= {w for job in takers for w in self.chosen_by(job)}
        names = [job.name for job in (*jobs.shards, *jobs.builds, *jobs.tests)]
        assert len(set(names)) == len(names), "each names an artifact"
        return jobs


@pytest.fixture
def farm(tmp_path):
    return Farm(tmp_path)


def test_a_small_project_keeps_its_one_job(farm):
    farm.add("a", kernels=20)
    farm.add("b", declared='python-tag = "py3-none"')
    overview = farm.overview(gpus="8.0, 9.0", pythons=FIVE)
    assert overview.jobs == ((), overview.cells, overview.tests, (), None)
    (job,) = overview.cells
    assert (job.name, job.packages, job.pythons, job.runner) == (CELL, "", "", ())
    assert (job.timeout, job.time_limit) == (360, "330m")


def test_a_farm_is_parted_by_package_and_by_python(farm):
    for number in range(40):
        farm.add(f"p{number}", kernels=4, declared=TORCH)
    jobs = farm.jobs(pythons=FIVE)
    assert (len(jobs.shards), len(jobs.builds), len(jobs.tests)) == (8, 16, 16)
    assert [(job.name, job.packages, job.pythons) for job in jobs.builds[:2]] == [
        (f"{CELL}-torch2.10.0-p0-py3.10", "p0,p1,p2,p3,p4", "3.10,3.11,3.12"),
        (f"{CELL}-torch2.10.0-p0-py3.13", "p0,p1,p2,p3,p4", "3.13,3.14"),
    ]
    assert (jobs.shards[0].shard, jobs.shards[0].pythons) == ("1/1", "3.10")
    assert jobs.tests[1].pythons == ("3.13", "3.14")
    # A workflow that knows nothing of the split still gets its one job.
    assert [cell.name for cell in overview_of(farm.plan).cells] == [f"{CELL}-torch2.10.0"]


def test_kernels_are_compiled_for_one_python_unless_they_include_its_header(farm):
    farm.add("apart", keys="shards: 3")
    bound = farm.add("bound", keys="shards: 2", text='#include "inner/common.cuh"\n')
    (bound / "common.cuh").write_text("#  include <torch/extension.h>\n")
    jobs = farm.jobs(pythons="3.11, 3.12")
    assert Counter((job.packages, job.pythons) for job in jobs.shards) == {
        ("apart", "3.11"): 3,
        ("bound", "3.11"): 2,
        ("bound", "3.12"): 2,
    }
    assert [job.pythons for job in jobs.builds] == ["", "3.11", "3.12"]


@pytest.mark.parametrize(
    ("keys", "more", "seconds", "shards"),
    [
        ("", "", None, 2),  # 50 files for 4 GPUs, at a guessed minute each
        ("shards: auto", "ci: {timeout: 1h}", None, 7),
        ("", "", 300, 6),
        ("", "", 10, 0),
        ("", "", 10**6, 50),  # a file cannot be parted
        ("shards: 1", "", 300, 0),
        ("shards: 20", "", 10, 20),
        ("shards: 20", "platforms: windows-amd64", 300, 0),
    ],
)
def test_shards_follow_the_size_of_the_work(farm, keys, more, seconds, shards):
    package = farm.add("a", kernels=50, keys=keys)
    for folder in ("examples", "third_party", ".venv"):
        (package / folder).mkdir()
        for number in range(20):
            (package / folder / f"{number}.cu").touch()
    if seconds:
        write_times(farm.folder, {"a": {f"{number}.cu": seconds for number in range(50)}})
    jobs = farm.jobs(more, gpus="8.0, 9.0, 10.0, 12.0+PTX")
    assert [job.shard for job in jobs.shards] == [f"{n + 1}/{shards}" for n in range(shards)]
    assert [job.name for job in jobs.builds] == [overview_of(farm.plan).cells[0].name]


def test_shards_are_for_the_kernels_and_change_no_recipe(farm):
    farm.add("a", keys="shards: 2")
    farm.add("b")
    assert {job.cuda for job in farm.jobs(cuda="cpu, 12.8").shards} == {"12.8"}
    assert len({entry.settings_hash() for entry in farm.plan.matrix.spec.packages}) == 1


def test_packages_that_require_one_another_stay_in_one_job(farm):
    farm.add("a", kernels=100, requires=["C"])
    farm.add("b", kernels=100)
    farm.add("c", kernels=100)
    info = "Name: d\nVersion: 1\nRequires-Dist: b>=1\nRequires-Dist: a; extra == 'more'\n"
    (farm.add("d", kernels=100) / "PKG-INFO").write_text(info)
    assert [job.packages for job in farm.jobs().builds] == ["a,c", "b,d"]


def test_a_large_wheel_for_every_torch_is_built_once(farm):
    farm.add("a", keys="torch: [2.9.0, 2.10.0]", declared=TORCH)
    farm.add("b", keys="shards: 2")
    jobs = farm.jobs()
    assert [(job.packages, job.torch) for job in jobs.shards] == [("b", "")] * 2
    assert len(jobs.builds) == 3


def test_a_release_has_jobs_for_what_it_lacks_alone(farm):
    farm.add("a", keys="shards: 2")
    farm.add("b", keys="shards: 2")
    lacking = farm.overview(pythons="3.11, 3.12").variants[-1].wheel
    jobs = farm.jobs(pythons="3.11, 3.12", files={lacking})
    assert [(job.packages, job.pythons) for job in (*jobs.shards, *jobs.builds)] == [
        ("b", "3.12")
    ] * 3


def test_too_many_jobs_are_packed_or_else_refused(farm, monkeypatch):
    farm.add("a", keys="shards: 100")
    cudas = "12.6, 12.8, 13.0"
    jobs = farm.jobs(cuda=cudas)
    assert len(jobs.shards) == 240 and "1.25 times the usual work" in jobs.notes[0]
    monkeypatch.setattr(jobs_module, "_MOST_CHARACTERS", 10_000)
    assert 0 < len(farm.jobs(cuda=cudas).shards) < 40
    monkeypatch.setattr(jobs_module, "MOST_JOBS", 2)
    refused = farm.overview(cuda=cudas).jobs
    assert refused[:3] == ((), (), ()) and "3 build jobs" in refused.error


def test_a_pull_request_builds_each_package_once_and_says_what_it_leaves_out(farm):
    farm.add("a", keys="torch: [2.9.0, 2.10.0]", declared=TORCH)
    farm.add("b", keys="python: 3.12")
    more = "platforms: [windows-amd64, linux-x86_64]\ndefault: {cuda: 13.0}\n"
    axes = {"cuda": "cpu, 12.8, 13.0", "pythons": "3.11, 3.12", "pull_request": True}
    jobs = farm.jobs(more, **axes)
    assert [job.name for job in jobs.builds] == ["cu130-linux-x86_64-torch2.10.0"]
    assert "CUDA cpu and 12.8; windows-amd64; torch 2.9.0." in jobs.notes[0]
    whole = farm.overview(f"{more}ci: {{pull-requests: all}}", **axes)
    assert (len(whole.variants), whole.jobs.notes) == (len(farm.plan.variants), ())


@pytest.mark.parametrize(
    ("runner", "usual", "arm"),
    [
        ("big-16", (("big-16",), 600), ((), 360)),
        ("[self-hosted, x64]", (("self-hosted", "x64"), 600), ((), 360)),
        ("{linux-arm64: 'self-hosted, arm'}", ((), 360), (("self-hosted", "arm"), 600)),
    ],
)
def test_only_a_named_runner_gets_more_than_six_hours(farm, runner, usual, arm):
    farm.add("a")
    more = f"platforms: [linux-x86_64, linux-aarch64]\nci: {{runner: {runner}, timeout: 10 hours}}"
    assert [(job.runner, job.timeout) for job in farm.overview(more).jobs.builds] == [usual, arm]


@pytest.mark.parametrize(
    ("keys", "ci", "said"),
    [
        ("shards: 0", "", "from 1 to 256"),
        ("shards: 2.5", "", "from 1 to 256"),
        ("shards: 257", "", "from 1 to 256"),
        ("", "timeout: 180", "with its unit"),
        ("", "timeout: 5m", "from 20 minutes"),
        ("", "timeout: 7h", "name a 'runner'"),
        ("", "runner: '${{ secrets.A }}'", "not a runner's label"),
        ("", "pull-requests: sampel", "Did you mean 'sample'?"),
    ],
)
def test_bad_settings_are_refused_with_their_line(farm, keys, ci, said):
    farm.add("a", keys=keys)
    with pytest.raises(InputError, match=r"matrix.yaml:\d") as caught:
        farm.overview(f"ci: {{{ci}}}")
    assert said in str(caught.value)


def test_the_command_shows_split_jobs_and_chooses_by_python(farm):
    farm.add("a", keys="shards: 4")
    farm.write(pythons="3.11, 3.12")
    assert wheelmill(farm.folder, "plan").stdout.split()[-4:] == [CELL, "all", "all", "4"]
    said = wheelmill(farm.folder, "build", "--python", "3.13", expect=2).stderr
    assert "no Python '3.13'" in said
