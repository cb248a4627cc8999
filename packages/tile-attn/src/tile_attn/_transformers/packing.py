"""Finds the documents of a packed batch in a model's inputs. They must not see each other."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tile_attn import _ops

# The inputs that can mark documents.
MARKS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")

_BAD_OFFSETS = (
    "tile_attn needs cu_seq_lens_q to rise from 0 to the number of tokens, or of those that are "
    "not padding, and cu_seq_lens_k to be the same"
)


class Documents:
    """Those of one pass. A traced pass cannot look at its inputs, so its rows may all be whole."""

    def __init__(self, restarts: Tensor, config: Any) -> None:
        self.restarts = restarts  # [batch or 1, length - 1]: whether the next token starts one.
        self.config = config  # That of the layers which read the tokens, and not of a tower.
        self.masks: list[Tensor] = []  # Those that were built to part the documents.

    def refuse(self, reason: str, where: Tensor | bool = True) -> None:
        """Raise if the batch is packed and `where` is true."""
        require(
            ~(self.restarts.any() & where),
            f"tile_attn cannot part the documents of this packed batch, since {reason}. Give each "
            "document a row of its own, or pass a 4D attention_mask, which is obeyed as it is.",
        )

    def fit(self, batch: int, queries: int, keys: int) -> bool:
        """A static cache has more keys than there are tokens."""
        rows, length = self.restarts.shape[0], self.restarts.shape[1] + 1
        return (rows == 1 or rows == batch) and queries == length and keys >= length

    def as_mask(self, keys: int, device: torch.device) -> Tensor:
        labels = labels_of(self.restarts).to(device)
        allowed = same_document(labels, pad(labels, (0, keys - labels.shape[1]), value=-1))
        # Whole rows may follow a cache's tokens, and then the last keys are not spare slots.
        return allowed | ~self.restarts.any().to(device)

    def check_layer(self, layer: Any, mask: Tensor | None, q: Tensor, k: Tensor) -> None:
        """Refuse an attention layer whose mask does not part the documents."""
        if not self.masks and getattr(layer, "config", self.config) is not self.config:
            return  # A tower, which turns images or sound into tokens.
        for built in self.masks:
            if mask is built and type(mask) is Tensor:
                return
        reason = "a layer attends without the masks that transformers builds"
        if mask is None or not self.fit(q.shape[0], q.shape[1], k.shape[1]):
            self.refuse(reason)
            return
        seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
        leaks = seen & ~self.as_mask(k.shape[1], mask.device)
        self.refuse(reason, leaks.any().to(self.restarts.device))


def find_restarts(inputs: Mapping[str, Any], prefix: str = "") -> Tensor | None:
    """For each token after a row's first, whether it starts a document. None if none does."""
    shape = shape_of_tokens(inputs, prefix)
    mask, positions = inputs.get(f"{prefix}attention_mask"), inputs.get(f"{prefix}position_ids")
    labels = inputs.get(f"{prefix}seq_idx")
    if shape is None:
        return None
    if isinstance(mask, Tensor) and mask.ndim == 3 and mask.shape == shape:
        mask = mask.flatten(0, 1)  # Each choice of a multiple-choice model is a row.
    if isinstance(mask, dict) and all(each is None for each in mask.values()):
        mask = None  # `generate` builds masks beforehand for a static cache, and may need none.
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        return None  # The caller's own.

    if not prefix and has_offsets(inputs):
        restarts = _from_offsets(inputs, shape, _real_tokens(inputs, mask, shape[-1]))
    elif isinstance(labels, Tensor) and labels.shape == shape and shape[-1] > 1:
        restarts = _from_labels(labels.flatten(0, -2), _real_tokens(inputs, mask, shape[-1]))
    elif isinstance(positions, Tensor) and positions.ndim and positions.shape[-1] > 1:
        length = positions.shape[-1]
        if can_wait_for(positions):  # The usual batches cost the host less this way.
            breaks = positions.diff() != 1
            if not breaks.any():
                return None
            if mask is None and positions.ndim == 2 and _only_restart(positions, breaks):
                return breaks
        axes = positions.shape[0] if positions.ndim == 3 and positions.shape != shape else 1
        restarts = _from_positions(
            positions.reshape(axes, -1, length), _real_tokens(inputs, mask, length)
        )
    else:
        return None
    return None if can_wait_for(restarts) and not restarts.any() else restarts


def has_offsets(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("cu_seq_lens_q") is not None or inputs.get("cu_seq_lens_k") is not None


def shape_of_tokens(inputs: Mapping[str, Any], prefix: str = "") -> torch.Size | None:
    ids, embeddings = inputs.get(f"{prefix}input_ids"), inputs.get(f"{prefix}inputs_embeds")
    if isinstance(embeddings, Tensor):
        return embeddings.shape[:-1]
    return ids.shape if isinstance(ids, Tensor) else None


def _real_tokens(inputs: Mapping[str, Any], mask: Tensor | None, length: int) -> Tensor | None:
    """The part of a padding mask that is about this pass's tokens, and not about a cache's."""
    if mask is None or mask.shape[1] < length:
        return None
    cache = inputs.get("past_key_values") if inputs.get("cache") is None else inputs["cache"]
    if mask.shape[1] == length or cache is None:
        return mask[:, -length:].bool()
    index = torch.arange(length, device=mask.device) + cache.get_seq_length()
    return mask[:, index.clamp(max=mask.shape[1] - 1)].bool()


def _only_restart(positions: Tensor, breaks: Tensor) -> bool:
    """Whether each row counts up, and breaks off only to go back to its lowest id."""
    lowest = positions[:, 1:] == positions.amin(1, keepdim=True)
    return torch.equal(breaks, lowest) and not any(breaks.all(1).tolist())


def _stand_ins(real: Tensor) -> Tensor:
    """Padding may hold any id, so it takes that of the real token before it, or of the first."""
    index = torch.arange(real.shape[1], device=real.device) * real
    return index.cummax(1).values.maximum(real.int().argmax(1, keepdim=True))


def _from_labels(labels: Tensor, real: Tensor | None) -> Tensor:
    """`seq_idx` gives each token the number of its document."""
    if real is not None:
        labels = labels.take_along_dim(_stand_ins(real.to(labels.device)), 1)
    return labels.diff() != 0


def _from_positions(positions: Tensor, real: Tensor | None) -> Tensor:
    """A document starts where the ids, [axes, rows, length], fall to their lowest value so far."""
    is_new = None
    if real is not None and positions.shape[1] in (1, real.shape[0]):
        index = _stand_ins(real.to(positions.device))
        positions = positions.take_along_dim(index[None], 2)
        is_new = index.diff() > 0

    # The first axis counts tokens or time. The others place the patches of an image.
    ids, steps = positions[0], positions.diff()
    falls, counts, repeats = steps[0] < 0, steps[0] == 1, ~steps.any(0)
    if is_new is not None:
        repeats = repeats & is_new
    above_lowest = ids[:, 1:] > ids[:, :-1].cummin(1).values

    # The lowest id comes twice after a document of one token, but not if other ids repeat too.
    single = repeats & ~(repeats & above_lowest).any(1, keepdim=True)
    # Ids that also fall elsewhere may be shuffled. Only a fresh count from the first is then sure.
    orderly = ~(falls & above_lowest).any(1, keepdim=True)
    afresh = (ids[:, 1:] == ids[:, :1]) & pad(counts[:, 1:], (0, 1))
    # Ids that never count up, such as constant ones, say nothing of documents.
    return (falls | single) & ~above_lowest & (orderly | afresh) & counts.any(1, keepdim=True)


def _from_offsets(inputs: Mapping[str, Any], shape: torch.Size, real: Tensor | None) -> Tensor:
    """The offsets count the tokens of all rows, laid end to end."""
    offsets, of_keys = inputs.get("cu_seq_lens_q"), inputs.get("cu_seq_lens_k")
    if not isinstance(offsets, Tensor) or not isinstance(of_keys, Tensor):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be passed together, as tensors")
    if offsets.ndim != 1 or offsets.shape != of_keys.shape or offsets.shape[0] < 2:
        raise ValueError(_BAD_OFFSETS)
    tokens = math.prod(shape)
    index = torch.arange(tokens, device=offsets.device)
    fits = offsets[-1] == tokens
    if real is not None:
        before = real.to(offsets.device).flatten().cumsum(0) - 1
        index = torch.where(fits, index, before.clamp(min=0))
        fits = fits | (offsets[-1] == before[-1] + 1)
    elif tokens == shape[-1] and inputs.get("position_ids") is not None:
        # The rest of a single row is its padding. Without ids to vouch for the row, a wrapper may
        # as well have put tokens in front, as prompt tuning does.
        fits = offsets[-1] <= tokens
    labels = torch.searchsorted(offsets.contiguous(), index, right=True)
    restarts = labels.view(-1, shape[-1]).diff() != 0
    # Where each row is one document, the keys may count a cache too.
    alike = (of_keys.to(offsets.device) == offsets).all() | ~restarts.any()
    require(fits & alike & (offsets[0] == 0) & (offsets.diff() >= 0).all(), _BAD_OFFSETS)
    return restarts


def require(condition: Tensor, message: str) -> None:
    """Raise now or, if the pass is traced, when its graph runs."""
    if not can_wait_for(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def can_wait_for(tensor: Tensor) -> bool:
    if _ops.is_watched(tensor) or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def labels_of(restarts: Tensor) -> Tensor:
    """The number of each token's document in its row."""
    return pad(restarts, (1, 0)).cumsum(1)


def offsets_of(restarts: Tensor) -> Tensor:
    """Where the documents start and end, among the tokens of all rows. This waits for the GPU."""
    starts = pad(restarts, (1, 0), value=True)
    return pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()


def same_document(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]
