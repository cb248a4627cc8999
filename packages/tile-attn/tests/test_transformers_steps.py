"""A plain step of generation goes straight to the CUDA kernel, and no other call does."""

import types

import pytest
import torch
from attention_reference import assert_near, reference

from tile_attn import _backends
from tile_attn._transformers.attend import attend

LAYER = types.SimpleNamespace(is_causal=True, training=True)
KEYS = 300


@pytest.fixture
def checked_calls(monkeypatch):
    seen, run = [], _backends.run
    monkeypatch.setattr(_backends, "run", lambda call, name: seen.append(call) or run(call, name))
    return seen


def step(q, k, v, mask=None, **arguments):
    return attend(LAYER, *(t.transpose(1, 2) for t in (q, k, v)), mask, **arguments)[0]


def assert_exact(out, inputs, **options):
    assert_near([out], [reference(*(t.double() for t in inputs), **options)[0]])


@pytest.mark.parametrize("dim", [64, 72, 256])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {}),
        ({"scaling": 0.3}, {"scale": 0.3}),
        ({"is_causal": False}, {}),
        ({"sliding_window": 5}, {"window": (4, 0)}),
    ],
    ids=str,
)
def test_a_plain_step(kernel, checked_calls, dim, arguments, options):
    inputs = kernel.inputs(1, KEYS, dim=dim)
    assert_exact(step(*inputs, **arguments), inputs, **options)
    assert not checked_calls


def test_no_option_is_lost(kernel):
    inputs = kernel.inputs(1, KEYS)
    bias, sinks = 3 * kernel.randn(2, 4, 1, KEYS), 6 + kernel.randn(4)
    first = torch.zeros(2, 1, 1, dtype=torch.long, device="cuda")
    assert_exact(step(*inputs, bias > 0), inputs, mask=bias > 0)
    assert_exact(step(*inputs, position_bias=bias), inputs, mask=bias)
    assert_exact(step(*inputs, s_aux=sinks), inputs, sinks=sinks)
    assert_exact(step(*inputs, softcap=0.5), inputs, softcap=0.5)
    assert_exact(step(*inputs, scaling=-0.2), inputs, scale=-0.2)
    assert_exact(step(*inputs, indices=first), inputs, mask=torch.arange(KEYS, device="cuda") == 0)
    assert not torch.equal(step(*inputs, dropout=0.5), step(*inputs))


@pytest.mark.parametrize(("dim", "dtype"), [(20, torch.half), (64, torch.float32)], ids=str)
def test_what_the_kernel_cannot_take_is_still_served(kernel, dim, dtype):
    inputs = kernel.inputs(1, KEYS, dim=dim, dtype=dtype)
    assert_exact(step(*inputs), inputs)


def test_gradients_and_autocast(kernel):
    q, k, v = kernel.inputs(1, KEYS, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.half):
        assert step(q, k, v).dtype == torch.half
    step(q, k, v.requires_grad_()).sum().backward()
    assert v.grad.abs().sum() > 0


def test_a_bad_step_gets_the_usual_message(kernel):
    q, k, v = kernel.inputs(1, KEYS)
    with pytest.raises(TypeError, match=r"k is torch\.float32 but q is"):
        step(q, k.float(), v)
    with pytest.raises(ValueError, match="window must hold counts"):
        step(q, k, v, sliding_window=-3)
