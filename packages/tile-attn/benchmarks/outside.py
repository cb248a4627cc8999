"""Times tile-attn beside whichever of FlashAttention-3 and -4, FlashInfer and FlashMLA it finds.

python outside.py [forward] [backward] [serving] [latent] [--peers fa3 fa4 flashinfer flashmla]
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import torch
from outsiders import PEERS, Peer, Ways
from steps import LATENT, MIXED, Step, decodes, log_normal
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


class Row(NamedTuple):
    kind: str
    shape: str
    ours: Work
    theirs: Callable[[Peer], Ways]
    in_graph: bool = False


def forward() -> Iterator[Row]:
    for shape in FORWARD:
        inputs = shape.inputs()
        ours = partial(attention, *inputs, causal=shape.causal)
        yield Row("Forward", str(shape), ours, methodcaller("forward", inputs, shape.causal))


def backward() -> Iterator[Row]:
    for fixed, shapes in ((False, BACKWARD), (True, DETERMINISTIC)):
        for shape in shapes:
            inputs, options = shape.inputs(), {"causal": shape.causal, "deterministic": fixed}
            upstream = torch.randn_like(inputs[0])
            ours = backward_pass(partial(attention, **options), inputs, upstream)
            theirs = methodcaller("backward", inputs, upstream, **options)
            yield Row("Deterministic backward" if fixed else "Backward", str(shape), ours, theirs)


def serving() -> Iterator[Row]:
    for name, lengths in DECODES.items():
        step = Step.of(decodes(lengths))
        yield Row("Decode", name, step.dense(), methodcaller("decode", step), in_graph=True)
    name = "64 rows of 4096"
    step = Step.of(decodes(DECODES[name])).in_fp8()
    yield Row("Decode, fp8", name, step.dense(), methodcaller("fp8_decode", step), in_graph=True)
    for name, (few, many) in MIXED.items():
        step = Step.of(few + many)
        yield Row("Mixed", name, step.mixed(), methodcaller("mixed", step), in_graph=True)


def latent() -> Iterator[Row]:
    for rows, lengths, heads in LATENT:
        name, step = f"{rows}, {heads[0]} heads", Step.of(decodes(lengths), heads)
        yield Row("Latent decode", name, step.dense(), methodcaller("latent", step), in_graph=True)


PARTS = {part.__name__: part for part in (forward, backward, serving, latent)}


def check_agreement(ours: Work, theirs: Work) -> None:
    """A time means nothing if the two compute different things."""
    results = [each if isinstance(each, tuple) else (each,) for each in (ours(), theirs())]
    for one, other in zip(*results, strict=True):
        error = (one.float() - other.reshape(one.shape)).norm() / one.float().norm()
        if not error <= 0.02:
            raise ValueError(f"its result differs from tile-attn's by {error:.1%}")


def sound_ways(peer: Peer, row: Row, ours: Work) -> tuple[list[Work], bool]:
    """The peer's ways that give our result, and whether any other failed."""
    ways, errors = [], []
    try:
        for way in row.theirs(peer):
            try:
                if row.in_graph:
                    way = captured(way)
                    way().zero_()  # Exposes a kernel that ran outside the graph.
                check_agreement(ours, way)
                ways.append(way)
            except Exception as error:
                errors.append(repr(error))
    except Exception as error:
        errors.append(repr(error))
    for reason in errors:
        print(f"{peer.name} failed on {row.kind}, {row.shape}: {reason}", file=sys.stderr)
    return ways, bool(errors)


def measure(row: Row, peers: list[Peer]) -> tuple[list[str], float | None]:
    """The cells of tile-attn and each peer, and our speed against the best, if any ran."""
    ours = captured(row.ours) if row.in_graph else row.ours
    offers = [sound_ways(peer, row, ours) for peer in peers]
    rivals = [ours, *(way for ways, _ in offers for way in ways)]
    times = dict(zip(rivals, (1e3 * seconds for seconds in device_seconds(rivals)), strict=True))
    cells = [f"{times[ours]:.3f}"]
    for ways, failed in offers:
        best = [f"{min(times[way] for way in ways):.3f}"] if ways else []
        cells.append(", ".join(best + ["failed"] * failed))
    return cells, min((times[way] / times[ours] for way in rivals[1:]), default=None)


def arguments() -> tuple[list[str], list[Peer]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: all that are installed")
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - set(PARTS):
        parser.error(f"no part {', '.join(sorted(unknown))}: choose from {', '.join(PARTS)}")
    wanted = [peer for key, peer in PEERS.items() if key in (chosen.peers or PEERS)]
    peers = [peer for peer in wanted if peer.installed]
    missing = ", ".join(peer.name for peer in wanted if peer not in peers)
    if chosen.peers and missing:
        parser.error(f"not installed: {missing}")
    if not peers:
        parser.error(f"no peer is installed: this needs at least one of {missing}")
    if not torch.cuda.is_available():
        parser.error("this needs a Hopper GPU")
    return chosen.parts or list(PARTS), peers


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parts, peers = arguments()
    print(setup(), *(f"{peer.name} {peer.version}".strip() for peer in peers), sep=", ", end="\n\n")
    show("Work", "Shape", "tile-attn, ms", *(f"{peer.name}, ms" for peer in peers), "Speed")
    print("|---|---|" + "--:|" * (len(peers) + 2))
    speeds, failures = [], 0
    for part in parts:
        for row in PARTS[part]():
            cells, speed = measure(row, peers)
            show(row.kind, row.shape, *cells, f"{speed:.2f}" if speed else "")
            speeds += [speed] if speed else []
            failures += sum("failed" in cell for cell in cells)
    if speeds:
        mean = f"**{statistics.geometric_mean(speeds):.2f}**"
        show(f"Geometric mean of {len(speeds)}", *[""] * (len(peers) + 2), mean)
    if failures:
        sys.exit(f"Cells that failed: {failures}. Speed counts only what ran and agreed.")


if __name__ == "__main__":
    main()
