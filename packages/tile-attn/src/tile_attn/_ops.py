"""Makes a back end's kernels an op that autograd, the compiler, export and torch.func understand.

Each field of `Call` is an argument of the op, so a new one reaches the kernels by itself.
"""

import math
from collections.abc import Callable
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tile_attn import _vmap
from tile_attn._call import Call, Upstream, needs_gradient

# Those of q, k and v; if there are sinks, each row's product of the output and its gradient; and
# that of the mask, if it is wanted.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]

# What a forward pass leaves to spare its backward pass some work. Only eager calls hand it on.
Notes = dict[str, Tensor]


class Kernels(NamedTuple):
    forward: Callable[[Call, Notes], tuple[Tensor, Tensor, Tensor]]  # out, lse and statistics.
    backward: Callable[[Call, Upstream, Notes], Gradients]


KERNELS: dict[str, Kernels] = {}

_DIFFERENTIABLE = ("q", "k", "v", "sinks", "mask")
_FORWARD_RESULTS = ("out", "lse", "statistics", "seed")
_BACKWARD_RESULTS = ("q", "k", "v", "row_dots", "mask")
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int: "SymInt",
    bool: "bool",
}
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, float, int, bool, type(None)))
_FORWARD_ARGUMENTS = Call.__annotations__
_BACKWARD_ARGUMENTS = Call.__annotations__ | Upstream.__annotations__
_HOLDS_TENSOR = [_SCHEMA_TYPES[kind].startswith("Tensor") for kind in _FORWARD_ARGUMENTS.values()]
_HOLDS_NUMBER = [not tensor for tensor in _HOLDS_TENSOR]
_SAVED = [*compress(Call._fields, _HOLDS_TENSOR), *compress(Call._fields, _HOLDS_NUMBER)]
_in_order_of_call = itemgetter(*map(_SAVED.index, Call._fields))


def run(backend: str, call: Call) -> tuple[Tensor, Tensor]:
    if call.sinks is not None:
        call = call._replace(sinks=call.sinks.float())
    # The op costs the host several times what its kernel does, so eager calls go round it.
    if is_watched(call.q) or not _is_plain(call):
        results = _forward_op(backend, *call)
    elif needs_gradient(*(differentiable := (call.q, call.k, call.v, call.sinks, call.mask))):
        results = _EagerForward.apply(backend, call, *differentiable)
    else:
        results = KERNELS[backend].forward(call, {})
    return results[0], results[1]


def is_watched(tensor: Tensor) -> bool:
    """Whether something records or transforms ops, and so must see ours and not what it calls."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def _is_plain(values: tuple[object, ...]) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, values))


def empty_lse(call: Call) -> Tensor:
    batch, queries, heads, _ = call.q.shape
    return call.q.new_empty(batch, heads, queries, dtype=torch.float32)


def empty_statistics(call: Call) -> Tensor:
    """No backward pass follows a call on a cache, so that has none."""
    batch, queries, heads, _ = call.q.shape
    rows = queries if call.lengths is None else 0
    return call.q.new_empty(batch, heads, rows, 2, dtype=torch.float32)


def _placeholder(call: Call) -> Tensor:
    """An op must return a tensor, and vmap wants it to have the heads."""
    return call.q.new_empty((call.q.shape[0], call.q.shape[2], 0), dtype=torch.float32)


def _split(arguments: tuple[Any, ...]) -> tuple[Call, Upstream]:
    fields = len(Call._fields)
    return Call(*arguments[:fields]), Upstream(*arguments[fields:])


def _forward(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    return *KERNELS[backend].forward(call, {}), _seed_used(call)


def _seed_used(call: Call) -> Tensor:
    """A checkpoint that keeps the op's results then keeps the seed that belongs to them."""
    return call.q.new_empty(0, dtype=torch.int64) if call.seed is None else call.seed.clone()


def _backward(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    call, upstream = _split(arguments)
    results = KERNELS[backend].backward(call, upstream, {})
    return tuple(_placeholder(call) if result is None else result for result in results)


def _forward_shapes(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    batch, queries, heads, _ = call.q.shape
    out = call.q.new_empty((batch, queries, heads, call.v.shape[3]))
    return out, empty_lse(call), empty_statistics(call), _seed_used(call)


def _backward_shapes(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    call, upstream = _split(arguments)
    row_dots = _placeholder(call) if call.sinks is None else empty_lse(call)
    mask = call.mask if upstream.wants_mask_grad else None
    mask_grad = _placeholder(call) if mask is None else mask.new_empty(mask.shape)
    return *(t.new_empty(t.shape) for t in (call.q, call.k, call.v)), row_dots, mask_grad


class _Pass(torch.autograd.Function):
    """Left undefined, these derivatives would count as zero or fail without naming the fix."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("tile_attn's kernels have no second derivative: pass backend='torch'")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            "tile_attn's kernels have no forward-mode derivative: pass backend='torch'"
        )


class _Backward(_Pass):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return _backward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        names = ("backend", *_BACKWARD_ARGUMENTS)
        batch = _vmap.Batch(info.batch_size, names, arguments, in_dims)
        return _vmap.apply(_backward_op, batch, _BACKWARD_RESULTS)


class _Forward(_Pass):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return _forward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call = Call(*inputs[1:])
        if call.seed is not None:
            call = call._replace(seed=output[3])
        _save(ctx, inputs[0], call, output[:3], {})
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        wanted = list(compress(Call._fields, ctx.needs_input_grad[1:]))
        results = _gradients(ctx, gradients[0], gradients[1], "mask" in wanted)
        found = dict(zip(_DIFFERENTIABLE, results, strict=True))
        # An exported call, for one, picks its back end before it is known what needs a gradient.
        for name in wanted:
            if name not in found:
                raise RuntimeError(
                    f"tile_attn's kernels compute no gradient for {name}: pass backend='torch'"
                )
        return None, *map(found.get, Call._fields)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        names = ("backend", *_FORWARD_ARGUMENTS)
        batch = _vmap.Batch(info.batch_size, names, arguments, in_dims)
        return _vmap.apply(_forward_op, batch, _FORWARD_RESULTS)


class _EagerForward(torch.autograd.Function):
    """`_Forward` without what tracing and torch.func need, which is slow on the host."""

    @staticmethod
    def forward(ctx: Any, backend: str, call: Call, *differentiable: Tensor | None) -> Any:
        notes: Notes = {}
        results = KERNELS[backend].forward(call, notes)
        _save(ctx, backend, call, results, notes)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, *_gradients(ctx, gradients[0], gradients[1], ctx.needs_input_grad[-1])


def _save(ctx: Any, backend: str, call: Call, results: tuple[Tensor, ...], notes: Notes) -> None:
    ctx.backend, ctx.notes = backend, notes
    ctx.numbers = list(compress(call, _HOLDS_NUMBER))
    ctx.save_for_backward(*results, *compress(call, _HOLDS_TENSOR))
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None, wants_mask_grad: bool
) -> tuple[Any, ...]:
    """Those of the differentiable arguments."""
    out, lse, statistics, *tensors = ctx.saved_tensors
    call = Call._make(_in_order_of_call(tensors + ctx.numbers))
    out_grad = torch.zeros_like(out) if out_grad is None else out_grad
    upstream = Upstream(out, statistics, out_grad, lse_grad, wants_mask_grad)
    if torch.is_grad_enabled() or is_watched(out) or not _is_plain(upstream):
        *gradients, row_dots, mask_grad = _backward_op(ctx.backend, *call, *upstream)
    else:
        *gradients, row_dots, mask_grad = KERNELS[ctx.backend].backward(call, upstream, ctx.notes)
    sinks = call.sinks
    sinks_grad = None if sinks is None else _sinks_gradient(sinks, lse, lse_grad, row_dots)
    return *gradients, sinks_grad, mask_grad if wants_mask_grad else None


def _sinks_gradient(
    sinks: Tensor, lse: Tensor, lse_grad: Tensor | None, row_dots: Tensor
) -> Tensor:
    """A sink is a score like any other, whose value is zero."""
    weights = torch.exp(sinks[:, None] - lse)
    terms = weights * (-row_dots if lse_grad is None else lse_grad - row_dots)
    return terms.masked_fill(lse == -math.inf, 0).sum((0, 2))


_LIBRARY = torch.library.Library("tile_attn_kernels", "DEF")  # type: ignore[no-untyped-call]


def _define(
    name: str,
    arguments: dict[str, Any],
    results: tuple[str, ...],
    implementation: Callable[..., Any],
    shapes: Callable[..., Any],
    derivatives: type[_Pass],
) -> Any:
    inputs = ", ".join(f"{_SCHEMA_TYPES[kind]} {argument}" for argument, kind in arguments.items())
    outputs = ", ".join("Tensor" for _ in results)
    qualified = f"{_LIBRARY.ns}::{name}"
    torch.library.define(qualified, f"(str backend, {inputs}) -> ({outputs})", lib=_LIBRARY)
    torch.library.impl(qualified, "CompositeExplicitAutograd", implementation, lib=_LIBRARY)
    torch.library.register_fake(qualified, shapes, lib=_LIBRARY)
    # Dynamo mishandles an autograd.Function that gets one tensor twice, and export drops it, so
    # it stays behind the op. register_autograd would fail under torch.func, and lose tangents.
    for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
        torch.library.impl(qualified, key, derivatives.apply, lib=_LIBRARY)
    return getattr(getattr(torch.ops, _LIBRARY.ns), name).default


def define_small(
    schema: str, implementation: Callable[..., Any], shapes: Callable[..., Any], *tags: torch.Tag
) -> Any:
    """An op with one result and no gradient, which tracers do not look into."""
    name = _LIBRARY.define(schema, tags=tags)  # type: ignore[no-untyped-call]
    qualified, op = f"{_LIBRARY.ns}::{name}", getattr(getattr(torch.ops, _LIBRARY.ns), name).default

    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        axes = tuple(axis if isinstance(axis, int) else None for axis in in_dims)
        names = tuple(argument.name for argument in op._schema.arguments)
        batch = _vmap.Batch(info.batch_size, names, arguments, axes)
        return _vmap.one_by_one(lambda *values: (op(*values),), batch)[0], 0

    torch.library.impl(qualified, "CompositeExplicitAutograd", implementation, lib=_LIBRARY)
    torch.library.register_fake(qualified, shapes, lib=_LIBRARY)
    torch.library.register_vmap(qualified, vmap, lib=_LIBRARY)
    return op


_forward_op = _define(
    "forward", _FORWARD_ARGUMENTS, _FORWARD_RESULTS, _forward, _forward_shapes, _Forward
)
_backward_op = _define(
    "backward", _BACKWARD_ARGUMENTS, _BACKWARD_RESULTS, _backward, _backward_shapes, _Backward
)
