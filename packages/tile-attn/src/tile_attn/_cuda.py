"""The back end that runs the precompiled CUDA kernels."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tile_attn import _call, _library, _ops
from tile_attn._call import Call, Results, Upstream

MAX_DIM = 256
_MIN_SCALE = 1e-30  # The kernels take maxima before scaling, in float32.
_NOT_IN_FORWARD = _call.features_outside("sinks", *_call.PACKING)
_NOT_IN_DECODE = _call.features_outside("sinks", "softcap", "alibi_slopes", *_call.CACHE)
_NO_DECODE_GRADIENT = "the decode kernel computes no gradients"
_NO_BACKWARD = "the backward kernel needs a Hopper GPU and a build for it"

_force_portable = False

if _library.LOAD_FAILURE is None:
    # Nothing traces these, so they can do without the Python that wraps an op.
    _forward_kernel = torch.ops.tile_attn.forward.default.op
    _backward_kernel = torch.ops.tile_attn.backward.default.op
    _decode_kernel = torch.ops.tile_attn.decode.default.op


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """Run the mma.sync forward kernel even on Hopper, to test or time it."""
    global _force_portable
    previous, _force_portable = _force_portable, True
    try:
        yield
    finally:
        _force_portable = previous


def refusal(call: Call) -> str | None:
    """Say why the kernels cannot serve a call, or return None."""
    q = call.q
    if not q.is_cuda:
        return f"the tensors are on {q.device}, not on an NVIDIA GPU"
    failure, hopper = _library.support(q.get_device())
    if failure is not None:
        return failure
    dtype = q.dtype
    if dtype != torch.bfloat16 and dtype != torch.float16:
        return f"the kernels take float16 and bfloat16, not {dtype}"
    dim = q.shape[3]
    if dim > MAX_DIM or call.v.shape[3] != dim:
        return f"the kernels need one head dim for q, k and v, of at most {MAX_DIM}"
    if call.scale < _MIN_SCALE:
        return "the kernels need a positive scale"
    decodes = call.lengths is not None
    feature = _call.first_used(call, _NOT_IN_DECODE if decodes else _NOT_IN_FORWARD)
    if feature is not None:
        return f"the kernels take no {feature}"
    if (decodes or not hopper) and _call.needs_gradient(
        q, call.k, call.v, call.sinks, call.alibi_slopes
    ):
        return _NO_DECODE_GRADIENT if decodes else _NO_BACKWARD
    return None


def run(call: Call) -> Results:
    q = call.q
    dim = q.shape[3]
    if dim % 8:  # Rows must be whole 16-byte chunks.
        q, k, v = (pad(tensor, (0, -dim % 8)) for tensor in (q, call.k, call.v))
        out, lse = run(call._replace(q=q, k=k, v=v))
        return out[..., :dim].contiguous(), lse
    if _ops.is_watched(q) or _call.needs_gradient(q, call.k, call.v, call.sinks):
        return _ops.run("cuda", call)
    lse = _ops.empty_lse(call) if call.return_lse else None
    return _attend(call, lse, None), lse


def _attend(call: Call, lse: Tensor | None, statistics: Tensor | None) -> Tensor:
    """Return the output, and fill in the other results that are given."""
    sinks = None if call.sinks is None else call.sinks.float().contiguous()
    out: Tensor
    try:
        # fmt: off
        if call.lengths is None:
            out = _forward_kernel(
                call.q, call.k, call.v, _contiguous(call.q_offsets), _contiguous(call.k_offsets),
                call.scale, call.left, call.right, _force_portable, sinks, lse, statistics)
        else:
            slopes = None if call.alibi_slopes is None else call.alibi_slopes.float()
            out = _decode_kernel(
                call.q, call.k, call.v, call.lengths.contiguous(), _contiguous(call.page_table),
                call.scale, call.left, call.right, _contiguous(call.starts), call.softcap or 0.0,
                slopes, sinks, lse)
        # fmt: on
    except RuntimeError as error:
        raise _with_its_type(error) from None
    return out


def _forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    lse, statistics = _ops.empty_lse(call), _ops.empty_statistics(call)
    return _attend(call, lse, statistics), lse, statistics


def _backward(call: Call, upstream: Upstream) -> _ops.Gradients:
    # An exported call, for one, picks its back end before it is known what needs a gradient.
    if call.lengths is not None or not _library.support(call.q.get_device())[1]:
        reason = _NO_BACKWARD if call.lengths is None else _NO_DECODE_GRADIENT
        raise RuntimeError(f"{reason}: pass backend='triton'")
    row_dots = None if call.sinks is None else _ops.empty_lse(call).zero_()
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    try:
        # fmt: off
        q_grad, k_grad, v_grad = _backward_kernel(
            call.q, call.k, call.v, upstream.out, upstream.statistics.contiguous(),
            upstream.out_grad, _contiguous(upstream.lse_grad), _contiguous(call.q_offsets),
            _contiguous(call.k_offsets), call.scale, call.left, call.right, deterministic,
            row_dots)
        # fmt: on
    except RuntimeError as error:
        raise _with_its_type(error) from None
    return q_grad, k_grad, v_grad, row_dots


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _with_its_type(error: RuntimeError) -> RuntimeError:
    """The stable ABI hands the binding a bare error code, so the type is lost on the way."""
    return torch.OutOfMemoryError(str(error)) if "CUDA out of memory" in str(error) else error


_ops.KERNELS["cuda"] = _ops.Kernels(_forward, _backward)
