"""The adapters for flash-attn 2 have its signatures and their meaning."""

import inspect
import math

import pytest
import torch
from attention_reference import assert_near, leaves, paginate, reference

import tile_attn
from tile_attn import compat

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
    with pytest.raises(ValueError, match="3 sequences of up to 32 keys"):
        compat.flash_attn_varlen_func(queries, *pages, *bounds, block_table=table[:, :2])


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


@pytest.mark.parametrize(("cache_seqlens", "keys"), [(None, 20), (7, 7)])
def test_a_cache_without_new_keys(machine, cache_seqlens, keys):
    q, k, v = machine.inputs(2, 20)
    out = compat.flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens)
    assert_near([out], [reference(q.double(), k[:, :keys].double(), v[:, :keys].double())[0]])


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


NEW, TABLE = torch.zeros(2, 1, 2, 8), torch.zeros(9, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "k together with v"),
        ({"rotary_cos": TABLE}, "rotary_cos together with rotary_sin"),
        ({"k": None, "v": None, "rotary_cos": TABLE, "rotary_sin": TABLE}, "need k and v"),
        ({"rotary_cos": TABLE.T, "rotary_sin": TABLE.T}, "at most 4"),
        ({"cache_seqlens": None}, "needs cache_seqlens"),
        ({"cache_seqlens": torch.tensor([1])}, "cache_seqlens must have the batch size"),
        ({"k": NEW[:1]}, "to fit k_cache"),
        ({"v": NEW.half()}, "to fit v_cache"),
        (
            {"block_table": torch.tensor([[0], [1]]), "cache_batch_idx": torch.tensor([0, 1])},
            "both",
        ),
    ],
)
def test_bad_cache_arguments(change, message):
    good = dict.fromkeys(("q", "k", "v"), NEW) | {"cache_seqlens": 3}
    caches = {name: torch.zeros(2, 9, 2, 8) for name in ("k_cache", "v_cache")}
    with pytest.raises(ValueError, match=message):
        compat.flash_attn_with_kvcache(**good | caches | change)


def test_bad_training_arguments():
    q = torch.zeros(1, 5, 2, 8)
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        compat.flash_attn_func(q, q, q, return_attn_probs=True)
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
