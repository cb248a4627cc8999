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

SMALL = (1, 128, 4, 64)
LARGE = ((16, 512, 12, 64), (2, 4096, 16, 128))
MASKS = ("additive mask", "boolean mask", "learned bias")
MODES = ("only", "off")  # of PRECOMPILED_TRITON


def training_step(shape: tuple[int, ...], kind: str, mode: str) -> Work:
    randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    _, length, heads, _ = shape
    q, k, v = (randn(shape, requires_grad=True) for _ in range(3))
    trained, mask, upstream = [q, k, v], randn(length, length), randn(shape)
    if kind == "boolean mask":
        mask = mask > 0
    elif kind == "learned bias":
        mask = randn(heads, length, length, requires_grad=True)
        trained.append(mask)

    def step() -> None:
        os.environ["PRECOMPILED_TRITON"] = mode
        out = tile_attn.attention(q, k, v, mask=mask, backend="triton")
        torch.autograd.grad(out, trained, upstream)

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

    rivals = [training_step(SMALL, MASKS[0], mode) for mode in MODES]
    title = "{}x{}, {}, {}, {}".format(*SMALL, MASKS[0])
    show(f"The first call: {title}", *map(first_seconds, rivals))
    turns = [host_seconds(work, calls=20) for work in itertools.chain(rivals, rivals)]
    show(f"Host time: {title}", min(turns[::2]), min(turns[1::2]))
    for shape, kind in itertools.product(LARGE, MASKS):
        rivals = [training_step(shape, kind, mode) for mode in MODES]
        show("GPU time: {}x{}, {}, {}, {}".format(*shape, kind), *device_seconds(rivals))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        main()
