"""The parts of the Windows build that can run on Linux, with a Linux toolkit standing in."""

import subprocess
import sys
from dataclasses import replace

import pytest

from helpers.projects import SAMPLES
from helpers.verdicts import refused
from wheelmill._build.engines import cibw, windows
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.cuda import Cuda

SECRETS = ("TWINE_PASSWORD", "GH_TOKEN", "AWS_SECRET_ACCESS_KEY", "ANY_OTHER")


@pytest.fixture(scope="module")
def toolchain(toolchain_for):
    return toolchain_for("12.8")


@pytest.fixture(scope="module")
def variant():
    return make_plan(load_matrix(SAMPLES / "tiny/matrix.yaml")).variants[0]


@pytest.mark.parametrize("variable", ["CUDA_PATH", "CUDA_PATH_V12_8"])
def test_toolkit_is_found(toolchain, variable):
    assert windows.find_toolkit(Cuda(12, 8), {variable: str(toolchain.prefix)}) == toolchain.nvcc


def test_toolkit_of_another_version_is_refused(toolchain):
    with refused("no-toolchain", r"CUDA_PATH has CUDA 12\.8.*CUDA_PATH_V13_0"):
        windows.find_toolkit(Cuda(13, 0), {"CUDA_PATH": str(toolchain.prefix)})


def test_another_msvc_does_not_get_the_cached_wheel(
    toolchain, variant, toolbox, tmp_path, monkeypatch
):
    (tmp_path / "cl").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_PATH", str(toolchain.prefix))
    names = set()
    for version in ("14.29.30133", "14.44.35207"):
        monkeypatch.setenv("VCTOOLSVERSION", version)
        names.add(windows.WindowsEngine(variant, toolbox).name)
    assert len(names) == 2


def test_cibuildwheel_accepts_the_options(tmp_path):
    command = [sys.executable, "-m", "cibuildwheel", "--print-build-identifiers"]
    command += ["--only", "cp312-win_amd64", "--config-file"]
    command += [cibw.write_config(tmp_path, windows.OPTIONS), SAMPLES / "tiny"]
    assert subprocess.check_output(command, text=True) == "cp312-win_amd64\n"


def test_host_flags_and_secrets_stay_out_and_msvc_variables_stay_in(
    toolchain, variant, tmp_path, monkeypatch
):
    for name in (
        "CL",
        "NVCC_APPEND_FLAGS",
        "CUDAARCHS",
        "INCLUDE",
        "WINDOWSSDKDIR",
        *SECRETS,
        "MINE",
    ):
        monkeypatch.setenv(name, "host")
    declared = variant.package.declared.model_copy(update={"pass_env": ("MINE",)})
    variant = replace(variant, package=replace(variant.package, declared=declared))
    env = windows.build_env(variant, tmp_path, toolchain.nvcc, None, {})
    assert {name for name, text in env.items() if text == "host"} == {
        "INCLUDE",
        "WINDOWSSDKDIR",
        "MINE",
    }
    assert env["CUDAARCHS"] == "80-real"


def test_launcher_names_the_source_in_its_fatbin(toolchain, variant, tmp_path):
    source, fatbin = tmp_path / "src/gpu code/a.cu", tmp_path / "a.fatbin"
    source.parent.mkdir(parents=True)
    source.write_text("__global__ void kernel() {}")
    env = windows.build_env(variant, tmp_path, toolchain.nvcc, None, {})
    command = [toolchain.nvcc, f"-ccbin={toolchain.cxx}", "-arch=sm_80", "-fatbin", source]
    launcher = env["CMAKE_CUDA_COMPILER_LAUNCHER"].split(";")
    subprocess.run([*launcher, *command, "-o", fatbin], check=True)
    assert b"gpu%20code/a.cu" in fatbin.read_bytes()


def test_the_cpu_wheel_needs_no_toolkit_and_sees_none(
    toolchain, variant, toolbox, tmp_path, monkeypatch
):
    variant = replace(variant, cuda=None, targets=())
    (tmp_path / "cl").touch(mode=0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{toolchain.nvcc.parent}")
    monkeypatch.delenv("CUDA_PATH", raising=False)
    windows.WindowsEngine(variant, toolbox)
    monkeypatch.setenv("CUDA_PATH_V12_8", str(toolchain.prefix))
    env = windows.build_env(variant, tmp_path, None, None, {})
    assert env["PATH"] == str(tmp_path)
    assert [name for name in env if "CUDA" in name] == ["CUDA_VISIBLE_DEVICES"]
