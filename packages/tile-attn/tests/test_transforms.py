"""Under the compiler, export and torch.func, each derivative is right or raises."""

import io

import pytest
import torch
from attention_reference import assert_near, leaves, reference
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tile_attn
from tile_attn import _library, _torch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=["wgmma", "triton"])
def differentiable_kernel(request, any_target):
    return any_target(request.param)


def small_inputs(target, *samples):
    """q, k, v and sinks."""
    shapes = [(1, 18, 4, 16), (1, 20, 2, 16), (1, 20, 2, 16), (4,)]
    return [target.randn(*samples, *shape) for shape in shapes]


def attend_with(target):
    return lambda q, k, v, sinks: target.attention(q, k, v, causal=True, sinks=sinks)


def by_definition(q, k, v, sinks):
    return reference(q.double(), k.double(), v.double(), causal=True, sinks=sinks)[0]


def assert_same_function(ours, theirs, inputs):
    inputs = leaves(t.detach() for t in inputs)
    out, exact = ours(*inputs), theirs(*inputs)
    assert_near([out], [exact])
    assert_near(
        torch.autograd.grad(out, inputs, exact.to(out.dtype)),
        torch.autograd.grad(exact, inputs, exact),
    )


def squared(attend):
    return lambda *inputs: attend(*inputs).float().square().sum()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("roles", [(0, 1, 1), (0, 0, 1), (0, 0, 0)], ids=["kv", "qk", "qkv"])
def test_compiled_with_one_tensor_in_several_roles(trainable, compiler, roles):
    if compiler == "inductor" and trainable.device == "cpu":
        pytest.skip("Inductor is tried on a GPU only, as it is slow to compile for a CPU")
    inputs = [trainable.randn(1, 20, 2, 16) for _ in set(roles)]

    def attend(*inputs):
        return trainable.attention(*[inputs[role] for role in roles], scale=0.1)

    def exact(*inputs):
        return reference(*(inputs[role].double() for role in roles), scale=0.1)[0]

    assert_same_function(torch.compile(attend, fullgraph=True, backend=compiler), exact, inputs)


class Layer(torch.nn.Module):
    def __init__(self, target):
        super().__init__()
        self.backend = target.backend

    def forward(self, q, k, v, sinks):
        return tile_attn.attention(q, k, v, causal=True, sinks=sinks, backend=self.backend)


@pytest.mark.parametrize(
    "strict", [False, pytest.param(True, marks=pytest.mark.integration)], ids=["traced", "strict"]
)
def test_backward_after_export(trainable, strict):
    """The example needs no gradient, and has other lengths."""
    queries, keys = ({1: torch.export.Dim.DYNAMIC} for _ in range(2))
    program = torch.export.export(
        Layer(trainable),
        tuple(small_inputs(trainable)),
        dynamic_shapes=None if trainable.backend == "torch" else (queries, keys, keys, None),
        strict=strict,
    )
    file = io.BytesIO()
    torch.export.save(program.run_decompositions({}), file)
    file.seek(0)
    q, k, v, sinks = small_inputs(trainable)
    q = q if trainable.backend == "torch" else q[:, :11]
    for each in (program, torch.export.load(file)):
        assert_same_function(each.module(), by_definition, (q, k, v, sinks))


@pytest.mark.parametrize("tracer", ["export", "jit"])
def test_the_first_call_of_a_process_may_be_traced(any_target, monkeypatch, tracer):
    target = any_target("wgmma")
    monkeypatch.setattr(_library, "_probed", {})
    inputs = tuple(small_inputs(target))
    if tracer == "export":
        traced = torch.export.export(Layer(target), inputs).module()
        assert "probe" not in traced.code
    else:
        traced = torch.jit.trace(Layer(target), inputs)
    assert_same_function(traced, by_definition, inputs)


def test_backward_after_make_fx(trainable):
    inputs = small_inputs(trainable)
    assert_same_function(make_fx(attend_with(trainable))(*inputs), by_definition, inputs)


def test_an_exported_kernel_raises_for_a_gradient_that_it_lacks(any_target):
    target = any_target("triton")

    class Biased(torch.nn.Module):
        def forward(self, q, k, v, slopes):
            return tile_attn.attention(q, k, v, alibi_slopes=slopes, backend="triton")

    *qkv, slopes = *target.inputs(5, 5), target.randn(4)
    out = torch.export.export(Biased(), (*qkv, slopes)).module()(*qkv, slopes.requires_grad_())
    with pytest.raises(RuntimeError, match="no gradient for alibi_slopes"):
        out.sum().backward()


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, None, None, None), (None, 2, 2, 1)], ids=str)
def test_backward_after_vmap(trainable, axes):
    batched = zip(small_inputs(trainable, 3), axes, strict=True)
    inputs = [t[0] if axis is None else t.movedim(0, axis) for t, axis in batched]
    functions = (attend_with(trainable), by_definition)
    assert_same_function(*(torch.vmap(f, in_dims=axes) for f in functions), inputs)


def test_vmap_over_masks_that_need_a_gradient(general):
    q, k, v, _ = small_inputs(general)
    masks = general.randn(3, 18, 20)
    ours = torch.vmap(lambda q, mask: general.attention(q, k, v, mask=mask), in_dims=(None, 0))
    exact = torch.vmap(
        lambda q, mask: reference(q.double(), k.double(), v.double(), mask=mask)[0], (None, 0)
    )
    assert_same_function(lambda q: ours(q, masks), lambda q: exact(q, masks), [q])
    assert_same_function(ours, exact, [q, masks])


def test_vmap_over_the_lengths_of_a_cache(decoder):
    q, k, v = decoder.inputs(1, 32)
    lengths = torch.tensor([[3, 32, 0], [20, 9, 1]], device=q.device)

    def attend(lengths):
        return tile_attn.decode(q, k, v, lengths, backend=decoder.backend)

    assert_near(torch.vmap(attend, in_dims=1)(lengths)[:2], [attend(row) for row in lengths.T[:2]])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_of_each_sample(trainable, compiled):
    inputs = small_inputs(trainable, 2)
    ours, exact = (
        torch.vmap(torch.func.grad(squared(attend), argnums=(0, 1, 2, 3)))
        for attend in (attend_with(trainable), by_definition)
    )
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_near(ours(*inputs), exact(*inputs))


def test_func_grad_of_packed_sequences_in_chunks(trainable, monkeypatch):
    monkeypatch.setattr(_torch, "_SCORES_PER_CHUNK", 1)
    q, k, v = (t[0] for t in trainable.inputs(40, 40, batch=1, dim=16))
    offsets = torch.tensor([0, 35, 40], device=q.device)
    loss = squared(
        lambda q: tile_attn.attention_varlen(q, k, v, offsets, backend=trainable.backend)
    )
    assert_near([torch.func.grad(loss)(q)], torch.autograd.grad(loss(q.requires_grad_()), q))


def test_jacobian(trainable):
    q, *others = small_inputs(trainable)
    ours, exact = (
        torch.func.jacrev(lambda q, attend=attend: attend(q, *others)[0, -1, 0, :2])(q)
        for attend in (attend_with(trainable), by_definition)
    )
    assert_near([ours], [exact])


def by_func(attend, q, tangent):
    return torch.func.jvp(attend, (q,), (tangent,))[1]


def by_dual_tensor(attend, q, tangent):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(q, tangent))).tangent


@pytest.mark.parametrize("derivative", [by_func, by_dual_tensor])
@pytest.mark.parametrize("cached", [False, True], ids=["dense", "cached"])
def test_forward_mode_is_right_or_raises(every, derivative, cached):
    q, k, v, sinks = small_inputs(every)
    tangent, lengths = torch.randn_like(q), torch.tensor([20], device=q.device)

    def attend(q):
        if cached:
            return tile_attn.decode(q, k, v, lengths, sinks=sinks, backend=every.backend)
        return attend_with(every)(q, k, v, sinks)

    if every.backend == "torch":
        exact = by_func(lambda q: by_definition(q, k, v, sinks), q, tangent)
        assert_near([derivative(attend, q, tangent)], [exact])
    else:
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            derivative(attend, q, tangent)


def test_a_second_derivative_by_func_raises(differentiable_kernel):
    q, *others = small_inputs(differentiable_kernel)
    gradient = torch.func.grad(squared(attend_with(differentiable_kernel)))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda q: gradient(q, *others).float().sum())(q)
