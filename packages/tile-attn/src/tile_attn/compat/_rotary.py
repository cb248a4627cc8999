"""Rotary position embeddings."""

import torch
from torch import Tensor

from tile_attn._call import needs_gradient
from tile_attn._faults import Fault, report
from tile_attn.compat._fused import fused


def check_tables(cos: Tensor, sin: Tensor, x: Tensor) -> None:
    most = x.shape[-1] // 2
    if cos.ndim != 2 or sin.shape != cos.shape or cos.shape[1] > most:
        raise ValueError(
            f"the rotary cos and sin must both be [positions, at most {most}], "
            f"not {list(cos.shape)} and {list(sin.shape)}"
        )
    if cos.device != x.device or sin.device != x.device:
        raise ValueError(f"the rotary cos and sin must be on {x.device}: move them with .to()")


def look_up(cos: Tensor, sin: Tensor, positions: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """The tables' rows. A position in use that they lack is reported, and cannot crash a GPU."""
    if len(cos) == 0:
        raise ValueError("the rotary cos and sin hold no position")
    inside = positions.clamp(0, len(cos) - 1)
    inside = report(inside, (inside != positions) & used, Fault.POSITIONS)
    return cos[inside], sin[inside]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inplace: bool = False) -> Tensor:
    """Turn pairs of the leading channels: neighbours if interleaved, or else one from each half.

    x is [..., tokens, heads, dim], and the tables broadcast to [..., tokens, pairs]. A write in
    place is hidden from autograd, which would otherwise refuse x's other views.
    """
    pairs = cos.shape[-1]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    is_plain = x.ndim in (3, 4) and 0 < 2 * pairs <= x.shape[-1] and not needs_gradient(x, cos, sin)
    if is_plain and cos.device == sin.device == x.device and (kernels := fused(x)):
        out = x if inplace else torch.empty_like(x) if 2 * pairs == x.shape[-1] else x.clone()
        source, target = (x, out) if x.ndim == 4 else (x[None], out[None])
        tables = (table.expand(*source.shape[:2], 1, pairs) for table in (cos, sin))
        kernels.rotate(source, target, *tables, bool(interleaved))
        return out

    precise = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.to(precise), sin.to(precise)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = torch.addcmul(x[..., first] * cos, x[..., second], sin, value=-1)
    rotated[..., second] = torch.addcmul(x[..., second] * cos, x[..., first], sin)
    if not inplace:
        return rotated
    x.data.copy_(rotated)
    return x
