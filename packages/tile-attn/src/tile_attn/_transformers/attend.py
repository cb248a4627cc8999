"""The function that transformers' attention layers call."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from tile_attn import _cuda
from tile_attn._attention import attention, attention_varlen
from tile_attn._call import UNLIMITED, Window, top_left_causal
from tile_attn._transformers import batching, models, packing, passes
from tile_attn._transformers.masks import StructuredMask

# Models hand all their keyword arguments on to attention. These have no bearing on it.
IGNORED = {
    # What to return, and how to compute the loss.
    "labels",
    "logits_indices",
    "logits_processor_args",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "return_loss",
    "shift_labels",
    "skip_logits",
    "use_cache",
    # Already in the inputs, the keys or the mask by the time that attention runs.
    "cache_params",
    "cache_position",
    "decoder_attention_mask",
    "decoder_input_ids",
    "decoder_inputs_embeds",
    "decoder_position_ids",
    "encoder_attention_mask",
    "encoder_hidden_states",
    "encoder_outputs",
    "grid_thw",
    "image_grid_thw",
    "image_sizes",
    "input_ids",
    "inputs_embeds",
    "interpolate_pos_encoding",
    "mm_token_type_ids",
    "past_key_values",
    "position_embeddings",
    "position_ids",
    "second_per_grid_ts",
    "seq_idx",
    "special_tokens_mask",
    "token_type_ids",
    "video_grid_thw",
    "vision_feature_layer",
    "vision_feature_select_strategy",
    # What flash-attn needs to know beside the offsets of a packed batch.
    "max_length_k",
    "max_length_q",
    "max_seqlen_k",
    "max_seqlen_q",
}


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    *,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    offsets_were_read: bool = False,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend with [batch, heads, length, dim] inputs, and return [batch, length, heads, dim]."""
    is_paged = "read_index" in others
    if is_paged:
        if attention_mask is not None or position_bias is not None or indices is not None:
            raise batching.refusal("a layer has masks of its own")
        key, value, cu_seq_lens_k, sliding_window = batching.read_cache(
            module, key, value, cu_seq_lens_k, others
        )
        is_causal = True
    _refuse_unknown(others)
    if output_attentions:
        warnings.warn(
            "tile_attn forms no attention weights: for them, use attn_implementation='eager'",
            stacklevel=2,
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] == 1 != k.shape[0]:  # Learned queries are shared by the batch.
        q = q.expand(k.shape[0], -1, -1, -1)

    mask = attention_mask
    # Offsets that a model was given are in its masks. Any others are for this very layer.
    has_offsets = not offsets_were_read and (cu_seq_lens_q is not None or cu_seq_lens_k is not None)
    reach = None if sliding_window is None else sliding_window - 1
    # A step of generation waits for the host, so the plain one takes the shortest way.
    sees_all_in_reach = mask is None and indices is None and not has_offsets
    has_plain_scores = position_bias is None and s_aux is None and not softcap and not dropout
    if sees_all_in_reach and has_plain_scores and q.shape[1] == 1:
        out = _cuda.try_directly(q, k, v, scaling, UNLIMITED if reach is None else reach)
        if out is not None:
            return out, None

    if mask is not None and mask.shape[-1] != 1 and mask.shape[-1] != k.shape[1]:
        raise ValueError(
            f"tile_attn got a mask for {mask.shape[-1]} keys in a layer that has {k.shape[1]}. A "
            "sliding cache keeps only its window: pass a 2D mask, or one for each kind of layer."
        )
    if not (isinstance(mask, StructuredMask) and mask.structure.packed and mask.written is None):
        now = passes.current()
        if now.documents is not None:
            now.documents.check_layer(module, mask, q, k)
        if now.is_paged and not is_paged:
            raise batching.refusal("a layer is not told where they lie")

    # A mask holds the causal order and the window. Without one, the layer's flags do.
    window: Window | None = None
    if mask is None:
        causal = _is_causal(module) if is_causal is None else is_causal
        window = (reach, 0 if causal else reach)
        if causal and q.shape[1] > 1 and not has_offsets:
            # A causal mask is left out where SDPA's flag, which aligns top-left, can replace it.
            k, v, _, (_, right) = top_left_causal(q, k, v, None)
            window = (reach, right)
    keys = k.shape[1]
    structured = None if has_offsets else _usable_structure(mask, q, k)
    if structured is not None:
        window = structured.structure[:2]
        mask = structured.labels[:, None, None] if structured.structure.padded else None
    elif isinstance(mask, StructuredMask):
        mask = mask[..., :keys]  # This writes it out.

    options: dict[str, Any] = {
        "scale": scaling,
        "window": window,
        "softcap": softcap or None,
        "sinks": s_aux,
        "dropout_p": dropout if getattr(module, "training", True) else 0.0,
        "deterministic": bool(deterministic),
    }
    offsets = None
    if has_offsets:
        offsets = _own_offsets(cu_seq_lens_q, cu_seq_lens_k, q, k, mask)
    elif structured is not None and structured.structure.packed:
        offsets = structured.offsets, structured.offsets
    if offsets is not None:
        if mask is None and position_bias is None and indices is None:
            tokens = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
            out = attention_varlen(*tokens, *offsets, **options)
            return out.view(*q.shape[:3], v.shape[3]), None
        parted = packing.same_document(_labels(offsets[0], q), _labels(offsets[1], k))
        mask = _restrict(mask, parted)
    if indices is not None:
        mask = _restrict(mask, _selected_keys(indices, q, keys))
    if position_bias is not None:
        mask = _add_bias(mask, position_bias[..., :keys])
    return attention(q, k, v, mask=mask, **options), None


def _own_offsets(
    queries: Tensor | None, keys: Tensor | None, q: Tensor, k: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    if queries is None or keys is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be passed together")
    queries, keys = queries.to(q.device), keys.to(q.device)
    if mask is not None:  # They might leave out what it takes for padding.
        packing.require(
            (queries[-1] == q.shape[0] * q.shape[1]) & (keys[-1] == k.shape[0] * k.shape[1]),
            "beside a mask, tile_attn needs cu_seq_lens_q and cu_seq_lens_k to count every token",
        )
    return queries, keys


def _labels(offsets: Tensor, tokens: Tensor) -> Tensor:
    """The document of each token, as [batch, length]."""
    batch, length = tokens.shape[:2]
    index = torch.arange(batch * length, device=tokens.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets, index, right=True).view(batch, length)


def _usable_structure(mask: Tensor | None, q: Tensor, k: Tensor) -> StructuredMask | None:
    """A mask that has been written out may have been changed too."""
    if torch.compiler.is_compiling() or not isinstance(mask, StructuredMask):
        return None
    fits = mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1])
    return mask if fits and mask.written is None else None


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and name not in IGNORED:
            raise NotImplementedError(
                f"tile_attn cannot honour this model's {name}: use attn_implementation='eager' or, "
                f"if it has no bearing on attention, register_transformers(ignore=[{name!r}])"
            )


def _is_causal(module: Any) -> bool:
    if hasattr(module, "is_causal"):
        return bool(module.is_causal)
    # SDPA takes a layer that does not say for causal, and eager attention for the opposite.
    return not hasattr(module, "config") or models.takes_lean_masks(type(module.config))


def _selected_keys(indices: Tensor, q: Tensor, keys: int) -> Tensor:
    """The mask of a sparse model, which lists each query's keys and marks spare entries with -1."""
    if indices.is_floating_point() or indices.ndim != 3 or indices.shape[:2] != q.shape[:2]:
        raise NotImplementedError(
            "tile_attn honours indices only as integers of shape [batch, queries, chosen keys], "
            f"not {list(indices.shape)}: use attn_implementation='eager'"
        )
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    selected = q.new_zeros((*q.shape[:2], keys + 1), dtype=torch.bool).scatter(2, columns, True)
    return selected[:, None, :, :keys]


def _restrict(mask: Tensor | None, allowed: Tensor) -> Tensor:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -math.inf)


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return _restrict(bias, mask) if mask.dtype == torch.bool else bias + mask
