"""`decode` from an fp8 cache, against the reference on the same rounded keys and values."""

import dataclasses
import math
from itertools import accumulate, pairwise

import pytest
import torch
from attention_reference import paginate

import tile_attn

FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["cpu", "mma", "wgmma"])
def target(request, any_target):
    return dataclasses.replace(any_target(request.param), gradients=False)


def check_fp8(target, counts, lengths, *, page_size=16, v_dim=None, shape=(), **options):
    """Rows with equal `counts` of new tokens make a dense q, and others a mixed batch."""
    q, k, v = target.inputs(1, 80 * math.ceil(max(lengths) / 80), batch=len(lengths), **dict(shape))
    q, offsets = target.randn(sum(counts), *q.shape[2:], dtype=q.dtype), [0, *accumulate(counts)]
    # With these scales, the values that the caches stand for are exact in q's dtype too.
    heads = torch.arange(k.shape[2], device=q.device)
    scales = {"k_scale": 3 * 2.0 ** (heads - 8), "v_scale": -5 * 2.0 ** (-5 - heads)}
    caches, meant = [], []
    for cache, scale in zip((k, v[..., :v_dim]), scales.values(), strict=True):
        for row, length in enumerate(lengths):
            cache[row, length:] = math.nan
        caches.append((cache / scale[:, None]).clamp(-448, 448).to(FP8))
        meant.append((caches[-1].float() * scale[:, None]).to(q.dtype))
    k, v, table = paginate(*caches, page_size) if page_size else (*caches, None)
    options = {"causal": True, **options}
    given = {
        "page_table": table,
        "return_lse": True,
        "backend": target.backend,
        **scales,
        **options,
    }
    cache = (k, v, torch.tensor(lengths, device=q.device))

    def ours(q, *_):
        if len(set(counts)) > 1:
            q_offsets = torch.tensor(offsets, device=q.device)
            return tile_attn.decode(q, *cache, q_offsets=q_offsets, **given)
        out, lse = tile_attn.decode(q.unflatten(0, (len(counts), -1)), *cache, **given)
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    def row_by_row(attend, q, k, v):
        results = [
            attend(q[None, start:stop], k[row, None, :keys], v[row, None, :keys], **options)
            for row, (keys, (start, stop)) in enumerate(
                zip(lengths, pairwise(offsets), strict=True)
            )
        ]
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs, dim=1)[0], torch.cat(lses, dim=2)[0]

    target.compare(ours, row_by_row, (q, *meant))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(16, 16), (64, 64), (80, 48), (128, 128), (192, 128), (256, 256)]
)
@pytest.mark.parametrize("tokens", [1, 8, 35])
def test_dims_and_new_tokens(target, dtype, dim, v_dim, tokens):
    shape = {"dim": dim, "dtype": dtype}
    check_fp8(target, [tokens] * 5, [0, 1, 17, 129, 700], v_dim=v_dim, shape=shape)


@pytest.mark.parametrize("page_size", [None, 1, 5, 80])
@pytest.mark.parametrize("counts", [[3, 3, 3], [20, 20, 20], [1, 150, 4]], ids=str)
def test_options(target, page_size, counts):
    slopes, sinks = torch.rand(4, device=target.device) / 8, 3 + target.randn(4)
    options = {"softcap": 1.5, "alibi_slopes": slopes, "sinks": sinks, "window": (900, 0)}
    check_fp8(target, counts, [9, 333, 1440], page_size=page_size, **options)


@pytest.mark.parametrize("heads", [8, 40])
def test_long_rows_are_split(target, heads):
    check_fp8(target, [1] * 3, [20000, 5, 7001], shape={"heads": heads, "dim": 128})


def attend(target, q, k, v, k_scale=1.0, **options):
    scales = [torch.tensor(scale, device=q.device) for scale in (k_scale, 1.0)]
    lengths = torch.full((len(q),), k.shape[1], device=q.device)
    options |= {"k_scale": scales[0], "v_scale": scales[1], "backend": target.backend}
    return tile_attn.decode(q, k, v, lengths, return_lse=True, **options)


def test_each_of_the_256_numbers_is_read_exactly(target):
    """With one key, the output is its value and the log-sum-exp its score."""
    numbers = torch.arange(256, device=target.device).to(torch.uint8).view(FP8)
    cache = numbers[:, None, None, None].expand(256, 1, 1, 16).contiguous()
    q = torch.ones_like(cache, dtype=target.dtype)
    out = attend(target, q, torch.zeros_like(cache), cache)[0]
    torch.testing.assert_close(out.float(), cache.float(), rtol=0, atol=0, equal_nan=True)
    lse = attend(target, q, cache, torch.zeros_like(cache), scale=1 / 16)[1]
    torch.testing.assert_close(lse.flatten(), numbers.float(), equal_nan=True)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_queries_outside_the_range_of_fp16(target, size):
    q, k, v = target.inputs(1, 100)
    caches = (k.to(FP8), v.to(FP8))
    torch.testing.assert_close(
        attend(target, q * size, *caches, 1 / size), attend(target, q, *caches)
    )


@pytest.mark.parametrize("layout", ["heads first", "stacked", "odd stride"])
def test_strided_caches(target, layout):
    q, k, v = target.inputs(1, 100)
    k, v = k.to(FP8), v.to(FP8)
    expected = attend(target, q, k, v)
    if layout == "heads first":
        k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (k, v))
    elif layout == "stacked":
        k, v = torch.stack([k, v], dim=2).unbind(2)
    else:
        k, v = (t.new_empty(2, 100, 2, 65)[..., :64].copy_(t) for t in (k, v))
    torch.testing.assert_close(attend(target, q, k, v), expected)


def test_a_compiled_graph_follows_the_scales(kernel):
    q, k, v = kernel.inputs(1, 100)
    lengths, scale = torch.tensor([100, 7], device="cuda"), torch.ones(2, device="cuda")
    arguments, scales = (q, k.to(FP8), v.to(FP8), lengths), {"k_scale": scale, "v_scale": scale}
    torch.compiler.reset()
    compiled = torch.compile(tile_attn.decode, fullgraph=True, backend="aot_eager")
    before = compiled(*arguments, **scales)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = compiled(*arguments, **scales)
    scale /= 3
    graph.replay()
    assert torch.equal(out, tile_attn.decode(*arguments, **scales))
    assert not torch.equal(out, before)


@pytest.mark.parametrize("dim", [24, 512, 576])
def test_other_dims_are_left_to_pytorch(kernel, dim):
    q, k, _ = kernel.inputs(1, 8, dim=dim)
    k, scale = k.to(FP8), torch.ones((), device="cuda")
    options = {"lengths": torch.tensor([8, 8], device="cuda"), "k_scale": scale, "v_scale": scale}
    choice = tile_attn.explain(q, k, k[..., :512], **options)
    assert choice.backend == "torch"
    assert "multiples of 16" in choice.refusals["cuda"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k_scale": None}, TypeError, "needs k_scale"),
        ({"v_scale": 1.0}, TypeError, "needs v_scale"),
        ({"v_scale": torch.ones(2).half()}, TypeError, "float32"),
        ({"k_scale": torch.ones(4)}, ValueError, r"shape \[\] or \[2\]"),
        ({"v_cache": torch.zeros(1, 5, 2, 16)}, TypeError, "v_cache is torch.float32"),
        ({"k_cache": torch.zeros(1, 5, 2, 16)}, TypeError, "are for a cache of"),
        ({"q": torch.zeros(1, 1, 4, 16).to(FP8)}, TypeError, "q must be float16"),
    ],
)
def test_bad_arguments(change, error, message):
    good = dict.fromkeys(("k_cache", "v_cache"), torch.zeros(1, 5, 2, 16).to(FP8))
    good |= dict.fromkeys(("k_scale", "v_scale"), torch.ones(2))
    good |= {"q": torch.zeros(1, 1, 4, 16), "lengths": torch.tensor([5])}
    with pytest.raises(error, match=message):
        tile_attn.decode(**good | change)
