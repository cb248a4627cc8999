"""`decode` with `q_offsets`: rows with any number of new tokens, each judged by the reference."""

import dataclasses
import math
from itertools import accumulate, pairwise

import pytest
import torch
from attention_reference import assert_near, leaves, paginate

import tile_attn
from tile_attn import compat

# Each row's new tokens and keys. The fifth has more of the former.
ROWS = [(1, 480), (200, 333), (0, 90), (8, 8), (9, 4), (1, 0), (70, 470), (3, 129), (129, 129)]


@pytest.fixture(params=["cpu", "mma", "wgmma"])
def target(request, any_target):
    return dataclasses.replace(any_target(request.param), gradients=False)


def integers(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def check_mixed(target, rows, *, capacity=480, page_size=16, padding=(0, 0), shape=(), **options):
    counts, lengths = zip(*rows, strict=True)
    offsets = list(accumulate(counts, initial=padding[0]))
    shape = dict(shape)
    v_dim = shape.pop("latent", None)
    q, k, v = target.inputs(1, capacity, batch=len(rows), **shape)
    q = target.randn(offsets[-1] + padding[1], *q.shape[2:], dtype=q.dtype)
    q[: offsets[0]] = q[offsets[-1] :] = math.nan
    deterministic = options.pop("deterministic", False)
    options = {"causal": True, **options}
    left = options.get("window", (capacity, 0))[0]
    spans = [slice(max(keys - count - left, 0), keys) for count, keys in rows]
    for row, span in enumerate(spans):
        for cache in (k, v):
            cache[row, : span.start] = cache[row, span.stop :] = math.nan

    def ours(q, k, v):
        k, v, table = paginate(k, v, page_size) if page_size else (k, v, None)
        out, lse = tile_attn.decode(
            *(q, k, k[..., :v_dim] if v_dim else v, integers(target, lengths)),
            page_table=table,
            q_offsets=integers(target, offsets),
            deterministic=deterministic,
            return_lse=True,
            backend=target.backend,
            **options,
        )
        for outside in (slice(offsets[0]), slice(offsets[-1], None)):
            assert not out[outside].any()
            assert (lse[:, outside] == -math.inf).all()
        return out[offsets[0] : offsets[-1]], lse[:, offsets[0] : offsets[-1]]

    def row_by_row(attend, q, k, v):
        outs, lses = [], []
        for row, (span, (start, stop)) in enumerate(zip(spans, pairwise(offsets), strict=True)):
            own = (
                {"alibi_slopes": options["alibi_slopes"][row]} if "alibi_slopes" in options else {}
            )
            cache = (t[row, None, span] for t in (k, k[..., :v_dim] if v_dim else v))
            out, lse = attend(q[None, start:stop], *cache, **options | own)
            outs.append(out[0])
            lses.append(lse[0])
        return torch.cat(outs), torch.cat(lses, dim=1)

    target.compare(ours, row_by_row, (q, k, v))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("dim", [20, 64, 128, 256, 512])
@pytest.mark.parametrize("page_size", [None, 5, 16])
def test_decodes_and_prefills(target, dtype, dim, page_size):
    check_mixed(target, ROWS, page_size=page_size, shape={"dim": dim, "dtype": dtype})


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (14, 2), (16, 1), (80, 1)])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": False}, {"window": (50, 0)}, {"causal": False, "window": (50, 7)}],
    ids=str,
)
def test_groups_and_windows(target, heads, kv_heads, options):
    check_mixed(target, ROWS, shape={"heads": heads, "kv_heads": kv_heads}, **options)


@pytest.mark.parametrize("page_size", [5, 16])
@pytest.mark.parametrize("padding", [(0, 0), (0, 3), (2, 150)])
def test_score_options_and_padding(target, page_size, padding):
    slopes = torch.rand(len(ROWS), 4, device=target.device) / 8
    options = {"softcap": 3.0, "alibi_slopes": slopes, "sinks": 3 + target.randn(4)}
    check_mixed(target, ROWS, page_size=page_size, padding=padding, **options)


@pytest.mark.parametrize("page_size", [5, 16])
def test_deterministic(target, page_size):
    options = {"page_size": page_size, "padding": (2, 3), "deterministic": True}
    check_mixed(target, [*ROWS, (1, 2400), (7, 1300)], capacity=2400, **options)


def test_latent_cache(target):
    check_mixed(target, ROWS, shape={"heads": 16, "kv_heads": 1, "dim": 576, "latent": 512})


@pytest.mark.parametrize(
    "counts",
    [[1] * 40, [4] * 40, [0] * 38 + [2, 30], [130, 131], [1] * 39 + [300], [1, 1, 2, 9] * 75],
    ids=["decodes", "speculation", "mostly idle", "prefills", "one prefill", "many rows"],
)
@pytest.mark.parametrize("heads", [4, 16])
def test_long_rows_are_split(kernel, counts, heads):
    rows = [(count, 4096 - row * 997 % 4097) for row, count in enumerate(counts)]
    target = dataclasses.replace(kernel, gradients=False)
    check_mixed(target, rows, capacity=4096, shape={"heads": heads}, sinks=3 + target.randn(heads))


@pytest.mark.parametrize(("tokens", "rows"), [(0, 0), (0, 2), (5, 0), (5, 2)])
def test_no_row_has_tokens(target, tokens, rows):
    q, (_, k, v) = target.randn(tokens, 4, 64), target.inputs(1, 16, batch=rows)
    lengths, offsets = integers(target, [-7] * rows), integers(target, [0] * (rows + 1))
    target.poison_allocator()
    out = tile_attn.decode(q, k, v, lengths, q_offsets=offsets, backend=target.backend)
    assert torch.equal(out, torch.zeros_like(q))


def small_batch(target, tokens=150):
    """Returns a call of q, the offsets and the lengths, and a q for it."""
    k, v, table = paginate(*target.inputs(1, 2048, batch=3)[1:], 16)

    def attend(q, offsets, lengths, table=table):
        return tile_attn.decode(
            q, k, v, lengths, page_table=table, q_offsets=offsets, backend=target.backend
        )

    return attend, target.randn(tokens, 4, 64)


@pytest.mark.parametrize(
    ("word", "offsets", "lengths", "page"),
    [
        ("offsets", [-1, 1, 2, 150], [9, 9, 200], 0),
        ("offsets", [0, 1, 2, 151], [9, 9, 200], 0),
        ("offsets", [0, 150, 0, 150], [9, 9, 200], 0),
        ("lengths", [0, 1, 2, 150], [-1, 9, 200], 0),
        ("lengths", [0, 1, 2, 150], [9, 9, 2049], 0),
        ("page", [0, 1, 2, 150], [9, 0, 0], 384),
        ("page", [0, 1, 2, 150], [0, 0, 200], -1),
    ],
)
def test_wrong_indices(target, word, offsets, lengths, page):
    attend, q = small_batch(target)
    table = integers(target, [[page] * 128] * 3)
    with pytest.raises(ValueError, match=word):
        attend(q, integers(target, offsets), integers(target, lengths), table)
        tile_attn.synchronize()


def test_a_graph_replays_as_the_mix_changes(kernel):
    attend, q = small_batch(kernel)
    offsets, lengths = integers(kernel, [0, 1, 2, 3]), integers(kernel, [1, 1, 1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(q, offsets, lengths).clone()
    for step in ([0, 1, 2, 150], [0, 70, 70, 141], [0, 1, 2, 3], [0, 147, 149, 150]):
        offsets.copy_(integers(kernel, step))
        lengths += 500
        graph.replay()
        assert torch.equal(out, attend(q, offsets, lengths))


def test_later_work_waits_for_a_prefill_that_outlasts_the_decodes(kernel):
    capacity = 32768
    q, (_, k, v) = kernel.randn(129, 4, 64), kernel.inputs(1, capacity)
    offsets, lengths = integers(kernel, [0, 1, 129]), integers(kernel, [1, capacity])
    expected = tile_attn.decode(q, k, v, lengths, q_offsets=offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tile_attn.decode(q, k, v, lengths, q_offsets=offsets)
        seen = out + 0
    out.zero_()
    graph.replay()
    assert torch.equal(seen, expected)


def test_compiled(kernel):
    attend, q = small_batch(kernel)
    arguments = (q, integers(kernel, [0, 1, 140, 150]), integers(kernel, [2000, 300, 10]))
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), attend(*arguments))


def test_compat_neither_copies_nor_waits(kernel):
    k, v, table = paginate(*kernel.inputs(1, 2048, batch=3)[1:], 16)
    q, offsets = kernel.randn(150, 4, 64), integers(kernel, [0, 1, 140, 150])
    k_offsets = integers(kernel, [0, 2000, 2300, 2310])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = compat.flash_attn_varlen_func(
            q, k, v, offsets, k_offsets, 139, 2000, causal=True, block_table=table
        )
    graph.replay()
    expected = tile_attn.decode(q, k, v, k_offsets.diff(), page_table=table, q_offsets=offsets)
    assert torch.equal(out, expected)


def test_gradients_are_left_to_pytorch(plain):
    q, k, v = inputs = leaves([plain.randn(9, 4, 64), *plain.inputs(1, 48)[1:]])
    options = {"lengths": integers(plain, [30, 20]), "q_offsets": integers(plain, [0, 1, 9])}
    assert tile_attn.explain(q, k, v, **options).backend == "torch"
    out = tile_attn.decode(q, k, v, backend="torch", **options)
    first = plain.attention(q[None, :1], k[:1, :30], v[:1, :30], causal=True)
    second = plain.attention(q[None, 1:], k[1:, :20], v[1:, :20], causal=True)
    dense = torch.cat([first[0], second[0]])
    assert_near(torch.autograd.grad(out, inputs, q), torch.autograd.grad(dense, inputs, q))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(1, 5, 4, 8)}, r"q must have the shape \[new tokens"),
        ({"q_offsets": torch.tensor([0, 5])}, "lengths must have the batch size"),
        ({"q_offsets": torch.zeros(0, dtype=torch.int32)}, "one more entry"),
        (dict.fromkeys(("k_cache", "v_cache"), torch.zeros(3, 5, 4, 8)), "k_cache must have the"),
    ],
)
def test_bad_arguments(change, message):
    good = dict.fromkeys(("k_cache", "v_cache"), torch.zeros(2, 5, 4, 8))
    good |= {"lengths": torch.tensor([5, 5]), "q_offsets": torch.tensor([0, 1, 5])}
    with pytest.raises(ValueError, match=message):
        tile_attn.decode(**{"q": torch.zeros(5, 4, 8), **good, **change})


@pytest.mark.parametrize("rows", [64, 250])
def test_every_run_gives_the_same_bits(kernel, rows):
    """Where a ragged row is split depends on its place among the others."""
    _, k, v = kernel.inputs(1, 4096, batch=rows, heads=8)
    lengths = integers(kernel, [4096 - row * 997 % 4000 for row in range(rows)])
    offsets = integers(kernel, [*range(0, 4 * rows, 4), 4 * rows + 70])
    q = kernel.randn(4 * rows + 70, 8, k.shape[3])
    first, *others = (
        tile_attn.decode(q, k, v, lengths, q_offsets=offsets, backend="cuda") for _ in range(200)
    )
    assert all(torch.equal(out, first) for out in others)
