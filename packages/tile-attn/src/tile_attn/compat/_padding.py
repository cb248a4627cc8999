"""The helpers of `flash_attn.bert_padding`, between padded batches and packed ones."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: put [tokens, ...] back into [batch, seqlen, ...], padded with zeros."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of [batch, length, ...] that either [batch, length] mask marks.

    Returns:
        The tokens, their indices in the flattened batch, the offsets of the sequences, the longest
        length, and for each sequence the tokens that `attention_mask` alone marks.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, for rows that each hold several sequences, and without its last result.

    Each row of `attention_mask_in_length` lists the lengths of that row's sequences, then zeros.
    """
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _pack(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != states.shape[:2]:
        raise ValueError(
            f"the mask must have the shape [batch, length] = {list(states.shape[:2])}, "
            f"not {list(kept.shape)}"
        )
    indices = kept.flatten().nonzero().flatten()
    lengths = pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(states.flatten(0, 1), indices), indices, offsets, int(lengths.max())
