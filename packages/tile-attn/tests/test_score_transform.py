"""The cap, ALiBi and dropout on the CUDA kernels."""

import math

import pytest
import torch
from attention_reference import assert_near, leaves, reference

import tile_attn

DIMS = [64, 128, 256]


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("softcap", [0.7, 50.0, 2000.0])
def test_softcap(kernel, dim, dtype, softcap):
    q, k, v = kernel.inputs(333, 400, dim=dim, dtype=dtype)
    kernel.check(3 * q, k, v, softcap=softcap, window=(250, 0))


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("queries", "keys"), [(333, 333), (70, 401), (401, 70), (4, 700)])
@pytest.mark.parametrize("options", [{}, {"window": (150, 0)}], ids=["full", "window"])
def test_alibi(kernel, dim, queries, keys, options):
    slopes = torch.rand(2, 4, device="cuda") / 4
    kernel.check(*kernel.inputs(queries, keys, dim=dim), alibi_slopes=slopes, **options)


@pytest.mark.parametrize("dim", [40, 96, 192])
@pytest.mark.parametrize("queries", [6, 500])
def test_all_together(kernel, dim, queries):
    kernel.check(
        *kernel.inputs(queries, 600, heads=32, dim=dim),
        causal=True,
        scale=0.3,
        softcap=5.0,
        alibi_slopes=torch.rand(32, device="cuda") / 8,
        sinks=kernel.randn(32),
        mask=torch.rand(queries, 600, device="cuda") < 0.7,
    )


def test_slopes_that_need_a_gradient_are_refused(kernel):
    slopes = torch.rand(4, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient for alibi_slopes"):
        kernel.attention(*kernel.inputs(5, 5), alibi_slopes=slopes)


def weights_of(attend, q, k):
    """[batch, queries, heads, keys]: the outputs for values that are columns of the identity."""
    batch, keys, kv_heads, dim = k.shape
    identity = torch.eye(keys, math.ceil(keys / dim) * dim, device=q.device, dtype=q.dtype)
    parts = identity[None, :, None].repeat(batch, 1, kv_heads, 1).split(dim, dim=3)
    return torch.cat([attend(q, k, part) for part in parts], dim=3)[..., :keys]


def with_dropout(kernel, seed, dropout_p=0.25, **options):
    def attend(q, k, v):
        torch.manual_seed(seed)
        return kernel.attention(q, k, v, dropout_p=dropout_p, **options)

    return attend


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("queries", "heads"), [(3, 4), (330, 32)])
@pytest.mark.parametrize(
    "options", [{}, {"window": (170, 0)}, {"softcap": 3.0}], ids=["full", "window", "softcap"]
)
def test_both_passes_drop_the_same_weights(kernel, dim, queries, heads, options):
    inputs = leaves(kernel.inputs(queries, 400, heads=heads, dim=dim))
    attend = with_dropout(kernel, 1, **options)
    kept = weights_of(attend, *inputs[:2]) != 0

    q, k, v = precise = leaves(t.detach().double() for t in inputs)
    weights = weights_of(lambda *qkv: reference(*qkv, **options)[0], q, k) * kept / 0.75
    exact = torch.einsum("bqhk,bkhd->bqhd", weights, v.repeat_interleave(heads // 2, 2))
    out = attend(*inputs)
    upstream = torch.randn_like(out)
    assert_near(
        [out, *torch.autograd.grad(out, inputs, upstream)],
        [exact, *torch.autograd.grad(exact, precise, upstream.double())],
    )


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.5])
def test_weights_are_dropped_independently(kernel, dropout_p):
    q, k, _ = kernel.inputs(512, 512)
    first, again, other = (
        weights_of(with_dropout(kernel, seed, dropout_p), q, k) == 0 for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)

    def standardised(dropped):
        return (dropped.double() - dropout_p) / math.sqrt(dropout_p * (1 - dropout_p))

    draws = standardised(first)
    shifts = [(0, 1), (2, 1), *((axis, step) for axis in (1, 3) for step in (1, 2, 8, 16, 64))]
    partners = [1, standardised(other), *(draws.roll(step, axis) for axis, step in shifts)]
    partners.append(draws.transpose(1, 3))
    for partner in partners[:-1]:
        assert (draws * partner).mean().abs() < 8 / math.sqrt(draws.numel())
    assert (draws * partners[-1]).mean().abs() < 0.01  # The diagonal is its own partner.


def test_packed_sequences_drop_weights_of_their_own(kernel):
    q, k, v = leaves(t[0].repeat(2, 1, 1) for t in kernel.inputs(100, 100, batch=1))
    offsets = torch.tensor([0, 100, 200], device="cuda")
    out = tile_attn.attention_varlen(q, k, v, offsets, dropout_p=0.5, backend="cuda")
    assert (out[:100] - out[100:]).norm() > 0.5 * out[:100].norm()
    # The output is linear in v, so its gradient gives the output back only with the same weights.
    (v_grad,) = torch.autograd.grad(out, v, out)
    assert_near([(v_grad.double() * v).sum()], [out.double().square().sum()])


def test_a_graph_drops_other_weights_on_each_replay(kernel):
    inputs = kernel.inputs(100, 100)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel.attention(*inputs, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)
