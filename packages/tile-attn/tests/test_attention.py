"""`attention` against the float64 reference, on every back end."""

import dataclasses
import math

import pytest
import torch

import tile_attn

TILE_DIMS = [64, 96, 128, 192, 256, 512]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", TILE_DIMS)
@pytest.mark.parametrize(("queries", "keys"), [(256, 256), (333, 333), (70, 401), (401, 70)])
def test_matches_reference(target, dtype, causal, dim, queries, keys):
    target.check(*target.inputs(queries, keys, dim=dim, dtype=dtype), causal=causal)


@pytest.mark.parametrize("dim", TILE_DIMS)
@pytest.mark.parametrize("length", [1000, 1100])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (300, 0)}], ids=["full", "causal", "window"]
)
def test_several_tiles_for_each_multiprocessor(kernel, dim, length, options):
    kernel.check(*kernel.inputs(length, length, batch=5, heads=15, kv_heads=5, dim=dim), **options)


@pytest.mark.parametrize("dim", TILE_DIMS)
def test_many_tiles_of_one_block(kernel, dim):
    kernel.check(*kernel.inputs(200, 30, batch=40, heads=16, dim=dim))


@pytest.mark.parametrize("dim", [3, 8, 24, 40, 63, 72, 80, 104, 136, 160, 192, 250, 264, 320, 500])
def test_head_dims(target, dim):
    target.check(*target.inputs(150, 170, dim=dim), causal=True)


@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [
        *((192, 128), (136, 72), (64, 128), (128, 40), (24, 250), (256, 64), (20, 3)),
        *((512, 64), (64, 512), (384, 264)),
    ],
)
@pytest.mark.parametrize("queries", [5, 300])
def test_a_value_dim_of_its_own(target, dim, v_dim, queries):
    q, k, _ = target.inputs(queries, 330, heads=16, dim=dim)
    target.check(q, k, target.randn(*k.shape[:3], v_dim), causal=True)


@pytest.mark.parametrize(("queries", "dim"), [(9, 64), (40, 128), (300, 256), (40, 512)])
@pytest.mark.parametrize("options", [{}, {"window": (2100, 0)}], ids=["full", "window"])
def test_few_tiles_of_queries_and_many_keys(kernel, queries, dim, options):
    """The decode kernel takes these, and leaves what the backward pass needs."""
    kernel.check(*kernel.inputs(queries, 3000, dim=dim), sinks=kernel.randn(4), **options)


@pytest.mark.parametrize(("queries", "keys", "dim"), [(49, 49, 32), (64, 20, 64), (20, 64, 8)])
@pytest.mark.parametrize("options", [{}, {"window": (9, 0)}], ids=["full", "window"])
def test_many_short_sequences(kernel, queries, keys, dim, options):
    kernel.check(*kernel.inputs(queries, keys, batch=300, dim=dim), **options)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 80, 81, 127, 128, 129, 191, 193])
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_lengths_around_tile_edges(target, length, dim):
    target.check(*target.inputs(length, length, dim=dim), causal=True)
    target.check(*target.inputs(3, length, dim=dim))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (6, 2), (7, 1)])
def test_grouped_heads(target, heads, kv_heads):
    target.check(*target.inputs(130, 140, heads=heads, kv_heads=kv_heads, dim=128))


@pytest.mark.parametrize("window", [(0, 0), (17, 0), (130, 70), (None, 5), (5, None), (10**12, 0)])
@pytest.mark.parametrize(("queries", "keys"), [(400, 400), (90, 500), (500, 90)])
@pytest.mark.parametrize("dim", [64, 256, 512])
def test_window(target, window, queries, keys, dim):
    target.check(*target.inputs(queries, keys, dim=dim), window=window)


@pytest.mark.parametrize("window", [(63, 0), (255, 0), (300, 84), (0, 127)])
def test_window_over_many_tiles_for_each_block(kernel, window):
    kernel.check(*kernel.inputs(1500, 1530, batch=4, heads=16, dim=64), window=window)


@pytest.mark.parametrize("queries", [1, 8, 9])
@pytest.mark.parametrize("keys", [0, 5, 3000])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (700, 2)}], ids=["full", "causal", "window"]
)
def test_a_few_queries_without_gradients(any_target, queries, keys, options):
    """Up to eight take the decode kernel, and so give its very bits."""
    kernel = dataclasses.replace(any_target("wgmma"), gradients=False)
    q, k, v = map(LAYOUTS["heads first"], kernel.inputs(queries, keys, heads=12))
    options = {"causal": False, "sinks": kernel.randn(12), **options}
    kernel.check(q, k, v, **options)
    if queries <= 8:
        decoded = tile_attn.decode(q, k, v, torch.full((2,), keys, device="cuda"), **options)
        assert torch.equal(kernel.attention(q, k, v, **options), decoded)


def test_causal_closes_the_right_of_a_window(every):
    every.check(*every.inputs(140, 140, batch=1, heads=2), window=(30, 30), causal=True)


@pytest.mark.parametrize("scale", [0.001, 1.0])
def test_scale(every, scale):
    every.check(*every.inputs(60, 130, batch=1), scale=scale)


def test_causal_mask_aligns_bottom_right(every):
    q, k, v = every.inputs(2, 4, batch=1, heads=1, kv_heads=1)
    v = torch.eye(4, 64).to(v).view(1, 4, 1, 64)
    seen = every.attention(q, k, v, causal=True)[0, :, 0, :4] > 0
    assert seen.tolist() == [[True, True, True, False], [True, True, True, True]]


def test_rows_that_see_nothing_are_zero(every):
    out, lse = every.attention(*every.inputs(300, 20, batch=1), causal=True, return_lse=True)
    assert not out[:, :280].any()
    assert (lse[:, :, :280] == -math.inf).all()
    assert lse[:, :, 280:].isfinite().all()


@pytest.mark.parametrize("dim", TILE_DIMS)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty(every, dim, batch, queries, keys):
    if every.backend == "triton" and dim > 256:
        pytest.skip("Triton takes no wide heads")
    every.check(*every.inputs(queries, keys, batch=batch, dim=dim), causal=True)


def _shifted(t):
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


def _among_nan(t):
    batch, length, heads, dim = t.shape
    frame = t.new_full((batch, length + 9, heads + 1, dim + 16), math.nan)
    return frame[:, 4:-5, 1:, 8:-8].copy_(t)


LAYOUTS = {
    "heads first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "length first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "dim not last": lambda t: t.mT.contiguous().mT,
    "sliced": _among_nan,
    "odd stride": lambda t: torch.nn.functional.pad(t, (0, 3))[..., :-3],
    "misaligned": _shifted,
    "broadcast batch": lambda t: t[:1].expand(t.shape),
    "broadcast heads": lambda t: t[:, :, :1].expand(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [40, 128, 512])
def test_strided_inputs(target, layout, dim):
    target.check(*map(LAYOUTS[layout], target.inputs(150, 170, dim=dim)), causal=True)


def test_every_kind_of_input_at_once(every):
    """One call that has what the sweeps above have, for the back end that is slow to sweep."""
    q, k, v = every.inputs(150, 70, heads=3, kv_heads=1, dim=37)
    every.check(
        _among_nan(q), LAYOUTS["broadcast batch"](k), _shifted(v).mT.contiguous().mT, causal=True
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(kernel, axis):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    memory = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device="cuda")
    views = []
    for index, tensor in enumerate(kernel.inputs(129, 129, batch=3, heads=3, kv_heads=3)):
        strides = list(tensor.stride())
        strides[axis] = 2**32 // (tensor.shape[axis] - 1)
        views.append(memory.as_strided(tensor.shape, strides, index * 2**17).copy_(tensor))
    kernel.check(*views)


@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_more_than_65535_batches_or_heads(kernel, batch, heads):
    kernel.check(*kernel.inputs(2, 3, batch=batch, heads=heads, kv_heads=heads, dim=16))


def test_output_is_the_same_on_every_run(kernel):
    inputs = kernel.inputs(2000, 2000, batch=4, heads=8, dim=128)
    first = kernel.attention(*inputs, causal=True)
    assert all(torch.equal(first, kernel.attention(*inputs, causal=True)) for _ in range(10))
