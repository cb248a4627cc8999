"""Logits so large that a row gives all its weight to its highest score, or shares it among ties."""

import pytest
import torch
from attention_reference import assert_as_accurate, assert_near, leaves, reference

import tile_attn

SIZES = [(torch.bfloat16, 1e3), (torch.bfloat16, 1e5), (torch.bfloat16, 1e15), (torch.float16, 1e4)]


def huge_inputs(target, dtype, size, queries, keys, **shape):
    q, k, v = target.inputs(queries, keys, dtype=torch.float32, **shape)
    return (size * q).to(dtype), (size * k).to(dtype), v.to(dtype)


def check_exact(target, inputs, **options):
    inputs = [t.requires_grad_(target.gradients) for t in inputs]
    precise = leaves(t.detach().double() for t in inputs)
    out, lse = target.attention(*inputs, return_lse=True, **options)
    exact, exact_lse = reference(*precise, **options)
    assert torch.equal(out, exact.to(out.dtype))
    torch.testing.assert_close(
        lse.double(), exact_lse, rtol=1e-5, atol=1e-5 * exact_lse.abs().max().item()
    )
    if not target.gradients:
        return
    upstream = torch.randn_like(out)
    q_grad, k_grad, v_grad = torch.autograd.grad(out, inputs, upstream)
    (exact_v_grad,) = torch.autograd.grad(exact, precise[2], upstream.double())
    assert_as_accurate("dv", v_grad, exact_v_grad.to(out.dtype), exact_v_grad)
    # These are zero: the difference of two equal sums, times a key or a query.
    for gradient, factor in ((q_grad, precise[1]), (k_grad, precise[0])):
        assert gradient.abs().max() <= 1e-4 * factor.abs().max()


@pytest.mark.parametrize(("dtype", "size"), SIZES)
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256, 512])
def test_each_row_takes_the_value_of_its_best_key(kernel, dtype, size, dim):
    check_exact(kernel, huge_inputs(kernel, dtype, size, 200, 330, batch=1, dim=dim), causal=True)


@pytest.mark.parametrize("queries", [3, 40], ids=["decoded", "short"])
def test_the_same_where_the_two_passes_take_other_kernels(kernel, queries):
    check_exact(kernel, huge_inputs(kernel, torch.bfloat16, 1e5, queries, 330, batch=1))
    check_exact(kernel, huge_inputs(kernel, torch.bfloat16, 1e5, queries, 50, batch=1))


@pytest.mark.parametrize("heads", [4, 32])
def test_the_same_where_wide_heads_are_decoded(kernel, heads):
    inputs = huge_inputs(kernel, torch.bfloat16, 1e5, 3, 330, batch=1, heads=heads, dim=512)
    check_exact(kernel, inputs)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_the_same_under_a_mask(kernel, dim):
    mask = torch.rand(200, 330, device="cuda") < 0.5
    inputs = huge_inputs(kernel, torch.bfloat16, 1e5, 200, 330, batch=1, dim=dim)
    check_exact(kernel, inputs, mask=mask)


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=["16-bit", "fp32"])
@pytest.mark.parametrize("options", [{}, {"causal": True}], ids=["full", "causal"])
def test_the_same_on_the_general_back_ends(general, dtype, options):
    dtype = dtype or general.dtype
    size = 1e4 if dtype == torch.float16 else 1e5
    q, k, v = huge_inputs(general, dtype, size, 70, 90, batch=1, heads=2)
    # Values of few digits, which even a float32 product on tensor cores returns unchanged.
    check_exact(general, (q, k, v.bfloat16().to(dtype)), **options)


@pytest.mark.parametrize("sign", [1, -1])
def test_tied_scores_share_the_weight(every, sign):
    q, k, v = every.inputs(20, 150, batch=1, heads=2)
    q, k = torch.full_like(q, sign * 8192), torch.full_like(k, 8192)
    out = every.attention(q, k, v.requires_grad_(every.gradients), scale=0.3)
    assert_near([out], [v.double().mean(1, keepdim=True).expand_as(out)])
    if every.gradients:
        assert_near(torch.autograd.grad(out.sum(), v), [torch.full_like(v, 20 / 150)])


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_huge_rows_and_keys_among_ordinary_ones(target, dim):
    q, k, v = target.inputs(300, 500, batch=1, dim=dim)
    # One channel lifts or sinks whole rows, and hides a few keys from all of them.
    q[..., :2] = k[..., :2] = 0
    q[:, 10::70, :, 0], q[:, 11::70, :, 0], k[..., 0] = 128, -128, 128
    q[..., 1], k[:, -140:, :, 1] = 128, -1024
    inputs = [t.requires_grad_(target.gradients) for t in (q, k, v)]
    precise = leaves(t.detach().double() for t in inputs)
    out, exact = target.attention(*inputs), reference(*precise)[0]
    assert_near([out, out[:, 10::70], out[:, 11::70]], [exact, exact[:, 10::70], exact[:, 11::70]])
    if target.gradients:
        upstream = torch.randn_like(out)
        ours = torch.autograd.grad(out, inputs, upstream)
        theirs = torch.autograd.grad(exact, precise, upstream.double())
        assert_near([t[..., 2:] for t in ours], [t[..., 2:] for t in theirs])


@pytest.mark.parametrize("keys", [100, 700], ids=["whole", "split"])
def test_decode(decoder, keys):
    size = 1e4 if decoder.dtype == torch.float16 else 1e5
    q, k, v = huge_inputs(decoder, decoder.dtype, size, 2, keys, batch=1)
    lengths = torch.tensor([keys], device=q.device)
    out = tile_attn.decode(q, k, v, lengths, backend=decoder.backend)
    assert torch.equal(
        out, reference(q.double(), k.double(), v.double(), causal=True)[0].to(q.dtype)
    )

    # Splits of unequal length tie too, and must count by their keys.
    tied = tile_attn.decode(
        q, k[:, :1].expand_as(k), v, lengths, causal=False, backend=decoder.backend
    )
    mean = v.double().mean(1, keepdim=True).repeat_interleave(2, dim=2)
    assert_near([tied], [mean.expand_as(tied)])
