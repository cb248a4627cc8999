"""flash-attn 2's `flash_attn_with_kvcache`: rotate the new tokens, append them, and decode."""

from typing import Any

import torch
from torch import Tensor

from tile_attn import _backends, _cache, _checks
from tile_attn._call import UNLIMITED, needs_gradient
from tile_attn._faults import Fault, report
from tile_attn.compat import _rotary
from tile_attn.compat._flash_attn import WindowSize, checked, translate_options
from tile_attn.compat._fused import fused


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """flash-attn 2's function of this name. Like the original, it has no gradient.

    k and v are written into the caches from slot `cache_seqlens` on, which counts any left padding
    and is not advanced. Pages may have any size. `num_splits` is a tuning hint, and is not used.

    A new token whose slot or page does not exist is not written, and is reported as `decode`
    reports a wrong length or page. But a row is padding, and gets zeros, if all its entries in
    `block_table` or `cache_batch_idx` are negative, or if its length with the new tokens is 0.
    """
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("pass k together with v, and rotary_cos together with rotary_sin")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos and rotary_sin rotate the new keys, and so need k and v")
    if k is not None and cache_seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, which says where they go")
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        _checks.check_tensor(name, tensor, "batch or pages, length, heads, dim")
    options = translate_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, return_lse=return_softmax_lse
    )
    inputs = (q, k, v, k_cache, v_cache)

    with torch.no_grad():
        table = _page_table(q, block_table, cache_batch_idx)
        if table is None and k_cache.shape[0] > q.shape[0]:
            k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
        lengths = _lengths(q, cache_seqlens, _cache.capacity(k_cache, table))
        call = checked(_checks.cache_call, q, k_cache, v_cache, lengths, table, options)
        if cache_leftpad is not None:
            starts = _checks.check_rows("cache_leftpad", cache_leftpad, "batch", q)
            call = call._replace(starts=starts)

        if k is not None and v is not None:
            _check_new_tokens("k", k, k_cache, q.shape[0], None)
            _check_new_tokens("v", v, v_cache, q.shape[0], k.shape[1])
            ends = lengths + k.shape[1]
            if table is not None and table.shape[1] > 0:
                ends = ends.masked_fill(table.amax(1) < 0, 0)
            if rotary_cos is not None and rotary_sin is not None:
                _rotary.check_tables(rotary_cos, rotary_sin, q)
                # Without a diagonal, all queries count as standing at the first new slot.
                ordered = call.left != UNLIMITED or call.right != UNLIMITED
                count = max(k.shape[1], q.shape[1] if ordered else 1)
                cos, sin = _rotary.look_up(
                    rotary_cos, rotary_sin, _consecutive(lengths, count), (ends != 0)[:, None]
                )
                q, k = (
                    _rotary.rotate(x, cos[:, :tokens], sin[:, :tokens], rotary_interleaved)
                    for x, tokens in ((q, q.shape[1] if ordered else 1), (k, k.shape[1]))
                )
            _append((k_cache, v_cache), (k, v), table, lengths, ends)
            # Under autocast the call holds copies, which lack the new tokens.
            q, k_cache, v_cache = (t.to(call.q.dtype) for t in (q, k_cache, v_cache))
            call = call._replace(q=q, k=k_cache, v=v_cache, lengths=ends)
        out, lse = _backends.run(call, None)

    if needs_gradient(*inputs):
        forbid_gradient: Any = _NoGradient.apply
        out = forbid_gradient(out, *inputs)
        lse = forbid_gradient(lse, *inputs) if return_softmax_lse else None
    return (out, lse) if return_softmax_lse else out


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would silently leave attention out."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor | None) -> Any:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("flash_attn_with_kvcache has no gradient: train with flash_attn_func")


def _page_table(q: Tensor, block_table: Tensor | None, rows: Tensor | None) -> Tensor | None:
    if block_table is not None:
        if rows is not None:
            raise ValueError("pass block_table or cache_batch_idx, not both")
        return _checks.check_rows("block_table", block_table, "batch, pages", q)
    # A row of the cache is one large page.
    return (
        None if rows is None else _checks.check_rows("cache_batch_idx", rows, "batch", q)[:, None]
    )


def _lengths(q: Tensor, cache_seqlens: int | Tensor | None, capacity: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        return _checks.check_rows("cache_seqlens", cache_seqlens, "batch", q)
    length = capacity if cache_seqlens is None else cache_seqlens
    if not 0 <= length <= capacity:
        raise ValueError(f"cache_seqlens must lie between 0 and {capacity}, not {length}")
    return q.new_full((q.shape[0],), length, dtype=torch.int32)


def _consecutive(first: Tensor, count: int) -> Tensor:
    return first[:, None] + torch.arange(count, device=first.device)


def _check_new_tokens(name: str, new: Tensor, cache: Tensor, batch: int, count: int | None) -> None:
    _checks.check_tensor(name, new, "batch, new tokens, heads, dim")
    _checks.check_device(name, new, cache)
    shape = (batch, new.shape[1] if count is None else count, *cache.shape[2:])
    if new.shape != shape or new.dtype != cache.dtype:
        raise ValueError(
            f"{name} must be {cache.dtype} of shape {list(shape)} to fit {name}_cache, "
            f"not {new.dtype} of shape {list(new.shape)}"
        )


def _append(
    caches: tuple[Tensor, Tensor],
    tokens: tuple[Tensor, Tensor],
    table: Tensor | None,
    lengths: Tensor,
    ends: Tensor,
) -> None:
    """Write each token that has a place, without learning on the host which those are."""
    batch, count = tokens[0].shape[:2]
    capacity = _cache.capacity(caches[0], table)
    if batch * count == 0:
        return
    if count > capacity:
        raise ValueError(f"a row of the cache has {capacity} slots, too few for {count} new tokens")
    if kernels := fused(tokens[0]):
        # The back end reports the rest, as it comes to read them. That saves kernels.
        if count > 1:
            report(lengths, (lengths < 0) & (ends != 0), Fault.LENGTHS)
        kernels.append(*tokens, *caches, table, lengths, capacity)
        return

    used = (ends != 0)[:, None]
    wanted = _consecutive(lengths, count)
    slots = wanted.clamp(0, capacity - 1)
    fits = slots == wanted
    slots = report(slots, ~fits & used, Fault.LENGTHS)
    numbers = torch.arange(batch * count, device=slots.device)
    if table is None:
        pages = numbers // count
    else:
        wanted = table.gather(1, slots // caches[0].shape[1])
        pages, slots = wanted.clamp(0, caches[0].shape[0] - 1), slots % caches[0].shape[1]
        fits &= pages == wanted
        pages = report(pages, (pages != wanted) & used, Fault.PAGES)

    # A token with no place repeats the write of one that has. If none has, one slot is written
    # with what it holds.
    any_fits, first = fits.flatten().max(0)
    source = torch.where(fits.flatten(), numbers, first)
    index = pages.flatten()[source], slots.flatten()[source]
    for cache, new in zip(caches, tokens, strict=True):
        cache[index] = torch.where(any_fits, new.flatten(0, 1)[source], cache[index])
