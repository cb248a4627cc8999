"""Every toolkit, the other CPU type, and a compile cache that machines share."""

import shutil
import socket
import subprocess
from dataclasses import replace

import pytest

from helpers.projects import git, replace_in, wheelmill, wheelmill_json
from helpers.waiting import wait_until
from wheelmill._base.files import sha256_file
from wheelmill._cli import main
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.toolkits import BUILD_TOOLKITS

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


def test_a_toolkit_that_sccache_breaks_builds_without_it(
    sample_project, new_cache, monkeypatch, capsys
):
    broken = replace(BUILD_TOOLKITS[Cuda(12, 8)], suits_sccache=False)
    monkeypatch.setitem(BUILD_TOOLKITS, broken.cuda, broken)
    monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(cache := new_cache()))
    monkeypatch.chdir(sample_project())
    assert main(["build", "--variant", "sm90"]) == 0
    assert "note: sccache is off: it is reported to break" in capsys.readouterr().err
    assert not (cache / "sccache").exists()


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
    wheelmill(first, "build", "--all", SCCACHE_REDIS_ENDPOINT=redis, **env)
    wheelmill(first, "cache", "prune", "sdists", "wheels", "sccache", "work", "toolchains", **env)
    git(tmp_path, "clone", first, "second")
    second = tmp_path / "second"
    wheels = wheelmill_json(second, "build", "--all", SCCACHE_REDIS_ENDPOINT=redis, **env)["wheels"]
    assert sum(wheel["cache_misses"] or 0 for wheel in wheels) == 0
    assert sum(wheel["cache_hits"] or 0 for wheel in wheels) > 10
    assert hashes(first) == hashes(second)


def test_a_store_that_is_down_is_reported_and_the_build_goes_on(sample_project, scratch_cache):
    project = sample_project()
    replace_in(project / "csrc/check.cpp", "return -1", "return -3")
    env = {"SCCACHE_REDIS_ENDPOINT": f"tcp://127.0.0.1:{free_port()}"}
    env |= {"SCCACHE_REDIS_PASSWORD": "hunter2", "WHEELMILL_CACHE_DIR": scratch_cache}
    result = wheelmill(project, "build", "--variant", "sm90", **env)
    assert "note: The shared compile cache is off" in result.stderr
    assert "hunter2" not in result.stderr + result.stdout
