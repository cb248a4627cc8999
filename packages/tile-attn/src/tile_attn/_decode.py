"""Attention of new tokens to a key-value cache."""

from typing import Literal, overload

from torch import Tensor

from tile_attn import _backends, _checks
from tile_attn._attention import BackendName
from tile_attn._call import Options, Window


@overload
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    page_table: Tensor | None = ...,
    q_offsets: Tensor | None = ...,
    k_scale: Tensor | None = ...,
    v_scale: Tensor | None = ...,
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    deterministic: bool = ...,
    return_lse: Literal[False] = ...,
    backend: BackendName | None = ...,
) -> Tensor: ...
@overload
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    page_table: Tensor | None = ...,
    q_offsets: Tensor | None = ...,
    k_scale: Tensor | None = ...,
    v_scale: Tensor | None = ...,
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    deterministic: bool = ...,
    return_lse: Literal[True],
    backend: BackendName | None = ...,
) -> tuple[Tensor, Tensor]: ...
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    page_table: Tensor | None = None,
    q_offsets: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from new tokens to a cache that already holds their keys and values.

    Nothing is read on the host, so a CUDA graph can replay the call as the cache grows. On a
    GPU, a wrong length, page or offset therefore makes a later call raise; see
    `synchronize`. Slots past a row's length or before its window may hold anything, and so may
    their entries in the page table. The other options are those of `attention`.

    Args:
        q: [batch, new tokens, heads, dim], or with q_offsets [new tokens, heads, dim].
        k_cache: [batch, capacity, key heads, dim], or [pages, page size, key heads, dim].
        v_cache: Laid out like k_cache.
        lengths: [batch] integers on q's device: each row's keys, the new tokens included.
        page_table: [batch, pages of a row] integers, for a paged cache. Key j of row i is
            k_cache[page_table[i, j // page size], j % page size].
        q_offsets: [batch + 1] integers that never decrease, for a batch that mixes decodes and
            prefills in any order. Row i has the new tokens from q_offsets[i] up to
            q_offsets[i + 1]. Tokens outside every row are padding, and get zeros.
        k_scale: One float32 on q's device, or one for each key head, for caches of
            `torch.float8_e4m3fn`. The keys are k_cache times this. q is not rounded to fp8.
        v_scale: The same for the values.
        deterministic: Give a row the same bits whatever the other rows are, and however many.
            Without it they are the same on every run, but the whole batch decides how a row's
            keys are split, and so how its result is rounded.

    Returns:
        The output, shaped like q but for the value dim, and the log-sum-exp if asked for. That is
        [batch, heads, new tokens], or with q_offsets [heads, new tokens].
    """
    options = Options(
        causal, scale, window, softcap, alibi_slopes, sinks,
        deterministic=deterministic, return_lse=return_lse,
    )  # fmt: skip
    call = _checks.cache_call(
        q, k_cache, v_cache, lengths, page_table, options, q_offsets, k_scale, v_scale
    )
    out, lse = _backends.run(call, backend)
    if q_offsets is not None:
        out, lse = out.squeeze(0), lse.squeeze(0) if return_lse else None
    return (out, lse) if return_lse else out
