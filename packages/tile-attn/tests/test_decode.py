"""`decode` against the reference, applied to each row's own keys."""

import dataclasses
import math

import pytest
import torch
from attention_reference import assert_near, leaves, paginate

import tile_attn


@pytest.fixture(params=["cpu", "mma", "wgmma"])
def target(request, any_target):
    """The decode kernel has no gradients."""
    return dataclasses.replace(any_target(request.param), gradients=False)


def check_decode(target, lengths, *, capacity=480, tokens=1, page_size=None, shape=(), **options):
    shape = dict(shape)
    v_dim = shape.pop("latent", None)
    inputs = target.inputs(tokens, capacity, batch=len(lengths), **shape)
    fixed = {"deterministic": options.pop("deterministic", False)}
    options = {"causal": True, **options}
    left = options.get("window", (capacity, 0))[0]
    spans = [slice(max(length - tokens - left, 0), length) for length in lengths]
    for row, span in enumerate(spans):
        for cache in inputs[1:]:
            cache[row, : span.start] = cache[row, span.stop :] = math.nan

    def options_of(row):
        slopes = options.get("alibi_slopes")
        return (
            options
            if slopes is None or slopes.ndim == 1
            else options | {"alibi_slopes": slopes[row]}
        )

    def ours(q, k, v):
        k, v, table = paginate(k, v, page_size) if page_size else (k, v, None)
        v = k[..., :v_dim] if v_dim else v
        counts = torch.tensor(lengths, device=q.device)
        rest = {"return_lse": True, "backend": target.backend, **fixed, **options}
        return tile_attn.decode(q, k, v, counts, page_table=table, **rest)

    def row_by_row(attend, q, k, v):
        v = k[..., :v_dim] if v_dim else v
        results = [
            attend(q[row, None], k[row, None, span], v[row, None, span], **options_of(row))
            for row, span in enumerate(spans)
        ]
        return map(torch.cat, zip(*results, strict=True))

    target.compare(ours, row_by_row, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("dim", [20, 64, 96, 128, 256, 328, 512])
@pytest.mark.parametrize("page_size", [None, 16])
def test_ragged_and_empty_rows(target, dtype, dim, page_size):
    shape = {"dim": dim, "dtype": dtype}
    check_decode(target, [0, 1, 17, 129, 480], page_size=page_size, shape=shape)


@pytest.mark.parametrize("page_size", [1, 5, 240])
def test_page_sizes(target, page_size):
    check_decode(target, [333, 480], page_size=page_size, window=(400, 0))


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (40, 1)])
@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"window": (200, 0)}], ids=["causal", "full", "window"]
)
def test_several_new_tokens(target, heads, kv_heads, options):
    shape = {"heads": heads, "kv_heads": kv_heads}
    check_decode(target, [3, 131, 470], tokens=7, shape=shape, **options)


@pytest.mark.parametrize("dim", [40, 128, 256, 512])
@pytest.mark.parametrize("page_size", [None, 5, 16])
@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), (3, 7), (9, 16)])
def test_rows_that_take_several_warps(target, dim, page_size, tokens, heads):
    shape = {"heads": 2 * heads, "dim": dim}
    lengths = [0, 9, 131, 1440]
    check_decode(target, lengths, capacity=1440, tokens=tokens, page_size=page_size, shape=shape)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_options_in_rows_that_take_several_warps(target, dim):
    options = score_options(target, "softcap alibi_slopes sinks", 3) | {"window": (700, 0)}
    shape = {"dim": dim, "dtype": torch.float16}
    check_decode(
        target, [5, 333, 1440], capacity=1440, tokens=20, page_size=16, shape=shape, **options
    )


@pytest.mark.parametrize("dim", [64, 128, 200, 512])
@pytest.mark.parametrize("page_size", [None, 8, 16, 48, 256, 3])
@pytest.mark.parametrize(
    "options", [{}, {"causal": False, "softcap": 3.0}, {"window": (90, 0)}], ids=str
)
def test_many_new_tokens(kernel, dim, page_size, options):
    """On Hopper the forward kernel takes these, but for a window or an odd page size."""
    target = dataclasses.replace(kernel, gradients=False)
    options = options | score_options(target, "alibi_slopes sinks", 5)
    lengths, shape = [0, 70, 150, 601, 768], {"dim": dim}
    check_decode(
        target, lengths, capacity=768, tokens=400, page_size=page_size, shape=shape, **options
    )


@pytest.mark.parametrize("layout", ["heads first", "stacked", "one row"])
def test_many_new_tokens_and_a_strided_cache(kernel, layout):
    batch = 1 if layout == "one row" else 3
    q, k, v = kernel.inputs(130, 300, batch=batch, heads=32)
    if layout == "heads first":
        k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (k, v))
    elif layout == "stacked":
        k, v = torch.stack([k, v], dim=1).unbind(1)
    out = tile_attn.decode(q, k, v, torch.full((batch,), 211, device="cuda"), backend="cuda")
    assert_near([out], [kernel.attention(q, k[:, :211], v[:, :211], causal=True)])


@pytest.mark.parametrize(
    ("dim", "v_dim"), [(576, 512), (512, 512), (320, 256), (288, 40), (192, 128)]
)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 128), (2, 5)])
@pytest.mark.parametrize("capacity", [112, 1600])
def test_values_that_are_the_first_columns_of_the_keys(target, dim, v_dim, tokens, heads, capacity):
    q, k, _ = target.inputs(tokens, capacity, heads=heads, kv_heads=1, dim=dim)
    lengths = [37, capacity]
    k[0, 37:] = math.nan

    def ours(q, k):
        pages, _, table = paginate(k, k, 16)
        counts = torch.tensor(lengths, device=q.device)
        options = {"page_table": table, "return_lse": True, "backend": target.backend}
        return tile_attn.decode(q, pages, pages[..., :v_dim], counts, **options)

    def row_by_row(attend, q, k):
        rows = [(q[row, None], k[row, None, :length]) for row, length in enumerate(lengths)]
        results = [attend(q, k, k[..., :v_dim], causal=True) for q, k in rows]
        return map(torch.cat, zip(*results, strict=True))

    target.compare(ours, row_by_row, (q, k))


LATENT = {"heads": 16, "kv_heads": 1, "dim": 576, "latent": 512}


@pytest.mark.parametrize("page_size", [None, 5, 8, 48, 240])
@pytest.mark.parametrize(
    ("names", "options"),
    [("", {}), ("sinks", {"causal": False}), ("softcap", {}), ("", {"window": (300, 0)})],
    ids=str,
)
def test_latent_pages_and_options(kernel, page_size, names, options):
    """Hopper's latent kernel leaves a cap, a window and an odd page size to the general one."""
    target = dataclasses.replace(kernel, gradients=False)
    shape = LATENT | {"heads": 4, "kv_heads": 2, "dtype": torch.float16}
    options = options | score_options(target, names, 4) | {"page_size": page_size, "shape": shape}
    check_decode(target, [0, 30, 333, 1440], capacity=1440, tokens=40, **options)


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 504), (320, 264), (576, 40)])
def test_latent_values_of_any_width(target, dim, v_dim):
    """The long row is split, and the others store their own output."""
    shape = {"heads": 5, "kv_heads": 1, "dim": dim, "latent": v_dim}
    check_decode(target, [70, 0, 1280, 9], capacity=1280, tokens=3, page_size=64, shape=shape)


@pytest.mark.parametrize("rows", [1, 20, 140])
def test_latent_rows_of_many_blocks(kernel, rows):
    lengths = [2048 - row * 997 % 2049 for row in range(rows)]
    target = dataclasses.replace(kernel, gradients=False)
    check_decode(target, lengths, capacity=2048, page_size=64, shape=LATENT | {"heads": 2})


@pytest.mark.parametrize(
    ("rows", "shape", "deterministic"),
    [(3, LATENT, False), (20, LATENT, False), (120, {"dim": 80}, True), (120, {"dim": 72}, True)],
    ids=str,
)
def test_more_columns_to_merge_than_the_gpu_has_threads(kernel, rows, shape, deterministic):
    lengths = [2560 - row * 997 % 2561 for row in range(rows)]
    target = dataclasses.replace(kernel, gradients=False)
    options = {"shape": shape | {"heads": 128, "kv_heads": 1}, "deterministic": deterministic}
    check_decode(target, lengths, capacity=2560, page_size=64, **options)


@pytest.mark.parametrize("shape", [{}, {"heads": 40, "kv_heads": 1}, LATENT], ids=str)
@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("options", [{}, {"window": (1500, 0)}], ids=str)
def test_deterministic_splits(kernel, shape, tokens, options):
    target = dataclasses.replace(kernel, gradients=False)
    options = options | {"tokens": tokens, "shape": shape, "page_size": 16, "deterministic": True}
    check_decode(target, [0, 700, 2049, 18000], capacity=18000, **options)


def test_deterministic_rows(decoder):
    options = score_options(decoder, "alibi_slopes sinks", 3)
    check_decode(decoder, [0, 2, 112], capacity=112, deterministic=True, **options)


@pytest.mark.parametrize("lengths", [[20000], [20000, 5, 7001]])
def test_long_rows_are_split(target, lengths):
    check_decode(target, lengths, capacity=20000, page_size=16)


@pytest.mark.parametrize(
    "lengths",
    [
        [3 * row for row in range(69)] + [4096],
        [4096, *[0] * 32, 700, 4095],
        [4096] * 32 + [4000],
        [row * 997 % 4097 for row in range(65)],
        [129] * 40,
        [row * row % 1500 for row in range(256)],
        [1, 4096, 33],
    ],
    ids=["last is long", "most are empty", "nearly even", "ragged", "all are short", "many", "few"],
)
@pytest.mark.parametrize(("heads", "window"), [(4, 4096), (4, 2000), (40, 4096)])
def test_rows_are_split_by_their_real_lengths(kernel, lengths, heads, window):
    target = dataclasses.replace(kernel, gradients=False)
    options = {"sinks": 3 + target.randn(heads), "window": (window, 0), "shape": {"heads": heads}}
    check_decode(target, lengths, capacity=4096, page_size=16, **options)


@pytest.mark.parametrize("page_size", [None, 16])
def test_short_rows_are_not_split(target, page_size):
    check_decode(target, [0, 1, 33, 112], capacity=112, tokens=3, page_size=page_size)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("tokens", [1, 3])
def test_slots_before_the_window_are_never_read(decoder, tokens, page_size):
    check_decode(decoder, [0, 30, 480], tokens=tokens, page_size=page_size, window=(70, 0))


def score_options(target, names, rows):
    options = {
        "softcap": 1.5,
        "alibi_slopes": torch.rand(rows, 4, device=target.device) / 8,
        "sinks": 3 + target.randn(4),
    }
    return {name: options[name] for name in names.split()}


@pytest.mark.parametrize(
    "names", ["softcap", "alibi_slopes", "sinks", "softcap alibi_slopes sinks"]
)
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_score_options(decoder, names, causal):
    options = score_options(decoder, names, 3)
    check_decode(decoder, [0, 2, 112], capacity=112, tokens=3, causal=causal, **options)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize(
    "names", ["softcap", "alibi_slopes", "sinks", "softcap alibi_slopes sinks"]
)
def test_score_options_in_split_rows(target, dim, names):
    options = score_options(target, names, 3) | {"window": (2500, 0), "shape": {"dim": dim}}
    check_decode(target, [0, 3000, 700], capacity=3008, tokens=5, page_size=16, **options)


def test_one_slope_for_each_head(decoder):
    slopes = torch.rand(8, device=decoder.device)[::2]
    check_decode(decoder, [9, 40], capacity=48, alibi_slopes=slopes)


def test_gradients_through_a_cache(general):
    q, k, v = inputs = leaves(general.inputs(2, 48, batch=1))
    lengths = torch.tensor([30], device=general.device)
    out = tile_attn.decode(q, k, v, lengths, window=(9, 0), backend=general.backend)
    dense = general.attention(q, k[:, :30], v[:, :30], window=(9, 0))
    assert_near(torch.autograd.grad(out, inputs, q), torch.autograd.grad(dense, inputs, q))


def test_float32_cache(general):
    target = dataclasses.replace(general, gradients=False)
    check_decode(
        target, [0, 40], capacity=48, tokens=2, page_size=16, shape={"dtype": torch.float32}
    )


@pytest.mark.parametrize("sinks", ["", "sinks"])
def test_empty_cache(decoder, sinks):
    check_decode(decoder, [0, 0], capacity=0, **score_options(decoder, sinks, 2))


@pytest.mark.parametrize("made", ["outside", "inside"])
def test_latent_decode_keeps_its_kernel_when_compiled(kernel, made, monkeypatch):
    q, k = kernel.randn(2, 1, 16, 576), kernel.randn(2, 256, 1, 576)
    k, _, table = paginate(k, k, 64)
    lengths = torch.tensor([256, 70], device="cuda")

    def attend(q, k, v):
        return tile_attn.decode(q, k, k[..., :512] if v is None else v, lengths, page_table=table)

    torch.compiler.reset()
    compiled, expected = torch.compile(attend, fullgraph=True), attend(q, k, None)
    with monkeypatch.context() as patch:
        patch.setattr("tile_attn._torch.run", None)
        assert torch.equal(compiled(q, k, k[..., :512] if made == "outside" else None), expected)
    with pytest.warns(UserWarning, match="slower torch back end"):
        assert_near([compiled(q, k, -k[..., :512])], [-expected])


def test_graph_replays_as_the_cache_grows(any_target):
    q, k, v = any_target("mma").inputs(1, 3000, batch=3)
    lengths = torch.tensor([10, 500, 10], dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tile_attn.decode(q, k, v, lengths, backend="cuda")
    for growth in ([1200, 710, 1200], [1790, 1790, 1790], [-2900, 0, -50]):  # even, full, ragged
        lengths += torch.tensor(growth, device="cuda")
        graph.replay()
        assert torch.equal(out, tile_attn.decode(q, k, v, lengths, backend="cuda"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": torch.tensor([1])}, "lengths must have the batch size"),
        ({"page_table": torch.tensor([[1]])}, "page_table must have the batch size"),
        ({"page_table": torch.tensor([1, 1])}, "page_table must have the shape"),
        ({"k_cache": torch.zeros(5, 4, 8)}, "k_cache must have the shape"),
    ],
)
def test_bad_arguments(change, message):
    good = dict.fromkeys(("q", "k_cache", "v_cache"), torch.zeros(2, 5, 4, 8))
    with pytest.raises(ValueError, match=message):
        tile_attn.decode(**{**good, "lengths": torch.tensor([5, 5]), **change})
