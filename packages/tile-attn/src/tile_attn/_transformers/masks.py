"""Keeps the structure of transformers' masks, so that no [queries, keys] tensor need be built."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from tile_attn._transformers import models, passes
from tile_attn._transformers.packing import Documents, can_wait_for, labels_of, offsets_of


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
        return seen.expand(self.shape).contiguous()

    def kept(self) -> Tensor:
        """The dense mask for a reader that may write to it, now or through a view."""
        dense = self.dense()
        if type(self.labels) is Tensor:
            self.written = dense
        return dense

    def twin(self, device: torch.device) -> "StructuredMask":
        twin = StructuredMask(self.structure, self.labels.to(device), self.shape[2])
        if "offsets" in vars(self):
            twin.offsets = self.offsets.to(device)
        return twin

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Checkpointing detaches a layer's inputs, and a model on several devices moves them.
        is_moved = op is torch.ops.aten._to_copy.default and kwargs.get("dtype") in (
            None,
            torch.bool,
        )
        if (is_moved or op is torch.ops.aten.detach.default) and args[0].written is None:
            return args[0].twin(kwargs.get("device") or args[0].device)
        # A mere read leaves no trace, so that a checkpointed layer makes the same call again.
        may_write = any(argument.alias_info is not None for argument in op._schema.arguments)
        args, kwargs = tree_map_only(cls, cls.kept if may_write else cls.dense, (args, kwargs))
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
        config, documents = options.get("config"), passes.current().documents
        if documents is not None and not _applies(documents, options):
            documents = None
        is_lean = models.takes_lean_masks(type(config))
        if documents is not None or not is_lean or _flags_mislead(options):
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask: Tensor | None = None
        if (is_lean or documents) and not arguments and not torch.compiler.is_compiling():
            mask = _structured(theirs, options, documents)
        if isinstance(mask, StructuredMask) and not is_lean:
            zero = torch.zeros((), dtype=options["dtype"], device=mask.device)
            mask = torch.where(mask.dense(), zero, torch.finfo(zero.dtype).min)
        if mask is None:
            mask = (theirs.sdpa_mask if is_lean else theirs.eager_mask)(*arguments, **options)
            if documents is not None:
                mask = _parted(mask, documents, options)
        if documents is not None:
            documents.masks.append(mask)
        return mask

    return build_mask


def _may_be_left_out(options: dict[str, Any]) -> bool:
    causal = options.get("allow_is_causal_skip", True)
    return bool(causal or options.get("allow_is_bidirectional_skip"))


def _flags_mislead(options: dict[str, Any]) -> bool:
    """Without a mask, attention goes by the layer's `is_causal`, unless there is only one query."""
    model, callers_flag = passes.current().model, passes.current().is_causal
    if model is None or options.get("q_length") == 1 or not _may_be_left_out(options):
        return False
    causal = options.get("allow_is_causal_skip", True)
    if callers_flag is not None:
        return bool(callers_flag != causal)
    return models.layers_deny(model, options.get("config"), causal)


def _applies(documents: Documents, options: dict[str, Any]) -> bool:
    """Whether a mask is for the documents' tokens. If it cannot part them, they are refused."""
    if options.get("config") is not documents.config:
        return False
    if "q_length" in options:
        queries, cached = options["q_length"], options.get("q_offset", 0)
    else:  # The first releases of transformers 5.
        queries, cached = options["cache_position"].shape[0], options["cache_position"][0]
    if isinstance(cached, Tensor):
        cached = cached.to(documents.restarts.device)
    if isinstance(cached, Tensor) or cached:
        documents.refuse("the cache already holds tokens, of documents unknown", cached != 0)
    if not documents.fit(options["batch_size"], queries, options["kv_length"]):
        documents.refuse("the model attends over other tokens than it was given")
        return False
    return True


def _parted(mask: Tensor, documents: Documents, options: dict[str, Any]) -> Tensor:
    chunk = getattr(documents.config, "attention_chunk_size", None)
    if chunk is not None and chunk == options.get("local_size") and chunk < mask.shape[2]:
        documents.refuse("this call would count chunks of attention from the start of the row")
    allowed = documents.as_mask(mask.shape[3], mask.device)
    if mask.dtype == torch.bool:
        return mask & allowed
    return torch.where(allowed, mask, torch.finfo(mask.dtype).min)


class _Pattern(NamedTuple):
    """What a mask function hides."""

    left: int | None
    right: int | None
    chunk: int | None
    labels: Tensor | None  # Of the documents that transformers has found by itself.


def _structured(
    theirs: Any, options: dict[str, Any], documents: Documents | None
) -> StructuredMask | None:
    """None leaves the mask to transformers, which gives a dense one, or none if none is needed."""
    sizes = [options.get(name) for name in ("batch_size", "q_length", "kv_length")]
    offsets = [options.get(name) for name in ("q_offset", "kv_offset")]
    # One query's mask is small as it is, and a static cache keeps its offset on the GPU.
    if any(type(number) is not int for number in sizes + offsets) or options["q_length"] == 1:
        return None
    batch, queries, keys, q_offset, k_offset = map(int, sizes + offsets)  # type: ignore[arg-type]
    pattern = _read(theirs, options.get("mask_function"))
    if pattern is None or (pattern.chunk is not None and documents is None):
        return None
    left, right, chunk, labels = pattern
    if (left, right) != (None, None) and q_offset - k_offset != keys - queries:
        return None
    if left is not None and left >= keys:
        left = None

    padding = theirs.prepare_padding_mask(options.get("attention_mask"), keys, k_offset)
    if padding is not None:
        if padding.dtype != torch.bool or padding.shape[0] != batch or not can_wait_for(padding):
            return None
        padding = padding[:, k_offset : k_offset + keys]

    if documents is not None or labels is not None:
        if queries != keys or q_offset or (documents is None and padding is not None):
            return None
        restarts = _all_restarts(documents, labels, (batch, keys), options.get("device"))
        if restarts is None:
            return None
        return _packed(Structure(left, right, packed=True), restarts, padding, chunk)

    if padding is not None and not padding.all():
        # The caller may refill its mask before a backward pass reads ours.
        return StructuredMask(Structure(left, right, padded=True), padding.clone(), queries)
    is_plain = left is None and (right is None or (right == 0 and queries == keys))
    if is_plain and _may_be_left_out(options):
        return None
    real = torch.ones((batch, keys), dtype=torch.bool, device=options.get("device"))
    return StructuredMask(Structure(left, right), real, queries) if can_wait_for(real) else None


def _all_restarts(
    documents: Documents | None, labels: Tensor | None, shape: tuple[int, int], device: Any
) -> Tensor | None:
    """Eager attention keeps apart what transformers has found, so that counts beside ours."""
    if labels is not None and labels.shape != shape:
        return None
    restarts = None if labels is None else labels.diff() != 0
    if documents is not None:
        ours = documents.restarts.to(device).expand(shape[0], -1)
        restarts = ours if restarts is None else restarts | ours
    return restarts if restarts is not None and can_wait_for(restarts) else None


def _packed(
    structure: Structure, restarts: Tensor, padding: Tensor | None, chunk: int | None
) -> StructuredMask | None:
    """Each run of padding, and each chunk of a document, becomes a document of its own."""
    if padding is not None:
        edges = padding.diff()
        resumes = edges & padding[:, 1:] & (padding.cumsum(1)[:, 1:] > 1)
        if (resumes & ~restarts).any():
            return None  # There is padding inside a document.
        restarts = restarts | edges
    if chunk is not None:
        index = torch.arange(restarts.shape[1] + 1, device=restarts.device)
        first = (index * pad(restarts, (1, 0))).cummax(1).values
        restarts = (index - first)[:, 1:] % chunk == 0
    mask = StructuredMask(structure, labels_of(restarts), restarts.shape[1] + 1)
    mask.offsets = offsets_of(restarts)
    return mask


def _read(theirs: Any, function: Any) -> _Pattern | None:
    """None if any part of the function is unknown."""
    documents: list[Any] = []
    others: list[Any] = []
    for part in _parts(theirs, function):
        is_packing = _comes_from(theirs.packed_sequence_mask_function, part)
        (documents if is_packing else others).append(part)
    if len(documents) > 1:
        return None
    labels = _captured(documents[0]) if documents else None

    lefts, rights, chunk = [], [], None
    for part in chain.from_iterable(_by_index(theirs, other, labels) for other in others):
        if part is theirs.causal_mask_function:
            rights.append(0)
        elif _comes_from(theirs.sliding_window_overlay, part):
            lefts.append(_captured(part) - 1)
        elif _comes_from(theirs.sliding_window_bidirectional_overlay, part):
            lefts.append(_captured(part))
            rights.append(_captured(part))
        elif chunk is None and _comes_from(theirs.chunked_overlay, part, values=2):
            chunk = _captured(part, "chunk_size")
        elif part is not theirs.bidirectional_mask_function:
            return None
    if any(type(side) is not int or side < 0 for side in lefts + rights):
        return None
    return _Pattern(min(lefts, default=None), min(rights, default=None), chunk, labels)


def _by_index(theirs: Any, part: Any, labels: Tensor | None) -> Iterable[Any]:
    """Newer transformers count a packed row's sides in positions, and older ones in indices.

    The two agree if the positions rise by one within each document, and only there.
    """
    remap = getattr(theirs, "remap_positions_for_packed_sequence", None)
    if remap is None or labels is None or not _comes_from(remap, part, values=2):
        return [part]
    positions = _captured(part, "position_ids")
    if positions.shape != labels.shape or not can_wait_for(labels):
        return [part]
    agree = torch.equal(positions.diff() != 1, labels.diff().bool())
    return _parts(theirs, _captured(part, "mask_function")) if agree else [part]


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


def _captured(closure: Any, name: str | None = None) -> Any:
    index = 0 if name is None else closure.__code__.co_freevars.index(name)
    return closure.__closure__[index].cell_contents
