"""Masks on the CUDA and Triton kernels, which skip the blocks that a mask hides."""

import math

import pytest
import torch
from attention_reference import assert_near, leaves, reference

DIMS = [64, 128, 256, 512]


def patterns(queries, keys, device="cuda"):
    """Masks for a batch of two with four heads."""
    query = torch.arange(queries, device=device)[:, None] + keys - queries
    key = torch.arange(keys, device=device)
    ends = torch.tensor([keys // 3, keys], device=device).view(2, 1, 1, 1)

    def coins(*shape):
        return torch.rand(shape, device=device) < 0.5

    return {
        "right padding": key < ends,
        "left padding, causal": (key >= keys - ends) & (key <= query),
        "documents": (query // 170 == key // 170) & (key <= query),
        "first keys and a window": (key < 4) | ((key - query).abs() < 40),
        "blocks of each head": coins(2, 4, 16, 16)[:, :, (query - query[0]) // 128, key // 192],
        "random": coins(2, 4, queries, keys),
        "whole queries": coins(2, 1, queries, 1),
        "whole heads": torch.tensor([True, False, False, True], device=device).view(4, 1, 1),
        "transposed": coins(keys, queries).T,
        "misaligned": coins(queries, keys + 16)[:, 3:-13],
        "nothing": key < 0,
    }


PATTERNS = [
    "right padding",
    "left padding, causal",
    "documents",
    "first keys and a window",
    "blocks of each head",
    "random",
    "whole queries",
    "whole heads",
    "transposed",
    "misaligned",
    "nothing",
]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("queries", "keys"), [(704, 704), (301, 555)])
def test_matches_reference(kernel, pattern, dim, queries, keys):
    kernel.check(*kernel.inputs(queries, keys, dim=dim), mask=patterns(queries, keys)[pattern])


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (7, 1000), (2, 9), (5, 0)])
def test_a_few_queries(kernel, pattern, queries, keys):
    inputs = kernel.inputs(queries, keys, kv_heads=1)
    kernel.check(*inputs, mask=patterns(queries, keys)[pattern], causal=True)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (200, 30)}], ids=str)
@pytest.mark.parametrize("pattern", ["right padding", "documents", "random"])
@pytest.mark.parametrize(("queries", "keys"), [(700, 400), (400, 700)])
def test_beside_a_window(kernel, options, pattern, queries, keys):
    inputs = kernel.inputs(queries, keys, dim=96, dtype=torch.float16)
    mask = patterns(queries, keys)[pattern]
    kernel.check(*inputs, mask=mask, sinks=kernel.randn(4, dtype=torch.float16), **options)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("mask_heads", [1, 24])
def test_many_tiles_and_few_key_heads(kernel, dim, mask_heads):
    blocks = torch.rand(1, mask_heads, 16, 16, device="cuda") < 0.3
    mask = blocks.repeat_interleave(100, 2).repeat_interleave(100, 3)
    kernel.check(*kernel.inputs(1600, 1600, heads=24, dim=dim), mask=mask)


def test_more_blocks_than_a_warp_has_lanes(kernel):
    position = torch.arange(5000, device="cuda")
    mask = (position[:, None] // 300 + position // 300) % 3 == 0
    kernel.check(*kernel.inputs(5000, 5000, batch=1, heads=2, kv_heads=1), mask=mask)


@pytest.mark.parametrize("dim", DIMS)
def test_hidden_blocks_are_not_read(kernel, dim):
    q, k, v = kernel.inputs(300, 2048, dim=dim)
    mask = torch.ones(2048, dtype=torch.bool, device="cuda")
    mask[256:1792] = False
    expected = kernel.attention(*leaves([q]), k[:, mask], v[:, mask])
    k[:, 512:1536] = v[:, 512:1536] = math.nan
    out = kernel.attention(q, k, v, mask=mask)
    assert_near(*([each, *torch.autograd.grad(each, q, expected)] for each in (out, expected)))


def test_a_nan_in_a_hidden_key_leaves_the_output_alone(every):
    q, k, v = every.inputs(20, 40)
    mask = torch.arange(40, device=q.device) % 3 != 1
    expected = every.attention(q, k, v, mask=mask)
    k[:, ~mask] = math.nan
    assert torch.equal(every.attention(q, k, v, mask=mask), expected)


@pytest.mark.parametrize("dim", DIMS)
def test_deterministic_gradients_have_equal_bits(kernel, dim):
    inputs = leaves(kernel.inputs(1900, 2100, dim=dim))
    mask = patterns(1900, 2100)["blocks of each head"]

    def gradients(deterministic):
        out = kernel.attention(*inputs, mask=mask, deterministic=deterministic)
        return torch.autograd.grad(out, inputs, inputs[0])

    first = gradients(True)
    assert_near(first, gradients(False))
    for _ in range(5):
        assert all(map(torch.equal, first, gradients(True)))


@pytest.mark.parametrize("queries", [1, 300])
def test_a_graph_replays_with_another_mask(kernel, queries):
    """Capturing also shows that nothing waits for the host."""
    inputs, masks = kernel.inputs(queries, 700), patterns(queries, 700)
    mask = masks["random"].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel.attention(*inputs, mask=mask)
    for pattern in ("documents", "right padding"):
        mask.copy_(masks[pattern])
        graph.replay()
        assert torch.equal(out, kernel.attention(*inputs, mask=mask))


def additive(seen, hidden):
    return torch.where(seen, torch.randn(seen.shape, device=seen.device), hidden)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("boolean", [True, False], ids=["boolean", "additive"])
def test_on_triton(gpu, any_target, pattern, boolean):
    target, mask = any_target("triton"), patterns(301, 555)[pattern]
    mask = mask if boolean else additive(mask, -math.inf).to(target.dtype)
    target.check(*target.inputs(301, 555), mask=mask, window=(400, 30))


@pytest.mark.parametrize("pattern", ["left padding, causal", "documents", "right padding"])
def test_the_lowest_number_hides_a_key_only_from_a_row_that_sees_another(any_target, pattern):
    target = any_target("triton")
    mask = additive(patterns(200, 400, target.device)[pattern], torch.finfo(torch.float32).min)
    inputs = leaves(target.inputs(200, 400, heads=1, kv_heads=1, dim=16))
    precise = leaves(tensor.detach().double() for tensor in inputs)
    out = target.attention(*inputs, mask=mask, window=(90, 0))
    exact, _ = reference(*precise, mask=mask, window=(90, 0))
    upstream = torch.randn_like(out)
    assert_near(
        [out, *torch.autograd.grad(out, inputs, upstream)],
        [exact, *torch.autograd.grad(exact, precise, upstream.double())],
    )


@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo(torch.float32).min])
def test_triton_reads_no_keys_beyond_those_that_a_mask_shows(any_target, hidden):
    target = any_target("triton")
    q, k, v = target.inputs(70, 640, batch=1, heads=2, kv_heads=1, dim=16)
    seen = (torch.arange(640, device=q.device) - 320).abs() < 50
    expected = target.attention(*leaves([q, k[:, seen], v[:, seen]]))
    k[:, :256] = v[:, :256] = k[:, 384:] = v[:, 384:] = math.nan
    mask = seen if hidden is None else torch.where(seen, 0.0, hidden)
    out = target.attention(*leaves([q, k, v]), mask=mask)
    assert_near([out], [expected])
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (q, k, v)))


def test_more_queries_than_triton_searches_at_once(gpu, any_target):
    target, position = any_target("triton"), torch.arange(8500, device="cuda")
    mask = position[:, None] // 1000 == position[:900] // 100
    target.check(*target.inputs(8500, 900, batch=1, heads=1, kv_heads=1), mask=mask)
