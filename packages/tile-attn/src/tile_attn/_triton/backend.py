"""The back end for whatever the CUDA kernels leave on a GPU."""

import torch

from tile_attn import _cache, _call, _faults, _ops
from tile_attn._call import Call, Results, Upstream
from tile_attn._triton import launch, shipped
from tile_attn._triton.launch import ALIGNMENT
from tile_attn._triton.support import failure

# Tests turn this on, with TRITON_INTERPRET=1, to run the kernels on CPU tensors.
INTERPRETED = False

MAX_DIM = 256
_NOT_SERVED = _call.features_outside(
    "softcap", "alibi_slopes", "sinks", "mask", "dropout_p", "seed", *_call.PACKING, *_call.CACHE
)
_NO_DETERMINISTIC_MASK = "the Triton kernels add up the gradient of a mask in no fixed order"


def refusal(call: Call) -> str | None:
    q = call.q
    if not INTERPRETED and not shipped.covers(call):
        reason = failure(q.get_device()) if q.is_cuda else f"the tensors are on {q.device}"
        if reason is not None:
            return reason
    if q.dtype == torch.float64:
        return "the Triton kernels take no float64"
    if max(q.shape[3], call.v.shape[3]) > MAX_DIM:
        return f"the Triton kernels take head dims of at most {MAX_DIM}"
    feature = _call.first_used(call, _NOT_SERVED)
    if feature is not None:
        return f"the Triton kernels take no {feature}"
    if call.lengths is not None and call.q_offsets is not None:
        return "the Triton kernels take no q_offsets with a cache"
    if _call.needs_gradient(call.alibi_slopes):
        return "the Triton kernels compute no gradient for alibi_slopes"
    if _call.needs_gradient(call.mask) and _call.is_deterministic(call):
        return _NO_DETERMINISTIC_MASK
    return None


def run(call: Call) -> Results:
    call = _cache.as_dense(call)
    if call.q.shape[3] % ALIGNMENT or call.v.shape[3] % ALIGNMENT:
        return _call.with_padded_dims(call, ALIGNMENT, run)
    return _ops.run("triton", _faults.with_checked_offsets(call))


def _backward(call: Call, upstream: Upstream, notes: _ops.Notes) -> _ops.Gradients:
    # An exported call, for one, picks its back end before it is known what needs a gradient.
    if upstream.wants_mask_grad and _call.is_deterministic(call):
        raise RuntimeError(f"{_NO_DETERMINISTIC_MASK}: pass backend='torch'")
    return launch.backward(call, upstream, notes)


_ops.KERNELS["triton"] = _ops.Kernels(launch.forward, _backward)
