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
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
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
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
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
    causal: bool = True,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from one or a few new tokens to a cache that already holds their keys and values.

    Nothing is read on the host, so a CUDA graph can replay the call as the cache grows. On a
    GPU, a length or page that is out of range therefore makes a later call raise; see
    `synchronize`. Slots past a row's length or before its window may hold anything, and so may
    their entries in the page table. The other options are those of `attention`.

    Args:
        q: [batch, new tokens, heads, dim].
        k_cache: [batch, capacity, key heads, dim], or [pages, page size, key heads, dim].
        v_cache: Laid out like k_cache.
        lengths: [batch] integers on q's device: each row's keys, the new tokens included.
        page_table: [batch, pages of a row] integers, for a paged cache. Key j of row i is
            k_cache[page_table[i, j // page size], j % page size].

    Returns:
        [batch, new tokens, heads, value dim], and the log-sum-exp if asked for.
    """
    options = Options(
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
    )
    call = _checks.cache_call(q, k_cache, v_cache, lengths, page_table, options)
    result = _backends.run(call, backend)
    return result if return_lse else result[0]
