"""Every toolkit, the other CPU type, and a compile cache that machines share."""

import ctypes
import shutil
import socket
import subprocess
import zipfile

import pytest

from helpers.building import append
from helpers.projects import git, replace_in, wheelmill, wheelmill_json
from helpers.waiting import wait_until
from wheelmill._base.calls import Reporter
from wheelmill._base.files import sha256_file
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain.lockfile import LOCK_FILE, read_lock
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.toolchain import ask_nvcc
from wheelmill._wheel.read import read_facts

pytestmark = pytest.mark.integration


def hashes(project):
    return {path.name: sha256_file(path) for path in project.glob("dist/[!.]*")}


def test_ten_targets(sample_project, scratch_cache):
    project, gpus = sample_project(), "7.0;7.5;8.0;8.6;8.7;8.9;9.0;10.0;10.1;12.0+PTX"
    wheelmill(
        project, "build", ".", "--cuda=12.8", "--gpus", gpus, WHEELMILL_CACHE_DIR=scratch_cache
    )
    (wheel,) = project.glob("dist/*.whl")
    assert wheelmill_json(project, "verify", wheel, "--gpus", gpus)["ok"]
    assert len(wheelmill_json(project, "inspect", wheel)["libraries"][0]["images"]) == 11


@pytest.mark.parametrize(
    ("cuda", "platform"), [("12.6", "x86_64"), ("13.0", "x86_64"), ("13.0", "aarch64")]
)
def test_each_cell_is_reproducible_and_imports(sample_project, new_cache, cuda, platform):
    project = sample_project()
    matrix = f"packages: .\ncuda: {cuda}\ngpus: 9.0\nplatforms: {platform}\ntests: {{python: 3.10}}"
    (project / "matrix.yaml").write_text(matrix)
    built = []
    for sccache in ("on", "off"):
        env = {"WHEELMILL_CACHE_DIR": new_cache(), "WHEELMILL_SCCACHE": sccache}
        wheelmill(project, "build", "--all", **env)
        built.append(hashes(project))
    assert built[0] == built[1]
    imported, _ = wheelmill_json(project, "test", "--variant", "all", **env)["results"]
    if imported["outcome"] == "skipped":
        pytest.skip(imported["detail"])
    assert imported["outcome"] == "passed"
    assert ("emulator" in imported["environment"]) == (platform == "aarch64")


def unlocked(project, cuda, gpus):
    (project / LOCK_FILE).unlink()
    (project / "matrix.yaml").write_text(f"packages: .\ncuda: {cuda}\ngpus: {gpus}\n")
    return project


@pytest.mark.parametrize("cuda", ["12.1", "12.4", "13.2", "13.5"])
def test_old_and_new_toolkits_build_through_the_compile_cache(sample_project, cuda):
    # PTX alone for 9.0 has a step that sccache does not know from CUDA 13.3 on.
    project = unlocked(sample_project(), cuda, gpus := "8.0;90-virtual")
    wheelmill(project, "lock")
    builds = []
    for _ in range(2):
        append(project / "pyproject.toml", "# another wheel, with the same sources\n")
        builds += wheelmill_json(project, "build")["wheels"]
    assert builds[1]["cache_hits"] > 4
    assert builds[1]["cache_misses"] == 0
    wheel = project / builds[1]["path"]
    assert wheelmill_json(project, "verify", wheel, "--gpus", gpus, "--cuda", cuda)["ok"]
    assert {image.toolkit for image in library_of(wheel).images} == {Cuda.parse(cuda)}
    assert wheelmill_json(project, "test")["results"][0]["outcome"] == "passed"
    pinned = Toolbox(load_settings(project), project / LOCK_FILE, Reporter())
    row = BUILD_TOOLKITS[Cuda.parse(cuda)]
    answers = ask_nvcc(pinned.toolchain(row.cuda, Platform.host(), "2.28"))
    assert (answers.arches, answers.ptx) == (row.arches, "{}.{}".format(*row.ptx))


def library_of(wheel):
    (library,) = read_facts(wheel).libraries
    return library


def test_the_compile_cache_changes_no_byte_with_a_toolkit_from_wheels(sample_project):
    libraries = []
    for sccache in ("on", "off"):
        project = unlocked(sample_project(), "13.5", "8.0;9.0+PTX")
        (built,) = wheelmill_json(project, "build", WHEELMILL_SCCACHE=sccache)["wheels"]
        with zipfile.ZipFile(project / built["path"]) as wheel:
            libraries.append(wheel.read(library_of(project / built["path"]).path))
    assert libraries[0] == libraries[1]


def test_a_toolkit_from_wheels_gets_a_stub_of_the_driver(toolbox):
    toolchain = Toolbox(toolbox.settings, None, Reporter()).toolchain(
        Cuda(13, 5), Platform.host(), "2.28"
    )
    driver = ctypes.CDLL(str(toolchain.driver_stub))
    assert driver.cuInit(0) == driver.cuMemAlloc_v2() == driver.cuLaunchKernel_ptsz() == 34


def test_a_toolkit_with_no_row_is_asked_by_lock(sample_project, monkeypatch, cli):
    row = BUILD_TOOLKITS[Cuda(13, 5)]
    monkeypatch.delitem(BUILD_TOOLKITS, row.cuda)
    monkeypatch.chdir(project := unlocked(sample_project(), "13.5", "10.7f"))
    assert "GPU targets are not yet asked of its nvcc" in cli("plan")[1]
    assert cli("lock")[0] == 0
    (answers,) = (entry.nvcc for entry in read_lock(project / LOCK_FILE).values() if entry.nvcc)
    assert (answers.arches, answers.ptx, answers.newest_gcc) == (row.arches, "9.5", 16)
    status, said = cli("build")
    assert status == 0
    assert "the driver that came with it is not known" in said
    status, said = cli("build", "--gpus", "7.0")
    assert status == 2
    assert "its nvcc does not target 7.0" in said


def test_a_version_with_no_compiler_is_named(sample_project):
    refusal = wheelmill(unlocked(sample_project(), "19.0", "9.0"), "lock", expect=2).stderr
    assert "There is no compiler for CUDA 19.0" in refusal


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def redis(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    port, log = free_port(), tmp_path / "redis.log"
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--logfile", log]
    with subprocess.Popen([*command, "--save", ""], cwd=tmp_path) as server:
        assert wait_until(lambda: log.exists() and "Ready" in log.read_text())
        yield f"tcp://127.0.0.1:{port}"
        server.kill()


def test_a_second_machine_is_served_by_redis(sample_project, new_cache, redis, tmp_path):
    first, env = sample_project(), {"WHEELMILL_CACHE_DIR": new_cache()}
    cold = wheelmill_json(first, "build", "--all", SCCACHE_REDIS_ENDPOINT=redis, **env)["wheels"]
    assert any(wheel["cache_misses"] for wheel in cold)
    wheelmill(first, "cache", "prune", "sdists", "wheels", "sccache", "work", "toolchains", **env)
    git(tmp_path, "clone", first, "second")
    second = tmp_path / "second"
    wheels = wheelmill_json(second, "build", "--all", SCCACHE_REDIS_ENDPOINT=redis, **env)["wheels"]
    assert sum(wheel["cache_misses"] or 0 for wheel in wheels) == 0
    steps = sum((wheel["cache_hits"] or 0) + (wheel["cache_misses"] or 0) for wheel in cold)
    assert sum(wheel["cache_hits"] or 0 for wheel in wheels) == steps
    assert hashes(first) == hashes(second)


def test_a_store_that_is_down_is_reported_and_the_build_goes_on(sample_project, scratch_cache):
    project = sample_project()
    replace_in(project / "csrc/check.cpp", "return -1", "return -3")
    env = {"SCCACHE_REDIS_ENDPOINT": f"tcp://127.0.0.1:{free_port()}"}
    env |= {"SCCACHE_REDIS_PASSWORD": "hunter2", "WHEELMILL_CACHE_DIR": scratch_cache}
    result = wheelmill(project, "build", "--variant", "sm90", **env)
    assert "note: The shared compile cache is off" in result.stderr
    assert "hunter2" not in result.stderr + result.stdout
