"""Keeps the structure of transformers' masks, so that no [queries, keys] tensor need be built."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tile_attn._transformers import models
from tile_attn._transformers.packing import can_wait_for, offsets_of


class Structure(NamedTuple):
    """What a mask hides. The sides are those of `window`."""

    left: int | None = None
    right: int | None = None
    padded: bool = False
    packed: bool = False


class StructuredMask(Tensor):
    """A boolean [batch, 1, queries, keys] mask that is written out only if something reads it.

    Attention goes by its structure. A model that looks into the mask gets its true values.
    """

    structure: Structure
    labels: Tensor  # [batch, keys]: each key's document if packed, or else whether it is real.
    written: Tensor | None = None

    def __new__(cls, structure: Structure, labels: Tensor, queries: int) -> "StructuredMask":
        batch, keys = labels.shape
        mask = Tensor._make_wrapper_subclass(
            cls, (batch, 1, queries, keys), dtype=torch.bool, device=labels.device
        )
        mask.structure, mask.labels = structure, labels
        return mask

    @cached_property
    def offsets(self) -> Tensor:
        """Where the documents start and end. This waits for the GPU, as transformers just has."""
        return offsets_of(self.labels.diff() != 0)

    def dense(self) -> Tensor:
        if self.written is not None:
            return self.written
        (left, right, _, packed), labels = self.structure, self.labels
        queries, keys = self.shape[2:]
        seen = labels[:, None, None, :]
        if packed:
            seen = seen == labels[:, None, :, None]
        key = torch.arange(keys, device=labels.device)
        diagonal = torch.arange(keys - queries, keys, device=labels.device)[:, None]
        if left is not None:
            seen = seen & (key >= diagonal - left)
        if right is not None:
            seen = seen & (key <= diagonal + right)
        seen = seen.expand(self.shape).contiguous()
        if type(labels) is Tensor:  # It is kept because its reader may write to it.
            self.written = seen
        return seen

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return op(*args, **kwargs)

    # These let the mask into a layer that is compiled by itself.
    def __tensor_flatten__(self) -> tuple[list[str], Structure]:
        return ["labels"] if self.written is None else ["labels", "written"], self.structure

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], structure: Structure, size: Any, stride: Any
    ) -> "StructuredMask":
        mask = StructuredMask(structure, inner["labels"], size[2])
        mask.written = inner.get("written")
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StructuredMask({self.structure}, shape={list(self.shape)})"


def builder() -> Callable[..., Tensor | None]:
    """The function that transformers calls for each kind of mask, once in a pass."""
    theirs = importlib.import_module("transformers.masking_utils")

    def build_mask(*arguments: Any, **options: Any) -> Any:
        if not models.takes_lean_masks(type(options.get("config"))):
            return theirs.eager_mask(*arguments, **options | {"allow_is_bidirectional_skip": False})
        mask = None if arguments or torch.compiler.is_compiling() else _structured(theirs, options)
        return theirs.sdpa_mask(*arguments, **options) if mask is None else mask

    return build_mask


def _structured(theirs: Any, options: dict[str, Any]) -> StructuredMask | None:
    """None leaves the mask to transformers, which gives a dense one, or none if none is needed."""
    sizes = [options.get(name) for name in ("batch_size", "q_length", "kv_length")]
    offsets = [options.get(name) for name in ("q_offset", "kv_offset")]
    # One query's mask is small as it is, and a static cache keeps its offset on the GPU.
    if any(type(number) is not int for number in sizes + offsets) or options["q_length"] == 1:
        return None
    batch, queries, keys, q_offset, k_offset = map(int, sizes + offsets)  # type: ignore[arg-type]
    found = _read(theirs, options.get("mask_function"))
    if found is None:
        return None
    left, right, labels = found
    if (left, right) != (None, None) and q_offset - k_offset != keys - queries:
        return None
    if left is not None and left >= keys:
        left = None

    padding = theirs.prepare_padding_mask(options.get("attention_mask"), keys, k_offset)
    if labels is not None:
        plain = padding is None and labels.shape == (batch, queries) == (batch, keys)
        if not plain or q_offset or not can_wait_for(labels):
            return None
        return StructuredMask(Structure(left, right, packed=True), labels, queries)

    if padding is not None:
        if padding.dtype != torch.bool or padding.shape[0] != batch or not can_wait_for(padding):
            return None
        padding = padding[:, k_offset : k_offset + keys]
        if not padding.all():
            return StructuredMask(Structure(left, right, padded=True), padding, queries)
    if left is None and (right is None or (right == 0 and queries == keys)):
        return None
    real = torch.ones((batch, keys), dtype=torch.bool, device=options.get("device"))
    return StructuredMask(Structure(left, right), real, queries) if can_wait_for(real) else None


def _read(theirs: Any, function: Any) -> tuple[int | None, int | None, Tensor | None] | None:
    """The sides and the documents of a mask function, if all its parts are known."""
    documents: list[Any] = []
    others: list[Any] = []
    for part in _parts(theirs, function):
        is_packing = _comes_from(theirs.packed_sequence_mask_function, part)
        (documents if is_packing else others).append(part)
    if len(documents) > 1:
        return None
    labels = _captured(documents[0]) if documents else None

    lefts, rights = [], []
    for part in chain.from_iterable(_by_index(theirs, other, labels) for other in others):
        if part is theirs.causal_mask_function:
            rights.append(0)
        elif _comes_from(theirs.sliding_window_overlay, part):
            lefts.append(_captured(part) - 1)
        elif _comes_from(theirs.sliding_window_bidirectional_overlay, part):
            lefts.append(_captured(part))
            rights.append(_captured(part))
        elif part is not theirs.bidirectional_mask_function:
            return None
    if any(type(side) is not int or side < 0 for side in lefts + rights):
        return None
    return min(lefts, default=None), min(rights, default=None), labels


def _by_index(theirs: Any, part: Any, labels: Tensor | None) -> Iterable[Any]:
    """Newer transformers count a packed row's sides in positions, and older ones in indices.

    The two agree if the positions rise by one within each document.
    """
    remap = getattr(theirs, "remap_positions_for_packed_sequence", None)
    if remap is None or labels is None or not _comes_from(remap, part, values=2):
        return [part]
    captured = inspect.getclosurevars(part).nonlocals
    positions = captured.get("position_ids")
    if positions is None or positions.shape != labels.shape or not can_wait_for(labels):
        return [part]
    agree = ((positions.diff() == 1) | (labels.diff() != 0)).all()
    return _parts(theirs, captured.get("mask_function")) if agree else [part]


def _parts(theirs: Any, function: Any) -> Iterator[Any]:
    if _comes_from(theirs.and_masks, function):
        for part in _captured(function):
            yield from _parts(theirs, part)
    else:
        yield function


def _comes_from(factory: Any, function: Any, values: int = 1) -> bool:
    """Whether a function is a closure that the factory made around so many values."""
    if not inspect.isfunction(function) or len(function.__closure__ or ()) != values:
        return False
    return any(function.__code__ is constant for constant in factory.__code__.co_consts)


def _captured(closure: Any) -> Any:
    return closure.__closure__[0].cell_contents
