"""driver-floor and cuda-label."""

import pytest

from helpers.verdicts import assert_sound, findings, only
from helpers.wheelcraft import LIBRARY
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._wheel.record import GpuException

ZSTD = ("-Xfatbin=-compress-all", "--compress-mode=size")


@pytest.fixture
def ampere(compiler):
    return compiler.library(compiler.cuda("scale", "8.0"), needs=["libcudart.so.12"])


def test_ptx_is_newer_than_the_driver(wheel, compiler):
    native = wheel(compiler.library(compiler.cuda("scale", "8.0+PTX;9.0a")))
    assert_sound(native, "8.0+PTX;9.0", driver=535)
    by_ptx = wheel(compiler.library(compiler.cuda("scale", "80-virtual")))
    assert_sound(by_ptx, "80-virtual", driver=570)
    message = only("error", "driver-floor/raised", by_ptx, "80-virtual", driver=535)
    assert "needs driver 570 on 8.0 (A100), where driver 535 is promised" in message
    assert "525 would otherwise do" in only("warning", "driver-floor/raised", by_ptx)


def test_compression_raises_the_floor(wheel, compiler):
    lz4 = compiler.cuda("scale", "8.0+PTX;9.0a", "-Xfatbin=-compress-all")
    assert_sound(wheel(compiler.library(lz4)), driver=525)
    path = wheel(compiler.library(compiler.cuda("scale", "8.0+PTX;9.0a", *ZSTD)))
    assert "needs driver 550" in only("warning", "driver-floor/raised", path)
    assert "--compress-mode" in only("error", "driver-floor/raised", path, driver=535)


def test_the_toolkit_is_newer_than_the_driver(wheel, ampere):
    assert "needs driver 525" in only("error", "driver-floor/raised", wheel(ampere), driver=470)


def test_the_label_disagrees_with_the_linked_runtime(wheel, compiler, ampere):
    assert_sound(wheel(ampere, version="1.0+cu128", requires=["torch"]))
    wrong = compiler.library(compiler.cuda("scale", "8.0"), needs=["libcudart.so.13"])
    found = findings(wheel(wrong, version="1.0+cu128", requires=["torch"]))
    assert [f.severity for f in found if f.check == "cuda-label"] == ["error"]
    assert any("links libcudart.so.13" in finding.message for finding in found)


@pytest.mark.parametrize("label", ["cu126", "cu129", "cu130"])
def test_the_label_disagrees_with_the_toolkit(wheel, compiler, label):
    library = compiler.library(compiler.cuda("scale", "8.0"))
    assert_sound(wheel(library, version="1.0+cu12"))
    assert "made by 12.8" in only(
        "error", "cuda-label/toolkit", wheel(library, version=f"1.0+{label}")
    )


def test_the_label_disagrees_with_the_promise(wheel, compiler):
    path = wheel(compiler.library(compiler.cuda("scale", "8.0")), version="1.0+cu126")
    assert "says CUDA 12.6" in only("error", "cuda-label/name", path, cuda=Cuda(12, 8))


def test_libraries_for_several_versions_stand_side_by_side(wheel, compiler):
    library = compiler.library(compiler.cuda("scale", "8.0"))
    assert_sound(wheel({"demo/libdemo_cuda128.so": library}, version="1.0+cu130"))
    only("error", "cuda-label/toolkit", wheel({"demo/libdemo_cuda126.so": library}))
    declared = GpuException(
        parse_targets("8.0"), "for old drivers", library=LIBRARY, cuda=Cuda(12, 8)
    )
    path = wheel(library, version="1.0+cu130")
    assert 'cuda = "12.8"' in only("error", "cuda-label/toolkit", path)
    assert_sound(path, gpu_exceptions=(declared,))
