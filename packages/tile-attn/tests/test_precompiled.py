"""The Triton kernels that a CUDA wheel holds as machine code."""

import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from attention_reference import Target, assert_near, leaves, reference

import tile_attn
from tile_attn._triton import shipped as _shipped
from tile_attn._triton import support

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, tile_attn
q = torch.randn(1, 99, 2, 64, device="cuda", dtype=torch.half, requires_grad=True)
mask = torch.randn(99, 99, device="cuda", dtype=torch.half)
tile_attn.attention(q, q, q, mask=mask).sum().backward()
print(tile_attn.explain(q, q, q, mask=mask).backend, bool(q.grad.isfinite().all()))
print(tile_attn.explain(q, q, q, mask=mask, softcap=3.0).refusals["triton"])
"""


@pytest.fixture
def kernels_folder():
    found = importlib.util.find_spec("tile_attn._precompiled_kernels")
    if found is None:
        pytest.skip("this install holds no precompiled Triton kernels")
    return Path(found.origin).parent


@pytest.fixture
def shipped(gpu, kernels_folder, monkeypatch):
    monkeypatch.setenv("PRECOMPILED_TRITON", "only")
    return Target("triton", "cuda", gradients=True)


def test_every_gpu_of_the_wheel_has_code_for_the_promised_calls(kernels_folder):
    targets = [
        folder.name.removeprefix("sm_").rstrip("af") for folder in kernels_folder.glob("sm_*")
    ]
    assert targets
    for target in targets:
        script = Path(__file__).with_name("shipped_calls.py")
        subprocess.run([sys.executable, script, target[:-1], target[-1]], check=True)


@pytest.mark.parametrize("dtype", _shipped.DTYPES, ids=str)
@pytest.mark.parametrize("dim", _shipped.DIMS)
@pytest.mark.parametrize("boolean", [True, False], ids=["boolean", "additive"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (16, 32), (301, 555), (640, 130)])
def test_any_length(shipped, dtype, dim, boolean, queries, keys):
    mask = shipped.randn(2, 1, queries, keys, dtype=dtype)
    mask = mask > -0.5 if boolean else mask.masked_fill(mask < -1, -math.inf)
    shipped.check(*shipped.inputs(queries, keys, dim=dim, dtype=dtype), mask=mask)


@pytest.mark.parametrize("shape", [(90,), (4, 70, 90), (2, 1, 1, 90)])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (1, 16), "scale": 1}, {"deterministic": True}], ids=str
)
def test_any_broadcast_window_or_scale(shipped, shape, options):
    inputs, mask = shipped.inputs(70, 90, kv_heads=1), shipped.randn(*shape)
    known = {name: value for name, value in options.items() if name != "deterministic"}
    exact, _ = reference(*(tensor.double() for tensor in inputs), mask=mask, **known)
    assert_near([shipped.attention(*inputs, mask=mask, **options)], [exact])


def test_odd_layouts_and_a_learned_bias(shipped):
    q = shipped.randn(2, 4, 70, 64).transpose(1, 2)
    k = shipped.randn(2, 90, 1, 65)[..., 1:]
    v = shipped.randn(2, 64, 1, 90).transpose(1, 3)
    inputs = leaves([q, k, v, shipped.randn(4, 90, 70).mT])
    precise = leaves(tensor.detach().double() for tensor in inputs)
    out, lse = shipped.attention(*inputs[:3], mask=inputs[3], return_lse=True)
    exact, exact_lse = reference(*precise[:3], mask=precise[3])
    assert_near(
        torch.autograd.grad(out.sum() + lse.sum(), inputs),
        torch.autograd.grad(exact.sum() + exact_lse.sum(), precise),
    )


def test_a_graph_and_the_compiler(shipped):
    inputs, mask = shipped.inputs(100, 200), shipped.randn(100, 200)
    expected = shipped.attention(*inputs, mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = shipped.attention(*inputs, mask=mask)
    graph.replay()
    assert torch.equal(out, expected)
    compiled = torch.compile(tile_attn.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs, mask=mask), expected)


def test_another_call_asks_for_the_jit_and_says_why(shipped):
    if reason := support.failure(torch.cuda.current_device()):
        pytest.skip(reason)
    with pytest.raises(RuntimeError, match=r"needs Triton's JIT, since .* DIM is 32, not"):
        shipped.attention(*shipped.inputs(9, 9, dim=32), mask=shipped.randn(9, 9))


def test_they_are_chosen_with_no_triton_and_no_c_compiler(shipped):
    env = os.environ | {"CC": "/bin/false"}
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_TRITON], env=env, text=True)
    assert said.splitlines() == [
        "triton True",
        "triton is not installed: install tile-attn[triton]",
    ]
