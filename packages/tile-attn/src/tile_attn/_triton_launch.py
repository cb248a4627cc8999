"""Allocates for the Triton kernels, picks their tile sizes and launches them."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from tile_attn import _ops, _triton_kernels
from tile_attn._call import UNLIMITED, Call, Upstream


def forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    batch, queries, heads, _ = call.q.shape
    # The kernels do not visit the padding of a packed batch.
    out = call.q.new_zeros((batch, queries, heads, call.v.shape[3]))
    lse = _ops.empty_lse(call).fill_(-math.inf)
    statistics = _ops.empty_statistics(call).zero_()
    sinks = None if call.sinks is None else call.sinks.contiguous()
    _launch(_triton_kernels.forward, call, _view(out), lse, statistics, sinks)
    return out, lse, statistics


def backward(call: Call, upstream: Upstream) -> _ops.Gradients:
    q_grad, k_grad, v_grad = (tensor.new_zeros(tensor.shape) for tensor in (call.q, call.k, call.v))
    row_dots = (upstream.out.float() * upstream.out_grad).sum(-1).mT.contiguous()
    delta = row_dots if upstream.lse_grad is None else (row_dots - upstream.lse_grad).contiguous()
    shared = (_view(upstream.out_grad), upstream.statistics.contiguous(), delta)
    _launch(_triton_kernels.query_gradient, call, *shared, _view(q_grad))
    gradients = (_view(k_grad), _view(v_grad))
    _launch(_triton_kernels.key_gradients, call, *shared, *gradients, over_keys=True)
    return q_grad, k_grad, v_grad, None if call.sinks is None else row_dots


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return (tensor, *tensor.stride())


def _width(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), 16)


def _owners(offsets: Tensor, block: int, slots: int) -> Tensor:
    """The sequence of each slot. Sequence s owns the slots from offsets[s] // block + s on."""
    first_slots = offsets[:-1] // block + torch.arange(len(offsets) - 1, device=offsets.device)
    slot = torch.arange(slots, device=offsets.device)
    return (torch.searchsorted(first_slots, slot, right=True) - 1).clamp(min=0).int()


def _launch(kernel: Any, call: Call, *rest: object, over_keys: bool = False) -> None:
    q, k, v, q_offsets, k_offsets = call.q, call.k, call.v, call.q_offsets, call.k_offsets
    batch, queries, heads, dim = q.shape
    _, keys, kv_heads, v_dim = v.shape
    no_sequences = q_offsets is not None and len(q_offsets) < 2
    if q.numel() == 0 or no_sequences or (keys == 0 and (over_keys or call.sinks is None)):
        return

    # Tiles of at most 16 KiB, so that every kernel fits the smallest GPU's shared memory.
    row_bytes = _width(max(dim, v_dim)) * q.element_size()
    block = min(2**14 // row_bytes, 64 if q.element_size() == 2 else 32)
    slots = math.ceil((keys if over_keys else queries) / block)
    packing = None
    if q_offsets is not None and k_offsets is not None:
        q_offsets, k_offsets = q_offsets.clamp(0, queries), k_offsets.clamp(0, keys)
        slots += len(q_offsets)
        owners = _owners(k_offsets if over_keys else q_offsets, block, slots)
        packing = (owners, q_offsets, k_offsets)

    left = keys if call.left == UNLIMITED else min(call.left, keys)
    right = queries if call.right == UNLIMITED else min(call.right, queries)
    with torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext():
        kernel[(batch * (kv_heads if over_keys else heads) * slots,)](
            _view(q),
            _view(k),
            _view(v),
            *rest,
            packing,
            None if call.mask is None else _view(call.mask.expand(batch, heads, queries, keys)),
            None if call.alibi_slopes is None else _view(call.alibi_slopes),
            call.softcap,
            None if call.seed is None else (call.seed, call.dropout_p),
            call.scale,
            *(heads, heads // kv_heads, slots, queries, keys, left, right),
            DIM=dim,
            V_DIM=v_dim,
            WIDTH=_width(dim),
            V_WIDTH=_width(v_dim),
            BLOCK=block,
            num_warps=4,
            num_stages=2 if row_bytes * block < 2**14 or kernel is _triton_kernels.forward else 1,
        )
