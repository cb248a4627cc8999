"""One attention call: the options as the caller gave them, and the form that back ends take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

UNLIMITED = -1

Window = tuple[int | None, int | None]


class Options(NamedTuple):
    """The keyword arguments of the public functions, not yet checked."""

    causal: bool = False
    scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    return_lse: bool = False


class Call(NamedTuple):
    """A checked call. Each feature is None unless it is used; see `features_outside`."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    left: int  # Keys seen before the diagonal, or UNLIMITED.
    right: int
    deterministic: bool
    return_lse: bool  # If not, a back end may give None for it.
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # [batch or sequences, heads]
    sinks: Tensor | None = None
    mask: Tensor | None = None
    dropout_p: float | None = None
    seed: Tensor | None = None  # Of dropout: one int64. If None, `_backends.run` draws it.
    # Packed sequences lie end to end in a batch of one, between these boundaries.
    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    # k and v are a cache, of which each row of the batch uses the slots from start up to length.
    # With q_offsets too, the batch is mixed: its rows are the packed sequences.
    lengths: Tensor | None = None
    starts: Tensor | None = None
    page_table: Tensor | None = None
    # The cache is fp8, and each key head is to be multiplied by its float32 scale.
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


# The output and the log-sum-exp, if `return_lse` asks for that.
Results = tuple[Tensor, Any]


class Upstream(NamedTuple):
    """What the kernels' backward pass gets beside the call."""

    out: Tensor
    statistics: Tensor  # [batch, heads, queries, 2], which only the back end that made them reads.
    out_grad: Tensor
    lse_grad: Tensor | None
    wants_mask_grad: bool


class Axes(NamedTuple):
    batch: int | None
    heads: int | None


# The axes along which the work can be cut or joined, for tensors that have any.
AXES = {
    **dict.fromkeys(("q", "k", "v", "out", "out_grad"), Axes(batch=0, heads=2)),
    **dict.fromkeys(("lse", "lse_grad", "statistics", "row_dots"), Axes(batch=0, heads=1)),
    **dict.fromkeys(("mask", "alibi_slopes"), Axes(batch=0, heads=1)),
    **dict.fromkeys(("lengths", "starts", "page_table"), Axes(batch=0, heads=None)),
    **dict.fromkeys(("q_offsets", "k_offsets", "seed"), Axes(batch=None, heads=None)),
    **dict.fromkeys(("sinks", "k_scale", "v_scale"), Axes(batch=None, heads=0)),
}

PACKING = ("q_offsets", "k_offsets")
CACHE = ("lengths", "starts", "page_table")
SCALES = ("k_scale", "v_scale")


def features_outside(*served: str) -> tuple[str, ...]:
    """What a back end must refuse. It names what it serves, so a new feature is never dropped."""
    return tuple(name for name in Call._field_defaults if name not in served)


def first_used(call: Call, features: tuple[str, ...]) -> str | None:
    for name in features:
        if getattr(call, name) is not None:
            return name
    return None


def with_padded_dims(call: Call, multiple: int, run: Callable[[Call], Results]) -> Results:
    """Run a call with zeros that bring its head dims to a multiple."""
    q, k, v = (pad(tensor, (0, -tensor.shape[3] % multiple)) for tensor in (call.q, call.k, call.v))
    out, lse = run(call._replace(q=q, k=k, v=v))
    return out[..., : call.v.shape[3]].contiguous(), lse


def without_repeats(mask: Tensor) -> Tensor:
    """The part that is stored: each axis that was expanded has the size 1 again."""
    strides = mask.stride()
    return mask if all(strides) else mask[tuple(slice(None if each else 1) for each in strides)]


def is_deterministic(call: Call) -> bool:
    return call.deterministic or torch.are_deterministic_algorithms_enabled()


def needs_gradient(*tensors: Tensor | None) -> bool:
    if not torch.is_grad_enabled():
        return False
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return True
    if not torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling():
        return False
    return any(tensor is not None and _wraps_gradient(tensor) for tensor in tensors)


def _wraps_gradient(tensor: Tensor) -> bool:
    """Under vmap, a tensor does not show that the one inside it requires a gradient."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and (inner.requires_grad or _wraps_gradient(inner))


def top_left_causal(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, tuple[None, int]]:
    """Express a top-left causal mask as a window, without the keys that no query sees."""
    queries = q.shape[1]
    keys = min(queries, k.shape[1])
    k, v = k.narrow(1, 0, keys), v.narrow(1, 0, keys)  # torch 2.9 cannot slice a DTensor whole.
    return k, v, None if mask is None else mask[..., :queries], (None, queries - keys)
