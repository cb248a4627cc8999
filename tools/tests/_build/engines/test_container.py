"""The cibuildwheel engine for real, with podman and an image made here. It has no network."""

import os
import shutil
import signal
import subprocess
import time
import uuid

import pytest

from helpers.image import import_image
from helpers.projects import WHEELMILL, commit_all, replace_in, wheelmill, wheelmill_json
from helpers.waiting import wait_until
from wheelmill._targets.platform import Platform

pytestmark = pytest.mark.integration

BUILD = ("build", "--engine", "cibuildwheel", "--variant", "sm90")
# The limits let podman run where it may not raise them, as inside another container.
PODMAN = "podman; create_args: --network=none --ulimit nofile=4096:4096 --ulimit nproc=4096:4096"


def podman(*arguments):
    command = ["podman", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


@pytest.fixture(scope="module")
def image(toolbox, tmp_path_factory):
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    name = f"localhost/wheelmill-test-{uuid.uuid4().hex}"
    folder = tmp_path_factory.mktemp("image")
    import_image(name, folder / "root", toolbox.python("3.12").parents[1], "3.12")
    shutil.rmtree(folder)
    yield name
    podman("rmi", "--force", name)


@pytest.fixture
def env(image, tmp_path):
    runtime = " --runtime=runc" if shutil.which("runc") else ""
    return {
        "CIBW_CONTAINER_ENGINE": PODMAN + runtime,
        f"CIBW_MANYLINUX_{Platform.host().machine.upper()}_IMAGE": image,
        "SCCACHE_DIR": str(tmp_path / "sccache"),
    }


@pytest.fixture
def containers(image):
    return lambda: podman("ps", "--all", "--quiet", "--filter", f"ancestor={image}")


def project_with(sample_project, cmake):
    project = sample_project()
    replace_in(project / "CMakeLists.txt", "project(", f"{cmake}\nproject(")
    commit_all(project)
    return project


def test_the_cpu_wheel_has_the_same_bytes_in_a_container(sample_project, env):
    project, arguments = sample_project("either"), ("build", "--cuda", "cpu", "--engine")
    wheelmill(project, "lock")
    (inside,) = wheelmill_json(project, *arguments, "cibuildwheel", **env)["wheels"]
    (outside,) = wheelmill_json(project, *arguments, "native")["wheels"]
    assert inside["sha256"] == outside["sha256"]


def test_container_builds_the_same_bytes_as_the_native_engine(sample_project, env, containers):
    project = project_with(
        sample_project,
        'if(DEFINED ENV{CIBUILDWHEEL} AND EXISTS /host)\n message(FATAL_ERROR "leak")\nendif()',
    )
    replace_in(project / "matrix.yaml", "cuda: 12.8\n", "cuda: 12.8\nengine: cibuildwheel\n")
    commit_all(project)
    arguments = ("build", "--variant", "all,sm90,pure")
    inside = {w["wheel"]: w for w in wheelmill_json(project, *arguments, **env)["wheels"]}
    wheelmill(project, "test", "--variant", "sm90")
    outside = wheelmill_json(project, *arguments, "--engine", "native")["wheels"]

    assert {w["wheel"]: w["sha256"] for w in outside} == {n: w["sha256"] for n, w in inside.items()}
    (compiled,) = (wheel for wheel in inside.values() if wheel["cache_misses"])
    assert "+cu128-" in compiled["wheel"]
    # The next container finds the objects of the last.
    (again,) = wheelmill_json(project, "build", "--gpus", "9.0", **env)["wheels"]
    assert again["cache_hits"] > 0
    assert not containers()


def test_failure_shows_the_cause_and_leaves_nothing(sample_project, env, containers):
    cmake = 'file(GLOB pythons /opt/python/*)\nmessage(FATAL_ERROR "saw ${pythons}")'
    project = project_with(sample_project, cmake)
    result = wheelmill(project, *BUILD, expect=1, **env)
    assert "/opt/python/cp312-cp312" in result.stderr
    assert not list(project.glob("dist/*.whl"))
    assert not containers()


def test_image_without_the_python_is_explained(sample_project, env, containers):
    project = sample_project()
    replace_in(project / "matrix.yaml", "[.]", "[{path: ., python: 3.10}]")
    result = wheelmill(project, *BUILD, expect=1, **env)
    assert "cp310-cp310/bin/python' executable doesn't exist" in result.stderr
    assert "name another in CIBW_MANYLINUX_" in result.stderr
    assert not containers()


def test_dead_store_falls_back_aloud_and_keeps_its_password(sample_project, env, toolbox):
    project = project_with(
        sample_project,
        "if(DEFINED ENV{SCCACHE_REDIS_PASSWORD} OR EXISTS /project/sccache.json)\n"
        ' message(FATAL_ERROR "leak")\nendif()',
    )
    # The container has no network, so this is its own loopback, where nothing listens.
    store = {"SCCACHE_REDIS_ENDPOINT": "redis://127.0.0.1:6379", "SCCACHE_REDIS_PASSWORD": "s3same"}
    result = wheelmill(project, *BUILD, **env, **store)
    (wheel,) = project.glob("dist/*.whl")
    compiled = wheel.stem.replace(".sm90", "")  # the wheel that it was sliced from
    log = (toolbox.cache.area("logs") / f"{compiled}.log").read_text()
    assert "The shared compile cache is off" in result.stderr
    assert "s3same" not in log + result.stderr


@pytest.mark.parametrize(("how", "pause"), [("SIGINT", 600), ("SIGKILL", 5)])
def test_interruption_leaves_no_container(sample_project, env, containers, how, pause):
    project = project_with(sample_project, f"execute_process(COMMAND sleep {pause})")

    def is_compiling():
        time.sleep(0.5)
        top = subprocess.run(["podman", "top", *containers()], capture_output=True, check=False)
        return b"sleep" in top.stdout

    def heed_ctrl_c():
        """A shell makes its background jobs ignore it, and pytest may be one."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"cwd": project, "env": os.environ | env, "preexec_fn": heed_ctrl_c}
    with subprocess.Popen([*WHEELMILL, *BUILD], **options) as process:
        try:
            assert wait_until(is_compiling, 180)
        finally:
            process.send_signal(signal.Signals[how])
    if how == "SIGINT":
        assert process.returncode == 130
        assert not containers()
    # Killed outright, wheelmill cannot tidy up, and the container has to end by itself.
    assert wait_until(lambda: not containers())
    assert not list(project.glob("dist/*.whl"))
