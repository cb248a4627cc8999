"""`attention_varlen` against the reference, applied to each sequence alone."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

import tile_attn


def check_packed(target, q_lengths, k_lengths, *, padding=(0, 0), dim=64, heads=4, **options):
    """`padding` rows of NaN lie before the first sequence and after the last."""
    bounds = [list(accumulate(lengths, initial=padding[0])) for lengths in (q_lengths, k_lengths)]
    q_bounds, k_bounds = bounds
    totals = [bound[-1] + padding[1] for bound in bounds]
    inputs = [t[0] for t in target.inputs(*totals, batch=1, heads=heads, dim=dim)]
    for tensor in inputs:
        tensor[: padding[0]] = tensor[len(tensor) - padding[1] :] = math.nan
    offsets = [torch.tensor(bound, dtype=torch.int32, device=target.device) for bound in bounds]

    def ours(q, k, v):
        return tile_attn.attention_varlen(
            q, k, v, *offsets, return_lse=True, backend=target.backend, **options
        )

    def one_by_one(attend, q, k, v):
        results = [
            attend(q[None, a:b], k[None, c:d], v[None, c:d], **options)
            for (a, b), (c, d) in zip(pairwise(q_bounds), pairwise(k_bounds), strict=True)
        ]
        out, lse = (torch.cat([r[axis][0] for r in results], dim=axis) for axis in (0, 1))
        pad = torch.nn.functional.pad
        return pad(out, (0, 0, 0, 0, *padding)), pad(lse, padding, value=-math.inf)

    target.compare(ours, one_by_one, inputs)


@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (40, 9)}], ids=["full", "causal", "window"]
)
def test_mixed_and_empty_lengths(target, dim, options):
    q_lengths = [0, 130, 1, 0, 257, 64, 40, 0]
    k_lengths = [0, 130, 300, 17, 100, 64, 0, 0]
    check_packed(target, q_lengths, k_lengths, dim=dim, **options)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_padding_is_zeroed_and_never_read(target, dim):
    check_packed(target, [70, 150], [90, 33], padding=(5, 200), dim=dim)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_many_sequences(kernel, dim):
    lengths = torch.randint(0, 700, (24,)).tolist()
    check_packed(kernel, lengths, lengths, dim=dim, heads=12, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_nothing_before_the_tensor_is_touched(kernel, dim):
    """A fresh gigabyte has unmapped memory before it, and these rows are far apart."""
    torch.cuda.empty_cache()
    memory = torch.empty(2**29, dtype=torch.bfloat16, device="cuda")
    compact = torch.cat(kernel.inputs(140, 140, batch=1, heads=2, dim=dim), dim=2)[0]
    spread = memory.as_strided(compact.shape, (2**21, dim, 1)).copy_(compact)
    offsets = torch.tensor([0, 10, 10, 140], device="cuda")
    outs = [
        tile_attn.attention_varlen(*t.chunk(3, dim=1), offsets, backend="cuda")
        for t in (spread, compact)
    ]
    assert torch.equal(*outs)


def test_empty_sequences_and_padding_together(every):
    check_packed(every, [0, 70, 5, 9], [3, 130, 0, 9], padding=(70, 3), window=(80, 2))


def test_sinks_leave_the_padding_alone(every):
    check_packed(every, [0, 70, 5, 9], [3, 130, 0, 9], padding=(70, 3), sinks=every.randn(4))


def test_few_key_heads(kernel):
    check_packed(kernel, [500, 0, 130], [400, 7, 300], padding=(5, 20), heads=32, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_a_cap_and_slopes(kernel, dim):
    options = {"softcap": 2.0, "alibi_slopes": torch.rand(4, device="cuda") / 8, "window": (150, 9)}
    check_packed(kernel, [0, 270, 5, 90], [3, 330, 0, 9], padding=(70, 3), dim=dim, **options)


def test_slopes_for_each_sequence(every):
    q, k, v = every.inputs(20, 20)
    slopes = torch.rand(2, 4, device=every.device)
    offsets = torch.tensor([0, 20, 40], device=every.device)
    packed = tile_attn.attention_varlen(
        *(t.flatten(0, 1) for t in (q, k, v)), offsets, alibi_slopes=slopes, backend=every.backend
    )
    torch.testing.assert_close(packed, every.attention(q, k, v, alibi_slopes=slopes).flatten(0, 1))
