"""Allocates for the Triton kernels, picks their tile sizes and launches them.

A launch has some sixty numbers, which take the host longer than a small call takes the GPU. So the
launches of a pass are prepared once for each layout, and a call gives them only its tensors.
"""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tile_attn import _dropout, _ops
from tile_attn._call import UNLIMITED, Call, Upstream, without_repeats
from tile_attn._precompiled import Blank, Prepared, precompiled
from tile_attn._triton import shipped

# Triton compiles anew, and loads more slowly, where this does not divide a stride. So head dims and
# the rows of a mask are padded to it, and no stride's divisibility depends on a length.
ALIGNMENT = 16
_SURVEY_STEP = 128  # The keys that `find_spans` reads at a time.

_FORWARD = (shipped.forward,)
_BACKWARD = (shipped.query_gradient, shipped.key_gradients)
# The parameters of each kernel that lie between v and those that all have.
_OWN_PARAMETERS = {
    shipped.forward: "out lse statistics sinks",
    shipped.query_gradient: (
        "out_grad statistics delta out lse_grad has_lse_grad row_dots q_grad mask_grad"
    ),
    shipped.key_gradients: "out_grad statistics delta k_grad v_grad",
}


class Tiles(NamedTuple):
    block: int  # The rows that a program owns.
    step: int  # The rows of the other axis that it takes at a time.
    warps: int
    stages: int


class Layout(NamedTuple):
    """All that the launches of a pass depend on, apart from addresses."""

    views: tuple[tuple[str, torch.Size, tuple[int, ...]], ...]  # Names, shapes and strides.
    names: tuple[str, ...]  # Of all the tensors. Those that are no views are contiguous.
    dtype: torch.dtype
    boundaries: int  # Of a packed batch's sequences; otherwise 0.
    left: int
    right: int
    scale: float
    softcap: float | None
    dropout_p: float | None
    surveys: bool  # Whether the mask's spans are yet to be found.


@functools.cache
def _tiles(kernel: precompiled, dim: int, v_dim: int, dtype: torch.dtype) -> Tiles:
    """The fastest that were tried, of those that fit the smallest GPU's shared memory.

    All kernels have one block, since they share a mask's spans.
    """
    width = _width(max(dim, v_dim))
    if dtype.itemsize == 2 and width <= 128:
        deep = width <= 64 or kernel is shipped.forward
        return Tiles(block=64, step=32, warps=4, stages=3 if deep else 2)
    row_bytes = width * dtype.itemsize
    block = min(2**14 // row_bytes, 32)
    stages = 2 if row_bytes * block < 2**14 or kernel is shipped.forward else 1
    return Tiles(block=block, step=block, warps=4, stages=stages)


def _is_all_written(call: Call) -> bool:
    """The kernels visit neither the padding of a packed batch nor an empty call."""
    return call.q_offsets is None and call.q.numel() > 0 and call.k.numel() > 0


def forward(call: Call, notes: _ops.Notes) -> tuple[Tensor, Tensor, Tensor]:
    batch, queries, heads, _ = call.q.shape
    out = call.q.new_empty(batch, queries, heads, call.v.shape[3])
    lse, statistics = _ops.empty_lse(call), _ops.empty_statistics(call)
    if not _is_all_written(call):
        out.zero_()
        lse.fill_(-math.inf)
        statistics.zero_()
    arrays = {"lse": lse, "statistics": statistics}
    if call.sinks is not None:
        arrays["sinks"] = call.sinks.contiguous()
    _launch(_FORWARD, call, {"out": out}, arrays, notes)
    return out, lse, statistics


def backward(call: Call, upstream: Upstream, notes: _ops.Notes) -> _ops.Gradients:
    allocate = torch.empty_like if _is_all_written(call) else torch.zeros_like
    q_grad, k_grad, v_grad = [
        allocate(each, memory_format=torch.contiguous_format) for each in (call.q, call.k, call.v)
    ]
    views = {"q_grad": q_grad, "k_grad": k_grad, "v_grad": v_grad}
    views["out"], views["out_grad"] = _aligned(upstream.out), _aligned(upstream.out_grad)
    delta = _ops.empty_lse(call)
    arrays = {"statistics": upstream.statistics.contiguous(), "delta": delta}
    if upstream.lse_grad is not None:
        arrays["lse_grad"] = torch.empty_like(delta).copy_(upstream.lse_grad)
    if call.sinks is not None:
        arrays["row_dots"] = torch.zeros_like(delta)
    learned = call.mask if upstream.wants_mask_grad else None
    if learned is not None:
        views["mask_grad"] = _aligned_like(learned, torch.float32).zero_()

    _launch(_BACKWARD, call, views, arrays, notes.copy())
    mask_grad = None if learned is None else views["mask_grad"].to(dtype=learned.dtype).contiguous()
    return q_grad, k_grad, v_grad, arrays.get("row_dots"), mask_grad


def _round_up(count: int) -> int:
    return count + -count % ALIGNMENT


def _aligned_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    *rows, columns = tensor.shape
    padded = tensor.new_empty(*rows, _round_up(columns), dtype=dtype)
    return padded[..., :columns] if columns % ALIGNMENT else padded


def _aligned(tensor: Tensor) -> Tensor:
    """A copy, unless each row is already made of whole, aligned runs."""
    batch_stride, middle_stride, row_stride, step = tensor.stride()
    bits = batch_stride | middle_stride | row_stride | tensor.shape[3] | tensor.data_ptr()
    if step == 1 and bits % ALIGNMENT == 0:
        return tensor
    return _aligned_like(tensor, tensor.dtype).copy_(tensor)


def _on_device(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    is_elsewhere = q.is_cuda and q.get_device() != torch.cuda.current_device()
    return torch.cuda.device(q.device) if is_elsewhere else contextlib.nullcontext()


def _width(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), ALIGNMENT)


def _slots(length: int, block: int, boundaries: int = 0) -> int:
    return math.ceil(length / block) + boundaries


def _owners(offsets: Tensor, length: int, block: int) -> Tensor:
    """The sequence of each slot. Sequence s owns the slots from offsets[s] // block + s on."""
    first_slots = offsets[:-1] // block + torch.arange(len(offsets) - 1, device=offsets.device)
    slot = torch.arange(_slots(length, block, len(offsets)), device=offsets.device)
    return (torch.searchsorted(first_slots, slot, right=True) - 1).clamp(min=0).int()


def _launch(
    kernels: tuple[precompiled, ...],
    call: Call,
    views: dict[str, Tensor],
    arrays: dict[str, Tensor],
    notes: _ops.Notes,
) -> None:
    """Adds the call's own tensors to those of a pass, and launches its kernels."""
    q, q_offsets, k_offsets = call.q, call.q_offsets, call.k_offsets
    _, queries, _, dim = q.shape
    _, keys, _, v_dim = call.v.shape
    boundaries = 0 if q_offsets is None else len(q_offsets)
    if q.numel() == 0 or boundaries == 1 or (keys == 0 and call.sinks is None):
        return

    block = _tiles(shipped.forward, dim, v_dim, q.dtype).block
    views.update(q=_aligned(q), k=_aligned(call.k), v=_aligned(call.v))
    surveys = False
    if call.mask is not None and keys > 0:
        mask = views["mask"] = _aligned(without_repeats(call.mask))
        if surveys := "spans" not in notes:
            own_batch, own_heads, _, _ = mask.shape
            room = _round_up(2 * _slots(queries, block))
            notes["spans"] = mask.new_empty(own_batch, own_heads, room, dtype=torch.int32)
        views["spans"] = notes["spans"]
    if call.alibi_slopes is not None:
        views["slopes"] = call.alibi_slopes
    if call.seed is not None:
        arrays["seed"] = call.seed
    if q_offsets is not None and k_offsets is not None:
        arrays.update(q_offsets=q_offsets.clamp(0, queries), k_offsets=k_offsets.clamp(0, keys))
        arrays["q_owners"] = _owners(arrays["q_offsets"], queries, block)
        if shipped.key_gradients in kernels:
            arrays["k_owners"] = _owners(arrays["k_offsets"], keys, block)

    tensors = views | arrays
    layout = Layout(
        tuple([(name, view.shape, view.stride()) for name, view in views.items()]),
        tuple(tensors),
        q.dtype,
        boundaries,
        call.left,
        call.right,
        call.scale,
        call.softcap,
        call.dropout_p,
        surveys,
    )
    with _on_device(q):
        for launch in _prepare(kernels, layout):
            launch(tensors)


def _arguments(layout: Layout) -> dict[str, Any]:
    """Each tensor in the form that the kernels take, with a blank for the tensor itself."""
    found: dict[str, Any] = {name: Blank(name) for name in layout.names}
    shapes = {name: shape for name, shape, _ in layout.views}
    (batch, queries, heads, _), keys = shapes["q"], shapes["k"][1]
    for name, shape, strides in layout.views:
        if name in ("mask", "mask_grad", "spans"):
            sizes = zip(strides, shape, (batch, heads, queries, keys), strict=False)
            spread = [stride if size == full else 0 for stride, size, full in sizes]
            # An aligned mask may be read past its last key, up to the end of that run.
            strides = tuple(spread[:2]) if name == "spans" else (*spread, _round_up(keys))
        found[name] = (found[name], *strides)
    if "mask" in found:
        found["mask"] += found["spans"]
    # Triton would compile anew for None, and for some integers.
    found["has_lse_grad"] = float("lse_grad" in found)
    found.setdefault("lse_grad", found["statistics"])
    return found


@functools.lru_cache(maxsize=256)
def _prepare(kernels: tuple[precompiled, ...], layout: Layout) -> list[Prepared]:
    given = _arguments(layout)
    shapes = {name: shape for name, shape, _ in layout.views}
    batch, queries, heads, dim = shapes["q"]
    _, keys, kv_heads, v_dim = shapes["v"]
    left = keys if layout.left == UNLIMITED else min(layout.left, keys)
    right = queries if layout.right == UNLIMITED else min(layout.right, queries)
    limits = (queries, keys, left, right)
    dropout = None
    if (dropout_p := layout.dropout_p) is not None:
        # Triton would compile anew for some integers, so the threshold is a float.
        dropout = (given["seed"], float(_dropout.threshold(dropout_p)), _dropout.gain(dropout_p))

    launches = []
    if layout.surveys:
        block = _tiles(shipped.forward, dim, v_dim, layout.dtype).block
        (own_batch, own_heads, _), slots = shapes["spans"], _slots(queries, block)
        grid, rest = (own_batch * own_heads * slots,), (given["mask"], own_heads, slots, *limits)
        launches.append(shipped.find_spans.prepare(grid, *rest, BLOCK=block, STEP=_SURVEY_STEP))
    for kernel in kernels:
        over_keys = kernel is shipped.key_gradients
        if over_keys and keys == 0:
            continue
        tiles = _tiles(kernel, dim, v_dim, layout.dtype)
        slots = _slots(keys if over_keys else queries, tiles.block, layout.boundaries)
        packing = ("k_owners" if over_keys else "q_owners", "q_offsets", "k_offsets")
        launch = kernel.prepare(
            (batch * (kv_heads if over_keys else heads) * slots,),
            *map(given.get, ("q", "k", "v", *_OWN_PARAMETERS[kernel].split())),
            tuple(map(given.get, packing)) if layout.boundaries else None,
            given.get("mask"),
            given.get("slopes"),
            layout.softcap,
            dropout,
            layout.scale,
            *(heads, heads // kv_heads, slots, *limits),
            DIM=dim,
            V_DIM=v_dim,
            WIDTH=_width(dim),
            V_WIDTH=_width(v_dim),
            BLOCK=tiles.block,
            STEP=tiles.step,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
        launches.append(launch)
    return launches
