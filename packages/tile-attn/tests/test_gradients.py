"""What the backward pass must do beyond matching the reference, which every other test checks."""

from functools import partial

import pytest
import torch
from attention_reference import assert_near, leaves
from torch.utils.checkpoint import checkpoint

import tile_attn


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (500, 200)}], ids=["full", "causal", "window"]
)
def test_deterministic_gradients_have_equal_bits(kernel, dim, options):
    inputs = leaves(kernel.inputs(1900, 2100, batch=3, heads=8, kv_heads=4, dim=dim))
    upstream = torch.randn_like(inputs[0])

    def gradients(deterministic):
        out = kernel.attention(*inputs, deterministic=deterministic, **options)
        return torch.autograd.grad(out, inputs, upstream)

    first = gradients(True)
    assert_near(first, gradients(False))
    for _ in range(5):
        assert all(map(torch.equal, first, gradients(True)))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_deterministic_tiles_that_follow_each_other_closely(kernel, dim, softcap):
    """With many heads in a group, each tile catches up with the one that it waits for."""
    inputs = leaves(kernel.inputs(2048, 2048, batch=1, heads=256, kv_heads=16, dim=dim))
    out = kernel.attention(*inputs, causal=True, softcap=softcap, deterministic=True)
    gradient = partial(
        torch.autograd.grad, out, inputs[0], torch.randn_like(out), retain_graph=True
    )
    (first,) = gradient()
    assert all(torch.equal(first, *gradient()) for _ in range(20))


@pytest.mark.parametrize("options", [{}, {"window": (300, 0)}], ids=["full", "window"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_wide_keys_and_narrower_values_in_many_tiles(kernel, options, dtype):
    q, k, v = kernel.inputs(900, 1100, heads=24, kv_heads=12, dim=192, dtype=dtype)
    inputs = leaves([q, k, v[..., :128]])
    kernel.check(*inputs, **options)
    out = kernel.attention(*inputs, deterministic=True, **options)
    first, second = (torch.autograd.grad(out, inputs, out, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [(16, 4, 256), (24, 2, 128), (48, 1, 64), (32, 8, 250), (8, 1, 512)],
)
def test_few_key_heads_are_shared_out(kernel, heads, kv_heads, dim):
    inputs = kernel.inputs(1100, 530, heads=heads, kv_heads=kv_heads, dim=dim)
    kernel.check(*inputs, causal=True, sinks=kernel.randn(heads))
    out = kernel.attention(*leaves(inputs), deterministic=True)
    first, second = (torch.autograd.grad(out, inputs, out, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads", "dim"),
    [
        *((4100, 77, 2, 2, 64), (9001, 300, 1, 1, 128), (4500, 130, 6, 2, 256)),
        *((2100, 260, 2, 1, 96), (4200, 70, 1, 1, 512)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=["plain", "softcap"])
def test_many_queries_of_few_keys_are_shared_out(
    kernel, queries, keys, heads, kv_heads, dim, options
):
    inputs = kernel.inputs(queries, keys, heads=heads, kv_heads=kv_heads, dim=dim)
    kernel.check(*inputs, sinks=kernel.randn(heads), **options)
    out = kernel.attention(*leaves(inputs), **options)
    unordered = torch.autograd.grad(out, inputs, out)
    out = kernel.attention(*inputs, deterministic=True, **options)
    first, second = (torch.autograd.grad(out, inputs, out, retain_graph=True) for _ in range(2))
    assert_near(first, unordered)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("heads", [28, 32])
def test_groups_that_overflow_the_cache_are_shared_out(kernel, heads):
    inputs = kernel.inputs(900, 900, batch=8, heads=heads, kv_heads=4, dim=128)
    kernel.check(*inputs, causal=True)


def assert_repeats_beside_other_work(attend, inputs):
    upstream = torch.randn_like(inputs[0])

    def gradients(deterministic):
        return torch.autograd.grad(attend(*inputs, deterministic=deterministic), inputs, upstream)

    first = gradients(True)
    assert_near(first, gradients(False))
    torch.cuda.synchronize()
    # Passes on two streams leave each other only part of the GPU.
    others = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        with torch.cuda.stream(stream):
            inputs = leaves(tensor.detach() for tensor in inputs)
            others.append(gradients(True))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads", "dim"),
    [
        *((1500, 1500, 32, 32, 64), (1100, 1700, 64, 32, 128), (1300, 900, 32, 32, 256)),
        (700, 900, 16, 8, 512),
    ],
)
@pytest.mark.parametrize("pattern", ["causal", "window", "later keys", "mask"])
def test_deterministic_in_many_waves(kernel, queries, keys, heads, kv_heads, dim, pattern):
    """With this many tiles, those along a diagonal go shortest first."""
    inputs = leaves(kernel.inputs(queries, keys, batch=5, heads=heads, kv_heads=kv_heads, dim=dim))
    # Tiles skip other blocks than their neighbours do, and some skip all.
    rows, columns = (torch.arange(count, device="cuda") // 128 for count in (queries, keys))
    mask = ((rows[:, None] + columns) % 3 == 0) & (columns != 4)
    options = {
        "causal": {"causal": True},
        "window": {"window": (300, 100)},
        "later keys": {"window": (0, None)},
        "mask": {"mask": mask},
    }
    assert_repeats_beside_other_work(partial(kernel.attention, **options[pattern]), inputs)


@pytest.mark.parametrize("heads", [4, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_deterministic_packed_sequences(kernel, heads, causal):
    inputs = leaves(t[0] for t in kernel.inputs(2000, 2000, batch=1, heads=heads, kv_heads=heads))
    attend = partial(
        tile_attn.attention_varlen,
        q_offsets=torch.tensor([0, 1000, 1000, 1030, 1990], device="cuda"),
        k_offsets=torch.tensor([0, 768, 1200, 1200, 2000], device="cuda"),
        causal=causal,
        backend=kernel.backend,
    )
    assert_repeats_beside_other_work(attend, inputs)


@pytest.mark.parametrize("heads", [2, 64])
def test_a_deterministic_pass_ends_even_with_wrong_offsets(kernel, heads):
    inputs = leaves(t[0] for t in kernel.inputs(2000, 2000, batch=1, heads=heads, kv_heads=heads))
    offsets = torch.tensor([0, 1500, 300, 1900, 100, 700, 2000], device="cuda")
    out = tile_attn.attention_varlen(
        *inputs, offsets, causal=True, deterministic=True, backend=kernel.backend
    )
    with pytest.raises(ValueError, match="offsets"):
        tile_attn.synchronize()
    assert torch.autograd.grad(out, inputs, out)[0].shape == out.shape
    torch.cuda.synchronize()


@pytest.mark.parametrize("use_output", [False, True])
def test_gradient_through_the_log_sum_exp(trainable, use_output):
    inputs = leaves(trainable.inputs(70, 90, batch=1))
    precise = leaves(t.detach().double() for t in inputs)
    weights = trainable.randn(1, 70, 4, dtype=torch.float32).mT

    def gradients(inputs, backend):
        out, lse = tile_attn.attention(*inputs, causal=True, return_lse=True, backend=backend)
        # The gradient of a sum arrives with zero strides.
        loss = (lse * weights).sum() + (out.sum() if use_output else 0)
        return torch.autograd.grad(loss, inputs[:2])

    assert_near(gradients(inputs, trainable.backend), gradients(precise, "torch"))


def test_very_negative_scores_beside_a_ragged_end(trainable):
    q, k, v = trainable.inputs(70, 70, batch=1)
    trainable.check(q + 4, k - 4, v)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(trainable, reentrant):
    inputs = leaves(trainable.inputs(30, 30))
    expected = torch.autograd.grad(trainable.attention(*inputs).square().sum(), inputs)
    checkpoint(trainable.attention, *inputs, use_reentrant=reentrant).square().sum().backward()
    assert_near([t.grad for t in inputs], expected)


@pytest.mark.parametrize("name", ["wgmma", "triton"])
def test_a_second_derivative_of_a_kernel_raises(any_target, name):
    target = any_target(name)
    q, k, v = leaves(target.inputs(30, 30))
    (gradient,) = torch.autograd.grad(target.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.square().sum() + q.sum()).backward()
