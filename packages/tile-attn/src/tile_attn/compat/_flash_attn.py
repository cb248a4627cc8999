"""flash-attn 2's functions for training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tile_attn import _backends, _cache, _checks, _cuda
from tile_attn._call import Call, Options
from tile_attn.compat import _passes

WindowSize = tuple[int, int] | Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash-attn 2's function of this name.

    Returns:
        The output. With `return_attn_probs`, the log-sum-exp and the weights follow it. The weights
        are empty without dropout. With it they are [batch, heads, queries, keys], padded to
        multiples of 128. Each is relative to the largest of its row, and is negative if dropped.
    """
    options = translate_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic
    )
    if not return_attn_probs:
        return _backends.run(checked(_checks.dense_call, q, k, v, options), None)[0]
    call = checked(_checks.dense_call, q, k, v, options._replace(return_lse=True))
    return _passes.forward(call, (q.shape[1], k.shape[1]))[:3]


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv as [batch, length, 2, key heads, dim]."""
    k, v = _unstack("kv", kv, "batch, length, 2, heads, dim")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv as [batch, length, 3, heads, dim]."""
    q, k, v = _unstack("qkv", qkv, "batch, length, 3, heads, dim")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """flash-attn 2's function of this name.

    The longest lengths only give the size of the weights that `return_attn_probs` asks for. With a
    `block_table`, k and v are [pages, page size, key heads, dim]. The CUDA kernels read those in
    place, as `decode` does. With dropout, with gradients or on another back end, the keys in use
    are copied, and their count is read on the host.
    """
    options = translate_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic
    )
    if return_attn_probs:
        options = options._replace(return_lse=True)
    call = checked(varlen_call, q, k, v, cu_seqlens_q, cu_seqlens_k, options, block_table)
    if not return_attn_probs:
        return _backends.run(call, None)[0].squeeze(0)
    out, lse, weights, _ = _passes.forward(call, (max_seqlen_q, max_seqlen_k))
    return out.squeeze(0), lse.squeeze(0), weights


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv as [tokens, 2, key heads, dim]."""
    k, v = _unstack("kv", kv, "tokens, 2, heads, dim")
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(*(q, k, v, *bounds, *options), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with qkv as [tokens, 3, heads, dim]."""
    q, k, v = _unstack("qkv", qkv, "tokens, 3, heads, dim")
    bounds = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(*(q, k, v, *bounds, *options), return_attn_probs)


def checked(check: Callable[..., Call], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Call:
    """Make a call by `check`. Autocast reaches only inputs that flash-attn would refuse.

    Programs choose bfloat16 for attention inside a float16 region, where it would overflow.
    """
    if torch._C._is_any_autocast_enabled() and _share_a_half_type(q, k, v):
        with torch.autocast(q.device.type, enabled=False):
            return check(q, k, v, *rest)
    return check(q, k, v, *rest)


def _share_a_half_type(*tensors: Tensor) -> bool:
    q, k, v = (getattr(tensor, "dtype", None) for tensor in tensors)
    return q == k == v and q in (torch.float16, torch.bfloat16)


def translate_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Options:
    """To flash-attn, any negative side is no limit, and any cap that is not positive is no cap."""
    window: Any = window_size
    if not isinstance(window, (tuple, list)) and hasattr(window, "tolist"):  # torch or NumPy.
        window = window.tolist()
    if isinstance(window, (tuple, list)):
        window = tuple(None if side is None or side < 0 else side for side in window)
    return Options(
        causal=causal,
        scale=softmax_scale,
        window=window,
        softcap=None if softcap is None or softcap <= 0 else softcap,
        alibi_slopes=alibi_slopes,
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=return_lse,
    )


def varlen_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    options: Options,
    table: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> Call:
    """A packed call. Each sequence may lie in pages, and use only its keys from start to end."""
    if table is None and starts is None and ends is None:
        return _checks.packed_call(q, k, v, q_offsets, k_offsets, options)
    axes = "tokens, heads, dim" if table is None else "pages, page size, heads, dim"
    _checks.check_tensor("k", k, axes)
    _checks.check_tensor("v", v, axes)
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"v must match k in all but the head dim, not {list(v.shape)} and {list(k.shape)}"
        )
    k_offsets = _checks.check_integers("cu_seqlens_k", k_offsets, "sequences + 1", q)
    lengths = k_offsets.diff()
    starts = None if starts is None else _check_bounds("leftpad_k", starts, len(lengths), q)
    ends = lengths if ends is None else _check_bounds("seqused_k", ends, len(lengths), q)
    if table is not None:
        table = _checks.check_integers("block_table", table, "sequences, pages", q)
        if len(table) == len(lengths) and len(k) > 0:
            call = _checks.cache_call(q, k, v, ends, table, options, q_offsets)
            call = call._replace(starts=starts)
            if _cuda.refusal(call) is None:
                return call
    starts = torch.zeros_like(lengths) if starts is None else starts
    if table is None:
        fits = (k_offsets[:-1] >= 0) & (k_offsets[:-1] + ends <= len(k))
        room = f"k holds {len(k)} keys"
    else:
        capacity = _cache.capacity(k, table)
        fits = (ends <= capacity) & (len(table) == len(lengths))
        room = f"block_table holds {len(table)} sequences of up to {capacity} keys"
    if not (fits & (starts >= 0) & (starts <= ends)).all():
        spans = list(zip(starts.tolist(), ends.tolist(), strict=True))
        raise ValueError(f"{room}, which do not fit the sequences' starts and ends {spans}")

    offsets = torch.nn.functional.pad((ends - starts).cumsum(0), (1, 0))
    rows = torch.repeat_interleave(offsets.diff())
    slots = torch.arange(len(rows), device=q.device) - offsets[rows] + starts[rows]
    index: tuple[Tensor, ...]
    if table is None:
        index = (k_offsets[rows] + slots,)
    else:
        index = _cache.locate(k, table, rows, slots)
        if ((index[0] < 0) | (index[0] >= len(k))).any():
            raise ValueError(f"the pages in use in block_table must lie from 0 to {len(k) - 1}")
    return _checks.packed_call(q, k[index], v[index], q_offsets, offsets, options)


def _check_bounds(name: str, bounds: Tensor, sequences: int, q: Tensor) -> Tensor:
    bounds = _checks.check_integers(name, bounds, "sequences", q)
    if len(bounds) != sequences:
        raise ValueError(f"{name} must hold {sequences} entries, not {len(bounds)}")
    return bounds


def _unstack(name: str, stacked: Tensor, axes: str) -> tuple[Tensor, ...]:
    """Part "qkv" or "kv" into one tensor for each letter."""
    _checks.check_tensor(name, stacked, axes)
    if stacked.shape[-3] != len(name):
        raise ValueError(f"{name} must have the shape [{axes}], not {list(stacked.shape)}")
    return stacked.unbind(-3)
