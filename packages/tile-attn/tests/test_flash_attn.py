"""The adapters for flash-attn 2 have its signatures and their meaning."""

import inspect
import math

import pytest
import torch
from attention_reference import assert_near, bias_of, heads_first, leaves, paginate, reference

import tile_attn
from tile_attn import _backends, _checks, compat
from tile_attn._call import Options
from tile_attn._triton import support
from tile_attn.compat import _passes, _rotary

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {BOUNDS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
    "index_first_axis": "input, indices",
    "index_put_first_axis": "values, indices, first_axis_dim",
    "pad_input": "hidden_states, indices, batch, seqlen",
    "unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "unpad_input_for_concatenated_sequences": "hidden_states, attention_mask_in_length",
}


@pytest.fixture(params=["cpu", "mma"])
def machine(request, any_target):
    """The adapters pick the back end themselves."""
    return any_target(request.param)


@pytest.fixture(params=["cpu", "torch-gpu", "mma", "wgmma", "triton"])
def steered(request, any_target, monkeypatch):
    """Each back end, as the one that the adapters pick."""
    target, choose = any_target(request.param), _backends.choose
    monkeypatch.setattr(_backends, "choose", lambda call, _: choose(call, target.backend))
    if target.backend == "torch":  # As where Triton cannot compile.
        monkeypatch.setattr(support, "failure", lambda device: "it is a test")
    return target


def integers(values, target):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    assert all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    bare = (str(each.replace(annotation=each.empty)) for each in parameters)
    assert ", ".join(bare) == SIGNATURES[name]


def test_the_six_training_functions_agree():
    (qkv,) = leaves([torch.randn(2, 9, 3, 4, 8)])
    slopes, offsets = torch.rand(2, 4), torch.tensor([0, 9, 18])
    expected = tile_attn.attention(
        *qkv.unbind(2), scale=0.3, causal=True, window=(2, None), softcap=1.5, alibi_slopes=slopes
    )
    options = (0.0, 0.3, True, (2, -1), 1.5, slopes)
    packed, bounds = qkv.flatten(0, 1), (offsets, offsets, 9, 9)
    for out in (
        compat.flash_attn_func(*qkv.unbind(2), *options),
        compat.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
        compat.flash_attn_qkvpacked_func(qkv, *options),
        compat.flash_attn_varlen_func(*packed.unbind(1), *bounds, *options),
        compat.flash_attn_varlen_kvpacked_func(packed[:, 0], packed[:, 1:], *bounds, *options),
        compat.flash_attn_varlen_qkvpacked_func(packed, offsets, 9, *options),
    ):
        results = [
            (t.view_as(expected), torch.autograd.grad(t.square().sum(), qkv, retain_graph=True))
            for t in (out, expected)
        ]
        torch.testing.assert_close(*results)


def test_negative_numbers_turn_options_off():
    q, k, v = torch.randn(3, 1, 5, 2, 8)
    out = compat.flash_attn_func(q, k, v, window_size=(-7, -2), softcap=-1.0)
    assert torch.equal(out, tile_attn.attention(q, k, v))


@pytest.mark.parametrize("convert", [torch.tensor, lambda sides: torch.tensor(sides).numpy()])
def test_a_window_may_be_an_array(steered, convert):
    q, k, v = steered.inputs(3, 9, batch=1, heads=2, dim=16)
    expected = [reference(q.double(), k.double(), v.double(), window=(2, None))[0]]
    for function in (compat.flash_attn_func, compat.flash_attn_with_kvcache):
        assert_near([function(q, k, v, window_size=convert([2, -1]))], expected)


def test_autocast_leaves_a_half_type_as_it_is(machine):
    q = 1e5 * torch.ones(1, 1, 2, 64, dtype=torch.bfloat16, device=machine.device)
    bounds = (integers([0, 1], machine), integers([0, 1], machine), 1, 1)
    with torch.autocast(machine.device, torch.float16):
        outs = [
            compat.flash_attn_func(q, q, q),
            compat.flash_attn_func(q, q, q, return_attn_probs=True)[0],
            compat.flash_attn_varlen_func(q[0], q[0], q[0], *bounds)[None],
            compat.flash_attn_with_kvcache(q, q, q),
        ]
    torch.testing.assert_close(outs, [q] * 4)


def test_probabilities_without_dropout(steered):
    q, k, v = steered.inputs(5, 9, batch=1, heads=2, dim=16)
    *results, weights = compat.flash_attn_func(q, k, v, return_attn_probs=True)
    assert_near(results, reference(q.double(), k.double(), v.double()))
    assert (weights.shape, weights.dtype) == ((0,), q.dtype)


@pytest.mark.parametrize("packed", [False, True])
def test_probabilities_show_what_was_dropped(steered, packed, monkeypatch):
    monkeypatch.setattr(_passes, "_SCORES_PER_BLOCK", 500)
    q, k, v = steered.inputs(21, 18, heads=2, kv_heads=1, dim=16)
    slopes = torch.tensor([[0.1, 0.2], [0.3, 9.0]], device=q.device)  # The last makes weights of 0.
    options = (0.25, None, True, (-1, -1), 0.0, slopes, False, True)
    if packed:
        bounds = (integers([0, 21, 42], steered), integers([0, 18, 36], steered), 21, 18)
        flat = [t.flatten(0, 1) for t in (q, k, v)]
        out, lse, weights = compat.flash_attn_varlen_func(*flat, *bounds, *options)
        assert lse.shape == (2, 42)
        with pytest.raises(ValueError, match="must cover the longest"):
            compat.flash_attn_varlen_func(*flat, *bounds[:3], 17, *options)
    else:
        out, lse, weights = compat.flash_attn_func(q, k, v, *options)
    assert weights.shape == (2, 2, 128, 128)

    bias = bias_of(q, k, causal=True, alibi_slopes=slopes)
    queries, keys, values = heads_first(q.double(), k.double(), v.double())
    exact = (queries @ keys.mT / 4 + bias).softmax(3).nan_to_num()
    signed = weights[..., :21, :18].double()
    assert weights.count_nonzero() == signed.count_nonzero()
    assert_near([signed.abs()], [(exact / exact.amax(3, keepdim=True)).nan_to_num()])
    assert_near([out.view_as(q)], [(exact * (signed >= 0) / 0.75 @ values).transpose(1, 2)])
    visible = bias > -math.inf
    assert 0.15 < (signed[1, 1] < 0).sum() / visible[1, 1].sum() < 0.35


@pytest.mark.parametrize(
    "options",
    [
        Options(causal=True, dropout_p=0.2),
        Options(window=(3, 2), softcap=2.0, alibi_slopes=torch.tensor([0.1, 0.3])),
    ],
    ids=["dropout", "scores"],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_backward_pass_from_the_results_of_more_keys(steered, options, packed, monkeypatch):
    monkeypatch.setattr(_passes, "_SCORES_PER_BLOCK", 200)
    q, k, v = leaves(steered.inputs(14, 11, batch=1, heads=2, kv_heads=1, dim=20))
    slopes = None if options.alibi_slopes is None else options.alibi_slopes.to(q.device)
    options = options._replace(alibi_slopes=slopes, return_lse=True)
    call = _checks.dense_call(q, k, v, options)
    if packed:
        offsets = integers([1, 5, 5, 13], steered), integers([0, 2, 4, 10], steered)
        call = _checks.packed_call(q[0], k[0], v[0], *offsets, options)
    out, lse, _, seed = _passes.forward(call, None)
    other = torch.randn_like(out), torch.randn_like(lse)
    other[1][..., 1] = -math.inf  # This query sees no key in either part.
    out, lse = tile_attn.merge([(out, lse), other])
    upstream = torch.randn_like(out)
    *gradients, dots = _passes.backward(call._replace(seed=seed), out, lse, upstream)
    assert_near(gradients, torch.autograd.grad(out, (q, k, v), upstream))
    rows = slice(1, 13)
    assert_near([dots[..., rows]], [(out.double() * upstream).sum(3).mT[..., rows]])


@pytest.mark.parametrize("side", [0, 1])
def test_a_backward_pass_reports_wrong_offsets(steered, side):
    q, k, v = steered.inputs(9, 9, batch=1, heads=2, dim=16)
    offsets = [integers([0, 4, 9], steered) for _ in "qk"]
    offsets[side][2] = 10
    call = _checks.packed_call(q[0], k[0], v[0], *offsets, Options())
    with pytest.raises(ValueError, match="must not decrease"):
        _passes.backward(call, q, q.new_zeros(1, 2, 9), q)
        tile_attn.synchronize()


def test_packed_queries_against_pages(machine):
    q, k, v = machine.inputs(6, 48, batch=3)
    q_lengths, k_lengths = [6, 2, 4], [48, 2, 17]
    for row, length in enumerate(k_lengths):
        k[row, length:] = v[row, length:] = math.nan
    *pages, table = paginate(k, v, 16)
    table[1, 1:] = -1
    rows = [
        (q[i, None, :queries], k[i, None, :keys], v[i, None, :keys])
        for i, (queries, keys) in enumerate(zip(q_lengths, k_lengths, strict=True))
    ]
    bounds = (integers([0, 6, 8, 12], machine), integers([0, 48, 50, 67], machine), 6, 48)
    queries = torch.cat([row[0][0] for row in rows])
    out = compat.flash_attn_varlen_func(queries, *pages, *bounds, causal=True, block_table=table)
    expected = [reference(*(t.double() for t in row), causal=True)[0][0] for row in rows]
    assert_near([out], [torch.cat(expected)])
    # Queries that need a gradient get a copy of the keys, and then the host checks the indices.
    trained = queries.clone().requires_grad_()
    copied = compat.flash_attn_varlen_func(trained, *pages, *bounds, causal=True, block_table=table)
    assert_near([copied], [out])
    with pytest.raises(ValueError, match="3 sequences of up to 32 keys"):
        compat.flash_attn_varlen_func(trained, *pages, *bounds, block_table=table[:, :2])
    with pytest.raises(ValueError, match="v must match k"):
        compat.flash_attn_varlen_func(
            queries, pages[0], pages[1].repeat(1, 2, 1, 1), *bounds, block_table=table
        )
    table[2, 1] = -1
    with pytest.raises(ValueError, match="the pages in use"):
        compat.flash_attn_varlen_func(trained, *pages, *bounds, block_table=table)
    with pytest.raises(ValueError, match="page"):
        compat.flash_attn_varlen_func(queries, *pages, *bounds, block_table=table)
        tile_attn.synchronize()


def rotated(x, angles, interleaved):
    """Rotary embedding as a product of complex numbers. `angles` is [tokens, pairs]."""
    pairs = angles.shape[1]
    leading = x[..., : 2 * pairs].double()
    paired = (
        leading.unflatten(-1, (pairs, 2)) if interleaved else leading.unflatten(-1, (2, pairs)).mT
    )
    turned = torch.view_as_real(
        torch.view_as_complex(paired.contiguous()) * torch.exp(1j * angles)[:, None]
    )
    turned = (turned if interleaved else turned.mT).flatten(-2)
    return torch.cat([turned, x[..., 2 * pairs :].double()], dim=-1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("pairs", "inplace"), [(10, False), (3, False), (3, True)])
def test_rotating_a_view(steered, interleaved, pairs, inplace):
    whole = steered.randn(2, 3, 2, 4, 20)
    x, before = whole[:, :, 1].transpose(1, 2), whole.clone()
    angles = 6 * torch.rand(4, pairs, dtype=torch.float64, device=x.device)
    expected = torch.stack([rotated(row, angles, interleaved) for row in x])
    tables = angles.cos().float(), angles.sin().float()
    assert_near([_rotary.rotate(x[1], *tables, interleaved)], [expected[1]])
    assert_near([_rotary.rotate(x, *tables, interleaved, inplace)], [expected])
    assert torch.equal(whole[:, :, 0], before[:, :, 0])
    assert torch.equal(whole, before) != inplace


@pytest.mark.parametrize("layout", ["contiguous", "paged", "indexed", "left-padded"])
@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (200, 1)}], ids=["full", "causal", "window"]
)
def test_appending_to_a_cache(machine, layout, rotary, options):
    lengths, new = [0, 14, 600], 3
    starts = [0, 5, 301] if layout == "left-padded" else [0, 0, 0]
    q, k, v = machine.inputs(new, new, batch=3)
    _, *caches = machine.inputs(1, 608, batch=3)
    for cache in caches:
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            cache[row, :start] = cache[row, length:] = math.nan
    expected_caches = [cache.double() for cache in caches]
    angles = 6 * torch.rand(608, 16, dtype=torch.float64, device=machine.device)
    slopes = torch.rand(4, device=machine.device) / 50

    arguments = {"cache_seqlens": integers(lengths, machine)}
    table = torch.arange(3, device=machine.device)[:, None]
    if layout == "paged":
        *caches, table = paginate(*caches, 16)
        arguments["block_table"] = table
    elif layout == "indexed":
        caches = [torch.cat([cache, cache[:1]]).flip(0) for cache in caches]
        table = 3 - table
        arguments["cache_batch_idx"] = table[:, 0]
    elif layout == "left-padded":
        arguments["cache_leftpad"] = integers(starts, machine)
    if rotary:
        arguments |= {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
    out, lse = compat.flash_attn_with_kvcache(
        *(q, *caches, k, v),
        causal=options.get("causal", False),
        window_size=options.get("window", (-1, -1)),
        softcap=5.0,
        alibi_slopes=slopes,
        rotary_interleaved=rotary == "interleaved",
        return_softmax_lse=True,
        **arguments,
    )

    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        end = length + new
        queries, keys = q[row].double(), k[row].double()
        if rotary:
            of_queries = angles[length:end] if options else angles[length : length + 1]
            queries = rotated(queries, of_queries, rotary == "interleaved")
            keys = rotated(keys, angles[length:end], rotary == "interleaved")
        expected_caches[0][row, length:end], expected_caches[1][row, length:end] = keys, v[row]
        used = (cache[row, None, start:end] for cache in expected_caches)
        expected = reference(queries[None], *used, softcap=5.0, alibi_slopes=slopes, **options)
        assert_near([out[row, None], lse[row, None]], expected)
    for cache, expected in zip(caches, expected_caches, strict=True):
        torch.testing.assert_close(cache[table].flatten(1, 2), expected.to(cache), equal_nan=True)
    assert arguments["cache_seqlens"].tolist() == lengths


def test_no_window_rotates_as_an_unlimited_one():
    q, k, v = torch.randn(3, 1, 2, 2, 8)
    arguments = (q, *torch.randn(2, 1, 6, 2, 8), k, v, *torch.randn(2, 6, 4), 3)
    out = compat.flash_attn_with_kvcache(*arguments, window_size=None)
    assert torch.equal(out, compat.flash_attn_with_kvcache(*arguments))


@pytest.mark.parametrize(("cache_seqlens", "keys"), [(None, 20), (7, 7)])
def test_a_cache_without_new_keys(machine, cache_seqlens, keys):
    q, k, v = machine.inputs(2, 20)
    out = compat.flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens)
    assert_near([out], [reference(q.double(), k[:, :keys].double(), v[:, :keys].double())[0]])


def test_a_cache_with_more_rows_than_q(steered):
    q, k, v = steered.inputs(1, 1, heads=2, dim=16)
    _, *caches = steered.inputs(1, 8, batch=3, dim=16)
    expected = [cache.clone() for cache in caches]
    out = compat.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=5)
    expected[0][:2, 5:6], expected[1][:2, 5:6] = k, v
    assert all(map(torch.equal, caches, expected))
    assert_near([out], [reference(q.double(), *(t[:2, :6].double() for t in expected))[0]])


def appending(target, new, **layout):
    """Two rows, against four pages of 4 slots. The first row's tokens go to the very last slots."""
    q, k, v = target.inputs(new, new, heads=2, dim=16)
    _, *caches = target.inputs(1, 4, batch=4, dim=16)
    before = [cache.clone() for cache in caches]
    written = [cache.clone() for cache in caches]
    written[0][3, -new:], written[1][3, -new:] = k[0], v[0]
    layout = {name: integers(values, target) for name, values in layout.items()}

    def append():
        return compat.flash_attn_with_kvcache(q, *caches, k, v, **layout)

    return append, q, caches, before, written


@pytest.mark.parametrize(
    ("new", "layout"),
    [
        (
            1,
            {"cache_seqlens": [3, -1], "block_table": [[3, -1], [-1, -1]]},
        ),  # As transformers pads.
        (1, {"cache_seqlens": [3, -1], "block_table": [[3, -1], [0, 0]]}),
        (1, {"cache_seqlens": [3, 3], "block_table": [[3, -1], [-1, -1]]}),
        (2, {"cache_seqlens": [2, 99], "block_table": [[3, -1], [-1, -1]]}),
        (2, {"cache_seqlens": [2, 2], "cache_batch_idx": [3, -1]}),
    ],
)
def test_a_padded_row_writes_nothing(steered, new, layout):
    append, q, caches, _, written = appending(steered, new, **layout)
    out = append()
    assert all(map(torch.equal, caches, written))
    assert_near([out[:1]], [reference(q[:1].double(), *(t[3:].double() for t in written))[0]])
    assert not out[1].any()


def test_a_batch_of_padding_writes_nothing(steered):
    layout = {"cache_seqlens": [0, 3], "block_table": [[-1], [-1]]}
    append, _, caches, before, _ = appending(steered, 1, **layout)
    assert not append().any()
    assert all(map(torch.equal, caches, before))


@pytest.mark.parametrize(
    ("word", "new", "layout"),
    [
        ("page", 1, {"cache_seqlens": [3, 7], "block_table": [[3, -1], [0, -1]]}),
        ("page", 2, {"cache_seqlens": [2, 4], "block_table": [[3, -1], [0, 4]]}),
        ("page", 1, {"cache_seqlens": [3, 0], "cache_batch_idx": [3, 4]}),
        ("lengths", 1, {"cache_seqlens": [3, 8], "block_table": [[3, -1], [0, 1]]}),
        ("lengths", 2, {"cache_seqlens": [2, -9], "block_table": [[3, -1], [0, 1]]}),
        ("lengths", 2, {"cache_seqlens": [2, 2**31 - 1], "block_table": [[3, -1], [0, 1]]}),
        ("lengths", 1, {"cache_seqlens": [3, 2**31 - 1], "cache_batch_idx": [3, 0]}),
    ],
)
def test_a_token_with_no_place_is_reported_and_not_written(steered, word, new, layout):
    append, _, caches, before, written = appending(steered, new, **layout)
    with pytest.raises(ValueError, match=word):
        append()
        tile_attn.synchronize()
    # A GPU goes on, and so serves the sound row.
    assert any(all(map(torch.equal, caches, allowed)) for allowed in (before, written))


def test_an_append_past_the_capacity(steered):
    append, _, caches, before, _ = appending(steered, 1, cache_seqlens=[4, 5])
    with pytest.raises(ValueError, match="lengths"):
        append()
        tile_attn.synchronize()
    assert all(map(torch.equal, caches, before))


def test_an_append_under_autocast_is_attended_to():
    q, k, v = torch.randn(3, 1, 1, 2, 8)
    with torch.autocast("cpu"):
        out = compat.flash_attn_with_kvcache(q, *torch.zeros(2, 1, 4, 2, 8), k, v, cache_seqlens=0)
    assert torch.equal(out, v.bfloat16())


@pytest.mark.parametrize("new", [1, 2])
def test_padding_needs_no_wait_and_may_change_as_a_graph_replays(kernel, new):
    q, k, v = kernel.inputs(new, new)
    _, *caches = kernel.inputs(1, 16)
    lengths, table = integers([3, 5], kernel), integers([[1], [0]], kernel)

    def append(caches):
        return compat.flash_attn_with_kvcache(
            q, *caches, k, v, cache_seqlens=lengths, block_table=table
        )

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = append(caches)
    table[1], lengths[1] = -1, 0
    expected = [cache.clone() for cache in caches]
    expected[0][1, 3 : 3 + new], expected[1][1, 3 : 3 + new] = k[0], v[0]
    graph.replay()
    assert all(map(torch.equal, caches, expected))
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = append(expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, again)


def test_appending_replays_in_a_graph(any_target):
    kernel = any_target("mma")
    q, k, v = kernel.inputs(1, 1)
    _, *caches = kernel.inputs(1, 64)
    cos, sin = kernel.randn(2, 64, 16)
    lengths = integers([3, 40], kernel)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = compat.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths)
    for _ in range(2):
        copies = [cache.clone() for cache in caches]
        graph.replay()
        assert torch.equal(out, compat.flash_attn_with_kvcache(q, *copies, k, v, cos, sin, lengths))
        lengths += 1


def test_a_gradient_through_a_cache_raises():
    k_cache, v_cache = torch.randn(2, 1, 4, 2, 8)
    new = torch.randn(1, 1, 2, 8, requires_grad=True)
    out = compat.flash_attn_with_kvcache(new, k_cache, v_cache, new, new, cache_seqlens=2)
    assert not k_cache.requires_grad
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


NEW, TABLE = torch.ones(2, 1, 2, 8), torch.ones(9, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "k together with v"),
        ({"rotary_cos": TABLE}, "rotary_cos together with rotary_sin"),
        ({"k": None, "v": None, "rotary_cos": TABLE, "rotary_sin": TABLE}, "need k and v"),
        ({"rotary_cos": TABLE.T, "rotary_sin": TABLE.T}, "at most 4"),
        ({"cache_seqlens": None}, "needs cache_seqlens"),
        ({"cache_seqlens": torch.tensor([1])}, "cache_seqlens must have the batch size"),
        ({"cache_seqlens": 10}, "between 0 and 9"),
        ({"rotary_cos": TABLE[:3], "rotary_sin": TABLE[:3]}, "position"),
        ({"q": NEW[..., :4]}, "share a head dim"),
        ({"cache_leftpad": torch.tensor([1])}, "cache_leftpad must have the batch size"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"k": NEW[:1]}, "to fit k_cache"),
        ({"v": NEW.half()}, "to fit v_cache"),
        (
            {"block_table": torch.tensor([[0], [1]]), "cache_batch_idx": torch.tensor([0, 1])},
            "both",
        ),
    ],
)
def test_bad_cache_arguments_write_nothing(change, message):
    good = dict.fromkeys(("q", "k", "v"), NEW) | {"cache_seqlens": 3}
    caches = {name: torch.zeros(2, 9, 2, 8) for name in ("k_cache", "v_cache")}
    with pytest.raises(ValueError, match=message):
        compat.flash_attn_with_kvcache(**good | caches | change)
    assert not any(cache.any() for cache in caches.values())


def test_bad_training_arguments():
    q = torch.zeros(1, 5, 2, 8)
    with pytest.raises(TypeError, match="window must be a pair"):
        compat.flash_attn_func(q, q, q, window_size=torch.tensor([1, 2, 3]))
    with pytest.raises(ValueError, match=r"kv must have the shape \[batch, length, 2, heads"):
        compat.flash_attn_kvpacked_func(q, torch.stack([q, q, q], dim=2))


def test_unpadding_and_padding_again():
    (states,) = leaves([torch.randn(2, 4, 3)])
    mask = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    tokens, indices, offsets, longest, used = compat.unpad_input(states, mask)
    assert torch.equal(tokens, states[mask.bool()])
    assert (indices.tolist(), offsets.tolist(), longest) == ([1, 2, 4, 5, 6], [0, 2, 5], 3)
    assert offsets.dtype == used.dtype == torch.int32
    padded = compat.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, states * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), states)[0][..., 0], mask.float())

    unused = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]])
    _, _, offsets, longest, used = compat.unpad_input(states, mask, unused)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 6], 4, [2, 3])
    with pytest.raises(ValueError, match="the mask must have the shape"):
        compat.unpad_input(states, mask[:, :3])


def test_unpadding_rows_of_several_sequences():
    states, lengths = torch.randn(2, 4, 3), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, indices, offsets, longest = compat.unpad_input_for_concatenated_sequences(
        states, lengths
    )
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    assert torch.equal(tokens, states.flatten(0, 1)[indices])
