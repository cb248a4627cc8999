"""Rotary embeddings with gradients, and the module that keeps their tables."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tile_attn.compat._rotary import rotate

from ..ops.triton.rotary import apply_rotary, check_shapes

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of channels by a right angle."""
    axis, sizes = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = torch.unflatten(x, -1, sizes).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Turn x by tables that have a row for each token, and perhaps the axis of the batch."""
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


class _Part(NamedTuple):
    """Some of the third axis of a tensor, or all if None, with the tables that turn it."""

    at: int | slice | None
    cos: Tensor
    sin: Tensor


class _Turn(NamedTuple):
    parts: tuple[_Part, ...]
    seqlen_offsets: int | Tensor
    cu_seqlens: Tensor | None
    interleaved: bool
    conjugate: bool = False

    def apply(self, x: Tensor, inplace: bool) -> Tensor:
        options = (self.seqlen_offsets, self.cu_seqlens, None, self.interleaved)
        at, cos, sin = self.parts[0]
        if at is None:
            return apply_rotary(x, cos, sin, *options, inplace, self.conjugate)
        x = x if inplace else x.clone()
        for at, cos, sin in self.parts:
            apply_rotary(x[:, :, at], cos, sin, *options, True, self.conjugate)
        return x


class _Rotation(torch.autograd.Function):
    """Like the original, this writes in place without telling autograd, so x may be a leaf."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, turn: _Turn, inplace: bool) -> Tensor:
        ctx.turn = turn
        # Kept by autograd, which then refuses any that change before the backward pass.
        starts = turn.seqlen_offsets if isinstance(turn.seqlen_offsets, Tensor) else None
        tables = [table for part in turn.parts for table in (part.cos, part.sin)]
        ctx.save_for_backward(turn.cu_seqlens, starts, *tables)
        return turn.apply(x, inplace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        turn, (offsets, starts, *tables) = ctx.turn, ctx.saved_tensors
        starts = turn.seqlen_offsets if starts is None else starts
        parts = tuple(
            _Part(part.at, tables[2 * i], tables[2 * i + 1]) for i, part in enumerate(turn.parts)
        )
        back = _Turn(parts, starts, offsets, turn.interleaved, not turn.conjugate)
        # Never in place, since other branches of the graph may share the gradient.
        if torch.is_grad_enabled():  # A second derivative may follow.
            return _turned(gradient, back, inplace=False), None, None
        return back.apply(gradient, inplace=False), None, None


def _turned(x: Tensor, turn: _Turn, inplace: bool) -> Tensor:
    if torch.compiler.is_compiling():
        # Dynamo fails on a varying size that a check inside an autograd function makes constant.
        for at, cos, sin in turn.parts:
            part = x if at is None else x[:, :, at]
            check_shapes(part, cos, sin, turn.seqlen_offsets, turn.cu_seqlens)
    apply: Any = _Rotation.apply
    result: Tensor = apply(x, turn, inplace)
    return result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with a gradient for x."""
    turn = _Turn((_Part(None, cos, sin),), seqlen_offsets, cu_seqlens, interleaved)
    return _turned(x, turn, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turn q and k in place.

    qkv is [batch, length, 3, heads, dim]. Or it has the heads of q, k and v along one axis, of
    which the first `num_heads_q` are q's.
    """
    q: int | slice
    k: int | slice
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k = 0, 1
    elif (
        qkv.ndim == 4
        and num_heads_q is not None
        and 0 < num_heads_q < qkv.shape[2]
        and (qkv.shape[2] - num_heads_q) % 2 == 0
    ):
        q, k = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    else:
        raise ValueError(
            "qkv must be [batch, length, 3, heads, dim], or "
            f"[batch, length, num_heads_q + 2 * key heads, dim], not {list(qkv.shape)}"
        )
    keys = _Part(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    return _turned(qkv, _Turn((_Part(q, cos, sin), keys), seqlen_offsets, None, interleaved), True)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turn the k of [batch, length, 2, heads, dim] in place."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be [batch, length, 2, heads, dim], not {list(kv.shape)}")
    return _turned(kv, _Turn((_Part(0, cos, sin),), seqlen_offsets, None, interleaved), True)


class RotaryEmbedding(torch.nn.Module):
    """Turns the first `dim` channels of queries and keys. A `scale_base` adds XPos's decay.

    Models subclass this and read its tables, so the private names are the original's too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        if fits and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            fits = not old.is_inference()  # Compiled code makes such tables in inference mode.
        if not fits or seqlen > self._seq_len_cached:
            self._make_tables(seqlen, device, dtype)

    @torch.inference_mode(False)  # Autograd cannot save what was made in that mode.
    def _make_tables(
        self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None
    ) -> None:
        # A model's cast to 16 bits reaches the buffer too, and spoils the angles of late positions.
        is_precise = self.inv_freq.dtype == torch.float32
        rates = self.inv_freq if is_precise else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * rates.to(device)
        tables = [angles.cos(), angles.sin()]
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((table / decay).to(dtype) for table in tables)
            tables = [table * decay for table in tables]
        self._cos_cached, self._sin_cached = (table.to(dtype) for table in tables)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turn qkv in place, or q and kv. With a tensor of offsets, give `max_seqlen` too."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("with a tensor as seqlen_offset, max_seqlen must size the tables")
        of_q = (self._cos_cached, self._sin_cached)
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset),
        )
