"""The options on Triton and PyTorch, in the dtypes and forms that the CUDA kernels leave."""

import math

import pytest
import torch
from attention_reference import assert_near, leaves, reference

from tile_attn import _torch


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """The other tests fit the PyTorch back end's chunk; these cross several."""
    monkeypatch.setattr(_torch, "_SCORES_PER_CHUNK", 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(50,), (40, 50), (2, 1, 1, 50), (1, 4, 40, 1), (2, 4, 40, 50)])
@pytest.mark.parametrize("boolean", [True, False], ids=["boolean", "additive"])
def test_mask(plain, dtype, shape, boolean):
    mask = plain.randn(*shape, dtype=dtype)
    plain.check(*plain.inputs(40, 50, dtype=dtype), mask=mask > 0 if boolean else mask, causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(40, 70), (70, 40)])
def test_options_together(general, queries, keys):
    general.check(
        *general.inputs(queries, keys, batch=1, dtype=torch.float32),
        window=(25, 3),
        softcap=2.0,
        scale=-0.3,
        alibi_slopes=torch.rand(4, device=general.device),
        mask=torch.rand(queries, 71, device=general.device).gt(0.3)[:, :keys],
    )


def test_additive_mask_that_hides_whole_rows(general):
    q, k, v = general.inputs(70, 90, dim=256, batch=1)
    mask = general.randn(4, 70, 90).index_fill(1, torch.tensor([0, 69], device=q.device), -math.inf)
    general.check(q, k, v[..., :24], mask=mask)


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_rows_under_a_finite_mask_have_the_gradient_of_a_mean(general, hidden):
    q, k, v = general.inputs(40, 40, batch=1, heads=2, dim=16, dtype=torch.float32)
    out = general.attention(q, k, v.requires_grad_(), mask=q.new_full((40, 40), hidden))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], torch.ones_like(v))


def test_head_dim_past_the_kernels(plain):
    q, k, v = plain.inputs(40, 50, dim=300)
    plain.check(q, k, v[..., :24])


def test_gradients_of_mask_slopes_and_lse(plain):
    inputs = [
        *plain.inputs(18, 5, batch=1, heads=2, kv_heads=1, dim=2, dtype=torch.float64),
        plain.randn(18, 5, dtype=torch.float64),
        plain.randn(2, dtype=torch.float64),
    ]

    def attend(q, k, v, mask, slopes):
        return plain.attention(q, k, v, mask=mask, alibi_slopes=slopes, return_lse=True)

    assert torch.autograd.gradcheck(attend, [t.requires_grad_() for t in inputs], fast_mode=True)


@pytest.mark.parametrize("shape", [(4, 70, 80), (2, 1, 1, 80), (2, 4, 70, 1), (2, 4, 70, 80)])
def test_gradient_of_a_learned_bias(general, shape):
    inputs = leaves([*general.inputs(70, 80, dim=16), general.randn(*shape)])
    precise = leaves(t.detach().double() for t in inputs)
    options = {"window": (40, 5), "softcap": 4.0}
    out, lse = general.attention(*inputs[:3], mask=inputs[3], return_lse=True, **options)
    exact, exact_lse = reference(*precise[:3], mask=precise[3], **options)
    gradients = torch.autograd.grad(out.float().square().sum() + lse.sum(), inputs)
    assert gradients[3].dtype == inputs[3].dtype
    assert_near(gradients, torch.autograd.grad(exact.square().sum() + exact_lse.sum(), precise))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16], ids=["boolean", "learned"])
def test_a_new_length_scale_or_window_needs_no_compile(gpu, any_target, monkeypatch, mask_dtype):
    target = any_target("triton")

    def train(queries, keys, **options):
        inputs = leaves(target.inputs(queries, keys, heads=3, kv_heads=1, dim=24))
        mask = target.randn(3, queries, keys, dtype=mask_dtype)
        out = target.attention(
            *inputs, mask=mask.requires_grad_(mask.is_floating_point()), **options
        )
        out.backward(torch.randn_like(out))

    train(64, 64)
    compiles = []
    monkeypatch.setattr(
        "triton.knobs.runtime.jit_cache_hook", lambda **about: compiles.append(about["repr"])
    )
    train(1, 1, scale=1)
    train(33, 70, window=(1, 16))
    train(1, 48, scale=0.3, causal=True)
    assert compiles == []
    train(64, 64, softcap=1.0, dropout_p=0.5, alibi_slopes=torch.ones(3, device="cuda"))
    assert compiles


def test_a_deterministic_learned_bias_is_left_to_pytorch(any_target):
    target = any_target("triton")
    bias = target.randn(5, 5).requires_grad_()
    with pytest.raises(RuntimeError, match="no fixed order"):
        target.attention(*target.inputs(5, 5), mask=bias, deterministic=True)
