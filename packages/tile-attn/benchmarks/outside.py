"""Times tile-attn beside FlashAttention-3, which must be installed, on the same inputs.

python outside.py [forward] [backward] [serving]
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from steps import MIXED, Step, decodes, log_normal
from suites import FEW_KEYS, LLAMA, QWEN, Shape, attention, backward_pass
from timing import Work, captured, device_seconds, setup

FORWARD = [
    Shape(16, 1024, 1024, 16, 16, 128, True),
    Shape(1, 16384, 16384, 16, 16, 128, False),
    LLAMA,
    Shape(1, 32760, 32760, 12, 12, 128, False),
]
BACKWARD = [
    Shape(1, 16384, 16384, 32, 32, 64, True),
    Shape(4, 4096, 4096, 16, 16, 128, False),
    Shape(4, 4096, 4096, 8, 8, 256, False),
    LLAMA,
    QWEN,
    FEW_KEYS,
]
DETERMINISTIC = [Shape(4, 4096, 4096, 16, 16, 128, causal) for causal in (True, False)]
DECODES = {
    "1 row of 32768": [32768],
    "64 rows of 4096": [4096] * 64,
    "63 rows of 1000 and one of 32000": [1000] * 63 + [32000],
    "64 log-normal rows": log_normal(64, 2000),
}

# The kind of work, its shape, our call and the peer's.
Rivals = tuple[str, str, Work, Work]


def forward(peer: ModuleType) -> Iterator[Rivals]:
    for shape in FORWARD:
        inputs = shape.inputs()
        ours, theirs = (
            partial(function, *inputs, causal=shape.causal)
            for function in (attention, peer.flash_attn_func)
        )
        yield "Forward", str(shape), ours, theirs


def backward(peer: ModuleType) -> Iterator[Rivals]:
    for fixed, shapes in ((False, BACKWARD), (True, DETERMINISTIC)):
        for shape in shapes:
            inputs = shape.inputs()
            upstream = torch.randn_like(inputs[0])
            ours, theirs = (
                backward_pass(
                    partial(function, causal=shape.causal, deterministic=fixed), inputs, upstream
                )
                for function in (attention, peer.flash_attn_func)
            )
            yield "Deterministic backward" if fixed else "Backward", str(shape), ours, theirs


def serving(peer: ModuleType) -> Iterator[Rivals]:
    def theirs(step: Step, q: torch.Tensor, **options: object) -> Work:
        cache = {"cache_seqlens": step.lengths, "page_table": step.page_table}
        attend = peer.flash_attn_with_kvcache
        return captured(partial(attend, q, step.k, step.v, causal=True, **cache, **options))

    for name, lengths in DECODES.items():
        step = Step.of(decodes(lengths))
        yield "Decode", name, captured(step.dense()), theirs(step, step.dense_q)
    for name, (few, many) in MIXED.items():
        step, longest = Step.of(few + many), max(few + many)[0]
        packing = {"cu_seqlens_q": step.q_offsets, "max_seqlen_q": longest}
        yield "Mixed", name, captured(step.mixed()), theirs(step, step.q, **packing)


PARTS: dict[str, Callable[[ModuleType], Iterator[Rivals]]] = {
    part.__name__: part for part in (forward, backward, serving)
}


def check_agreement(ours: Work, theirs: Work) -> None:
    """A time means nothing if the two compute different things."""
    results = [each if isinstance(each, tuple) else (each,) for each in (ours(), theirs())]
    for one, other in zip(*results, strict=True):
        if not (one - other).float().norm() <= 0.02 * other.float().norm():
            raise RuntimeError("tile-attn and FlashAttention-3 disagree")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part {', '.join(sorted(unknown))}: choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available() or importlib.util.find_spec("flash_attn_interface") is None:
        parser.error("this needs a Hopper GPU, and FlashAttention-3's flash_attn_interface")
    peer = importlib.import_module("flash_attn_interface")

    print(setup(), end="\n\n")
    print("| Work | Shape | tile-attn, ms | FlashAttention-3, ms | Speed |\n|---|---|--:|--:|--:|")
    speeds = []
    for part in parts:
        for kind, name, *rivals in PARTS[part](peer):
            check_agreement(*rivals)
            ours, theirs = (1e3 * seconds for seconds in device_seconds(rivals))
            speeds.append(theirs / ours)
            print(f"| {kind} | {name} | {ours:.3f} | {theirs:.3f} | {speeds[-1]:.2f} |", flush=True)
    print(
        f"| Geometric mean of {len(speeds)} | | | | **{statistics.geometric_mean(speeds):.2f}** |"
    )


if __name__ == "__main__":
    main()
