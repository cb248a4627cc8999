"""Checks the arguments of the public functions, and makes a `Call` of them."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from tile_attn._call import UNLIMITED, Call, Options, Window

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FP8 = torch.float8_e4m3fn
_INT32 = torch.iinfo(torch.int32)
_INT32_RANGE = (_INT32.min, _INT32.max)
_WIDEST_WINDOW = 2**62


def dense_call(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Call:
    _check_ranks(q, k, v, "batch, length, heads, dim")
    q, k, v = _check_types(q, k, v)
    batch, k_batch, dim = _check_shapes(q, k, v)
    if k_batch != batch:
        raise _batch_error("k", k_batch, batch)
    return _check_options(q, k, v, options, batch, dim)


def packed_call(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor | None, options: Options
) -> Call:
    _check_ranks(q, k, v, "tokens, heads, dim")
    q, k, v = _check_types(q[None], k[None], v[None])
    dim = _check_shapes(q, k, v)[2]
    q_offsets = check_integers("q_offsets", q_offsets, "sequences + 1", q)
    if k_offsets is not None:
        k_offsets = check_integers("k_offsets", k_offsets, "sequences + 1", q)
    elif k.shape[1] == q.shape[1]:
        k_offsets = q_offsets
    else:
        raise ValueError("k_offsets is needed when q and k hold different numbers of tokens")
    if q_offsets.shape != k_offsets.shape or q_offsets.shape[0] == 0:
        raise ValueError(
            "q_offsets and k_offsets must each hold one more entry than there are sequences, "
            f"not {q_offsets.shape[0]} and {k_offsets.shape[0]}"
        )
    sequences = q_offsets.shape[0] - 1
    return _check_options(
        q, k, v, options, sequences, dim, q_offsets=q_offsets, k_offsets=k_offsets
    )


def cache_call(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    page_table: Tensor | None,
    options: Options,
    q_offsets: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Call:
    cache_axes = "batch, capacity" if page_table is None else "pages, page size"
    if q_offsets is None:
        check_tensor("q", q, "batch, new tokens, heads, dim")
    else:
        check_tensor("q", q, "new tokens, heads, dim")
        q_offsets = check_integers("q_offsets", q_offsets, "batch + 1", q)
        q = q[None]
    check_tensor("k_cache", k_cache, cache_axes + ", heads, dim")
    check_tensor("v_cache", v_cache, cache_axes + ", heads, dim")
    if k_cache.dtype == _FP8:
        q, k, v = _check_types(q, q, q)[0], k_cache, v_cache
        k_scale, v_scale = _check_fp8("k", k, k_scale, q), _check_fp8("v", v, v_scale, q)
    elif k_scale is not None or v_scale is not None:
        raise TypeError(f"k_scale and v_scale are for a cache of {_FP8}, not of {k_cache.dtype}")
    else:
        q, k, v = _check_types(q, k_cache, v_cache)
    batch, pages, dim = _check_shapes(q, k, v)
    rows = batch if q_offsets is None else q_offsets.shape[0] - 1
    if rows < 0:
        raise ValueError("q_offsets must hold one more entry than there are rows")
    lengths = check_rows("lengths", lengths, "batch", q, rows)
    if page_table is not None:
        page_table = check_rows("page_table", page_table, "batch, pages", q, rows)
        if pages == 0:
            raise ValueError("k_cache must hold at least one page")
    elif pages != rows:
        raise _batch_error("k_cache", pages, rows)
    return _check_options(
        q,
        k,
        v,
        options,
        rows,
        dim,
        q_offsets=q_offsets,
        lengths=lengths,
        page_table=page_table,
        k_scale=k_scale,
        v_scale=v_scale,
    )


def _check_fp8(letter: str, cache: Tensor, scale: Tensor | None, q: Tensor) -> Tensor:
    """Return a scale for each key head."""
    name, kv_heads = f"{letter}_scale", cache.shape[2]
    check_device(f"{letter}_cache", cache, q)
    if cache.dtype != _FP8:
        raise TypeError(f"{letter}_cache is {cache.dtype} but k_cache is {_FP8}")
    if not isinstance(scale, Tensor) or scale.dtype != torch.float32:
        raise TypeError(f"an fp8 cache needs {name}, as a float32 tensor")
    check_device(name, scale, q)
    if scale.ndim > 1 or (scale.numel() != 1 and scale.numel() != kv_heads):
        raise ValueError(f"{name} must have the shape [] or [{kv_heads}], not {list(scale.shape)}")
    return scale.expand(kv_heads)


def _check_options(
    q: Tensor, k: Tensor, v: Tensor, options: Options, sequences: int, dim: int, **layout: Any
) -> Call:
    # Unpacking fails on an option that is new, and so not yet checked below.
    causal, scale, window, softcap, slopes, sinks, mask, dropout_p, deterministic, lse = options
    left, right = _check_window(window, causal)
    scale = 1 / math.sqrt(dim) if scale is None else _check_scale(scale)
    softcap = None if softcap is None else _check_softcap(softcap)
    slopes = None if slopes is None else _check_slopes(slopes, sequences, q)
    sinks = None if sinks is None else _check_sinks(sinks, q)
    mask = None if mask is None else _check_mask(mask, q, k)
    dropout = None if type(dropout_p) is float and dropout_p == 0 else _check_dropout(dropout_p)
    return Call(
        q,
        k,
        v,
        scale,
        left,
        right,
        bool(deterministic),
        bool(lse),
        softcap,
        slopes,
        sinks,
        mask,
        dropout,
        **layout,
    )


def check_tensor(name: str, value: object, axes: str) -> None:
    """Check that a value is a tensor with one dimension for each of the comma-separated axes."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must have the shape [{axes}], not {list(value.shape)}")


def _check_ranks(q: Tensor, k: Tensor, v: Tensor, axes: str) -> None:
    """`check_tensor` of all three, at half its cost to the host when they pass."""
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if not (tensors and q.ndim == k.ndim == v.ndim == axes.count(",") + 1):
        for name, value in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, value, axes)


def _batch_error(name: str, size: int, batch: int) -> ValueError:
    return ValueError(f"{name} must have the batch size of q, {batch}, not {size}")


def check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device} but q is on {q.device}: move it with .to()")


def check_integers(name: str, value: Tensor, axes: str, q: Tensor) -> Tensor:
    """Return indices as the kernels read them: int32."""
    check_tensor(name, value, axes)
    check_device(name, value, q)
    if value.dtype == torch.int64:
        value = value.clamp(*_INT32_RANGE).int()  # The cast alone would wrap round.
    elif value.dtype != torch.int32:
        raise TypeError(f"{name} must be int32 or int64, not {value.dtype}")
    return value


def check_rows(name: str, value: Tensor, axes: str, q: Tensor, rows: int | None = None) -> Tensor:
    """The same for indices that have a row for each row of the batch, by default that of q."""
    rows = q.shape[0] if rows is None else rows
    value = check_integers(name, value, axes, q)
    if value.shape[0] != rows:
        raise _batch_error(name, value.shape[0], rows)
    return value


def _check_types(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Apply autocast, and check the dtypes and devices."""
    device = q.device
    # Naming the device costs the host more than the question does, and CUDA is the default.
    if torch.is_autocast_enabled() if q.is_cuda else _autocasts(device.type):
        low = torch.get_autocast_dtype(device.type)
        q, k, v = (t.to(low) if t.dtype in _DTYPES[:3] else t for t in (q, k, v))

    dtype = q.dtype
    if dtype not in _DTYPES:
        raise TypeError(f"q must be float16, bfloat16, float32 or float64, not {dtype}")
    if k.dtype != dtype or v.dtype != dtype or k.device != device or v.device != device:
        for name, tensor in (("k", k), ("v", v)):
            check_device(name, tensor, q)
            if tensor.dtype != dtype:
                raise TypeError(f"{name} is {tensor.dtype} but q is {dtype}: cast it with .to()")
    return q, k, v


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int]:
    """Return the first sizes of q and of k, and the head dim."""
    batch, _, heads, dim = q.shape
    k_batch, keys, kv_heads, k_dim = k.shape
    v_batch, values, v_heads, _ = v.shape
    if k_dim != dim or dim == 0:
        raise ValueError(f"q and k must share a head dim of at least 1, not {dim} and {k_dim}")
    if v_batch != k_batch or values != keys or v_heads != kv_heads:
        raise ValueError(
            f"v must match k in all but the head dim, not {list(v.shape)} and {list(k.shape)}"
        )
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"the {kv_heads} heads of k must divide the {heads} heads of q; "
            "heads are the axis before the last"
        )
    return batch, k_batch, dim


def _autocasts(kind: str) -> bool:
    return kind != "meta" and torch.is_autocast_enabled(kind)


def _as_float(value: Any) -> float | None:
    """Take what SDPA does: a number, or a NumPy or torch scalar that needs no gradient."""
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt)):
        return float(value)
    if getattr(value, "ndim", None) != 0 or (isinstance(value, Tensor) and value.requires_grad):
        return None
    return float(value)


def _check_scale(scale: object) -> float:
    number = _as_float(scale)
    if number is None:
        raise TypeError(
            f"scale must be a number or None, not {type(scale).__name__}; "
            "for a learned scale, multiply q by it"
        )
    if not -math.inf < number < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    return number


def _check_window(window: Window | None, causal: bool) -> tuple[int, int]:
    """Fold `causal` into the window."""
    if window is None:
        return UNLIMITED, 0 if causal else UNLIMITED
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), not {window!r}")
    left, right = _as_side(window[0]), _as_side(window[1])
    if left is None or right is None:
        raise ValueError(f"window must hold counts of keys, or None for no limit: {window!r}")
    return left, 0 if causal else right


def _as_side(side: Any) -> int | None:
    if side is None:
        return UNLIMITED
    if not isinstance(side, (int, torch.SymInt)):
        try:
            side = operator.index(side)
        except TypeError:
            return None
    return None if side < UNLIMITED else min(side, _WIDEST_WINDOW)


def _check_softcap(softcap: object) -> float:
    number = _as_float(softcap)
    if number is None or not 0 < number < math.inf:
        raise ValueError(f"softcap must be a positive number, or None for no cap, not {softcap!r}")
    return number


def _check_dropout(dropout_p: object) -> float | None:
    number = _as_float(dropout_p)
    if number is None or not 0 <= number < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p!r}")
    return None if number == 0 else number


def _check_sinks(sinks: Tensor, q: Tensor) -> Tensor:
    heads = q.shape[2]
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
        raise TypeError("sinks must be a floating-point tensor")
    if sinks.shape != (heads,):
        raise ValueError(f"sinks must have the shape [{heads}], not {list(sinks.shape)}")
    check_device("sinks", sinks, q)
    return sinks


def _check_slopes(slopes: Tensor, batch: int, q: Tensor) -> Tensor:
    """Return ALiBi slopes as [batch, heads]."""
    heads = q.shape[2]
    if not isinstance(slopes, Tensor) or not slopes.is_floating_point():
        raise TypeError("alibi_slopes must be a floating-point tensor")
    # torch.compile gets `in` wrong between symbolic and plain sizes.
    if slopes.shape != (heads,) and slopes.shape != (batch, heads):
        raise ValueError(
            f"alibi_slopes must have the shape [{heads}] or [{batch}, {heads}], "
            f"not {list(slopes.shape)}"
        )
    check_device("alibi_slopes", slopes, q)
    return slopes.expand(batch, heads)


def _check_mask(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Return a mask with four dimensions, some of which may be 1."""
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError("mask must be a boolean tensor (True attends) or an additive float tensor")
    check_device("mask", mask, q)
    batch, queries, heads, _ = q.shape
    full, rank = [batch, heads, queries, k.shape[1]], mask.ndim
    shape = [1] * (4 - rank) + list(mask.shape)
    if rank > 4 or any(size != 1 and size != want for size, want in zip(shape, full, strict=True)):
        raise ValueError(
            f"mask must broadcast to [batch, heads, queries, keys] = {full}, not {list(mask.shape)}"
        )
    return mask if rank == 4 else mask.reshape(shape)  # A view is one more step for autograd.
