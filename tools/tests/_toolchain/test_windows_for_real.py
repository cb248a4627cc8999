"""NVIDIA's own Windows toolkit, and conda-forge's Python, under wine and before a real linker."""

import shutil
import subprocess
from textwrap import dedent

import pytest

from helpers.channels import copy_solution
from helpers.indexes import add_wheel
from helpers.projects import SAMPLES, commit_all, git, wheelmill
from wheelmill._base.calls import Reporter
from wheelmill._build.project import open_matrix
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import LINUX_X86_64, WINDOWS, Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import needs
from wheelmill._toolchain.import_library import import_library
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.pins import Pins
from wheelmill._wheel.readers.pe import read_pe
from wine import windows_path

pytestmark = pytest.mark.integration
CUDA = Cuda(13, 0)
MATRIX = f"packages: [{{path: ., python: '3.10'}}]\ncuda: {CUDA}\ngpus: 9.0\nplatforms: windows\n"
OPENED = """
    from pathlib import Path
    from wheelmill._base.calls import Reporter
    from wheelmill._base.process import run
    from wheelmill._build.project import open_matrix

    project = open_matrix(Path("matrix.yaml"), Reporter())
    toolbox, (variant,) = project.toolbox, project.plan().variants
"""


@pytest.fixture(scope="module")
def channel(tmp_path_factory, toolbox):
    """A copy, since rattler under wine fails on a certificate whose revocation it cannot check."""
    folder, source = tmp_path_factory.mktemp("channel"), toolbox.settings.channel
    linux = needs.compilers(CUDA, LINUX_X86_64, LINUX_X86_64, "2.28")
    for need in (linux, *(needs.python(v, LINUX_X86_64) for v in ("3.10", "3.12"))):
        copy_solution(folder, source, need.platform, need.specs)
    copy_solution(folder, source, "win-64", needs.python("3.10", WINDOWS).specs, with_files=True)
    return folder


@pytest.fixture
def on_windows(wine, channel, tmp_path):
    def run(folder, *words, cache="cache"):
        env = {
            "WHEELMILL_CHANNEL": f"file:///Z:{channel}",
            "WHEELMILL_CACHE_DIR": windows_path(tmp_path / cache),
        }
        done = wine.run("python", *words, cwd=folder, env=env)
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


def project_in(folder, matrix=None):
    shutil.copytree(SAMPLES / "plain", folder)
    if matrix:
        (folder / "matrix.yaml").write_text(matrix)
    git(folder, "init")
    commit_all(folder)
    return folder


def test_windows_writes_the_lock_that_linux_does(on_windows, channel, tmp_path):
    ours, theirs = project_in(tmp_path / "linux", MATRIX), project_in(tmp_path / "windows")
    origin = ("--wheelmill", "git+https://example.invalid/wheelmill@v1")
    on_windows(theirs, "-m", "wheelmill", "init", "--cuda", str(CUDA), *origin)
    assert f"cuda-{CUDA}-x86_64 on linux-64" in (theirs / LOCK_FILE).read_text()
    (theirs / "matrix.yaml").write_text(MATRIX)
    on_windows(theirs, "-m", "wheelmill", "lock")
    wheelmill(ours, "lock", WHEELMILL_CHANNEL=channel.as_uri())
    assert (theirs / LOCK_FILE).read_bytes() == (ours / LOCK_FILE).read_bytes()
    assert "nvidia-cuda-nvcc" in (ours / LOCK_FILE).read_text()


def test_the_toolchain_installs_and_runs_and_a_new_nvcc_is_asked(on_windows, tmp_path):
    script = """
    from wheelmill._targets.toolkits import BUILD_TOOLKITS

    del BUILD_TOOLKITS[variant.cuda]
    tools = toolbox.windows_tools(variant)
    print("arches:", *sorted(tools.arches))
    (folder,) = tools.programs
    for program in (tools.toolkit / "bin/nvcc", folder / "cmake", folder / "ninja"):
        print(program.name, "says", run([f"{program}.exe", "--version"], what="Asking"))
    """
    said = on_windows(project_in(tmp_path / "a", MATRIX), "-c", dedent(OPENED + script))
    assert f"arches: {' '.join(map(str, sorted(BUILD_TOOLKITS[CUDA].arches)))}\n" in said
    for text in (f"release {CUDA},", "cmake says cmake version", "ninja says 1."):
        assert text in said


def test_a_build_sees_torch_behind_its_locked_setuptools_from_any_cache(on_windows, tmp_path):
    cache = "Zo\u00eb \u5c71"
    add_wheel(tmp_path, "torch", "1", {"torch.py": "", "setuptools/__init__.py": "1 / 0"})
    shutil.unpack_archive(next(tmp_path.glob("torch/*.whl")), tmp_path / cache / "layer", "zip")
    script = """
    from wheelmill._toolchain import envs, needs

    need = needs.build_requirements(variant.package)
    venv = envs.locked_venv(toolbox, need, "3.10", toolbox.cache.root / "layer")
    code = "import torch, setuptools, ssl, sqlite3, ctypes, sys; print(sys.version_info[:2])"
    print(run([venv.python, "-c", code], what="Importing"))
    """
    folder = project_in(tmp_path / "a", MATRIX)
    assert "(3, 10)" in on_windows(folder, "-c", dedent(OPENED + script), cache=cache)


@pytest.fixture(scope="module")
def llvm(toolbox):
    need = needs.Need("conda", "llvm", Platform.host().conda_subdir, ("llvm-tools=22", "lld=22"))
    pins = Pins(None, toolbox.cache, toolbox.settings.channel)
    return pins.prefixes.install(need, pins.of(need)) / "bin"


@pytest.mark.parametrize("dll", ["nppc64_13.dll", "cublas64_13.dll", "cusparse64_12.dll"])
def test_an_import_library_is_the_one_that_llvm_writes(llvm, tmp_path, dll):
    names = ["Zed", "alpha", "beta_v2"]
    (tmp_path / "a.def").write_text("\n".join([f"LIBRARY {dll}", "EXPORTS", *names]))
    command = [llvm / "llvm-dlltool", "-m", "i386:x86-64", "-d", "a.def", "-l", "a.lib"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert import_library(dll, reversed(names)) == (tmp_path / "a.lib").read_bytes()


def test_a_library_that_the_wheels_have_as_a_dll_alone_can_be_linked(llvm, tmp_path):
    matrix = MATRIX.replace("path: .,", "path: ., toolchain: [libnvjpeg-dev],")
    project = open_matrix(project_in(tmp_path / "a", matrix) / "matrix.yaml", Reporter())
    toolkit = project.toolbox.windows_tools(project.plan().variants[0]).toolkit
    options = ("/dll", "/noentry", "/machine:x64", "/include:nvjpegCreateSimple", "/out:a.dll")
    command = [llvm / "lld-link", *options, toolkit / "lib/x64/nvjpeg.lib"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with (tmp_path / "a.dll").open("rb") as file:
        assert read_pe("a.dll", file).import_sources == {"nvjpegCreateSimple": "nvjpeg64_13.dll"}
    assert (toolkit / "bin/x64/nvjpeg64_13.dll").is_file()
