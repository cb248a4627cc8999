"""Wheels for the CPU alone, and wheels that other tools made for other machines."""

import pytest

from helpers.verdicts import assert_sound, findings, only
from helpers.wheelcraft import LIBRARY
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import Label
from wheelmill._wheel.record import BuildRecord

CPU, CODE = "1.0+cpu", "cuda-label/cpu"
MACH_O = b"\xcf\xfa\xed\xfe" + bytes(60)


def errors(path):
    return {finding.code for finding in findings(path) if finding.severity == "error"}


def outcomes(cli, path):
    return cli("verify", path, "--json")[1]["wheels"][0]["checks"]


def test_a_plain_library_passes_and_owes_no_kernels(wheel, compiler, cli):
    path = wheel(compiler.library(), version=CPU, requires=["nvidia-cublas-cu12; extra == 'gpu'"])
    assert_sound(path)
    checks = outcomes(cli, path)
    assert (checks["cuda-label"], checks["gpu-coverage"]) == ("passed", "skipped")


@pytest.mark.parametrize(
    "naming",
    [
        {"version": CPU},
        {"version": "1.0+pt28cpu"},
        {"record": BuildRecord(Label("cpu"), None, ())},
    ],
)
def test_device_code_is_refused_however_the_wheel_is_labelled(wheel, compiler, naming):
    library = compiler.library(compiler.cuda("scale", "9.0"))
    assert CODE in errors(wheel(library, **naming))
    assert CODE not in errors(wheel(library))


@pytest.mark.parametrize(
    "name", ["libcudart.so.12", "libcuda.so.1", "libtorch_cuda.so", "libc10_cuda.so"]
)
def test_cuda_is_neither_linked_nor_bundled(wheel, compiler, name):
    assert CODE in errors(wheel(compiler.library(needs=[name]), version=CPU))
    copy = compiler.library(flags=(f"-Wl,-soname,{name}",))
    assert CODE in errors(wheel({f"demo.libs/{name}": copy}, version=CPU))


@pytest.mark.parametrize(
    ("symbol", "is_refused"),
    [
        ("cudaMalloc", True),
        ("_ZN3c104cuda12device_countEv", True),
        ("aoti_torch_get_current_cuda_stream", True),
        ("_ZN5torch4cuda12is_availableEv", False),
        ("aoti_torch_device_type_cuda", False),
    ],
)
def test_what_only_a_cuda_torch_defines_is_refused(wheel, compiler, symbol, is_refused):
    library = compiler.calling(symbol, needs=["libtorch.so"])
    path = wheel(library, version=CPU, requires=["torch==2.10.0"])
    assert (CODE in errors(path)) == is_refused


@pytest.mark.parametrize(
    "required", ["nvidia-cublas", "cuda-toolkit[cudart]", "cupy-cuda12x", "torch==2.10.0+cu128"]
)
def test_no_dependency_brings_cuda(wheel, required):
    only("error", CODE, wheel(version=CPU, requires=[required]))
    assert_sound(wheel(version=CPU, requires=["torch>=2.10", "nvidia-ml-py", "cudatext"]))


def test_a_cuda_wheel_that_is_renamed_is_caught(wheel):
    record = BuildRecord(Label("cu128"), Cuda(12, 8), ())
    only("error", "cuda-label/name", wheel(version=CPU, record=record))


@pytest.mark.parametrize("version", ["1.0", CPU])
def test_a_mac_wheel_passes_no_check_that_could_not_read_it(wheel, cli, version):
    files = {"demo/libdemo.dylib": MACH_O}
    path = wheel(files, version=version, tag="py3-none-macosx_14_0_arm64")
    assert_sound(path)
    passed = {check for check, outcome in outcomes(cli, path).items() if outcome == "passed"}
    assert passed == {"metadata", "record", "python-source", "size", "hygiene", "variant"}
    assert "not known" in cli("doctor", path, "--platform", "macos-arm64", "--python", "3.12")[1]


@pytest.mark.parametrize("with_torch", [False, True])
def test_a_rocm_wheel_takes_rocm_from_the_machine(wheel, compiler, cli, with_torch):
    needs = ["libamdhip64.so.7", *(["libc10_hip.so", "libtorch_hip.so"] if with_torch else [])]
    code = 'extern "C" void hipLaunchKernel(); void launch() { hipLaunchKernel(); }'
    library = compiler.library(code=code, needs=needs, rpath="/opt/rocm/lib")
    start = "import torch\n" * with_torch + "import ctypes\nctypes.CDLL('libdemo.so')\n"
    files = {LIBRARY: library, "demo/__init__.py": start}
    path = wheel(files, version="1.0+rocm7.0", requires=["torch"] * with_torch)
    assert not errors(path)
    assert outcomes(cli, path)["gpu-coverage"] == "skipped"
