# mypy: ignore-errors
"""Triton kernels for the small steps beside attention, which take torch many kernels each.

A `view` is a tensor followed by its strides.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _start(view, row, token, heads):
    """The pointers to the first channel of some heads, as a column."""
    origin = view[0] + row.to(tl.int64) * view[1] + token.to(tl.int64) * view[2]
    return origin + heads.to(tl.int64)[:, None] * view[3]


@triton.jit(do_not_specialize=["length"])
def _rotate(
    x, out, cos, sin, length,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0) // length, tl.program_id(0) % length
    heads, pairs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
    only = tl.arange(0, 1)
    c = tl.load(_start(cos, row, token, only) + pairs * cos[4], mask=pairs < PAIRS).to(tl.float32)
    s = tl.load(_start(sin, row, token, only) + pairs * sin[4], mask=pairs < PAIRS).to(tl.float32)
    source, target = _start(x, row, token, heads), _start(out, row, token, heads)
    if INTERLEAVED:
        channels = tl.arange(0, 2 * WIDTH)[None, :]
        real = (heads < HEADS)[:, None] & (channels < 2 * PAIRS)
        both = tl.load(source + channels * x[4], mask=real).to(tl.float32)
        a, b = tl.split(both.reshape(BLOCK, WIDTH, 2))
        both = tl.join(a * c - b * s, a * s + b * c).reshape(BLOCK, 2 * WIDTH)
        tl.store(target + channels * out[4], both, mask=real)
    else:
        real = (heads < HEADS)[:, None] & (pairs < PAIRS)
        a = tl.load(source + pairs * x[4], mask=real).to(tl.float32)
        b = tl.load(source + (pairs + PAIRS) * x[4], mask=real).to(tl.float32)
        tl.store(target + pairs * out[4], a * c - b * s, mask=real)
        tl.store(target + (pairs + PAIRS) * out[4], a * s + b * c, mask=real)


@triton.jit
def _copy(new, cache, row, token, page, slot, HEADS: tl.constexpr, DIM: tl.constexpr):
    for first in range(0, HEADS * DIM, 1024):
        index = first + tl.arange(0, 1024)
        heads, channels = index // DIM, (index % DIM)[:, None]
        real = (index < HEADS * DIM)[:, None]
        values = tl.load(_start(new, row, token, heads) + channels * new[4], mask=real)
        tl.store(_start(cache, page, slot, heads) + channels * cache[4], values, mask=real)


@triton.jit(do_not_specialize=["count", "pages", "page_size", "capacity"])
def _append(
    k, v, k_cache, v_cache, table, lengths, count, pages, page_size, capacity,
    HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0) // count, tl.program_id(0) % count
    slot = tl.load(lengths + row).to(tl.int64) + token
    page, fits = row, (slot >= 0) & (slot < capacity)
    if table is not None:
        entry = table[0] + row.to(tl.int64) * table[1] + slot // page_size * table[2]
        page, slot = tl.load(entry, mask=fits, other=-1), slot % page_size
        fits = (page >= 0) & (page < pages)
    if fits:
        _copy(k, k_cache, row, token, page, slot, HEADS, DIM)
        _copy(v, v_cache, row, token, page, slot, HEADS, V_DIM)


def _view(tensor):
    return None if tensor is None else (tensor, *tensor.stride())


def rotate(x, out, cos, sin, interleaved):
    """x and out are [batch, length, heads, dim], and the tables [batch, length, 1, pairs]."""
    batch, length, heads, _ = x.shape
    pairs = cos.shape[3]
    width = triton.next_power_of_2(pairs)
    block = min(triton.next_power_of_2(heads), max(2048 // width, 1))
    views = map(_view, (x, out, cos, sin))
    grid = (batch * length, triton.cdiv(heads, block))
    with torch.cuda.device_of(x):
        _rotate[grid](*views, length, heads, pairs, interleaved, block, width)


def append(k, v, k_cache, v_cache, table, lengths, capacity):
    batch, count, heads, dim = k.shape
    views = map(_view, (k, v, k_cache, v_cache, table))
    sizes = (count, *k_cache.shape[:2], capacity, heads, dim, v.shape[3])
    with torch.cuda.device_of(k):
        _append[(batch * count,)](*views, lengths.contiguous(), *sizes)
