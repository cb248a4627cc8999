"""Whatever ends a build, nothing half-written or running is left, and the next run recovers."""

import os
import shutil
import signal
import subprocess
import uuid

import psutil
import pytest

from helpers.projects import WHEELMILL, wheelmill, wheelmill_json
from helpers.waiting import wait_until

pytestmark = pytest.mark.integration
BUILD = ("build", "--variant", "all")


@pytest.fixture
def project(sample_project, scratch_cache):
    """Its kernel is new, so that it has to be compiled."""
    folder = sample_project()
    with (folder / "csrc/scale.cu").open("a") as source:
        source.write(f"__global__ void k{uuid.uuid4().hex}(int* out) {{ *out = 1; }}\n")
    (folder / ".env").write_text(f"WHEELMILL_CACHE_DIR={scratch_cache}\n")
    return folder


def start(project):
    return subprocess.Popen(
        [*WHEELMILL, *BUILD],
        cwd=project,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job inherits an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def processes_of(cache):
    return [
        process
        for process in psutil.process_iter(["cmdline", "name"])
        if str(cache) in " ".join(process.info["cmdline"] or ())
    ]


def the_compiler(cache):
    def find():
        running = (p for p in processes_of(cache) if p.info["name"] == "cicc")
        return next((p for p in running if "scale" in " ".join(p.info["cmdline"])), None)

    compiler = wait_until(find, seconds=300)  # the first also installs the toolchain
    compiler.suspend()
    return compiler


def assert_clean_and_recovers(project, cache):
    assert wait_until(lambda: not processes_of(cache), seconds=5)
    assert list((project / "dist").iterdir()) == []
    wheelmill(project, *BUILD)
    wheelmill(project, "verify", *project.glob("dist/*.whl"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_during_the_compile(project, scratch_cache, name):
    with start(project) as build:
        the_compiler(scratch_cache)
        build.send_signal(signal.Signals[name])
        assert "Traceback" not in build.stderr.read()
    assert build.returncode == (-signal.SIGKILL if name == "SIGKILL" else 130)
    assert_clean_and_recovers(project, scratch_cache)


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_during_the_toolchains_install(project, new_cache, name):
    cache = new_cache()
    (project / ".env").write_text(f"WHEELMILL_CACHE_DIR={cache}\n")
    with start(project) as build:
        assert wait_until(lambda: any(cache.glob("toolchains/cuda-*/*")))
        build.send_signal(signal.Signals[name])
        assert "Traceback" not in build.stderr.read()
    assert not any(cache.glob("toolchains/cuda-*/.wheelmill-complete"))
    assert_clean_and_recovers(project, cache)


def test_a_killed_compiler(project, scratch_cache, monkeypatch):
    monkeypatch.setenv("WHEELMILL_SCCACHE", "off")  # or else the compile is tried again without it
    with start(project) as build:
        the_compiler(scratch_cache).kill()
        assert "hint: A compiler was killed" in build.stderr.read()
    assert build.returncode == 1
    assert_clean_and_recovers(project, scratch_cache)


def test_two_builds_at_once(project, scratch_cache):
    with start(project) as first, start(project) as second:
        said = first.stderr.read() + second.stderr.read()
    assert (first.returncode, second.returncode) == (0, 0)
    assert said.count("done   Compile") == 1
    assert len(list(project.glob("dist/*.whl"))) == 1


@pytest.mark.parametrize("full", ["dist", "work", "toolchains"])
def test_a_full_disk(project, new_cache, full):
    cache = new_cache()
    (project / ".env").write_text(f"WHEELMILL_CACHE_DIR={cache}\n")
    folder = project / full if full == "dist" else cache / full
    folder.mkdir()
    size = "100k" if full == "dist" else "1m"
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("a small disk cannot be mounted without root")
    try:
        result = wheelmill(project, *BUILD, expect=1)
        assert "space" in result.stderr
        assert "Traceback" not in result.stderr.partition("failed (exit status")[0]
        assert [path for path in (project / "dist").rglob("*") if path.is_file()] == []
    finally:
        subprocess.run(["umount", folder], check=True)
    shutil.rmtree(project / "dist")
    (project / "dist").mkdir()
    assert_clean_and_recovers(project, cache)


def test_warm_caches_need_no_network(project):
    offline = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"], check=False).returncode:
        pytest.skip("a network namespace cannot be made here")
    wheelmill(project, "build", "--variant", "all")
    wheelmill(project, "test")
    (project / "csrc/check.cpp").write_text((project / "csrc/check.cpp").read_text() + "int x;\n")
    for command in (BUILD, ("test",)):
        subprocess.run([*offline, *WHEELMILL, *command], cwd=project, check=True)
    assert wheelmill_json(project, *BUILD)["wheels"][0]["status"] == "up to date"
