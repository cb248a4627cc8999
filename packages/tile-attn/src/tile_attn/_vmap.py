"""How the kernels' ops run under torch.vmap."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tile_attn._call import AXES

# Joining would copy a mask or a cache for each sample, and would change what dropout drops.
_NOT_JOINED = ("mask", "lengths", "seed")

Op = Callable[..., tuple[Tensor, ...]]


class Batch(NamedTuple):
    """An op's arguments, and for each the axis of its samples, or None if all share it."""

    samples: int
    names: tuple[str, ...]
    values: tuple[Any, ...]
    axes: tuple[int | None, ...]

    def arguments(self) -> Iterator[tuple[str, Any, int | None]]:
        return zip(self.names, self.values, self.axes, strict=True)


def apply(op: Op, batch: Batch, results: tuple[str, ...]) -> tuple[Any, Any]:
    """Return the op's results, which have these names, and the axis of the samples in each."""
    if all(_can_join(*argument) for argument in batch.arguments()):
        return _as_more_heads(op, batch, results)
    return one_by_one(op, batch), 0


def _can_join(name: str, value: Any, axis: int | None) -> bool:
    if not isinstance(value, Tensor):
        return True
    return name not in _NOT_JOINED and (axis is None or AXES[name].heads is not None)


def _as_more_heads(op: Op, batch: Batch, results: tuple[str, ...]) -> tuple[Any, Any]:
    joined = []
    for name, value, axis in batch.arguments():
        heads = AXES[name].heads if isinstance(value, Tensor) else None
        if heads is not None:
            if axis is None:
                value, axis = value.expand(batch.samples, *value.shape), 0
            value = value.movedim(axis, heads).flatten(heads, heads + 1)
        joined.append(value)

    axes: tuple[Any, ...] = tuple(AXES[name].heads for name in results)
    parted = tuple(
        result
        if axis is None
        else torch.unflatten(result, axis, (batch.samples, result.shape[axis] // batch.samples))
        for result, axis in zip(op(*joined), axes, strict=True)
    )
    return parted, axes


def one_by_one(op: Op, batch: Batch) -> tuple[Tensor, ...]:
    def sample(index: int) -> list[Any]:
        return [
            value if axis is None else value.select(axis, index)
            for _, value, axis in batch.arguments()
        ]

    each = [op(*sample(index)) for index in range(batch.samples)]
    return tuple(torch.stack(parts) for parts in zip(*each, strict=True))
