"""Builds with the slim torch, and with a whole one where that falls short."""

import re
import uuid

import pytest

from helpers.building import WITH_TORCH, append, build
from helpers.projects import replace_in, wheelmill_json
from wheelmill._base.files import sha256_file

pytestmark = pytest.mark.integration
AGAIN = "is built again with a whole torch, since it uses"
NVIDIA = "os.path.dirname(torch.__file__) + '/../nvidia'"
BINDINGS = """#include <torch/extension.h>
template <class T> __global__ void fill(T* x) { *x = 1; }
template <class T> void launch(at::Tensor x) { fill<T><<<1, 1>>>(x.data_ptr<T>()); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("fill", &launch<double>, py::arg("x")); }
"""


def before_setup(project, line):
    replace_in(project / "setup.py", "\nsetup(", f"\n{line}\nsetup(")


def test_a_slim_and_a_whole_torch_give_the_same_library(sample_project):
    project = sample_project("legacy")
    before_setup(project, "print('torch is in', torch.__file__)")
    slim = build(project, *WITH_TORCH, "-v")
    first = sha256_file(project / slim.path)
    whole = build(project, *WITH_TORCH, "-v", "--no-adjust", "slim-torch", WHEELMILL_SCCACHE="off")
    assert "-slim-" in slim.said
    assert "-slim-" not in whole.said
    assert AGAIN not in slim.said
    assert sha256_file(project / whole.path) == first


@pytest.mark.parametrize(
    ("line", "used"),
    [
        ("assert torch.backends.cudnn.version() > 9000", "libcudnn.so.9"),
        # The script takes no notice that the question failed.
        (
            "os.system('python -c \"import torch; torch.cuda.nccl.version(); "
            "torch.backends.cudnn.version()\" 2>/dev/null')",
            "lib",
        ),
        ("import triton", "triton"),
        (f"import ctypes; ctypes.CDLL({NVIDIA} + '/cufft/lib/libcufftw.so.11')", "libcufftw"),
        (
            f"extension.extra_link_args += ['-L' + {NVIDIA} + '/cublas/lib', '-l:libcublas.so.12']",
            "libcublas.so.12",
        ),
    ],
    ids=["a call", "an unheeded call", "triton", "a load", "a link"],
)
def test_a_project_that_needs_more_gets_a_whole_torch(sample_project, line, used):
    project = sample_project("legacy")
    before_setup(project, line)
    assert f"{AGAIN} {used}" in build(project, *WITH_TORCH).said


def test_a_stand_in_never_reaches_a_wheel(sample_project):
    project = sample_project("legacy")
    copy = f"shutil.copy({NVIDIA} + '/nvtx/lib/libnvToolsExt.so.1', 'legacy_ops')"
    before_setup(project, f"import shutil; {copy}")
    replace_in(project / "setup.py", "version=", "package_data={'': ['*.so.1']}, version=")
    assert f"{AGAIN} legacy_ops/libnvToolsExt.so.1" in build(project, *WITH_TORCH).said


def test_cmake_finds_it(sample_project):
    project = sample_project()
    call = "#include <ATen/cuda/CUDAContext.h>\nint size() { return at::cuda::warp_size(); }"
    append(project / "csrc/check.cpp", call)
    link = "find_package(Torch REQUIRED)\ntarget_link_libraries(tiny PRIVATE ${TORCH_LIBRARIES})\n"
    append(project / "CMakeLists.txt", link)
    libraries = ("libcublas-dev", "cuda-nvrtc-dev")
    built = build(project, *WITH_TORCH, *(f"--toolchain={name}" for name in libraries))
    assert AGAIN not in built.said
    assert "libtorch_cuda.so" in built.facts.libraries[0].needed


def test_another_python_adds_none_of_torchs_large_libraries(sample_project):
    """Those of torch 2.10 have another hash in each Python's wheel."""
    project = sample_project("legacy")
    before_setup(
        project,
        "import os; library = os.path.dirname(torch.__file__) + '/lib/libtorch_cuda.so'\n"
        "raise SystemExit(f'it lies in {os.path.realpath(library)}')",
    )
    places = set()
    for python in ("3.12", "3.13"):
        said = build(project, "--torch", "2.10.0", "-v", python=python, expect=1).said
        places.add(re.search(r"it lies in (/\S+)", said)[1])
    assert len(places) == 1


def test_a_module_in_a_cu_file_shares_its_kernels_between_pythons(sample_project):
    project = sample_project("legacy")
    (project / "csrc/twice.cu").write_text(BINDINGS)
    # New each time, or an earlier run's object would be the hit.
    (project / "csrc/ops.cpp").write_text(f"int fresh_{uuid.uuid4().hex};\n")
    (project / "legacy_ops/__init__.py").write_text("import torch\nfrom ._C import fill\n")
    first = build(project, *WITH_TORCH)
    second = build(project, *WITH_TORCH, python="3.12")
    plain = build(project, *WITH_TORCH, "--no-adjust", "python-headers")
    assert first.facts.libraries[0].fatbins[0].kernels
    hashes = [list(built.facts.fatbin_hashes.values()) for built in (first, second, plain)]
    assert hashes[0] == hashes[1] == hashes[2]
    assert second.cache_hits >= 3  # cicc, ptxas and ops.cpp
    assert wheelmill_json(project, "test", first.path)["ok"]
