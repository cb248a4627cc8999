"""Rotary embeddings with no gradient, for callers that write their own."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tile_attn import _checks, _faults
from tile_attn.compat import _rotary

__all__ = ["apply_rotary"]

_NO_BACKWARD_PASS = -1
# The memory that was turned in place, with the backward pass during which that first happened.
_turned_during: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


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
    check_shapes(x, cos, sin, seqlen_offsets, cu_seqlens)
    cos, sin = _angles(x, cos, sin, seqlen_offsets, cu_seqlens)
    if inplace and not conjugate and not torch.compiler.is_compiling():
        _refuse_a_second_turn(x)
    return _rotary.rotate(x, cos, -sin if conjugate else sin, interleaved, inplace)


def check_shapes(
    x: Tensor, cos: Tensor, sin: Tensor, starts: int | Tensor, offsets: Tensor | None
) -> None:
    axes = "batch, length, heads, dim" if offsets is None else "tokens, heads, dim"
    _checks.check_tensor("x", x, axes)
    _rotary.check_tables(cos, sin, x)
    sequences = len(x)
    if offsets is not None:
        sequences = len(_checks.check_integers("cu_seqlens", offsets, "batch + 1", x)) - 1
        if sequences < 1:
            raise ValueError("cu_seqlens must hold at least one sequence")
    if isinstance(starts, Tensor):
        _checks.check_integers("seqlen_offsets", starts, "batch", x)
        if len(starts) != sequences:
            raise ValueError(f"seqlen_offsets must hold {sequences} entries, not {len(starts)}")


def _refuse_a_second_turn(x: Tensor) -> None:
    """A checkpoint cannot see the write, so it would recompute from an x that is turned already."""
    if type(x) is not Tensor or torch._C._are_functorch_transforms_active():
        return
    current = torch._C._current_graph_task_id()
    first = _turned_during.setdefault(x.untyped_storage(), current)
    if current not in (_NO_BACKWARD_PASS, first):
        raise RuntimeError(
            "a checkpoint kept a tensor that rotary embedding then turned in place, and would now "
            "turn it twice: pass a clone of it, or inplace=False"
        )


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
    tokens = torch.arange(length, device=x.device)
    if offsets is None:
        return _rotary.look_up(cos, sin, starts[:, None] + tokens, tokens >= 0)

    offsets = _faults.checked_offsets(offsets, length)
    owners = torch.bucketize(tokens, offsets[1:-1].contiguous(), right=True)
    used = (tokens >= offsets[0]) & (tokens < offsets[-1])
    cos, sin = _rotary.look_up(cos, sin, tokens - offsets[owners] + starts[owners], used)
    return torch.where(used[:, None], cos, 1), torch.where(used[:, None], sin, 0)
