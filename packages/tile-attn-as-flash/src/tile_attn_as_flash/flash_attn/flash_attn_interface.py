"""The attention functions, and the passes from which other libraries make their own.

The passes are operators under flash-attn's names, by which checkpointing policies refer to them.
"""

import torch
from torch import Tensor

from tile_attn import _dropout
from tile_attn.compat import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from tile_attn.compat._passes import rounded

from . import _extension as flash_attn_gpu

__all__ = [
    "flash_attn_func",
    "flash_attn_gpu",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "maybe_contiguous",
]

_RANDOM = (torch.Tag.nondeterministic_seeded,)
_GRADIENTS = ("dq", "dk", "dv")


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    """x, with neighbouring channels side by side."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def _get_block_size_n(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a scale in the weights that `return_attn_probs` gives: all of a row's."""
    return 2**31 - 1


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=(), tags=_RANDOM)
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # fmt: off
    return flash_attn_gpu.fwd(
        q, k, v, None, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, softcap, return_softmax, None)
    # fmt: on


@torch.library.custom_op("flash_attn::_flash_attn_varlen_forward", mutates_args=(), tags=_RANDOM)
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # fmt: off
    return flash_attn_gpu.varlen_fwd(
        q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes,
        max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal,
        window_size_left, window_size_right, softcap, return_softmax, None)
    # fmt: on


@torch.library.custom_op("flash_attn::_flash_attn_backward", mutates_args=_GRADIENTS)
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    # fmt: off
    return flash_attn_gpu.bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, deterministic, None, rng_state)[3]
    # fmt: on


@torch.library.custom_op("flash_attn::_flash_attn_varlen_backward", mutates_args=_GRADIENTS)
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    # fmt: off
    return flash_attn_gpu.varlen_bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes,
        max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal,
        window_size_left, window_size_right, softcap, deterministic, None, rng_state)[3]
    # fmt: on


def _results_like(q: Tensor, v: Tensor, weights: tuple[int, int, int] | None) -> tuple[Tensor, ...]:
    """`weights` is their sequences, queries and keys."""
    *batch, queries, heads, _ = q.shape
    shape = (weights[0], heads, rounded(weights[1]), rounded(weights[2])) if weights else (0,)
    precise = torch.promote_types(q.dtype, torch.float32)
    return (
        q.new_empty((*q.shape[:-1], v.shape[-1])),
        q.new_empty((*batch, heads, queries), dtype=precise),
        q.new_empty(shape),
        q.new_empty(2, dtype=torch.int64),
    )


def _refuse_a_second_draw(dropout_p: float) -> None:
    if _dropout.threshold(dropout_p) > 0 and _dropout.recomputes_draws():
        raise RuntimeError(
            "under a memory budget, the compiler may run this forward pass again and drop other "
            "weights: use flash_attn_func or flash_attn_varlen_func, or set no budget"
        )


@_flash_attn_forward.register_fake
def _forward_shapes(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, *options: object
) -> tuple[Tensor, ...]:
    _refuse_a_second_draw(dropout_p)
    has_weights = dropout_p > 0 and options[-1]
    return _results_like(q, v, (q.shape[0], q.shape[1], k.shape[1]) if has_weights else None)


@_flash_attn_varlen_forward.register_fake
def _varlen_forward_shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    *options: object,
) -> tuple[Tensor, ...]:
    _refuse_a_second_draw(dropout_p)
    # return_softmax is the seventh option. Trailing ones that have their defaults are left out.
    has_weights = dropout_p > 0 and len(options) > 6 and options[6]
    sizes = (cu_seqlens_q.shape[0] - 1, max_seqlen_q, max_seqlen_k)
    return _results_like(q, v, sizes if has_weights else None)


@_flash_attn_backward.register_fake
def _backward_shapes(dout: Tensor, q: Tensor, *rest: object) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], rounded(q.shape[1])), dtype=torch.float32)


@_flash_attn_varlen_backward.register_fake
def _varlen_backward_shapes(dout: Tensor, q: Tensor, *rest: object) -> Tensor:
    return q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


_wrapped_flash_attn_forward = torch.ops.flash_attn._flash_attn_forward
_wrapped_flash_attn_varlen_forward = torch.ops.flash_attn._flash_attn_varlen_forward
_wrapped_flash_attn_backward = torch.ops.flash_attn._flash_attn_backward
_wrapped_flash_attn_varlen_backward = torch.ops.flash_attn._flash_attn_varlen_backward
