"""Calls on DTensors. Each rank attends to its own part of the batch and of the heads."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tile_attn._call import AXES, SCALES, Axes, Call, Results


def run(call: Call, run_locally: Callable[[Call], Results]) -> Results:
    """Follow the sharding of q. Whatever is sharded another way is gathered or resharded."""
    sharding = _Sharding(call)
    local: dict[str, Any] = {}
    for name, value in zip(Call._fields, call, strict=True):
        if not isinstance(value, Tensor):
            continue
        if name in ("k", "v"):
            local[name] = _local_keys(sharding, value, paged=call.page_table is not None)
        elif name in SCALES:
            local[name] = _local_keys(sharding, value[None, None], paged=True)[0, 0]
        elif name == "mask":
            broadcast = [None if value.shape[axis] == 1 else axis for axis in (0, 1)]
            local[name] = sharding.local(value, Axes(*broadcast))
        else:
            local[name] = sharding.local(value, AXES[name])

    out, lse = run_locally(call._replace(**local))
    batch, queries, heads, _ = call.q.shape
    out = sharding.whole(out, AXES["out"], (batch, queries, heads, call.v.shape[3]))
    if not call.return_lse:
        return out, None
    return out, sharding.whole(lse, AXES["lse"], (batch, heads, queries))


class _Sharding:
    """What each dimension of the mesh cuts: "batch", "heads" or nothing."""

    def __init__(self, call: Call) -> None:
        q: Any = call.q
        self.mesh = q.device_mesh
        self.cuts: list[str | None] = []
        self.head_shards = 1
        for dimension, placement in enumerate(q.placements):
            ranks = self.mesh.size(dimension)
            axis = placement.dim if type(placement) is Shard else None
            if axis == AXES["q"].batch and call.q_offsets is None:
                self.cuts.append("batch")
            elif axis == AXES["q"].heads and q.shape[2] % (self.head_shards * ranks) == 0:
                self.cuts.append("heads")
                self.head_shards *= ranks
            else:
                self.cuts.append(None)

    def placements(self, axes: Axes) -> list[Placement]:
        cut_axes = [None if cut is None else getattr(axes, cut) for cut in self.cuts]
        return [Replicate() if axis is None else Shard(axis) for axis in cut_axes]

    def local(self, tensor: Tensor, axes: Axes) -> Tensor:
        """This rank's part. A plain tensor counts as the same on all ranks."""
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        placements = self.placements(axes)
        # Ranks that share a tensor but not the work each find a part of its gradient.
        of_gradient = [
            Partial() if cut is not None and placement.is_replicate() else placement
            for cut, placement in zip(self.cuts, placements, strict=True)
        ]
        return tensor.redistribute(self.mesh, placements).to_local(grad_placements=of_gradient)

    def whole(self, local: Tensor, axes: Axes, shape: tuple[int, ...]) -> Tensor:
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        placements = self.placements(axes)
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=stride
        )


def _local_keys(sharding: _Sharding, tensor: Tensor, paged: bool) -> Tensor:
    batch_axis = None if paged else 0  # Any row may use any page.
    kv_heads = tensor.shape[2]
    if kv_heads % sharding.head_shards == 0:
        return sharding.local(tensor, Axes(batch=batch_axis, heads=2))
    # Some ranks share a key head, so each takes all of them and picks its own.
    copies = math.lcm(kv_heads, sharding.head_shards)
    sources = torch.arange(copies, device=tensor.device) // (copies // kv_heads)
    own = sharding.local(sources, Axes(batch=None, heads=0))
    return sharding.local(tensor, Axes(batch=batch_axis, heads=None)).index_select(2, own)
