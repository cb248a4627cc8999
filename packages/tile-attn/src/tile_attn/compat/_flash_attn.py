"""flash-attn 2's functions for training. None of them needs the longest lengths."""

from typing import Any

import torch
from torch import Tensor

from tile_attn import _cache, _checks
from tile_attn._attention import attention, attention_varlen


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """flash-attn 2's function of this name."""
    _refuse_probabilities(return_attn_probs)
    options = translate_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    out: Tensor = attention(q, k, v, dropout_p=dropout_p, deterministic=deterministic, **options)
    return out


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_func` with kv as [batch, length, 2, key heads, dim]."""
    _refuse_probabilities(return_attn_probs)
    options = translate_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = _unstack("kv", kv, "batch, length, 2, heads, dim")
    out: Tensor = attention(q, k, v, dropout_p=dropout_p, deterministic=deterministic, **options)
    return out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_func` with qkv as [batch, length, 3, heads, dim]."""
    _refuse_probabilities(return_attn_probs)
    options = translate_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _unstack("qkv", qkv, "batch, length, 3, heads, dim")
    out: Tensor = attention(q, k, v, dropout_p=dropout_p, deterministic=deterministic, **options)
    return out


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """flash-attn 2's function of this name.

    With a `block_table`, k and v are [pages, page size, key heads, dim]. The keys in use are then
    copied, and their count is read on the host.
    """
    _refuse_probabilities(return_attn_probs)
    options = translate_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is not None:
        k, v, cu_seqlens_k = _pack_pages(q, k, v, cu_seqlens_k, block_table)
    out: Tensor = attention_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        dropout_p=dropout_p,
        deterministic=deterministic,
        **options,
    )
    return out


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_varlen_func` with kv as [tokens, 2, key heads, dim]."""
    _refuse_probabilities(return_attn_probs)
    options = translate_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = _unstack("kv", kv, "tokens, 2, heads, dim")
    out: Tensor = attention_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        dropout_p=dropout_p,
        deterministic=deterministic,
        **options,
    )
    return out


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_varlen_func` with qkv as [tokens, 3, heads, dim]."""
    _refuse_probabilities(return_attn_probs)
    options = translate_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _unstack("qkv", qkv, "tokens, 3, heads, dim")
    out: Tensor = attention_varlen(
        q, k, v, cu_seqlens, dropout_p=dropout_p, deterministic=deterministic, **options
    )
    return out


def translate_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float | None,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """To flash-attn, any negative side is no limit, and any cap that is not positive is no cap."""
    window: Any = window_size
    if isinstance(window, (tuple, list)):
        window = tuple(None if side is None or side < 0 else side for side in window)
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": window,
        "softcap": None if softcap is None or softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def _refuse_probabilities(wanted: bool) -> None:
    if wanted:
        raise NotImplementedError(
            "return_attn_probs is not supported: tile_attn.attention(return_lse=True) "
            "gives the log-sum-exp"
        )


def _unstack(name: str, stacked: Tensor, axes: str) -> tuple[Tensor, ...]:
    """Part "qkv" or "kv" into one tensor for each letter."""
    _checks.check_tensor(name, stacked, axes)
    if stacked.shape[-3] != len(name):
        raise ValueError(f"{name} must have the shape [{axes}], not {list(stacked.shape)}")
    return stacked.unbind(-3)


def _pack_pages(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, table: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each sequence's keys and values out of its pages, and return them with their offsets."""
    _checks.check_tensor("k", k, "pages, page size, heads, dim")
    _checks.check_tensor("v", v, "pages, page size, heads, dim")
    offsets = _checks.check_integers("cu_seqlens_k", offsets, "sequences + 1", q)
    table = _checks.check_integers("block_table", table, "sequences, pages", q)
    lengths = offsets.diff()
    capacity = _cache.capacity(k, table)
    counts = lengths.tolist()
    if len(counts) != len(table) or not all(0 <= count <= capacity for count in counts):
        raise ValueError(
            f"block_table holds {len(table)} sequences of up to {capacity} keys, "
            f"but cu_seqlens_k gives the lengths {counts}"
        )
    offsets = offsets - offsets[0]
    rows = torch.repeat_interleave(lengths, output_size=sum(counts))
    slots = torch.arange(len(rows), device=q.device) - offsets[rows]
    index = _cache.locate(k, table, rows, slots)
    return k[index], v[index], offsets
