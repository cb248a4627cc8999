"""The forward and the backward pass by themselves, with what flash-attn hands between them.

Ring attention needs them apart: it gives each part's backward pass the results of all the parts.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tile_attn import _backends, _dropout, _faults, _ops, _torch
from tile_attn._call import Call, Upstream

_SCORES_PER_BLOCK = 2**25
_ROUNDING = 128  # Of the lengths in the shapes of flash-attn's results.
# For each back end with kernels: the multiple of its head dims, and ln's factor in its logarithm.
_KERNEL_UNITS = {"cuda": (8, math.log2(math.e)), "triton": (16, 1.0)}


class _Block(NamedTuple):
    """Some rows of one sequence or of a whole batch, against all of its keys."""

    sequences: range
    rows: range  # From the start of the sequence.
    queries: slice  # Where the rows lie in q.
    keys: slice
    products: Tensor  # [sequences, heads, rows, keys], scaled.
    scores: Tensor  # The same after the cap, the bias and the window.
    kept: Tensor | None


def rounded(length: int) -> int:
    return (length + _ROUNDING - 1) // _ROUNDING * _ROUNDING


def forward(
    call: Call, longest: tuple[int, int] | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exp, the weights and dropout's seed.

    The weights are empty unless there is dropout, and the longest queries and keys are given.
    """
    if call.dropout_p is not None:
        call = call._replace(seed=_dropout.draw_seed(call.q))
    out, lse = _backends.run(call, None)
    if call.seed is None or longest is None:
        return out, lse, out.new_empty(0), call.seed
    return out, lse, _signed_weights(call, *longest), call.seed


@torch.no_grad()
def _signed_weights(call: Call, queries: int, keys: int) -> Tensor:
    sequences = call.q.shape[0] if call.q_offsets is None else call.q_offsets.shape[0] - 1
    result = call.q.new_zeros((sequences, call.q.shape[2], rounded(queries), rounded(keys)))
    # A dropped weight must not round to zero, which would read as kept.
    least = torch.finfo(result.dtype).tiny * torch.finfo(result.dtype).eps
    with torch.autocast(call.q.device.type, enabled=False):
        for block in _blocks(call):
            scores, rows = block.scores, block.rows
            if rows.stop > queries or scores.shape[3] > keys:
                raise ValueError("max_seqlen_q and max_seqlen_k must cover the longest sequence")
            assert block.kept is not None
            weights = (scores - scores.amax(3, keepdim=True)).exp()
            weights = torch.where(block.kept, weights, -weights.clamp(min=least))
            own = result[block.sequences.start : block.sequences.stop, :, rows.start : rows.stop]
            own[..., : scores.shape[3]] = weights.masked_fill(scores == -math.inf, 0)
    return result


@torch.no_grad()
def backward(
    call: Call, out: Tensor, lse: Tensor, out_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, and each row's product of the output and its gradient.

    `out` and `lse` may be those of more keys than the call has.
    """
    batch, queries, heads, dim = call.q.shape
    v_dim = call.v.shape[3]
    for name, tensor, shape in (
        ("out", out, (batch, queries, heads, v_dim)),
        ("dout", out_grad, (batch, queries, heads, v_dim)),
        ("softmax_lse", lse, (batch, heads, queries)),
    ):
        if tensor.shape != shape:
            first = 0 if call.q_offsets is None else 1
            raise ValueError(
                f"{name} must have the shape {list(shape[first:])}, "
                f"not {list(tensor.shape[first:])}"
            )
    # Whichever infinity marks a row with no key, this one gives all its weights zero.
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    backend, _ = _backends.choose(call, None)
    if backend not in _KERNEL_UNITS:
        return _backward_in_torch(call, out, lse, out_grad)

    _faults.raise_reported()
    # The backward kernels trust offsets, as they otherwise follow a forward pass that has checked.
    call = _faults.with_checked_offsets(call)
    multiple, factor = _KERNEL_UNITS[backend]
    q, k, v, out, out_grad = (
        pad(t, (0, -t.shape[3] % multiple)) if t.shape[3] % multiple else t
        for t in (call.q, call.k, call.v, out.to(call.q.dtype), out_grad.to(call.q.dtype))
    )
    # With a peak of zero, the logarithm of a row's sum is its log-sum-exp.
    statistics = pad(lse.float()[..., None] * factor, (1, 0)).contiguous()
    # These sinks take no weight. They only make the kernels keep the rows' products.
    call = call._replace(q=q, k=k, v=v, sinks=statistics.new_full((heads,), -math.inf))
    upstream = Upstream(out, statistics, out_grad, None, False)
    q_grad, k_grad, v_grad, row_dots, _ = _ops.KERNELS[backend].backward(call, upstream, {})
    assert row_dots is not None
    return q_grad[..., :dim], k_grad[..., :dim], v_grad[..., :v_dim], row_dots


def _backward_in_torch(
    call: Call, out: Tensor, lse: Tensor, out_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Written out, since autograd does not run inside an operator."""
    q, k, v, out, out_grad = (_by_heads(call, t) for t in (call.q, call.k, call.v, out, out_grad))
    q_grad, k_grad, v_grad = map(torch.zeros_like, (q, k, v))
    row_dots = (out * out_grad).sum(3)
    for block in _blocks(call):
        queries, keys = block.queries, block.keys
        weights = (block.scores - lse[:, :, queries, None]).exp()
        factors = 1.0 if block.kept is None else block.kept * _gain(call, weights)
        v_grad[:, :, keys] += (weights * factors).mT @ out_grad[:, :, queries]
        weight_grad = out_grad[:, :, queries] @ v[:, :, keys].mT * factors
        score_grad = weights * (weight_grad - row_dots[:, :, queries, None]) * call.scale
        if call.softcap is not None:
            score_grad *= 1 - torch.tanh(block.products / call.softcap).square()
        q_grad[:, :, queries] = score_grad @ k[:, :, keys]
        k_grad[:, :, keys] += score_grad.mT @ q[:, :, queries]
    k_grad, v_grad = (torch.unflatten(t, 1, (call.k.shape[2], -1)).sum(2) for t in (k_grad, v_grad))
    q_grad, k_grad, v_grad = (t.transpose(1, 2).to(call.q.dtype) for t in (q_grad, k_grad, v_grad))
    return q_grad, k_grad, v_grad, row_dots


def _gain(call: Call, like: Tensor) -> Tensor:
    return like.new_full((), _dropout.gain(call.dropout_p or 0.0))


def _by_heads(call: Call, tensor: Tensor) -> Tensor:
    """As [batch, the heads of q, length, dim], in at least float32."""
    tensor = tensor.to(torch.promote_types(call.q.dtype, torch.float32)).transpose(1, 2)
    return tensor.repeat_interleave(call.q.shape[2] // tensor.shape[1], dim=1)


def _blocks(call: Call) -> Iterator[_Block]:
    batch, queries, heads, _ = call.q.shape
    parts = [(range(batch), (0, queries), (0, call.k.shape[1]))]
    if call.q_offsets is not None and call.k_offsets is not None:
        spans = (
            _spans(call.q_offsets, queries),
            _spans(call.k_offsets, call.k.shape[1]),
        )
        parts = [(range(i, i + 1), *pair) for i, pair in enumerate(zip(*spans, strict=True))]
    q, k, slopes = _by_heads(call, call.q), _by_heads(call, call.k), call.alibi_slopes
    for sequences, (q_start, q_end), (k_start, k_end) in parts:
        length, keys = q_end - q_start, k_end - k_start
        if slopes is not None:
            call = call._replace(alibi_slopes=slopes[sequences.start : sequences.stop])
        step = max(_SCORES_PER_BLOCK // max(len(sequences) * heads * keys, 1), 1)
        for row in range(0, length if keys else 0, step):
            rows = range(row, min(row + step, length))
            at = slice(q_start + rows.start, q_start + rows.stop)
            products = q[:, :, at] @ k[:, :, k_start:k_end].mT * call.scale
            scores = _torch._adjust(call, products, row, 0, keys - length)
            kept = None
            if call.seed is not None and call.dropout_p is not None:
                corner = (sequences.start, row, 0)
                kept = _dropout.kept(call.seed, call.dropout_p, corner, scores.shape)
            yield _Block(sequences, rows, at, slice(k_start, k_end), products, scores, kept)


def _spans(offsets: Tensor, total: int) -> list[tuple[int, int]]:
    sizes = _torch._segments("cu_seqlens", offsets, total)
    return list(pairwise(accumulate(sizes[:-1])))
