import atexit
import contextlib
import gc
import os
import shutil
import sys
import uuid

import pytest

from helpers.building import append
from helpers.compiling import compiler, compiler_for
from helpers.launching import bench
from helpers.projects import REPOSITORY, SAMPLES, commit_all, git
from helpers.releases import wheels
from helpers.servers import serve
from helpers.wheelcraft import cli, wheel
from wheelmill._base.calls import Reporter
from wheelmill._base.environment import inherited_env
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import Platform, parse_platform
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.needs import Need
from wheelmill._toolchain.pins import Pins
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.uv import run_uv

__all__ = ["bench", "cli", "compiler", "compiler_for", "serve", "wheel", "wheels"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "toolbox" in item.fixturenames:
            item.add_marker("toolchain")
        if "wine" in item.fixturenames:
            item.add_marker("wine")
            item.add_marker("integration")


def pytest_runtest_setup(item):
    here = {"linux": sys.platform == "linux", "posix": os.name == "posix"}
    for system, is_here in here.items():
        if (mark := item.get_closest_marker(system)) and not is_here:
            pytest.skip(f"needs {system}: {mark.args[0]}")


def pytest_unconfigure():
    # The command line registers this, and Triton would then report its objects as leaked.
    atexit.unregister(gc.freeze)


@pytest.fixture(scope="session", autouse=True)
def _no_index_of_pytorch(tmp_path_factory):
    """No test may reach PyTorch's own index, so an empty folder takes its place."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHEELMILL_TORCH_INDEX", tmp_path_factory.mktemp("no-torch").as_uri())
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_settings_of_the_outer_nox():
    """The nox that runs these tests would tell any that they start to ignore a noxfile's header."""
    with pytest.MonkeyPatch.context() as patch:
        for name in inherited_env(only="NOX_.*"):
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def _nothing_to_install(request, tmp_path_factory, monkeypatch):
    """A quick test that reaches for a toolchain fails, even where the user's cache holds one."""
    if not any(map(request.node.get_closest_marker, ("toolchain", "integration"))):
        empty = tmp_path_factory.getbasetemp() / "quick-cache"
        monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(empty))
        monkeypatch.setenv("WHEELMILL_CHANNEL", (empty / "no-channel").as_uri())
        monkeypatch.setenv("UV_OFFLINE", "1")


@pytest.fixture(scope="session")
def symlinks(tmp_path_factory):
    """On Windows they take a privilege, and wine reports success and makes none."""
    link = tmp_path_factory.mktemp("links") / "link"
    with contextlib.suppress(OSError):
        link.symlink_to(link.parent)
    if not link.is_symlink():
        pytest.skip("this system or user cannot make symlinks")


@pytest.fixture(scope="session")
def toolbox():
    """Installs what the repository's lock pins into the user's cache."""
    if not Platform.host().is_linux:
        pytest.skip("toolchains install on Linux only")
    return Toolbox(load_settings(REPOSITORY), REPOSITORY / LOCK_FILE, Reporter())


@pytest.fixture(scope="session")
def toolchain_for(toolbox):
    def install(cuda, machine=None):
        target = parse_platform(machine) if machine else Platform.host()
        return toolbox.toolchain(Cuda.parse(cuda), target, "2.28")

    return install


@pytest.fixture(scope="session")
def sample_project(tmp_path_factory):
    """Copy a project from samples/ into a new git repository, with the repository's lock."""
    # Or the user's cache would serve an earlier run's wheels, and nothing would be compiled.
    run_mark = f"# Test run {uuid.uuid4()}\n"

    def create(name="tiny", folder=None):
        folder = folder or tmp_path_factory.mktemp(name)
        shutil.copytree(SAMPLES / name, folder, dirs_exist_ok=True)
        shutil.copy(REPOSITORY / LOCK_FILE, folder)
        for build_file in (*folder.glob("pyproject.toml"), *folder.glob("setup.py")):
            append(build_file, run_mark)
        (folder / ".gitignore").write_text("/dist/\n/site/\n.env\n")
        git(folder, "init")
        commit_all(folder)
        return folder

    return create


@pytest.fixture(scope="session")
def new_cache(tmp_path_factory, toolbox):
    """Make an empty cache that shares only conda's downloads with the user's."""
    made = []

    def create():
        folder = tmp_path_factory.mktemp("cache")
        downloads = toolbox.cache.area("downloads")
        downloads.mkdir(parents=True, exist_ok=True)
        (folder / "downloads").symlink_to(downloads)
        made.append(folder)
        return folder

    yield create
    for folder in made:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def scratch_cache(new_cache):
    return new_cache()


@pytest.fixture(scope="session")
def act(toolbox):
    """The program that runs GitHub's workflows."""
    if not shutil.which("jq"):
        pytest.skip("jq is not installed")
    need = Need("conda", "act", Platform.host().conda_subdir, ("act=0.2.87",))
    pins = Pins(None, toolbox.cache, toolbox.settings.channel)
    return pins.prefixes.install(need, pins.of(need)) / "bin/act"


@pytest.fixture(scope="session")
def wine():
    if Platform.host() != parse_platform("linux-x86_64") or not shutil.which("apt-get"):
        pytest.skip("wine is set up from Debian's packages for x86-64")
    from wine import set_up

    return set_up()


@pytest.fixture(scope="session")
def our_wheel(tmp_path_factory):
    """wheelmill's own, made from its sdist."""
    folder = tmp_path_factory.mktemp("ours")
    run_uv("build", "--out-dir", folder, REPOSITORY, what="Building wheelmill")
    return next(folder.glob("*.whl"))
