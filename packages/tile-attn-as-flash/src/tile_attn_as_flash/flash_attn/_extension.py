"""The four entry points of flash-attn's compiled module, which xformers calls directly."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tile_attn import _checks
from tile_attn._call import Call
from tile_attn.compat import _passes
from tile_attn.compat._flash_attn import translate_options, varlen_call

Four = tuple[Tensor, Tensor, Tensor, Tensor]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> Four:
    """The output, the log-sum-exp, the weights, and the state from which dropout is repeated."""
    options = translate_options(
        softmax_scale, causal, (left, right), softcap, alibi_slopes, dropout_p, return_lse=True
    )
    with _without_autocast(q):
        call = _checks.dense_call(q, k, v, options)
        longest = (q.shape[1], k.shape[1]) if return_softmax else None
        result, *rest = _forward(call, longest, generator)
    return _into(out, result), *rest  # type: ignore[return-value]


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> Four:
    """The same for packed sequences. Rows outside them all are zero, whatever `zero_tensors` is."""
    options = translate_options(
        softmax_scale, causal, (left, right), softcap, alibi_slopes, dropout_p, return_lse=True
    )
    with _without_autocast(q):
        call = varlen_call(
            q, k, v, cu_seqlens_q, cu_seqlens_k, options, block_table, leftpad_k, seqused_k
        )
        longest = (max_seqlen_q, max_seqlen_k) if return_softmax else None
        result, lse, weights, state = _forward(call, longest, generator)
    return _into(out, result[0]), lse[0], weights, state


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> Four:
    """The three gradients, and each row's product of the output and its gradient."""
    _refuse_float32(dq, dk, dv)
    options = translate_options(
        softmax_scale, causal, (left, right), softcap, alibi_slopes, dropout_p, deterministic
    )
    with _without_autocast(q):
        call = _with_seed(_checks.dense_call(q, k, v, options), rng_state)
        lse = _as_stored(softmax_lse, q)
        q_grad, k_grad, v_grad, dots = _passes.backward(call, out, lse, dout)
    dots = pad(dots.float(), (0, _passes.rounded(q.shape[1]) - q.shape[1])).contiguous()
    return _into(dq, q_grad), _into(dk, k_grad), _into(dv, v_grad), dots


def varlen_bwd(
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
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> Four:
    """The same for packed sequences. The products are [heads, tokens], with no gaps."""
    _refuse_float32(dq, dk, dv)
    options = translate_options(
        softmax_scale, causal, (left, right), softcap, alibi_slopes, dropout_p, deterministic
    )
    with _without_autocast(q):
        call = _with_seed(varlen_call(q, k, v, cu_seqlens_q, cu_seqlens_k, options), rng_state)
        results = _passes.backward(call, out[None], _as_stored(softmax_lse, q)[None], dout[None])
    q_grad, k_grad, v_grad, dots = (result[0] for result in results)
    return _into(dq, q_grad), _into(dk, k_grad), _into(dv, v_grad), dots.float().contiguous()


def _refuse_float32(*places: Tensor | None) -> None:
    """Ring attention keeps a gradient by casting it to float32, and relies on that being a copy."""
    if any(place is not None and place.dtype == torch.float32 for place in places):
        raise TypeError("as in flash-attn, dq, dk and dv cannot be float32: use a 16-bit type")


def _as_stored(lse: Tensor, q: Tensor) -> Tensor:
    """flash-attn reads the log-sum-exp's memory whatever its shape is.

    So some callers, such as diffusers 0.36, pass a view of it that has the heads last.
    """
    return lse.mT if lse.shape == q.shape[:-1] and lse.mT.is_contiguous() else lse


def _without_autocast(q: Tensor) -> Any:
    return torch.autocast(q.device.type, enabled=False)


@torch.no_grad()
def _forward(
    call: Call, longest: tuple[int, int] | None, generator: torch.Generator | None
) -> Four:
    if generator is not None:
        raise ValueError("tile-attn-as-flash takes no generator: seed torch's own")
    out, lse, weights, seed = _passes.forward(call, longest)
    state = out.new_zeros(2, dtype=torch.int64) if seed is None else pad(seed, (0, 1))
    return out, lse, weights, state


def _with_seed(call: Call, rng_state: Tensor | None) -> Call:
    if call.dropout_p is None:
        return call
    if rng_state is None or rng_state.dtype != torch.int64 or rng_state.shape != (2,):
        raise ValueError(
            "with dropout, the backward pass needs the rng_state that the forward pass returned: "
            "it would otherwise drop other weights"
        )
    return call._replace(seed=rng_state[:1].to(call.q.device))


def _into(place: Tensor | None, result: Tensor) -> Tensor:
    if place is None:
        return result
    if place.shape != result.shape:
        raise ValueError(
            f"a tensor for a result must have the shape {list(result.shape)}, "
            f"not {list(place.shape)}"
        )
    # As with a kernel's write, autograd must not take this for a change to the place's other views.
    place.data.copy_(result)
    return place
