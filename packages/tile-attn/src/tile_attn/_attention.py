"""The public attention functions: they check their arguments and hand over to a back end."""

from typing import Literal, overload

from torch import Tensor

from tile_attn import _backends, _checks
from tile_attn._call import Options, Window

BackendName = Literal["cuda", "triton", "torch"]


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    mask: Tensor | None = ...,
    dropout_p: float = ...,
    deterministic: bool = ...,
    return_lse: Literal[False] = ...,
    backend: BackendName | None = ...,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    mask: Tensor | None = ...,
    dropout_p: float = ...,
    deterministic: bool = ...,
    return_lse: Literal[True],
    backend: BackendName | None = ...,
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax(scale * q k^T) v, in memory linear in the length.

    The diagonal runs through the last query and the last key. A query that sees no key gets a
    zero output, and a log-sum-exp of minus infinity, or of its sink.

    Args:
        q: [batch, queries, heads, dim].
        k: [batch, keys, key heads, dim]. Consecutive query heads share a key head.
        v: [batch, keys, key heads, value dim].
        causal: Hide the keys after the diagonal.
        scale: Multiplies the scores. The default is 1 / sqrt(dim).
        window: How many keys to see (before, after) the diagonal. None or -1 means no limit.
        softcap: Replace each score s by softcap * tanh(s / softcap), before any bias.
        alibi_slopes: [heads] or [batch, heads]. Subtracts slope * distance from the diagonal.
        sinks: [heads]. One more logit in each row's softmax, which has no value. It is not scaled
            or capped, and the log-sum-exp includes it.
        mask: Broadcasts to [batch, heads, queries, keys]. Boolean (True attends) or additive.
        dropout_p: The probability of dropping a weight. It follows torch's seed, and each back
            end drops the same weights.
        deterministic: Give the same gradient bits on every run. The output always does.
        return_lse: Also return the log-sum-exp of the scores, as [batch, heads, queries].
        backend: Insist on one back end, or raise with the reason. None picks the fastest.

    Returns:
        A contiguous [batch, queries, heads, value dim] tensor, and the log-sum-exp if asked for.
    """
    # By keyword, this would take 2% of a small call's time on the host.
    options = Options(
        causal, scale, window, softcap, alibi_slopes, sinks, mask, dropout_p, deterministic,
        return_lse,
    )  # fmt: skip
    result = _backends.run(_checks.dense_call(q, k, v, options), backend)
    return result if return_lse else result[0]


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None = ...,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    dropout_p: float = ...,
    deterministic: bool = ...,
    return_lse: Literal[False] = ...,
    backend: BackendName | None = ...,
) -> Tensor: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None = ...,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    dropout_p: float = ...,
    deterministic: bool = ...,
    return_lse: Literal[True],
    backend: BackendName | None = ...,
) -> tuple[Tensor, Tensor]: ...
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: BackendName | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `attention` for sequences of different lengths, packed end to end.

    Rows outside every sequence are padding: their outputs and gradients are zero, and their
    contents do not matter. The options are those of `attention`, applied to each sequence. On a
    GPU, wrong offsets may make a later call raise instead of this one; see `synchronize`.

    Args:
        q: [query tokens, heads, dim].
        k: [key tokens, key heads, dim].
        v: [key tokens, key heads, value dim].
        q_offsets: [sequences + 1] integers on q's device that never decrease. Sequence i has the
            queries from q_offsets[i] up to q_offsets[i + 1].
        k_offsets: The same for k and v. The default is q_offsets.

    Returns:
        [query tokens, heads, value dim], and the [heads, query tokens] log-sum-exp if asked for.
    """
    options = Options(
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=return_lse,
    )
    out, lse = _backends.run(_checks.packed_call(q, k, v, q_offsets, k_offsets, options), backend)
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)
