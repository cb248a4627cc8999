"""The back end that runs the precompiled CUDA kernels."""

import contextlib
import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from tile_attn import _binding, _call, _faults, _library, _ops, _torch
from tile_attn._call import UNLIMITED, Call, Results, Upstream

MAX_DIM = 512
_MAX_FP8_DIM = 256
_DTYPES = (torch.bfloat16, torch.float16)
_MAX_LATENT_DIMS = (576, 512)
_MIN_SCALE = 1e-30  # The kernels take maxima and apply the cap before scaling, in float32.
_SCORE_OPTIONS = ("sinks", "softcap", "alibi_slopes")
_NOT_IN_FORWARD = _call.features_outside(
    *_SCORE_OPTIONS, "mask", "dropout_p", "seed", *_call.PACKING
)
_NOT_IN_DECODE = _call.features_outside(*_SCORE_OPTIONS, *_call.CACHE, *_call.SCALES, "q_offsets")
_NO_DECODE_GRADIENT = "the decode kernel computes no gradients"
_NOT_LATENT = (
    "tile_attn is using its slower torch back end: the kernels take head dims of at most "
    f"{MAX_DIM}, unless v_cache is a view of the first columns of k_cache"
)

_force_portable = False


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """Run the mma.sync kernels even on Hopper, to test or time them."""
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
    failure = _library.support(q.get_device())[0]
    if failure is not None:
        return failure
    if q.dtype not in _DTYPES:
        return f"the kernels take float16 and bfloat16, not {q.dtype}"
    decodes = call.lengths is not None
    most = MAX_DIM if call.k_scale is None else _MAX_FP8_DIM
    fits = q.shape[3] <= most and 0 < call.v.shape[3] <= most
    if call.k_scale is not None and (not fits or q.shape[3] % 16 or call.v.shape[3] % 16):
        return f"for an fp8 cache, the kernels take head dims that are multiples of 16 up to {most}"
    if not fits and not (decodes and _is_latent(call)):
        return f"the kernels take head dims of at most {MAX_DIM}"
    if call.scale < _MIN_SCALE:
        return "the kernels need a positive scale"
    if call.softcap is not None and call.scale < _MIN_SCALE * call.softcap:
        return "the kernels need a smaller softcap"
    feature = _call.first_used(call, _NOT_IN_DECODE if decodes else _NOT_IN_FORWARD)
    if feature is not None:
        return f"the kernels take no {feature}"
    if call.mask is not None and call.mask.dtype != torch.bool:
        return "the kernels take a boolean mask, not an additive one"
    if call.alibi_slopes is not None and _call.needs_gradient(call.alibi_slopes):
        return "the kernels compute no gradient for alibi_slopes"
    if decodes and _call.needs_gradient(q, call.k, call.v, call.sinks, call.k_scale, call.v_scale):
        return _NO_DECODE_GRADIENT
    return None


def _is_latent(call: Call) -> bool:
    """Whether v is the first columns of k, and both fit the widest decode kernel."""
    k, v = call.k, call.v
    dims = (k.shape[3], v.shape[3])
    if any(
        dim % 8 or not 0 < dim <= most for dim, most in zip(dims, _MAX_LATENT_DIMS, strict=True)
    ):
        return False
    # A traced tensor has no address, so there the op asks again when it runs.
    return dims[1] <= dims[0] and (_ops.is_watched(k) or _ops.is_watched(v) or _overlap(k, v))


def _overlap(k: Tensor, v: Tensor) -> bool:
    return k.data_ptr() == v.data_ptr() and k.stride() == v.stride()


def run(call: Call) -> Results:
    q = call.q
    if q.shape[3] % 8 or call.v.shape[3] % 8:  # Rows must be whole 16-byte chunks.
        return _call.with_padded_dims(call, 8, run)
    if _ops.is_watched(q) or _call.needs_gradient(q, call.k, call.v, call.sinks):
        return _ops.run("cuda", call)
    lse = _ops.empty_lse(call) if call.return_lse else None
    return _attend(call, lse, None), lse


def try_directly(q: Tensor, k: Tensor, v: Tensor, scale: float | None, left: int) -> Tensor | None:
    """Attend with no options, at the least cost to the host. None means: go through `attention`.

    Python checks only what is often untrue, since the binding checks all that the kernels assume.
    """
    if _ops.is_watched(q) or not q.is_cuda or q.dtype not in _DTYPES:
        return None
    if _call.needs_gradient(q, k, v) or torch.is_autocast_enabled():
        return None
    dim, v_dim = q.shape[3], v.shape[3]
    if dim % 8 or v_dim % 8 or not 0 < dim <= MAX_DIM or left < UNLIMITED:
        return None
    if scale is None:
        scale = 1 / math.sqrt(dim)
    elif type(scale) is not float or not _MIN_SCALE <= scale < math.inf:
        return None
    if _library.support(q.get_device())[0] is not None:
        return None
    try:
        return _binding.forward(q, k, v, scale=scale, window_left=left, portable=_force_portable)
    except RuntimeError:  # `attention` finds another back end, or says what is wrong.
        return None


def _attend(call: Call, lse: Tensor | None, statistics: Tensor | None) -> Tensor:
    """Return the output, and fill in the other results that are given."""
    sinks = None if call.sinks is None else call.sinks.float().contiguous()
    try:
        if call.lengths is None:
            return _binding.forward(
                call.q,
                call.k,
                call.v,
                q_offsets=_contiguous(call.q_offsets),
                k_offsets=_contiguous(call.k_offsets),
                scale=call.scale,
                window_left=call.left,
                window_right=call.right,
                portable=_force_portable,
                sinks=sinks,
                lse=lse,
                statistics=statistics,
                softcap=call.softcap or 0.0,
                alibi_slopes=_slopes(call),
                mask=call.mask,
                dropout_p=call.dropout_p or 0.0,
                seed=call.seed,
                faults=None if call.q_offsets is None else _faults.flags_on(call.q.get_device()),
            )
        return _binding.decode(
            call.q,
            call.k,
            call.v,
            lengths=call.lengths.contiguous(),
            page_table=_contiguous(call.page_table),
            scale=call.scale,
            window_left=call.left,
            window_right=call.right,
            starts=_contiguous(call.starts),
            softcap=call.softcap or 0.0,
            alibi_slopes=_slopes(call),
            sinks=sinks,
            lse=lse,
            portable=_force_portable,
            faults=_faults.flags_on(call.q.get_device()),
            q_offsets=_contiguous(call.q_offsets),
            k_scale=call.k_scale,
            v_scale=call.v_scale,
            deterministic=call.deterministic,
        )
    except RuntimeError as error:
        raise _with_its_type(error) from None


def _slopes(call: Call) -> Tensor | None:
    return None if call.alibi_slopes is None else call.alibi_slopes.float()


def _forward(call: Call, _: _ops.Notes) -> tuple[Tensor, Tensor, Tensor]:
    _faults.raise_reported()
    lse, statistics = _ops.empty_lse(call), _ops.empty_statistics(call)
    if call.q.shape[3] > MAX_DIM and not _overlap(call.k, call.v):
        warnings.warn(_NOT_LATENT, stacklevel=2)
        return *_torch.run(call), statistics
    return _attend(call, lse, statistics), lse, statistics


def _backward(call: Call, upstream: Upstream, _: _ops.Notes) -> _ops.Gradients:
    # An exported call, for one, picks its back end before it is known what needs a gradient.
    if call.lengths is not None:
        other = "triton" if call.q_offsets is None and call.k_scale is None else "torch"
        raise RuntimeError(f"{_NO_DECODE_GRADIENT}: pass backend={other!r}")
    row_dots = None if call.sinks is None else _ops.empty_lse(call).zero_()
    try:
        q_grad, k_grad, v_grad = _binding.backward(
            call.q,
            call.k,
            call.v,
            out=upstream.out,
            statistics=upstream.statistics.contiguous(),
            out_grad=upstream.out_grad,
            lse_grad=_contiguous(upstream.lse_grad),
            q_offsets=_contiguous(call.q_offsets),
            k_offsets=_contiguous(call.k_offsets),
            scale=call.scale,
            window_left=call.left,
            window_right=call.right,
            portable=_force_portable,
            deterministic=_call.is_deterministic(call),
            row_dots=row_dots,
            softcap=call.softcap or 0.0,
            alibi_slopes=_slopes(call),
            mask=call.mask,
            dropout_p=call.dropout_p or 0.0,
            seed=call.seed,
        )
    except RuntimeError as error:
        raise _with_its_type(error) from None
    return q_grad, k_grad, v_grad, row_dots, None


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _with_its_type(error: RuntimeError) -> RuntimeError:
    """The stable ABI hands the binding a bare error code, so the type is lost on the way."""
    return torch.OutOfMemoryError(str(error)) if "CUDA out of memory" in str(error) else error


_ops.KERNELS["cuda"] = _ops.Kernels(_forward, _backward)
