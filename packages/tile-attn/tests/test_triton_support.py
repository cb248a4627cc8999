"""Triton is chosen only where it can compile."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata

import pytest
import torch

import tile_attn
from tile_attn import _backends
from tile_attn._triton import support

COMPILE_FOR_A_GPU = """
import sys
import triton
import triton.language as tl

@triton.jit
def square(pointer):
    index = tl.arange(0, 64)
    tile = tl.load(pointer + 64 * index[:, None] + index[None, :])
    tl.store(pointer + index, tl.max(tl.dot(tile, tile), 1))

target = triton.backends.compiler.GPUTarget("cuda", int(sys.argv[1]), 32)
triton.compile(triton.compiler.ASTSource(square, {"pointer": "*fp16"}), target=target)
"""


@pytest.fixture
def triton():
    return pytest.importorskip("triton")


@pytest.fixture
def c_compiler():
    if not (shutil.which("gcc") or shutil.which("clang")):
        pytest.skip("needs a C compiler")


@pytest.mark.parametrize(
    "capability",
    [
        (10, 3),
        (19, 0),
        *(pytest.param(each, marks=pytest.mark.integration) for each in [(9, 0), (11, 0), (12, 1)]),
    ],
    ids=str,
)
def test_a_gpu_is_refused_just_if_triton_cannot_compile_for_it(triton, tmp_path, capability):
    script = tmp_path / "compile.py"
    script.write_text(COMPILE_FOR_A_GPU)
    trial = subprocess.run(
        [sys.executable, script, "{}{}".format(*capability)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
    )
    reason = support.target_failure(capability)
    if trial.returncode == 0:
        assert reason is None
    else:
        assert capability != (9, 0), trial.stderr
        assert "cannot compile for compute capability {}.{}".format(*capability) in reason


def test_python_headers_are_looked_for(c_compiler, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert "Triton needs Python.h" in support.compiler_failure()
    (tmp_path / "Python.h").touch()
    assert support.compiler_failure() is None


def test_a_missing_c_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert "absent, does not run" in support.compiler_failure()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler" in support.compiler_failure()


@pytest.mark.parametrize("fault", ["Python.h", "compute capability 19.0"])
def test_another_back_end_serves_and_says_why(gpu, triton, monkeypatch, tmp_path, fault):
    q = torch.randn(1, 5, 2, 8, device="cuda")
    expected = tile_attn.attention(q, q, q, backend="triton")
    monkeypatch.setattr(support, "_failures", {})
    monkeypatch.setattr(_backends, "_warned", set())
    if fault == "Python.h":
        monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    else:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (19, 0))
    with pytest.warns(UserWarning, match=f"torch back end: .*{fault}"):
        torch.testing.assert_close(tile_attn.attention(q, q, q), expected)


def test_triton_is_an_extra():
    try:
        requirements = metadata.requires("tile-attn")
    except metadata.PackageNotFoundError:
        pytest.skip("tile-attn is not installed")
    (triton,) = (text for text in requirements if text.startswith("triton"))
    assert "extra ==" in triton
