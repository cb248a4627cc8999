"""Dropout: one pattern on every back end, which the backward pass finds again in every set-up."""

import functools
import math

import pytest
import torch
from attention_reference import assert_near, leaves, reference
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tile_attn
from tile_attn import _dropout, _torch

DIMS = [64, 128, 256, 512]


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
def test_weights_are_dropped_independently(target, dropout_p):
    q, k, _ = target.inputs(512, 512, heads=2, kv_heads=1, dim=256)
    first, again, other = (
        weights_of(with_dropout(target, seed, dropout_p), q, k) == 0 for seed in (1, 1, 2)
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


def test_dropout_follows_the_seed_in_both_passes(general):
    q, k, _ = (t.requires_grad_() for t in general.inputs(64, 64, heads=2, dtype=torch.float32))
    # With the identity for values, the output is the matrix of weights.
    v = torch.eye(64, device=general.device)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()

    def dropped(seed):
        torch.manual_seed(seed)
        return general.attention(q, k, v, dropout_p=0.25)

    weights = dropped(1)
    assert torch.equal(weights, dropped(1))
    assert not torch.equal(weights, dropped(2))
    kept = weights != 0
    assert math.isclose(kept.float().mean().item(), 0.75, abs_tol=0.02)
    softmax = torch.einsum("bqhd,bkhd->bqhk", q / 8, k).softmax(-1)
    torch.testing.assert_close(weights, softmax * kept / 0.75)

    inputs, upstream = (q, k, v), torch.randn_like(weights)
    by_hand = torch.einsum("bqhk,bkhd->bqhd", softmax * kept / 0.75, v)
    torch.testing.assert_close(
        torch.autograd.grad(weights, inputs, upstream),
        torch.autograd.grad(by_hand, inputs, upstream),
        atol=1e-4,
        rtol=1e-4,
    )


def pattern(seed, q, sizes, dropout_p=0.25):
    """[sequences, queries, heads, keys]: what is kept after `torch.manual_seed(seed)`."""
    torch.manual_seed(seed)
    return _dropout.kept(_dropout.draw_seed(q), dropout_p, (0, 0, 0), sizes).transpose(1, 2)


@pytest.mark.parametrize("window", [None, (21, 3)])
def test_every_back_end_drops_the_same_weights(every, window, monkeypatch):
    monkeypatch.setattr(_torch, "_SCORES_PER_CHUNK", 19 * 2 * 2 * 100)
    q, k, _ = every.inputs(70, 100, heads=2, kv_heads=1, dim=128)
    seen = weights_of(with_dropout(every, 5, 0.0, window=window), q, k) != 0
    kept = weights_of(with_dropout(every, 5, window=window), q, k) != 0
    assert torch.equal(kept, seen & pattern(5, q, (2, 2, 70, 100)))


def test_a_packed_sequence_drops_what_its_row_of_a_batch_would(every):
    q, k, _ = every.inputs(60, 60, batch=1, heads=2)
    bounds = [3, 24, 24, 57]

    def attend(q, k, v):
        torch.manual_seed(5)
        offsets = torch.tensor(bounds, device=q.device)
        options = {"dropout_p": 0.25, "backend": every.backend}
        return tile_attn.attention_varlen(q[0], k[0], v[0], offsets, **options)[None]

    kept, expected = weights_of(attend, q, k)[0] != 0, pattern(5, q, (3, 2, 33, 33))
    assert torch.equal(kept[3:24, :, 3:24], expected[0, :21, :, :21])
    assert torch.equal(kept[24:57, :, 24:57], expected[2])


def small(target):
    return target.inputs(30, 30, batch=1, heads=1, kv_heads=1)


def assert_both_passes_agree(run, inputs):
    """The output is linear in v, so only with the same weights does v's gradient give it back."""
    v = leaves(inputs)[2]
    out = run(*inputs)
    out.backward(out.detach())
    assert_near([(v.grad.double() * v).sum()], [out.double().square().sum()])


def test_a_reentrant_checkpoint_whose_passes_take_different_back_ends(every):
    slopes = torch.rand(1, device=every.device, requires_grad=True)

    def attend(q, k, v):
        backend = "torch" if torch.is_grad_enabled() else every.backend
        return tile_attn.attention(q, k, v, alibi_slopes=slopes, dropout_p=0.5, backend=backend)

    run = functools.partial(checkpoint, attend, use_reentrant=True)
    assert_both_passes_agree(run, small(every))


def is_ours(op):
    return op.namespace == "tile_attn_kernels"


def selectively(function, keeps):
    def policy(context, op, *arguments, **options):
        return keeps(op)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def test_a_selective_checkpoint_that_keeps_attention_and_an_earlier_draw(every):
    def attend(q, k, v):
        return every.attention(q * torch.rand_like(q), k, v, dropout_p=0.5)

    run = selectively(attend, lambda op: is_ours(op) or op is torch.ops.aten.rand_like.default)
    assert_both_passes_agree(run, small(every))


@pytest.mark.parametrize("keeps", [is_ours, lambda op: False], ids=["attention", "nothing"])
def test_a_selective_checkpoint_leaves_a_later_dropout_as_it_was(every, keeps):
    def attend(q, k, v):
        return dropout(every.attention(q, k, v, dropout_p=0.5), 0.5)

    assert_both_passes_agree(selectively(attend, keeps), small(every))


@pytest.mark.parametrize("budget", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.integration)]
)
def test_a_memory_budget_of_the_compiler(every, budget, compiler):
    def attend(q, k, v):
        return every.attention(q, k, every.attention(q, k, v, dropout_p=0.5), dropout_p=0.5)

    torch.compiler.reset()
    run = torch.compile(attend, fullgraph=True, backend=compiler)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_both_passes_agree(run, small(every))


def test_a_memory_budget_around_a_checkpoint(target):
    def attend(*inputs):
        return checkpoint(target.attention, *inputs, dropout_p=0.5, use_reentrant=False)

    torch.compiler.reset()
    run = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_both_passes_agree(run, small(target))


def test_the_memory_budget_of_a_region(target):
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if region is None:
        pytest.skip("this torch has no budgets for regions")

    def attend(*inputs):
        with region(0.0):
            return target.attention(*inputs, dropout_p=0.5)

    torch.compiler.reset()
    run = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_both_passes_agree(run, small(target))


@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_equal_compiled_calls_drop_weights_of_their_own(every, budget):
    def twice(*inputs):
        return [every.attention(*inputs, dropout_p=0.5) for _ in range(2)]

    torch.compiler.reset()
    run = torch.compile(twice, fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=budget):
        first, second = run(*leaves(small(every)))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_its_randomness(every, randomness):
    q, k, v = small(every)
    attend = functools.partial(every.attention, k=k, v=v, dropout_p=0.5)
    first, second = torch.vmap(attend, randomness=randomness)(torch.stack([q, q]))
    assert torch.equal(first, second) == (randomness == "same")
