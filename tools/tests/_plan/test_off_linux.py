"""A setup.py that needs a toolkit even to give its version, on Windows and macOS."""

import shutil
import zipfile

import pytest

from helpers.channels import copy_solution
from helpers.projects import REPOSITORY
from helpers.wheelcraft import make_wheel
from wheelmill._base.calls import Reporter
from wheelmill._build.compile.cures import BackendError, Failure
from wheelmill._build.compile.journal import Journal
from wheelmill._build.sources import sdist
from wheelmill._plan.plan import make_plan, sdist_maker
from wheelmill._plan.selection import Selection
from wheelmill._project.matrix import load_matrix
from wheelmill._project.package import Identity
from wheelmill._targets.label import Label
from wheelmill._targets.platform import LINUX_X86_64, MACOS_ARM64, WINDOWS, Platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.uv import run_uv
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.record import BuildRecord
from wine import windows_path

SETUP = """
import os, subprocess
from setuptools import setup

if not os.getenv("DEMO_PURE"):
    said = subprocess.check_output([os.environ["CUDA_HOME"] + "/bin/nvcc", "-V"], text=True)
    assert "release 13.0" in said
    ask = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    assert subprocess.check_output(ask, text=True).strip() == "9.0"
setup(name="demo", version=".".join("47"), packages=[])
"""
RECORD = BuildRecord(Label("pure"), None, ())
PURE = ", pure-env: {DEMO_PURE: 1}"


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(platforms="linux-x86_64", keys="", setup=SETUP):
        package = f"{{path: ., python: 3.12, test: {{smoke: smoke.py}}{keys}}}"
        matrix = f"packages: {package}\ncuda: 13.0\ngpus: 9.0\nplatforms: [{platforms}]\n"
        files = {"setup.py": setup, "smoke.py": "import demo", "matrix.yaml": matrix}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return tmp_path

    monkeypatch.chdir(tmp_path)
    return write


def planned_on(host, folder, monkeypatch):
    """The plan, and the setup that the backend was asked with."""
    asked = []
    monkeypatch.setattr(Platform, "host", lambda: host)
    matrix = load_matrix(folder / "matrix.yaml")
    plan = make_plan(matrix, identify=lambda setup: asked.append(setup) or Identity("demo", "4.7"))
    return plan, *asked


@pytest.mark.parametrize(
    ("host", "platforms", "keys", "kind"),
    [
        (LINUX_X86_64, "linux-x86_64, macos-arm64", PURE, ("cuda", "linux-x86_64")),
        (WINDOWS, "linux-x86_64, windows-amd64", PURE, ("cuda", "windows-amd64")),
        (WINDOWS, "linux-x86_64, macos-arm64", PURE, ("pure", "any")),
        (MACOS_ARM64, "linux-x86_64, macos-arm64", PURE, ("cpu", "macos-arm64")),
        (MACOS_ARM64, "linux-x86_64", PURE, ("pure", "any")),
    ],
)
def test_it_is_asked_in_a_way_that_the_machine_can_answer(
    project, monkeypatch, host, platforms, keys, kind
):
    _, asked = planned_on(host, project(platforms, keys), monkeypatch)
    assert (asked.kind, str(asked.platform)) == kind


@pytest.mark.parametrize("host", [WINDOWS, MACOS_ARM64], ids=str)
def test_no_build_there_makes_an_sdist_with_a_toolkit_for_linux(project, monkeypatch, host):
    plan, _ = planned_on(host, project(f"linux-x86_64, {host}", PURE), monkeypatch)
    built = Selection(scope="all").variants(plan, host, Reporter())
    assert len(built) == 2 and [sdist_maker(variant, plan) for variant in built] == built
    assert Selection(scope="all").sdists(plan, host, Reporter()) == []
    assert len(Selection(scope="all").sdists(plan, LINUX_X86_64, Reporter())) == 1


@pytest.fixture
def failing_backend(monkeypatch):
    def ask(setup, toolbox):
        raise BackendError("KeyError: 'CUDA_HOME'", Failure(setup, "", Journal("demo", Reporter())))

    monkeypatch.setattr(sdist, "_ask_backend", ask)
    monkeypatch.setattr(Platform, "host", lambda: MACOS_ARM64)


@pytest.mark.usefixtures("failing_backend")
def test_a_version_that_cannot_be_learnt_is_shown_as_not_known(project, cli, monkeypatch):
    project()
    code, said = cli("plan")
    assert code == 0 and "demo-VERSION+cu130-cp312" in said and "is not known" in said
    code, said = cli("plan", "--for-release")
    assert code == 1 and "CUDA_HOME" in said and "Run this on Linux" in said
    project(setup=SETUP.replace('"demo"', '"DEMO".lower()'))
    assert cli("plan")[0] == 1
    project(keys=PURE)  # then no lack of a toolkit explains the failure
    assert cli("plan")[0] == 1


def test_a_test_needs_no_version_and_so_runs_no_script(project, cli):
    folder = project(setup=f"raise SystemExit\n{SETUP}")
    make_wheel(folder / "dist", {}, version="4.7", tag="py3-none-any", record=RECORD)
    code, said = cli("test", "--current-torch", "--json")
    assert code == 0 and "smoke script" in said["results"][0]["detail"]
    assert "no smoke" not in said["results"][0]["detail"]


@pytest.fixture(scope="module")
def on_windows(wine, toolbox, tmp_path_factory):
    """With a copy of the channel, since rattler under wine cannot check a certificate."""
    channel, cache = tmp_path_factory.mktemp("channel"), tmp_path_factory.mktemp("cache")
    python = needs.python("3.12", WINDOWS)
    copy_solution(channel, toolbox.settings.channel, python.platform, python.specs, with_files=True)
    env = {"WHEELMILL_CHANNEL": f"file:///Z:{channel}", "WHEELMILL_CACHE_DIR": windows_path(cache)}

    def run(folder, *words):
        done = wine.run("wheelmill", *words, cwd=folder, env=env)
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("platforms", "keys", "version"),
    [("windows-amd64", "", "4.7"), ("linux-x86_64", PURE, "4.7"), ("linux-x86_64", "", "VERSION")],
    ids=("with its toolkit", "as pure", "not known"),
)
def test_windows_plans_it_with_no_msvc(on_windows, project, platforms, keys, version):
    assert f"demo-{version}+cu130-" in on_windows(project(platforms, keys), "plan")


def test_windows_tests_tile_attn_though_it_has_no_triton(on_windows, tmp_path):
    shutil.copytree(REPOSITORY / "packages/tile-attn", tmp_path / "tile-attn")
    run_uv("build", "--wheel", "-o", tmp_path / "made", tmp_path / "tile-attn", what="Building")
    with zipfile.ZipFile(made := next(tmp_path.glob("made/*.whl"))) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if "RECORD" not in name}
    naming = {"name": "tile_attn", "module": "tile_attn", "version": made.name.split("-")[1]}
    make_wheel(tmp_path / "dist", files, tag="py3-none-any", record=RECORD, **naming)
    matrix = "packages: tile-attn\ncuda: 13.0\ngpus: 9.0\ntorch: {build: 2.10.0}\n"
    (tmp_path / "matrix.yaml").write_text(matrix + "tests: {python: 3.12, torch: 2.10.0}\n")
    said = on_windows(tmp_path, "test")
    assert "tile_attn._triton.kernels" in said and "for want of triton" in said
    assert DistFile.read(next(tmp_path.glob("dist/*.whl"))).outcome_at("imported") == "passed"
