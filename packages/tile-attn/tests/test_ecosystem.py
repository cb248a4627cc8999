"""Streams, graphs, threads, devices, autocast and the compiler."""

import math
import runpy
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

import tile_attn
from tile_attn import _backends, _checks
from tile_attn._call import Options


def test_runs_on_the_current_stream(kernel):
    q, k, v = kernel.inputs(300, 300)
    expected = kernel.attention(q, k, v)
    late = torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would read the zeros.
        out = kernel.attention(q, k, late.copy_(v))
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_graph_replays_with_new_values(kernel):
    shape = {"queries": 1000, "keys": 1000, "batch": 4, "heads": 16}
    static = kernel.inputs(**shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel.attention(*static, causal=True)
    for _ in range(2):
        for tensor, fresh in zip(static, kernel.inputs(**shape), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert torch.equal(out, kernel.attention(*static, causal=True))


def test_first_call_of_a_new_thread(kernel):
    inputs = kernel.inputs(100, 100)
    expected = kernel.attention(*inputs)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(kernel.attention, *inputs).result(), expected)


def test_tensors_on_another_gpu(kernel):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    kernel.check(*(t.to("cuda:1") for t in kernel.inputs(200, 200)))
    assert torch.cuda.current_device() == 0


def test_autocast(target):
    inputs = target.inputs(50, 60, dtype=torch.float32)
    with torch.autocast(target.device, torch.bfloat16):
        out = target.attention(*inputs)
    assert torch.equal(out, target.attention(*(t.bfloat16() for t in inputs)))


def test_meta_tensors():
    q = torch.empty(2, 5, 4, 8, device="meta")
    assert tile_attn.attention(q, q, q, causal=True).shape == q.shape


@pytest.mark.parametrize(
    "every",
    [pytest.param("cpu", marks=pytest.mark.integration), "mma", "wgmma", "triton"],
    indirect=True,
)
def test_compiles_whole_with_changing_lengths(every):
    def attend(q, k, v):
        return every.attention(q, k, v, causal=True, window=(50, None))

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys in [(37, 51), (70, 21)]:
        inputs = [t.requires_grad_(every.gradients) for t in every.inputs(queries, keys)]
        out, expected = compiled(*inputs), attend(*inputs)
        torch.testing.assert_close(out, expected)
        if every.gradients:
            torch.testing.assert_close(
                torch.autograd.grad(out, inputs, expected),
                torch.autograd.grad(expected, inputs, expected),
                atol=1e-2,
                rtol=1e-2,
            )


def test_compiles_with_a_fixed_mask_and_symbolic_lengths():
    inputs = torch.randn(3, 2, 14, 4, 8)
    mask, slopes = (torch.nn.Parameter(torch.rand(shape)) for shape in ((14, 14), (4,)))

    def attend(q, k, v):
        return tile_attn.attention(q, k, v, mask=mask, alibi_slopes=slopes)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), attend(*inputs))


def test_compiles_with_inductor(any_target):
    kernel = any_target("wgmma")

    def attend(q, k, v):
        return kernel.attention(2 * q, k, v, causal=True) / 2

    inputs = [t.requires_grad_() for t in kernel.inputs(100, 130)]
    out, expected = torch.compile(attend, fullgraph=True)(*inputs), attend(*inputs)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        torch.autograd.grad(out, inputs, expected), torch.autograd.grad(expected, inputs, expected)
    )


def run_self_test(capsys, monkeypatch):
    """The exit code of `python -m tile_attn`, and what it says of each back end."""
    monkeypatch.setattr("sys.argv", ["tile_attn"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("tile_attn", run_name="__main__")
    heading, _, outcomes = capsys.readouterr().out.partition("back ends\n")
    assert tile_attn.__version__ in heading
    return stop.value.code, dict(line.split(maxsplit=1) for line in outcomes.splitlines())


def test_self_test_reports_each_back_end(capsys, monkeypatch, has_library):
    if not torch.cuda.is_available():
        cuda = triton = "unavailable: the tensors are on"
    else:
        cuda = "ok" if has_library else "unavailable: this install of tile-attn holds no CUDA"
        triton = "ok" if find_spec("triton") else "unavailable: triton is not installed"
    code, outcomes = run_self_test(capsys, monkeypatch)
    assert code == 0
    assert outcomes["cuda"].startswith(cuda)
    assert outcomes["triton"].startswith(triton)
    assert outcomes["torch"].startswith("ok")


@pytest.mark.parametrize("name", ["cuda", "triton", "torch"])
@pytest.mark.parametrize("factor", [1.02, math.nan])
def test_self_test_fails_on_wrong_numbers(capsys, monkeypatch, name, factor):
    sound = _backends.BACKENDS["torch"]

    def run(call):
        out, lse = sound.run(call)
        return out * factor, lse

    monkeypatch.setitem(_backends.BACKENDS, name, sound._replace(run=run))
    code, outcomes = run_self_test(capsys, monkeypatch)
    assert code == 1
    assert [backend for backend in outcomes if outcomes[backend].startswith("FAILED")] == [name]


@pytest.mark.parametrize("name", ["mma", "wgmma", "triton"])
def test_opcheck(any_target, name):
    target = any_target(name)
    q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in target.inputs(17, 21))
    options = Options(causal=True, sinks=target.randn(4, dtype=torch.float32), deterministic=True)
    call = _checks.dense_call(q, k, v, options)
    ops = torch.ops.tile_attn_kernels
    checks = [(ops.forward.default, call)]
    if target.gradients:
        out, lse, statistics, _ = ops.forward(target.backend, *call)
        checks.append(
            (ops.backward.default, (*call, out, statistics, torch.randn_like(q), lse, False))
        )
    if target.backend == "cuda":
        lengths = torch.tensor([5, 21], device="cuda")
        checks.append((ops.forward.default, _checks.cache_call(q, k, v, lengths, None, options)))
    for op, arguments in checks:
        results = torch.library.opcheck(op, (target.backend, *arguments))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("requires_grad", [False, True])
def test_running_out_of_memory_raises_torchs_own_error(kernel, requires_grad):
    q, k, v = kernel.inputs(1, 1, batch=1, heads=16)
    q.requires_grad_(requires_grad and kernel.gradients)
    terabyte = [t.expand(2**10, length, -1, -1) for t, length in ((q, 2**19), (k, 1), (v, 1))]
    with pytest.raises(torch.OutOfMemoryError):
        kernel.attention(*terabyte)
    with pytest.raises(torch.OutOfMemoryError), torch.no_grad():
        tile_attn.decode(*terabyte, q.new_ones(2**10, dtype=torch.int32), backend="cuda")
    kernel.check(q, k, v)
