"""Asks the wheel's launcher for each kind of call that must find machine code. It needs no GPU.

python shipped_calls.py 9 0
"""

import copy
import itertools
import os
import sys
import types
from unittest import mock

import torch

import tile_attn
from tile_attn._precompiled import Prepared
from tile_attn._precompiled_kernels import driver
from tile_attn._triton import backend, shipped

LENGTHS = ((1, 1), (1, 700), (16, 32), (301, 555), (640, 130))
OPTIONS = ({}, {"causal": True}, {"window": (1, 16), "scale": 1})


def stand_in_for_driver(gpu):
    """CPU tensors then count as being on that GPU. Returns the list of all launches."""
    launches = []
    function = types.SimpleNamespace(launch=lambda *launch: launches.append(launch))
    driver.current_device, driver.Function = lambda: -1, lambda *_: function
    driver.capability, driver.shared_memory = lambda _: gpu, lambda _: 99 * 1024
    return launches


def masks(queries, keys, dtype):
    for shape in ((keys,), (4, queries, keys), (2, 1, 1, keys), (2, 1, queries, keys)):
        yield torch.ones(shape, dtype=torch.bool)
        yield torch.zeros(shape, dtype=dtype)
    yield torch.zeros(4, keys, queries, dtype=dtype).mT.requires_grad_()


def check_repeats(launches):
    """A launch that is repeated with other tensors passes what a first launch with those would."""
    q = torch.zeros(2, 48, 2, 64, dtype=torch.half)
    mask = torch.zeros(48, 48, dtype=torch.half, requires_grad=True)
    prepared = []
    with mock.patch.object(Prepared, "__call__", lambda *pair: prepared.append(pair)):
        tile_attn.attention(q, q, q, mask=mask, backend="triton").sum().backward()
    assert len(prepared) == 4
    for launch, tensors in prepared:
        others = {name: tensor.clone() for name, tensor in tensors.items()}
        unused = copy.copy(launch)
        launches.clear()
        launch(tensors)
        launch(others)
        unused(others)
        assert launches[0] != launches[1] == launches[2]


def main():
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["PRECOMPILED_TRITON"] = "only"
    sys.modules["triton"] = None
    backend.INTERPRETED = True
    launches = stand_in_for_driver(tuple(map(int, sys.argv[1:])))
    cases = itertools.product(shipped.DTYPES, shipped.DIMS, LENGTHS, OPTIONS)
    for dtype, dim, (queries, keys), options in cases:
        q = torch.zeros(2, 4, queries, dim, dtype=dtype).transpose(1, 2).requires_grad_()
        k = torch.zeros(2, keys, 1, dim + 1, dtype=dtype)[..., 1:]
        for mask in masks(queries, keys, dtype):
            launches.clear()
            tile_attn.attention(q, k, k, mask=mask, backend="triton", **options).sum().backward()
            assert len(launches) == 4
    check_repeats(launches)


if __name__ == "__main__":
    main()
