"""The private passes, as ring attention, diffusers and xformers call them."""

import inspect

import pytest
import torch

import tile_attn
from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn import flash_attn_interface as interface

SCALE = 0.2
OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": SCALE,
    "causal": False,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "alibi_slopes": None,
}
BOUNDS = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
BACKWARD = ["dout", "q", "k", "v", "out", "softmax_lse", "dq", "dk", "dv"]
PARAMETERS = {
    "forward": [*"qkv", *OPTIONS, "return_softmax"],
    "varlen_forward": [
        *("q", "k", "v", *BOUNDS, *OPTIONS, "return_softmax"),
        *("block_table", "leftpad_k", "seqused_k", "zero_tensors"),
    ],
    "backward": [*BACKWARD, *OPTIONS, "deterministic", "rng_state"],
    "varlen_backward": [*BACKWARD, *BOUNDS, *OPTIONS, "deterministic", "rng_state", "zero_tensors"],
}


@pytest.fixture
def place(place):
    return place | {"dtype": torch.float16}


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs.double()).norm() <= 0.003 * theirs.double().norm()


def inputs(place, *axes):
    return [torch.randn(*axes, heads, 32, **place).requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize("name", PARAMETERS)
def test_callers_can_read_the_parameters(name):
    function = getattr(interface, f"_flash_attn_{name}")._init_fn
    assert inspect.getfullargspec(function).args == PARAMETERS[name]
    wrapped = getattr(interface, f"_wrapped_flash_attn_{name}")
    assert wrapped.default.name() == f"flash_attn::_flash_attn_{name}"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_a_ring_equals_the_whole(place, packed, causal):
    ranks, share = 3, 40
    whole = inputs(place, 2, ranks * share)
    expected = flash_attn_func(*whole, softmax_scale=SCALE, causal=causal, softcap=3.0)
    upstream = torch.randn_like(expected)
    expected_gradients = torch.autograd.grad(expected, whole, upstream)

    qs, ks, vs, douts = (
        [part.flatten(0, 1) if packed else part for part in t.detach().chunk(ranks, 1)]
        for t in (*whole, upstream)
    )
    forward, backward, options = (
        interface._flash_attn_forward,
        interface._flash_attn_backward,
        OPTIONS | {"softcap": 3.0},
    )
    if packed:
        forward = interface._flash_attn_varlen_forward
        backward = interface._flash_attn_varlen_backward
        offsets = torch.arange(3, dtype=torch.int32, device=place["device"]) * share
        options |= dict(zip(BOUNDS, (offsets, offsets, share, share), strict=True))
    outs, sums = [], [[0] * ranks for _ in "qkv"]
    for rank, q in enumerate(qs):
        steps = {
            other: options | {"causal": causal and other == rank}
            for other in range(rank + 1 if causal else ranks)
        }
        out, lse = tile_attn.merge(
            forward(q, ks[i], vs[i], **step, return_softmax=False)[:2] for i, step in steps.items()
        )
        outs.append(out)
        dq, (dk, dv) = torch.empty_like(q), torch.stack([ks[0], vs[0]], -3).unbind(-3)
        for i, step in steps.items():
            tensors = (douts[rank], q, ks[i], vs[i], out, lse.mT.contiguous().mT, dq, dk, dv)
            dots = backward(*tensors, **step, deterministic=False)
            for total, at, gradient in zip(sums, (rank, i, i), (dq, dk, dv), strict=True):
                total[at] = total[at] + gradient.float()
        assert_near([dots[..., : q.shape[-3]]], [(out.float() * douts[rank]).sum(-1).mT])

    joined = [
        torch.cat([part.reshape(2, share, -1, 32) for part in parts], 1) for parts in (outs, *sums)
    ]
    assert_near(joined, (expected, *expected_gradients))


def test_the_state_repeats_dropout(place):
    q, k, v = inputs(place, 2, 50)
    torch.manual_seed(1)
    expected = flash_attn_func(q, k, v, 0.3, SCALE)
    upstream = torch.randn_like(expected)
    options = OPTIONS | {"dropout_p": 0.3}
    torch.manual_seed(1)
    out, lse, weights, state = interface._wrapped_flash_attn_forward(
        q, k, v, *options.values(), False
    )
    assert weights.numel() == 0
    gradients = [torch.empty_like(t) for t in (q, k, v)]
    arguments = (upstream, q, k, v, out, lse, *gradients, *options.values(), False)
    with torch.no_grad():
        interface._wrapped_flash_attn_backward(*arguments, state)
        for wrong in (None, torch.get_rng_state().to(q.device)):
            with pytest.raises(ValueError, match="rng_state"):
                interface._wrapped_flash_attn_backward(*arguments, wrong)
    assert_near([out, *gradients], [expected, *torch.autograd.grad(expected, (q, k, v), upstream)])


@pytest.mark.parametrize("length", [1, 4, 9])  # The second is the number of heads.
def test_a_view_of_the_log_sum_exp_with_the_heads_last(place, length):
    q, k, v = (t.detach() for t in inputs(place, 2, length))
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, *OPTIONS.values(), False)
    results = [[torch.empty_like(t) for t in (q, k, v)] for _ in range(2)]
    for view, gradients in zip((lse, lse.mT), results, strict=True):
        interface._flash_attn_backward(q, q, k, v, out, view, *gradients, *OPTIONS.values(), True)
    assert all(map(torch.equal, *results))


@pytest.mark.integration
@pytest.mark.parametrize("name", ["", "varlen_"])
def test_dropout_under_a_memory_budget_is_refused(name):
    q, k, v = (t.detach() for t in (inputs({}, 9) if name else inputs({}, 2, 9)))
    offsets = torch.tensor([0, 9])
    bounds = (offsets, offsets, 9, 9) if name else ()
    forward = getattr(interface, f"_wrapped_flash_attn_{name}forward")
    options = (*bounds, *(OPTIONS | {"dropout_p": 0.3}).values(), False)
    run = torch.compile(lambda: forward(q, k, v, *options), backend="aot_eager")
    with (
        torch._functorch.config.patch(activation_memory_budget=0.0),
        pytest.raises(RuntimeError, match="memory budget"),
    ):
        run()


def test_part_of_each_sequence_of_keys(place):
    q, k, v = (t.detach() for t in inputs(place, 20))
    offsets, starts, ends, kept_offsets = (
        torch.tensor(values, dtype=torch.int32, device=place["device"])
        for values in ([0, 8, 20], [2, 0], [7, 3], [0, 5, 8])
    )
    arguments = (q, k, v, offsets, offsets, 12, 12, 0.0, SCALE, False)
    out = interface._flash_attn_varlen_forward(*arguments, leftpad_k=starts, seqused_k=ends)[0]
    kept = [2, 3, 4, 5, 6, 8, 9, 10]
    expected = flash_attn_varlen_func(q, k[kept], v[kept], offsets, kept_offsets, 12, 5, 0.0, SCALE)
    assert_near([out], [expected])
    with pytest.raises(ValueError, match="k holds 20 keys"):
        interface._flash_attn_varlen_forward(*arguments, seqused_k=ends + 10)


def test_packed_queries_use_part_of_their_pages(place):
    q, k, v = (t.detach() for t in inputs(place, 32))
    offsets, starts, ends, kept_offsets, table = (
        torch.tensor(values, dtype=torch.int32, device=q.device)
        for values in ([0, 1, 32], [2, 0], [7, 11], [0, 5, 16], [[2, 0], [3, 1]])
    )
    pages = (t.unflatten(0, (4, 8)) for t in (k, v))
    arguments = (q, *pages, offsets, offsets, 31, 11, 0.0, SCALE, False)
    layout = {"block_table": table, "leftpad_k": starts, "seqused_k": ends}
    out = interface._flash_attn_varlen_forward(*arguments, **layout)[0]
    kept = [*range(18, 23), *range(24, 32), 8, 9, 10]
    bounds = (offsets, kept_offsets, 31, 11)
    assert_near([out], [flash_attn_varlen_func(q, k[kept], v[kept], *bounds, 0.0, SCALE)])


def test_the_extension_fills_or_makes_its_results(place):
    q, k, v = inputs(place, 1, 9)
    expected, out = flash_attn_func(q, k, v, 0.0, SCALE, True), torch.empty_like(q)
    options = (None, 0.0, SCALE, True, -1, -1, 0.0, False, None)
    _, lse, _, state = interface.flash_attn_gpu.fwd(q, k, v, out, *options)
    gradients = interface.flash_attn_gpu.bwd(q, q, k, v, out, lse, *[None] * 3, *options, state)[:3]
    assert_near([out, *gradients], [expected, *torch.autograd.grad(expected, (q, k, v), q)])
    with pytest.raises(ValueError, match="softmax_lse must have the shape"):
        interface.flash_attn_gpu.bwd(q, q, k, v, out, lse[..., 1:], *[None] * 3, *options, state)
    with pytest.raises(TypeError, match="cannot be float32"):
        interface.flash_attn_gpu.bwd(q, q, k, v, out, lse, q.float(), None, None, *options, state)


@pytest.mark.parametrize("name", ["", "varlen_"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_compiler_is_told_the_true_shapes(place, name, dropout_p):
    q, k, v = (t.detach() for t in (inputs(place, 18) if name else inputs(place, 2, 9)))
    offsets = torch.tensor([0, 7, 18], dtype=torch.int32, device=q.device)
    bounds = (offsets, offsets, 11, 11) if name else ()
    options = (*bounds, *(OPTIONS | {"dropout_p": dropout_p}).values())
    forward, backward = (
        getattr(interface, f"_flash_attn_{name}{kind}") for kind in ("forward", "backward")
    )
    checks = {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(forward, (q, k, v, *options, True), **checks)
    out, lse, _, state = forward(q, k, v, *options, False)
    places = map(torch.zeros_like, (q, k, v))
    torch.library.opcheck(
        backward, (q, q, k, v, out, lse, *places, *options, True, state), **checks
    )
