"""Times the Triton kernels that the wheel holds, beside Triton's JIT with an empty cache.

python precompiled.py
"""

import itertools
import os
import tempfile
import time
from functools import partial

import torch
from timing import Work, device_seconds, host_seconds, setup

import tile_attn

SHAPES = ((1, 128, 4, 64), (16, 512, 12, 64), (2, 4096, 16, 128))


def training_step(shape: tuple[int, ...], mode: str) -> Work:
    randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    inputs = [randn(shape, requires_grad=True) for _ in range(3)]
    mask, upstream = randn(shape[1], shape[1]), randn(shape)

    def step() -> None:
        os.environ["PRECOMPILED_TRITON"] = mode
        torch.autograd.grad(tile_attn.attention(*inputs, mask=mask), inputs, upstream)

    return step


def first_seconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def warm_torch() -> None:
    """torch's first backward pass starts a thread and imports modules, whatever its ops are."""
    x = torch.ones(8, device="cuda", requires_grad=True)
    torch.autograd.grad(x * x, x, torch.zeros_like(x))


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs an NVIDIA GPU and a CUDA build of torch")
    warm_torch()
    print(setup(), end="\n\n")
    print("| Forward and backward, ms | Precompiled | JIT | Ratio |\n|---|--:|--:|--:|")

    def show(title: str, ours: float, jit: float) -> None:
        print(f"| {title} | {1e3 * ours:.3f} | {1e3 * jit:.3f} | {ours / jit:.2f} |", flush=True)

    for shape in SHAPES:
        rivals = [training_step(shape, mode) for mode in ("only", "off")]
        first = list(map(first_seconds, rivals))
        title = "{}x{}, {}, {}".format(*shape)
        if shape == SHAPES[0]:
            show(f"The first call, {title}", *first)
            turns = [host_seconds(work, calls=20) for work in itertools.chain(rivals, rivals)]
            show(f"Host time, {title}", min(turns[::2]), min(turns[1::2]))
        else:
            show(f"GPU time, {title}", *device_seconds(rivals))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        main()
