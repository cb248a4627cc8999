"""PyTorch's `scaled_dot_product_attention`."""

import math

from torch import Tensor

from tile_attn._attention import attention
from tile_attn._call import top_left_causal


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function: tensors are [..., heads, length, dim], and causal aligns top-left."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor; attention_varlen takes ragged batches")
    # torch's CausalBias is a tensor whose contents mean nothing.
    bottom_right = False
    if type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError("is_causal cannot be combined with a CausalBias as attn_mask")
        bottom_right = vars(attn_mask)["variant"].name == "LOWER_RIGHT"
        attn_mask, is_causal = None, not bottom_right

    rank = max(query.ndim, key.ndim, value.ndim)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value must have the shape [..., length, dim]")
    q, k, v = (t.reshape(*[1] * (max(rank, 4) - t.ndim), *t.shape) for t in (query, key, value))
    heads, kv_heads = max(q.shape[-3], k.shape[-3]), max(k.shape[-3], v.shape[-3])
    if not enable_gqa and kv_heads not in (1, heads):
        raise ValueError(f"key has {kv_heads} heads and query {heads}: pass enable_gqa=True")
    batch = [
        next((size for size in sizes if size != 1), 1)
        for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)
    ]

    def one_batch_axis(name: str, tensor: Tensor, heads: int) -> Tensor:
        shape = [*batch, heads, *tensor.shape[-2:]]
        sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
        if tensor.ndim > len(shape) or any(size != 1 and size != want for size, want in sizes):
            raise ValueError(f"{name} must broadcast to {shape}, not {list(tensor.shape)}")
        return tensor.expand(shape).reshape(math.prod(batch), *shape[-3:])

    q = one_batch_axis("query", q, heads).transpose(1, 2)
    k = one_batch_axis("key", k, kv_heads).transpose(1, 2)
    v = one_batch_axis("value", v, kv_heads).transpose(1, 2)
    if attn_mask is not None and attn_mask.ndim > 3:
        attn_mask = one_batch_axis("attn_mask", attn_mask, attn_mask.shape[-3])
    window = None
    if is_causal:
        k, v, attn_mask, window = top_left_causal(q, k, v, attn_mask)
    out = attention(
        q,
        k,
        v,
        mask=attn_mask,
        causal=bottom_right,
        window=window,
        dropout_p=dropout_p,
        scale=scale,
    )
    shape = (*batch, heads, q.shape[1], v.shape[3])
    return out.transpose(1, 2).reshape(shape[-rank:])
