"""The back end for whatever the CUDA kernels leave on a GPU. Triton compiles it on first use."""

import torch
from torch import Tensor

from tile_attn import _cache, _call, _ops
from tile_attn._call import Call, Upstream
from tile_attn._cuda import MAX_DIM
from tile_attn._triton_support import failure

# Tests turn this on, with TRITON_INTERPRET=1, to run the kernels on CPU tensors.
INTERPRETED = False

_NOT_SERVED = _call.features_outside(
    "softcap", "alibi_slopes", "sinks", "mask", "dropout_p", *_call.PACKING, *_call.CACHE
)


def refusal(call: Call) -> str | None:
    q = call.q
    if not INTERPRETED:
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
    if _call.needs_gradient(call.mask, call.alibi_slopes):
        return "the Triton kernels compute no gradient for mask or alibi_slopes"
    return None


def run(call: Call) -> tuple[Tensor, Tensor]:
    call = _cache.as_dense(call)
    if call.dropout_p is not None:
        # Drawn on the device, so that it follows torch's seed and changes when a graph replays.
        call = call._replace(seed=torch.randint(2**62, (1,), device=call.q.device))
    return _ops.run("triton", call)


def _forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    from tile_attn import _triton_launch  # Importing triton is slow.

    return _triton_launch.forward(call)


def _backward(call: Call, upstream: Upstream) -> _ops.Gradients:
    from tile_attn import _triton_launch

    return _triton_launch.backward(call, upstream)


_ops.KERNELS["triton"] = _ops.Kernels(_forward, _backward)
