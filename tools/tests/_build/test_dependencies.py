"""Libraries that a wheel takes from its dependencies, and does not bundle."""

from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from helpers.building import LINK, NVCC, WITH_TORCH, build, requirements, scripted_project
from helpers.projects import wheelmill_json
from wheelmill._build.finish.dependencies import new_requirements, outside_libraries
from wheelmill._project.pyproject import Declarations
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import LINUX_X86_64

CUBLAS, CUDART = "libcublas.so.12", "libcudart.so.12"
SINCE_12_8 = "cudaLibraryLoadData"


@pytest.fixture
def decide(tmp_path):
    def run(needed, imports=(), required=(), cuda="12.8", torch=None, brought=None):
        """What is bundled, and the new requirements. `brought` lies beside a pinned torch."""
        library = SimpleNamespace(name="libown.so", needed=needed, imports=set(imports))
        wanted = SimpleNamespace(required=list(map(Requirement, required)))
        package = SimpleNamespace(requirements=wanted, declared=Declarations())
        facts = SimpleNamespace(libraries=[library], distribution=package)
        variant = SimpleNamespace(package=package, cuda=Cuda.parse(cuda), torch=torch)
        variant.platform = LINUX_X86_64
        for name, text in (brought or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        outside = outside_libraries(facts, variant, brought and tmp_path, tmp_path / "build")
        return [name for name in needed if name not in outside], new_requirements(facts, outside)

    return run


def test_the_range_starts_where_the_symbols_do_and_ends_with_the_major(decide):
    assert decide([CUDART]) == ([], ["nvidia-cuda-runtime-cu12>=12.0.107,<13"])
    assert decide([CUDART], [SINCE_12_8]) == ([], ["nvidia-cuda-runtime-cu12>=12.8.57,<13"])
    assert decide(["libcublas.so.13", "libcublasLt.so.13", "libz.so.1"], cuda="13.0") == (
        ["libz.so.1"],
        ["nvidia-cublas>=13.0.0.19,<14"],
    )


@pytest.mark.parametrize("declared", ["nvidia-cublas-cu12", "cuda-toolkit[cublas]==12.8.*"])
def test_a_declared_dependency_is_enough(decide, declared):
    assert decide([CUBLAS], required=[declared]) == ([], [])


def test_a_torch_that_is_not_pinned_brings_nothing_for_certain(decide):
    bundled, (added,) = decide([CUBLAS, "libnccl.so.2"], required=["torch"], torch="2.10.0")
    assert bundled == ["libnccl.so.2"]
    assert Requirement(added).specifier.contains("12.8.4.1")  # which that torch pins


def test_what_would_shut_out_the_builds_torch_is_bundled(decide):
    assert decide([CUDART], [SINCE_12_8], ["torch"], torch="2.6.0") == ([CUDART], [])
    info = "Name: nvidia-cuda-runtime-cu12\nVersion: 12.6.77\n"
    brought = {f"nvidia/cuda_runtime/lib/{CUDART}": "", "runtime-12.dist-info/METADATA": info}
    assert decide([CUDART], [SINCE_12_8], brought=brought) == ([CUDART], [])
    assert decide([CUDART], ["cudaMalloc"], brought=brought) == ([], [])


@pytest.mark.toolchain
@pytest.mark.integration
@pytest.mark.parametrize("flags", [(), (*WITH_TORCH, "--set=dependencies=torch")])
def test_a_wheel_loads_the_runtime_from_nvidias_wheel(tmp_path, flags):
    script = f"""
        {NVCC} -c kernel.cu
        {LINK.replace("-lcudart_static", "-lcudart")}
        echo 'import ctypes; ctypes.CDLL(__path__[0] + "/libapi.so")' > $OUT/__init__.py
    """
    built = build(scripted_project(tmp_path, script), *flags)
    assert [library.name for library in built.facts.libraries] == ["libapi.so"]
    assert any(text.startswith("nvidia-cuda-runtime-cu12") for text in requirements(built.facts))
    assert "nvidia-cuda-runtime-cu12" in built.facts.record.adjustments["nvidia-libraries"]
    assert wheelmill_json(tmp_path, "test")["ok"]


@pytest.mark.toolchain
@pytest.mark.integration
def test_a_library_of_a_dependency_is_left_to_it(tmp_path):
    script = f"""
        {NVCC} -c kernel.cu
        FOLDER=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/tvm_ffi/lib
        {LINK} -Wl,--no-as-needed -L$FOLDER -ltvm_ffi
        echo 'import ctypes; ctypes.CDLL(__path__[0] + "/libapi.so")' > $OUT/__init__.py
    """
    flags = ("--build-requires=apache-tvm-ffi", "--set=dependencies=apache-tvm-ffi")
    (library,) = build(scripted_project(tmp_path, script), *flags).facts.libraries
    assert library.rpaths == ("$ORIGIN/../tvm_ffi/lib",)
    assert wheelmill_json(tmp_path, "test")["ok"]


@pytest.mark.toolchain
@pytest.mark.integration
def test_a_bundled_nvrtc_has_its_builtins(tmp_path):
    script = f"""
        {NVCC} -c kernel.cu
        {LINK} -Wl,--no-as-needed -lnvrtc
        echo 'import ctypes; api = ctypes.CDLL(__path__[0] + "/libapi.so")
program = ctypes.c_void_p()
api.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void k() {{}}", b"k.cu", 0, None, None)
assert not api.nvrtcCompileProgram(program, 0, None)' > $OUT/__init__.py
    """
    flags = ("--toolchain=cuda-nvrtc-dev", "--no-adjust=nvidia-libraries")
    assert "bundles libnvrtc-builtins" in build(scripted_project(tmp_path, script), *flags).said
    assert wheelmill_json(tmp_path, "test")["ok"]
