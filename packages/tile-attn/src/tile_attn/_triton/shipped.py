"""The Triton kernels, and the calls for which a CUDA wheel holds their machine code.

precompile.py makes those calls when the wheel is built. They need no Triton at run time.
"""

import torch

from tile_attn import _call, _library
from tile_attn._call import Call
from tile_attn._precompiled import precompiled

DTYPES = (torch.bfloat16, torch.float16)
DIMS = (64, 128)
_NOT_SHIPPED = _call.features_outside("mask")

find_spans = precompiled("tile_attn._triton.kernels:find_spans")
forward = precompiled("tile_attn._triton.kernels:forward")
query_gradient = precompiled("tile_attn._triton.kernels:query_gradient")
key_gradients = precompiled("tile_attn._triton.kernels:key_gradients")


def covers(call: Call) -> bool:
    q, mask = call.q, call.mask
    if mask is None or not q.is_cuda or _call.first_used(call, _NOT_SHIPPED):
        return False
    dim = q.shape[3]
    # torch.compile gets `in` wrong between symbolic and plain sizes.
    if q.dtype not in DTYPES or call.v.shape[3] != dim or not any(dim == each for each in DIMS):
        return False
    has_each_key = mask.shape[3] == call.k.shape[1] and mask.stride(3) != 0
    return has_each_key and mask.dtype in (torch.bool, q.dtype) and _has_code(q.get_device())


@_library.constant_when_compiled
def _has_code(device: int) -> bool:
    return forward.why_unavailable(device) is None
