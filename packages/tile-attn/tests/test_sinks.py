"""`sinks`: one more logit in each row's softmax, which has no value."""

import math

import pytest
import torch
from attention_reference import assert_near, leaves, reference

import tile_attn
from tile_attn import _torch


def check_sinks(target, queries, keys, *, dim=64, **options):
    """Many heads, so that the sinks' gradient is a fair sample of its rounding errors."""
    heads = 128 if target.device == "cuda" else 16
    inputs = target.inputs(queries, keys, batch=1, heads=heads, dim=dim)
    target.compare(
        lambda *qkv: target.attention(*qkv[:3], sinks=qkv[3], return_lse=True, **options),
        lambda attend, *qkv: attend(*qkv[:3], sinks=qkv[3], **options),
        (*inputs, 2 + target.randn(heads)),
    )


@pytest.mark.parametrize("dim", [20, 64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (40, 0)}], ids=["full", "causal", "window"]
)
def test_matches_reference(kernel, dim, options):
    check_sinks(kernel, 210, 150, dim=dim, **options)


def test_the_pytorch_back_end_in_chunks(plain, monkeypatch):
    monkeypatch.setattr(_torch, "_SCORES_PER_CHUNK", 1)
    check_sinks(plain, 70, 50, window=(20, 0))


def test_rows_that_see_only_their_sink(every):
    check_sinks(every, 50, 20, causal=True)


def test_no_keys_at_all(every):
    check_sinks(every, 5, 0)


def test_sinks_are_neither_scaled_nor_capped(general):
    check_sinks(general, 20, 30, scale=0.3, softcap=1.5)


def test_sinks_far_from_the_scores(every):
    sinks = torch.tensor([-math.inf, -3e4, 3e4, 90], device=every.device)
    inputs = every.inputs(30, 20, batch=1)
    every.check(*inputs, causal=True, sinks=sinks.to(every.dtype))


def test_gradient_of_sinks_alone_through_both_results(trainable):
    q, k, v = (t[0] for t in trainable.inputs(40, 40, batch=1))
    q[35:] = math.nan
    (sinks,) = leaves([trainable.randn(8, dtype=torch.float32)[::2]])
    offsets = torch.tensor([0, 35], device=q.device)
    out, lse = tile_attn.attention_varlen(
        q, k, v, offsets, sinks=sinks, return_lse=True, backend=trainable.backend
    )
    exact, exact_lse = reference(*(t[None, :35].double() for t in (q, k, v)), sinks=sinks)
    assert_near(
        torch.autograd.grad(out.float().square().sum() - lse[:, :35].sum(), sinks),
        torch.autograd.grad(exact.square().sum() - exact_lse.sum(), sinks),
    )


def test_merge_with_the_sinks_in_one_part(target):
    sinks = 3 + target.randn(4)

    def in_parts(q, k, v):
        first = target.attention(q, k[:, :70], v[:, :70], sinks=sinks, return_lse=True)
        return tile_attn.merge([first, target.attention(q, k[:, 70:], v[:, 70:], return_lse=True)])

    target.compare(in_parts, lambda attend, *qkv: attend(*qkv, sinks=sinks), target.inputs(90, 200))
