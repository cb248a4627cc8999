"""The back end in plain PyTorch, for every device and every option.

Queries are taken in chunks, and each chunk is recomputed for the backward pass, so that memory
grows linearly with the length.
"""

import contextlib
import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tile_attn import _cache, _dropout
from tile_attn._call import UNLIMITED, Call, needs_gradient

_SCORES_PER_CHUNK = 2**25
_MIN_CHUNK_ROWS = 16


def refusal(call: Call) -> None:
    """Every call can be served."""


def run(call: Call) -> tuple[Tensor, Tensor]:
    kind = call.q.device.type
    with contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
        if call.q_offsets is not None:
            return _packed(call, call.q_offsets)
        if call.deterministic and call.lengths is not None and call.q.shape[0] > 1:
            return _row_by_row(call)
        return _dense(_cache.as_dense(call))


def _row_by_row(call: Call) -> tuple[Tensor, Tensor]:
    """How a batched product rounds can depend on the size of the batch."""
    results = []
    for row in range(call.q.shape[0]):
        slopes = None if call.alibi_slopes is None else call.alibi_slopes[row, None]
        own = _cache.one_row(call._replace(q=call.q[row, None], alibi_slopes=slopes), row)
        results.append(_dense(_cache.as_dense(own)))
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])


def _dense(call: Call, sequence: int = 0) -> tuple[Tensor, Tensor]:
    """`sequence` is the number of the first row of the batch, which dropout goes by."""
    batch, queries, heads, _ = call.q.shape
    precise = torch.promote_types(call.q.dtype, torch.float32)
    call = call._replace(
        k=call.k.transpose(1, 2).to(precise, memory_format=torch.contiguous_format),
        v=call.v.transpose(1, 2).to(precise, memory_format=torch.contiguous_format),
    )
    rows = max(_SCORES_PER_CHUNK // max(batch * heads * call.k.shape[2], 1), _MIN_CHUNK_ROWS)
    if queries <= rows:
        return _chunk(call, sequence, 0, queries)

    # torch.func forbids the hooks that recomputing needs.
    transformed = torch._C._are_functorch_transforms_active()
    tensors = [value for value in call if isinstance(value, Tensor)]
    recompute = not transformed and needs_gradient(*tensors)
    outs, lses = [], []
    for start in range(0, queries, rows):
        stop = min(start + rows, queries)
        if recompute:
            out, lse = checkpoint(
                _chunk_of, call.q, call, sequence, start, stop, use_reentrant=False
            )
        else:
            out, lse = _chunk(call, sequence, start, stop)
        outs.append(out)
        lses.append(lse)
    return torch.cat(outs, dim=1), torch.cat(lses, dim=2)


def _chunk_of(q: Tensor, call: Call, sequence: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
    return _chunk(call._replace(q=q), sequence, start, stop)


def _chunk(call: Call, sequence: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Attend with queries start to stop. Here k and v are [batch, heads, length, dim]."""
    batch, queries, heads, dim = call.q.shape
    _, kv_heads, keys, v_dim = call.v.shape
    diagonal = keys - queries
    end = keys if call.right == UNLIMITED else min(max(stop + diagonal + call.right, 0), keys)
    first = 0 if call.left == UNLIMITED else min(max(start + diagonal - call.left, 0), end)
    rows, columns = stop - start, end - first

    # The heads of a group share their keys, so they join the rows of one product.
    grouped_rows = heads // kv_heads * rows
    q = call.q[:, start:stop].transpose(1, 2).to(call.k.dtype) * call.scale
    scores = q.reshape(batch, kv_heads, grouped_rows, dim) @ call.k[:, :, first:end].mT
    scores = _adjust(call, scores.view(batch, heads, rows, columns), start, first, diagonal)

    if call.sinks is None:
        weights, lse = softmax_with_lse(scores)
    else:
        sinks = call.sinks.to(scores.dtype)[:, None, None].expand(batch, heads, rows, 1)
        weights, lse = softmax_with_lse(torch.cat([scores, sinks], dim=-1))
        weights = weights[..., :-1]
    if call.dropout_p is not None and call.seed is not None:
        corner, sizes = (sequence, start, first), (batch, heads, rows, columns)
        kept = _dropout.kept(call.seed, call.dropout_p, corner, sizes)
        weights = torch.where(kept, weights * _dropout.gain(call.dropout_p), 0)
    out = weights.reshape(batch, kv_heads, grouped_rows, columns) @ call.v[:, :, first:end]
    return out.view(batch, heads, rows, v_dim).transpose(1, 2).to(call.q.dtype).contiguous(), lse


def _adjust(call: Call, scores: Tensor, row: int, column: int, diagonal: int) -> Tensor:
    """Apply the cap, the biases and the masks to the block of scores at (row, column)."""
    rows, columns = scores.shape[2:]
    if call.softcap is not None:
        scores = torch.tanh(scores / call.softcap) * call.softcap

    key = torch.arange(column, column + columns, device=scores.device)
    distance = key - torch.arange(row + diagonal, row + diagonal + rows, device=key.device)[:, None]
    if call.alibi_slopes is not None:
        scores = scores - call.alibi_slopes[:, :, None, None].to(scores.dtype) * distance.abs()
    if call.mask is not None:
        mask = call.mask
        mask = mask if mask.shape[2] == 1 else mask[:, :, row : row + rows]
        mask = mask if mask.shape[3] == 1 else mask[:, :, :, column : column + columns]
        if mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -math.inf)
        else:
            scores = scores + mask.to(scores.dtype)
    if call.left != UNLIMITED:
        scores = scores.masked_fill(distance < -call.left, -math.inf)
    if call.right != UNLIMITED:
        scores = scores.masked_fill(distance > call.right, -math.inf)
    return scores


def softmax_with_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax over the last axis. A row of minus infinities gets zeros and finite gradients."""
    if scores.shape[-1] == 0:
        return scores, scores.sum(-1) - math.inf
    peak = scores.detach().amax(-1, keepdim=True)
    empty = peak == -math.inf
    weights = (scores - peak.masked_fill(empty, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
    return weights / total, (peak + total.log()).squeeze(-1)


def _packed(call: Call, q_offsets: Tensor) -> tuple[Tensor, Tensor]:
    # One split, as the gradient of each slice would be as large as the whole.
    qs = call.q.split_with_sizes(_segments("q_offsets", q_offsets, call.q.shape[1]), dim=1)
    if call.k_offsets is not None:
        k_sizes = _segments("k_offsets", call.k_offsets, call.k.shape[1])
        ks, vs = (tensor.split_with_sizes(k_sizes, dim=1) for tensor in (call.k, call.v))
    slopes = call.alibi_slopes
    outs, lses = [], []
    for segment, q in enumerate(qs):
        # Queries before the first sequence and after the last see no keys.
        if segment in (0, len(qs) - 1) or (call.k_offsets is None and q.shape[1] == 0):
            k, v = (t[:0, :0].reshape(1, 0, *t.shape[2:]) for t in (call.k, call.v))
            sequence = call._replace(q=q, k=k, v=v, alibi_slopes=None, sinks=None)
        else:
            own_slopes = None if slopes is None else slopes[segment - 1, None]
            sequence = call._replace(q=q, alibi_slopes=own_slopes)
            if call.k_offsets is None:
                sequence = _cache.as_dense(_cache.one_row(sequence, segment - 1))
            else:
                sequence = sequence._replace(k=ks[segment], v=vs[segment])
        out, lse = _dense(sequence, max(segment - 1, 0))
        outs.append(out)
        lses.append(lse)
    return torch.cat(outs, dim=1), torch.cat(lses, dim=2)


def _segments(name: str, offsets: Tensor, total: int) -> list[int]:
    """The lengths of the leading padding, of each sequence, and of the trailing padding."""
    # torch 2.9 cannot list a tensor under torch.func.
    transformed = torch._C._are_functorch_transforms_active()
    bounds = [int(bound) for bound in offsets] if transformed else offsets.tolist()
    sizes = [high - low for low, high in pairwise([0, *bounds, total])]
    if min(sizes) < 0:
        raise ValueError(f"{name} must not decrease, and must lie between 0 and {total}")
    return sizes
