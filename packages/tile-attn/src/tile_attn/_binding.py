"""The compiled library's operators, with their arguments by name.

torch takes 2 µs to match so many keywords, and Python 0.3 µs, so they are passed on by position.
"""

import torch
from torch import Tensor

from tile_attn import _library
from tile_attn._call import UNLIMITED

if _library.LOAD_FAILURE is None:
    # Nothing traces these, so they can do without the Python that wraps an op.
    _forward = torch.ops.tile_attn.forward.default.op
    _backward = torch.ops.tile_attn.backward.default.op
    _decode = torch.ops.tile_attn.decode.default.op


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    scale: float,
    window_left: int,
    window_right: int = UNLIMITED,
    portable: bool,
    sinks: Tensor | None = None,
    lse: Tensor | None = None,
    statistics: Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    faults: Tensor | None = None,
) -> Tensor:
    out: Tensor = _forward(
        q, k, v, q_offsets, k_offsets, scale, window_left, window_right, portable, sinks, lse,
        statistics, softcap, alibi_slopes, mask, dropout_p, seed, faults,
    )  # fmt: skip
    return out


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    statistics: Tensor,
    out_grad: Tensor,
    lse_grad: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    scale: float,
    window_left: int,
    window_right: int,
    portable: bool,
    deterministic: bool,
    row_dots: Tensor | None,
    softcap: float,
    alibi_slopes: Tensor | None,
    mask: Tensor | None,
    dropout_p: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients: tuple[Tensor, Tensor, Tensor] = _backward(
        q, k, v, out, statistics, out_grad, lse_grad, q_offsets, k_offsets, scale, window_left,
        window_right, portable, deterministic, row_dots, softcap, alibi_slopes, mask, dropout_p,
        seed,
    )  # fmt: skip
    return gradients


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Tensor,
    page_table: Tensor | None,
    scale: float,
    window_left: int,
    window_right: int,
    starts: Tensor | None,
    softcap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    lse: Tensor | None,
    portable: bool,
    faults: Tensor | None,
    q_offsets: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    deterministic: bool,
) -> Tensor:
    out: Tensor = _decode(
        q, k, v, lengths, page_table, scale, window_left, window_right, starts, softcap,
        alibi_slopes, sinks, lse, portable, faults, q_offsets, k_scale, v_scale, deterministic,
    )  # fmt: skip
    return out
