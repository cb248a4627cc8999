"""Finds the documents of a packed batch, which must not see each other."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from tile_attn import _ops

_PACKED_WHILE_TRACING = (
    "tile_attn cannot split a packed batch by position_ids in a compiled or captured model that "
    "fills a cache: pass use_cache=False, or cu_seq_lens_q and cu_seq_lens_k"
)


class Offsets(NamedTuple):
    """Where the documents start and end, among the tokens of all rows laid end to end."""

    queries: Tensor
    keys: Tensor

    def as_mask(self, q: Tensor, k: Tensor) -> Tensor:
        return _same_document(_numbered(self.queries, q), _numbered(self.keys, k))


def from_offsets(
    queries: Tensor | None, keys: Tensor | None, q: Tensor, k: Tensor, mask: Tensor | None
) -> Offsets:
    """Take the `cu_seq_lens` that a data collator or a vision tower gives."""
    if queries is None or keys is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be passed together")
    offsets = Offsets(queries.to(q.device), keys.to(q.device))
    # Beside a cache or a padded batch they may count other tokens. Only then is the host asked.
    if q.shape[1] != k.shape[1] or (mask is not None and q.shape[0] > 1):
        counted = [int(ends[-1]) for ends in offsets]
        present = [tensor.shape[0] * tensor.shape[1] for tensor in (q, k)]
        if counted != present:
            raise ValueError(
                f"cu_seq_lens_q and cu_seq_lens_k count {counted} tokens, but attention got "
                f"{present}: pass a packed batch without padding and without a filled cache"
            )
    return offsets


def from_positions(
    layer: object, positions: Tensor | None, q: Tensor, k: Tensor, mask: Tensor | None
) -> Offsets | Tensor | None:
    """Split where position ids start again. transformers' masks do so only without a cache.

    Returns offsets, or a mask of the pairs that may meet, or None if there is nothing to split.
    """
    batch, length = q.shape[:2]
    if positions is None or length == 1 or k.shape[1] != length:
        return None
    if positions.ndim != 2 or positions.shape[1] != length or positions.shape[0] not in (1, batch):
        return None  # These are the coordinates of image patches, or the like.

    if can_wait_for(positions):
        offsets = _read_once(layer, positions, batch)
        if offsets is None:
            return None
        if mask is None:
            return Offsets(offsets.to(q.device), offsets.to(q.device))

    restarts = _restarts(positions).to(q.device)
    if mask is None:
        # A mask for what may never happen would keep every compiled layer off the CUDA kernels.
        torch._assert_async(~restarts.any(), _PACKED_WHILE_TRACING)
        return None
    documents = pad(restarts & _knows_no_documents(mask, restarts), (1, 0)).cumsum(1)
    return _same_document(documents, documents)


def can_wait_for(tensor: Tensor) -> bool:
    if _ops.is_watched(tensor) or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def offsets_of(restarts: Tensor) -> Tensor:
    """`restarts` says of each token after a row's first whether it starts a document."""
    starts = pad(restarts, (1, 0), value=True)
    return pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()


def _restarts(positions: Tensor) -> Tensor:
    """For each token after the first, whether it starts a document.

    Positions that do anything but count up and fall back to their lowest value mean something else.
    """
    restarts = positions[:, 1:] == positions.amin(1, keepdim=True)
    regular = (restarts | (positions.diff() == 1)).all(1, keepdim=True)
    return restarts & regular


def _knows_no_documents(mask: Tensor, restarts: Tensor) -> Tensor:
    """For each row, whether the mask is a plain one, such as a window.

    A mask with padding, or one that parts the documents in a way of its own, has the last word.
    """
    length = restarts.shape[1] + 1
    square = mask.expand(-1, -1, length, length)

    def visible(offset: int) -> Tensor:
        values = square.diagonal(offset, 2, 3)
        if values.dtype != torch.bool:
            values = values > torch.finfo(values.dtype).min / 2
        return values.any(1)

    unpadded = visible(0).all(1, keepdim=True)
    return unpadded & (restarts & visible(-1)).any(1, keepdim=True)


class _Reading(NamedTuple):
    offsets: Tensor | None
    batch: int
    layers: set[int]


_readings = WeakIdKeyDictionary()


def _read_once(layer: object, positions: Tensor, batch: int) -> Tensor | None:
    """The offsets, or None if each row is one document. This waits for the GPU.

    All layers of a pass share one reading. A layer that comes again starts the next pass, before
    which the positions may have been overwritten.
    """
    reading: _Reading | None = _readings.get(positions)  # type: ignore[no-untyped-call]
    if reading is None or reading.batch != batch or id(layer) in reading.layers:
        offsets = offsets_of(_restarts(positions).expand(batch, -1))
        reading = _Reading(offsets if len(offsets) > batch + 1 else None, batch, set())
        _readings[positions] = reading
    reading.layers.add(id(layer))
    return reading.offsets


def _numbered(offsets: Tensor, tokens: Tensor) -> Tensor:
    """The document of each token, as [batch, length]."""
    batch, length = tokens.shape[:2]
    index = torch.arange(batch * length, device=tokens.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets, index, right=True).view(batch, length)


def _same_document(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]
