"""Rotary embeddings with no gradient, for callers that write their own."""

import torch
from torch import Tensor

from tile_attn import _checks
from tile_attn.compat import _rotary

__all__ = ["apply_rotary"]


@torch.no_grad()
def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turn x by its tokens' angles, or back by them if `conjugate`.

    x is [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`. The tables are
    [positions, pairs]. Each sequence starts at the position that `seqlen_offsets` gives it.
    """
    axes = "batch, length, heads, dim" if cu_seqlens is None else "tokens, heads, dim"
    _checks.check_tensor("x", x, axes)
    _rotary.check_tables(cos, sin, x)
    cos, sin = _angles(x, cos, sin, seqlen_offsets, cu_seqlens)
    return _rotary.rotate(x, cos, -sin if conjugate else sin, interleaved, inplace)


def _angles(
    x: Tensor, cos: Tensor, sin: Tensor, starts: int | Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    length = x.shape[-3]
    if offsets is None and not isinstance(starts, Tensor):
        if not 0 <= starts <= len(cos) - length:
            raise ValueError(
                f"cos and sin hold {len(cos)} positions, but x needs {length} from {starts} on"
            )
        return cos[starts : starts + length], sin[starts : starts + length]

    sequences = len(x) if offsets is None else len(offsets) - 1
    if not isinstance(starts, Tensor):
        starts = x.new_full((sequences,), starts, dtype=torch.int64)
    if _checks.check_integers("seqlen_offsets", starts, "batch", x).shape[0] != sequences:
        raise ValueError(f"seqlen_offsets must hold {sequences} entries, not {len(starts)}")
    tokens = torch.arange(length, device=x.device)
    if offsets is None:
        return _rotary.look_up(cos, sin, starts[:, None] + tokens, tokens >= 0)

    offsets = _checks.check_integers("cu_seqlens", offsets, "batch + 1", x)
    owners = torch.bucketize(tokens, offsets[1:-1].contiguous(), right=True)
    used = (tokens >= offsets[0]) & (tokens < offsets[-1])
    cos, sin = _rotary.look_up(cos, sin, tokens - offsets[owners] + starts[owners], used)
    return torch.where(used[:, None], cos, 1), torch.where(used[:, None], sin, 0)
