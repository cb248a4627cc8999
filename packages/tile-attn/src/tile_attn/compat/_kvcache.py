"""flash-attn 2's `flash_attn_with_kvcache`: rotate the new tokens, append them, and decode."""

from typing import Any

import torch
from torch import Tensor

from tile_attn import _backends, _cache, _checks
from tile_attn._call import Options, needs_gradient
from tile_attn.compat._flash_attn import translate_options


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """flash-attn 2's function of this name. Like the original, it has no gradient.

    k and v are written into the caches from slot `cache_seqlens` on, which counts any left padding
    and is not advanced. Pages may have any size. `num_splits` is a tuning hint, and is not used.
    """
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("pass k together with v, and rotary_cos together with rotary_sin")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos and rotary_sin rotate the new keys, and so need k and v")
    if k is not None and cache_seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, which says where they go")
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        _checks.check_tensor(name, tensor, "batch or pages, length, heads, dim")
    translated = translate_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options = Options(return_lse=return_softmax_lse, **translated)
    table = _page_table(q, block_table, cache_batch_idx)
    lengths = _lengths(q, cache_seqlens, _cache.capacity(k_cache, table))
    inputs = (q, k, v, k_cache, v_cache)

    with torch.no_grad():
        if k is not None and v is not None:
            _check_new_tokens("k", k, k_cache, q.shape[0], None)
            _check_new_tokens("v", v, v_cache, q.shape[0], k.shape[1])
            slots = _consecutive(lengths, k.shape[1])
            if rotary_cos is not None and rotary_sin is not None:
                # Without a diagonal, all queries count as standing at the first new slot.
                ordered = causal or options.window != (None, None)
                q_slots = _consecutive(lengths, q.shape[1] if ordered else 1)
                q = _rotate(q, rotary_cos, rotary_sin, q_slots, rotary_interleaved)
                k = _rotate(k, rotary_cos, rotary_sin, slots, rotary_interleaved)
            rows = torch.arange(q.shape[0], device=q.device)[:, None]
            index = _cache.locate(k_cache, table, rows, slots)
            k_cache[index] = k
            v_cache[index] = v
            lengths = lengths + k.shape[1]

        call = _checks.cache_call(q, k_cache, v_cache, lengths, table, options)
        if cache_leftpad is not None:
            call = call._replace(
                starts=_checks.check_rows("cache_leftpad", cache_leftpad, "batch", q)
            )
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
    length = capacity if cache_seqlens is None else min(cache_seqlens, capacity)
    return q.new_full((q.shape[0],), length, dtype=torch.int32)


def _consecutive(first: Tensor, count: int) -> Tensor:
    return first.clamp(min=0)[:, None] + torch.arange(count, device=first.device)


def _check_new_tokens(name: str, new: Tensor, cache: Tensor, batch: int, count: int | None) -> None:
    _checks.check_tensor(name, new, "batch, new tokens, heads, dim")
    shape = (batch, new.shape[1] if count is None else count, *cache.shape[2:])
    if new.shape != shape or new.dtype != cache.dtype:
        raise ValueError(
            f"{name} must be {cache.dtype} of shape {list(shape)} to fit {name}_cache, "
            f"not {new.dtype} of shape {list(new.shape)}"
        )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of the leading channels: neighbours if interleaved, or else one from each half."""
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin must both be [positions, at most {x.shape[3] // 2}], "
            f"not {list(cos.shape)} and {list(sin.shape)}"
        )
    pairs = cos.shape[1]
    precise = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(precise) for table in (cos, sin))
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated
