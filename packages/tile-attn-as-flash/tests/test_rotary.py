import functools

import pytest
import torch
from flash_attn.layers import rotary
from flash_attn.ops.triton.rotary import apply_rotary
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tile_attn

PAIRS = 6


def turned(x, factors, interleaved=False):
    """Rotary embedding as a product with complex `factors`, which are [..., tokens, pairs]."""
    index = torch.arange(2 * PAIRS, device=x.device)
    real, imaginary = index.view(PAIRS, 2).T if interleaved else index.view(2, PAIRS)
    result = x.double().clone()
    product = torch.complex(result[..., real], result[..., imaginary]) * factors.unsqueeze(-2)
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def tables(place):
    factors = torch.exp(6j * torch.rand(30, PAIRS, device=place["device"]))
    return factors, factors.real.contiguous(), factors.imag.contiguous()


def assert_same(ours, theirs, x):
    """In values and gradients, for two functions of which ours may write to x."""
    twin = x.clone().requires_grad_()
    expected = theirs(twin)
    out = ours(x.requires_grad_())
    upstream = torch.randn_like(out)
    kept = upstream.clone()
    actual = out, torch.autograd.grad(out, x, upstream)
    wanted = expected.to(out), torch.autograd.grad(expected, twin, kept.double())
    torch.testing.assert_close(actual, wanted, atol=5e-3, rtol=2e-3)
    assert torch.equal(upstream, kept)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [4, [0, 23]])
def test_a_batch(place, interleaved, inplace, offsets):
    factors, cos, sin = tables(place)
    starts = torch.tensor(offsets, device=cos.device)
    rows = factors[starts[..., None] + torch.arange(7, device=cos.device)]
    x = torch.randn(2, 7, 3, 16, **place)
    before = x.clone()
    options = (interleaved, inplace, starts if starts.ndim else offsets)
    assert_same(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, *options),
        lambda x: turned(x, rows, interleaved),
        x,
    )
    assert torch.equal(x, before) != inplace
    plain = rotary.apply_rotary_emb_torch(before, rows.real, rows.imag, interleaved)
    torch.testing.assert_close(plain, turned(before, rows, interleaved).float())


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_right_angle(interleaved):
    x = torch.randn(5, 2, 2 * PAIRS)
    expected = turned(x, torch.full((5, PAIRS), 1j), interleaved)
    torch.testing.assert_close(rotary.rotate_half(x, interleaved), expected.float())


def test_packed_sequences_with_an_empty_one_and_padding(place):
    factors, cos, sin = tables(place)
    offsets, starts = (torch.tensor(t, device=cos.device) for t in ([0, 3, 3, 5], [9, 0, 28]))
    rows = torch.cat([factors[[9, 10, 11, 28, 29]], torch.ones_like(factors[:2])])
    assert_same(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, False, False, starts, offsets, 3),
        lambda x: turned(x, rows),
        torch.randn(7, 2, 16, **place),
    )


@pytest.mark.parametrize("layout", ["stacked", "grouped", "apart"])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module(place, layout, scale_base):
    module = rotary.RotaryEmbedding(2 * PAIRS, 100, scale_base=scale_base).to(place["device"])
    fractions = torch.arange(PAIRS, device=place["device"]) / PAIRS
    positions = torch.arange(3, 10, device=place["device"])[:, None]
    factors = torch.exp(1j * positions * 100**-fractions)
    decay = ((fractions + 0.4) / 1.4) ** ((positions - 5) / scale_base) if scale_base else 1

    def ours(x):
        if layout == "grouped":
            return module(x, seqlen_offset=3, num_heads_q=2)
        stacked = x.unflatten(2, (3, 2))
        if layout == "stacked":
            return module(stacked, seqlen_offset=3).flatten(2, 3)
        q, kv = module(stacked[:, :, 0], stacked[:, :, 1:], 3)  # Two views of one tensor.
        return torch.cat([q, kv.flatten(2, 3)], 2)

    def theirs(x):
        q, k, v = x.chunk(3, 2)
        return torch.cat([turned(q, factors * decay), turned(k, factors / decay), v], 2)

    with torch.inference_mode():
        module(torch.zeros(1, 4, 3, 1, 16, **place))
    assert_same(ours, theirs, torch.randn(2, 7, 6, 16, **place))


@pytest.mark.parametrize("changed", range(3))
def test_tables_or_offsets_that_change_before_the_backward_pass_are_refused(place, changed):
    x, starts = torch.randn(1, 2, 1, 16, **place), torch.tensor([3], device=place["device"])
    _, cos, sin = tables(place)
    out = rotary.apply_rotary_emb(x.requires_grad_(), cos, sin, seqlen_offsets=starts)
    (cos, sin, starts)[changed].add_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_second_derivative():
    _, cos, sin = tables({"device": "cpu"})
    x = torch.randn(1, 2, 2, 1, 2 * PAIRS, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: rotary.apply_rotary_emb_kv_(x * 1, cos, sin) ** 3, x, fast_mode=True
    )


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_a_checkpoint_is_right_or_refused(place, kind):
    factors, cos, sin = tables(place)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        kept = [torch.ops.aten.exp.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)

    def gradient(prepare):
        def squared(x):
            return rotary.apply_rotary_emb(prepare(x), cos, sin, inplace=True).square()

        leaf = x.clone().requires_grad_()
        checkpoint(squared, leaf * 1, **options).backward(upstream)
        return leaf.grad

    x, upstream = torch.rand(2, 1, 7, 2, 16, **place)
    (expected,) = torch.autograd.grad(turned(x.requires_grad_(), factors[:7]) ** 2, x, upstream)
    x = x.detach()
    torch.testing.assert_close(gradient(torch.clone), expected, atol=1e-2, rtol=1e-2)
    with pytest.raises(RuntimeError, match="turn it twice"):
        gradient(torch.exp if kind == "selective" else lambda x: x)


@pytest.mark.parametrize("offsets", [[0, 5, 2, 6], [0, 7], [-1, 6], [0]])
def test_wrong_offsets(place, offsets):
    x = torch.zeros(6, 1, 16, **place)
    with pytest.raises(ValueError, match=r"offsets must not decrease|at least one sequence"):
        apply_rotary(x, *tables(place)[1:], cu_seqlens=torch.tensor(offsets, device=x.device))
        tile_attn.synchronize()


@pytest.mark.parametrize("heads", [None, -2, 0, 3, 6, 8])
def test_query_heads_that_do_not_fit(heads):
    with pytest.raises(ValueError, match="num_heads_q"):
        rotary.RotaryEmbedding(8)(torch.zeros(1, 2, 6, 8), num_heads_q=heads)


@pytest.mark.integration
def test_the_module_compiles_whole():
    module = rotary.RotaryEmbedding(8)

    def run(x):
        x = x * 1
        q, kv = module(x[:, :, 0], x[:, :, 1:])
        return torch.cat([q[:, :, None], kv], 2)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        compiled(torch.randn(1, 5, 3, 2, 8))
    assert_same(compiled, lambda x: run(x).double(), torch.randn(1, 5, 3, 2, 8))


def test_a_cast_of_the_module_keeps_the_angles_precise():
    plain, cast = rotary.RotaryEmbedding(8), rotary.RotaryEmbedding(8).bfloat16()
    x = torch.randn(1, 2, 3, 1, 8)
    assert torch.equal(plain(x.clone(), seqlen_offset=5000), cast(x.clone(), seqlen_offset=5000))


@pytest.mark.integration
@pytest.mark.parametrize("leaf", [False, True])
def test_compiled(place, leaf):
    factors, cos, sin = tables(place)

    backend = "inductor" if cos.is_cuda else "aot_eager"  # Compiling C++ takes minutes.

    def ours(x):
        return rotary.apply_rotary_emb_kv_(x if leaf else x * 1, cos, sin)

    def theirs(x):
        return torch.stack([turned(x[:, :, 0], factors[:7]), x[:, :, 1]], 2)

    assert_same(
        torch.compile(ours, fullgraph=True, backend=backend),
        theirs,
        torch.randn(2, 7, 2, 3, 16, **place),
    )


@pytest.mark.integration
@pytest.mark.parametrize("grouped", [False, True])
def test_compiled_where_only_the_sizes_of_qkv_vary(place, grouped):
    _, cos, sin = tables(place)
    starts = torch.tensor([0, 23, 4], device=cos.device)
    heads = {"num_heads_q": 4} if grouped else {}

    def run(qkv):
        return rotary.apply_rotary_emb_qkv_(qkv, cos, sin, seqlen_offsets=starts, **heads)

    torch._dynamo.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")

    def ours(qkv):
        qkv = qkv * 1
        torch._dynamo.maybe_mark_dynamic(qkv, list(range(qkv.ndim)))
        return compiled(qkv)

    qkv = torch.randn((3, 7, 8, 16) if grouped else (3, 7, 3, 2, 16), **place)
    assert_same(ours, lambda x: run(x * 1).double(), qkv)


def test_positions_that_the_tables_lack(place):
    _, cos, sin = tables(place)
    x = torch.zeros(1, 7, 1, 16, **place)
    with pytest.raises(ValueError, match="hold 30 positions"):
        apply_rotary(x, cos, sin, 24)
    with pytest.raises(ValueError, match="position"):
        apply_rotary(x, cos, sin, torch.tensor([24], device=x.device))
        tile_attn.synchronize()
