"""Rotary position embeddings."""

import torch
from torch import Tensor

from tile_attn._faults import Fault, report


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
    inside = report(inside, (inside != positions) & used, Fault.LENGTHS)
    return cos[inside], sin[inside]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of the leading channels: neighbours if interleaved, or else one from each half.

    x is [..., tokens, heads, dim], and the tables broadcast to [..., tokens, pairs].
    """
    pairs = cos.shape[-1]
    precise = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table.unsqueeze(-2).to(precise) for table in (cos, sin))
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = torch.addcmul(x[..., first] * cos, x[..., second], sin, value=-1)
    rotated[..., second] = torch.addcmul(x[..., second] * cos, x[..., first], sin)
    return rotated
