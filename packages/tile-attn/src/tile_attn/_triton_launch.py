"""Allocates for the Triton kernels, picks their tile sizes and launches them."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tile_attn import _dropout, _ops, _triton_shipped
from tile_attn._call import UNLIMITED, Call, Upstream
from tile_attn._precompiled import precompiled

# Triton compiles anew, and loads more slowly, where this does not divide a stride. So head dims and
# the rows of a mask are padded to it, and no stride's divisibility depends on a length.
ALIGNMENT = 16
_SURVEY_STEP = 128  # The keys that `find_spans` reads at a time.


class Tiles(NamedTuple):
    block: int  # The rows that a program owns.
    step: int  # The rows of the other axis that it takes at a time.
    warps: int
    stages: int


def _tiles(kernel: precompiled, call: Call) -> Tiles:
    """The fastest that were tried, of those that fit the smallest GPU's shared memory.

    All kernels have one block, since they share a mask's spans.
    """
    width, element_size = _width(max(call.q.shape[3], call.v.shape[3])), call.q.element_size()
    if element_size == 2 and width <= 128:
        deep = width <= 64 or kernel is _triton_shipped.forward
        return Tiles(block=64, step=32, warps=4, stages=3 if deep else 2)
    row_bytes = width * element_size
    block = min(2**14 // row_bytes, 32)
    stages = 2 if row_bytes * block < 2**14 or kernel is _triton_shipped.forward else 1
    return Tiles(block, block, warps=4, stages=stages)


def _is_all_written(call: Call) -> bool:
    """The kernels visit neither the padding of a packed batch nor an empty call."""
    return call.q_offsets is None and call.q.numel() > 0 and call.k.numel() > 0


def forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    batch, queries, heads, _ = call.q.shape
    out = call.q.new_empty((batch, queries, heads, call.v.shape[3]))
    lse, statistics = _ops.empty_lse(call), _ops.empty_statistics(call)
    if not _is_all_written(call):
        out.zero_()
        lse.fill_(-math.inf)
        statistics.zero_()
    sinks = None if call.sinks is None else call.sinks.contiguous()
    call = _with_aligned_inputs(call)
    mask = _mask_and_spans(call)
    _launch(_triton_shipped.forward, call, mask, _view(out), lse, statistics, sinks)
    return out, lse, statistics


def backward(call: Call, upstream: Upstream) -> _ops.Gradients:
    allocate = call.q.new_empty if _is_all_written(call) else call.q.new_zeros
    q_grad, k_grad, v_grad = (allocate(tensor.shape) for tensor in (call.q, call.k, call.v))
    row_dots = None if call.sinks is None else _ops.empty_lse(call).zero_()
    lse_grad = _ops.empty_lse(call).zero_()  # Zeros, and not None, spare a compile.
    if upstream.lse_grad is not None:
        lse_grad.copy_(upstream.lse_grad)
    learned = call.mask if upstream.wants_mask_grad else None
    mask_sums = None if learned is None else _aligned_like(learned, torch.float32).zero_()
    call = _with_aligned_inputs(call)
    mask = _mask_and_spans(call)

    out, out_grad = _view(_aligned(upstream.out)), _view(_aligned(upstream.out_grad))
    shared = (out_grad, upstream.statistics.contiguous(), _ops.empty_lse(call))
    of_queries = (out, lse_grad, row_dots, _view(q_grad), _mask_view(mask_sums, call))
    _launch(_triton_shipped.query_gradient, call, mask, *shared, *of_queries)
    of_keys = (_view(k_grad), _view(v_grad))
    _launch(_triton_shipped.key_gradients, call, mask, *shared, *of_keys, over_keys=True)
    mask_grad = None
    if learned is not None and mask_sums is not None:
        mask_grad = learned.new_empty(learned.shape).copy_(mask_sums)
    return q_grad, k_grad, v_grad, row_dots, mask_grad


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return (tensor, *tensor.stride())


def _round_up(count: int) -> int:
    return count + -count % ALIGNMENT


def _aligned_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    *rows, columns = tensor.shape
    return tensor.new_empty((*rows, _round_up(columns)), dtype=dtype)[..., :columns]


def _aligned(tensor: Tensor) -> Tensor:
    """A copy, unless each row is already made of whole, aligned runs."""
    batch_stride, middle_stride, row_stride, step = tensor.stride()
    bits = batch_stride | middle_stride | row_stride | tensor.shape[3] | tensor.data_ptr()
    if step == 1 and bits % ALIGNMENT == 0:
        return tensor
    return _aligned_like(tensor, tensor.dtype).copy_(tensor)


def _with_aligned_inputs(call: Call) -> Call:
    mask = call.mask
    if mask is not None:
        mask = _aligned(mask[tuple(slice(None if stride else 1) for stride in mask.stride())])
    return call._replace(q=_aligned(call.q), k=_aligned(call.k), v=_aligned(call.v), mask=mask)


def _mask_view(mask: Tensor | None, call: Call) -> tuple[Any, ...] | None:
    """An aligned mask may be read past its last key, up to the end of that run."""
    if mask is None:
        return None
    batch, queries, heads, _ = call.q.shape
    keys = call.k.shape[1]
    return (*_view(mask.expand(batch, heads, queries, keys)), _round_up(keys))


def _mask_and_spans(call: Call) -> tuple[Any, ...] | None:
    view = _mask_view(call.mask, call)
    if call.mask is None or view is None or call.q.numel() == 0 or call.k.numel() == 0:
        return None
    batch, queries, heads, _ = call.q.shape
    block = _tiles(_triton_shipped.forward, call).block
    slots = math.ceil(queries / block)
    own_batch, own_heads = call.mask.shape[:2]
    spans = call.mask.new_empty((own_batch, own_heads, _round_up(2 * slots)), dtype=torch.int32)
    mask = (*view, spans, *spans.expand(batch, heads, -1).stride()[:2])
    with _on_device(call.q):
        _triton_shipped.find_spans[(own_batch * own_heads * slots,)](
            mask, own_heads, slots, *_limits(call), BLOCK=block, STEP=_SURVEY_STEP
        )
    return mask


def _limits(call: Call) -> tuple[int, int, int, int]:
    """The queries, the keys, and the sides of the window."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    left = keys if call.left == UNLIMITED else min(call.left, keys)
    right = queries if call.right == UNLIMITED else min(call.right, queries)
    return queries, keys, left, right


def _dropout_of(call: Call) -> tuple[Tensor | None, float, float] | None:
    """Triton would compile anew for some integers, so the threshold is a float."""
    if call.dropout_p is None:
        return None
    return call.seed, float(_dropout.threshold(call.dropout_p)), _dropout.gain(call.dropout_p)


def _on_device(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext()


def _width(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), ALIGNMENT)


def _owners(offsets: Tensor, block: int, slots: int) -> Tensor:
    """The sequence of each slot. Sequence s owns the slots from offsets[s] // block + s on."""
    first_slots = offsets[:-1] // block + torch.arange(len(offsets) - 1, device=offsets.device)
    slot = torch.arange(slots, device=offsets.device)
    return (torch.searchsorted(first_slots, slot, right=True) - 1).clamp(min=0).int()


def _launch(
    kernel: precompiled, call: Call, mask: object, *rest: object, over_keys: bool = False
) -> None:
    q, k, v, q_offsets, k_offsets = call.q, call.k, call.v, call.q_offsets, call.k_offsets
    batch, queries, heads, dim = q.shape
    _, keys, kv_heads, v_dim = v.shape
    no_sequences = q_offsets is not None and len(q_offsets) < 2
    if q.numel() == 0 or no_sequences or (keys == 0 and (over_keys or call.sinks is None)):
        return

    block, step, warps, stages = _tiles(kernel, call)
    slots = math.ceil((keys if over_keys else queries) / block)
    packing = None
    if q_offsets is not None and k_offsets is not None:
        q_offsets, k_offsets = q_offsets.clamp(0, queries), k_offsets.clamp(0, keys)
        slots += len(q_offsets)
        owners = _owners(k_offsets if over_keys else q_offsets, block, slots)
        packing = (owners, q_offsets, k_offsets)

    with _on_device(q):
        kernel[(batch * (kv_heads if over_keys else heads) * slots,)](
            _view(q),
            _view(k),
            _view(v),
            *rest,
            packing,
            mask,
            None if call.alibi_slopes is None else _view(call.alibi_slopes),
            call.softcap,
            _dropout_of(call),
            call.scale,
            *(heads, heads // kv_heads, slots, *_limits(call)),
            DIM=dim,
            V_DIM=v_dim,
            WIDTH=_width(dim),
            V_WIDTH=_width(v_dim),
            BLOCK=block,
            STEP=step,
            num_warps=warps,
            num_stages=stages,
        )
