"""Runs each test over the back ends and kernel families that this machine and install have."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

import tile_attn
from tile_attn import _cuda, _library
from tile_attn._triton import backend as _triton

# pytest's importlib mode does not put this folder on the path.
sys.path.insert(0, str(Path(__file__).parent))
from attention_reference import Target

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def _version(distribution):
    return tuple(map(int, importlib.metadata.version(distribution).split(".")[:2]))


def _multiply_alike_everywhere(monkeypatch):
    """Tensor cores give equal rows equal products, wherever they lie in a tile.

    The interpreter calls BLAS, which on some CPUs does not. Rounding once from float64 does.
    """
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, a, b, sums, *_):
        products = (a.data.astype("float64") @ b.data.astype("float64")).astype(sums.data.dtype)
        return TensorHandle(products + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def pytest_configure(config):
    config.addinivalue_line("markers", "integration: slow, or needs more than the test packages")


@pytest.fixture(autouse=True)
def _repeatable():
    torch.set_num_threads(1)  # The tensors are small, and threads only get in each other's way.
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaves_no_fault():
    yield
    tile_attn.synchronize()


@pytest.fixture(autouse=True)
def _shares_the_gpu():
    """Parallel workers would each keep the memory of their largest test."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2 * 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def has_library():
    return any(Path(folder, "_lib").is_dir() for folder in tile_attn.__path__)


@pytest.fixture
def library(has_library):
    if not has_library:
        pytest.skip("this install is pure Python")
    assert _library.LOAD_FAILURE is None


@pytest.fixture
def any_target(request, monkeypatch):
    """Sets up a target by name, or skips the test with the reason."""
    stack = contextlib.ExitStack()

    def set_up(name):
        if name == "cpu":
            return Target("torch", "cpu", gradients=True)
        if name == "triton":
            if importlib.util.find_spec("triton") is None:
                pytest.skip("needs triton")
            on_gpu = torch.cuda.is_available()
            if not on_gpu and _version("triton") < (3, 7) and _version("numpy") >= (2, 4):
                pytest.skip("this Triton's interpreter needs numpy below 2.4")
            monkeypatch.setattr(_triton, "INTERPRETED", not on_gpu)
            if not on_gpu:
                _multiply_alike_everywhere(monkeypatch)
            # The interpreter cannot multiply bfloat16.
            dtype = torch.bfloat16 if on_gpu else torch.float16
            return Target("triton", "cuda" if on_gpu else "cpu", gradients=True, dtype=dtype)
        request.getfixturevalue("gpu")
        if name == "torch-gpu":
            return Target("torch", "cuda", gradients=True)
        request.getfixturevalue("library")
        failure, hopper = _library.support(torch.cuda.current_device())
        assert failure is None
        if name == "mma":
            stack.enter_context(_cuda.portable_kernels())
        elif not hopper:
            pytest.skip("needs a Hopper GPU and a build for it")
        return Target("cuda", "cuda", gradients=True)

    with stack:
        yield set_up


@pytest.fixture(params=["cpu", "mma", "wgmma"])
def target(request, any_target):
    """Each implementation that needs no compiling."""
    return any_target(request.param)


@pytest.fixture(params=["mma", "wgmma"])
def kernel(request, any_target):
    """Each family of CUDA kernels."""
    return any_target(request.param)


@pytest.fixture(params=["cpu", "mma", "wgmma", "triton"])
def trainable(request, any_target):
    """Each implementation of the backward pass."""
    return any_target(request.param)


@pytest.fixture(params=["cpu", "torch-gpu", "triton"])
def general(request, any_target):
    """The back ends that serve every option."""
    return any_target(request.param)


@pytest.fixture(params=["cpu", "mma", "wgmma", "triton"])
def every(request, any_target):
    """`target` and Triton, which compiles anew for most shapes and is slow to interpret."""
    return any_target(request.param)


@pytest.fixture(params=["cpu", "torch-gpu", "mma", "triton"])
def decoder(request, any_target):
    """Each implementation of `decode`. For few rows one kernel serves all GPUs."""
    return dataclasses.replace(any_target(request.param), gradients=False)


@pytest.fixture(params=["cpu", "torch-gpu"])
def plain(request, any_target):
    """The PyTorch back end on each device."""
    return any_target(request.param)
