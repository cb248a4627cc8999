"""Which files count against a GPU where nothing is promised."""

import pytest

from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, parse_targets
from wheelmill._wheel.facts import Facts, Fatbin, Image, Library

GEMM_HALF, GEMM_FLOAT = "_ZN2ns4gemmI6__halfEEvPT_", "_ZN2ns4gemmIfEEvPT_"
CUBLAS = "_ZN6cublas8internal3nopEv"
H100 = Arch(9, 0)


def file(gpus, kernel=None, cuda="12.8"):
    kernels = frozenset([kernel or f"kernel_for_{gpus}"])
    made_by = Cuda.parse(cuda)
    return Fatbin(tuple(Image(code, 1, made_by, kernels=kernels) for code in parse_targets(gpus)))


def profile(**libraries):
    found = (
        Library(f"demo/{name}.so", "elf", "shared", "x86_64", 1, tuple(files))
        for name, files in libraries.items()
    )
    return Profile.of(Facts("demo", "folder", 1, libraries=tuple(found)))


@pytest.mark.parametrize(
    ("files", "level"),
    [
        ([file("8.0;9.0"), file("12.0a")], "native"),
        ([file("8.0;9.0"), file("10.0f;12.0f")], "native"),
        ([file("9.0a"), file("10.0a")], "native"),
        ([file("8.0"), file("9.0a")], "partly"),
        ([file("8.0;9.0"), file("8.0")], "partly"),
        ([file("8.0;9.0"), file("8.0;12.0a")], "partly"),
        ([file("8.0;9.0"), file("12.0")], "native"),
        ([file("9.0;12.0"), file("12.0")], "partly"),
        ([file("9.0", GEMM_HALF), file("7.5", GEMM_FLOAT)], "native"),
        ([file("9.0", GEMM_HALF), file("7.5", "_ZN2ns4normIfEEvPT_")], "partly"),
        ([file("7.5;9.0", GEMM_HALF), file("7.5", GEMM_FLOAT)], "partly"),
        ([file("8.0;9.0"), file("7.0"), file("7.0;9.0", CUBLAS)], "native"),
        ([file("8.0"), file("7.0"), file("7.0;9.0", CUBLAS)], "partly"),
        ([file("8.0"), file("12.0a")], "none"),
    ],
)
def test_a_gap_is_told_from_a_file_for_other_gpus(files, level):
    assert profile(ops=files).support(H100).level == level


def test_a_library_for_an_older_cuda_need_not_serve_a_newer_gpu():
    old, new = [file("8.0", cuda="11.8")], [file("8.0;9.0")]
    assert profile(ops_cuda118=old, ops_cuda128=new).support(H100).level == "native"
    assert profile(ops_cuda118=old, more_cuda128=new).support(H100).level == "partly"


def test_nvidias_library_alone_serves_no_gpu_of_a_wheel_with_kernels():
    assert profile(ops=[file("8.0")], libcublas=[file("9.0")]).support(H100).level == "none"
    assert profile(libcublas=[file("9.0")]).support(H100).level == "native"


@pytest.mark.parametrize(
    ("files", "drivers"),
    [
        ([file("9.0", cuda="13.2"), file("8.0+PTX", cuda="13.2")], (580, 595)),
        ([file("8.0+PTX", cuda="13.2")], (None, 595)),
        ([file("9.0", cuda="12.4"), file("9.0", cuda="13.0")], (None, 580)),
    ],
)
def test_the_driver_for_some_kernels_is_kept_apart_and_stored(files, drivers):
    made = profile(ops=files)
    support = made.support(H100)
    assert (support.driver_for_some, support.driver) == drivers
    assert Profile.from_json(made.to_json(), frozenset()).support(H100) == support
