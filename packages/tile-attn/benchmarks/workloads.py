"""Times what real models call, beside the best that torch has for each.

python workloads.py [WORKLOAD ...] [--peers NAME ...] [--json FILE]
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from peers import PEERS, Attend, Problem
from timing import Work, device_seconds, setup
from torch import Tensor

import tile_attn

OURS = "tile-attn"
PAGE_SIZE = 16


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}, {self.heads}/{self.kv_heads}, {self.dim}"


class Workload(NamedTuple):
    title: str
    shape: Shape
    features: str = ""  # Flags for `make_problem`.
    options: tuple[tuple[str, float], ...] = ()  # Fields of `Problem`.
    new_tokens: int | None = None  # None trains: forward and backward.
    v_dim: int | None = None


DROPOUT = (("dropout_p", 0.1),)
# fmt: off
WORKLOADS = {
    "causal": Workload("Causal", Shape(2, 8192, 32, 8, 128), "causal"),
    "one-key-head": Workload("One key head", Shape(1, 8192, 8, 1, 128), "causal"),
    "few-key-heads": Workload("Few key heads", Shape(2, 2048, 12, 2, 128), "causal"),
    "wide": Workload("Few key heads, wide", Shape(1, 4096, 4, 1, 256), "causal"),
    "short": Workload("Short, not causal", Shape(2048, 49, 4, 4, 32)),
    "image": Workload("Image tokens, not causal", Shape(64, 256, 16, 16, 72)),
    "padded": Workload(
        "Causal and padding, as one boolean mask", Shape(4, 2048, 32, 8, 128), "causal padded"),
    "documents": Workload(
        "Eight causal documents, as one boolean mask", Shape(1, 8192, 32, 8, 128),
        "causal documents"),
    "padded-dropout": Workload(
        "Padding and dropout 0.1, not causal", Shape(32, 512, 12, 12, 64), "padded", DROPOUT),
    "dropout": Workload("Causal and dropout 0.1", Shape(16, 1024, 12, 12, 64), "causal", DROPOUT),
    "softcap": Workload(
        "Softcap 50, window 4096", Shape(1, 8192, 16, 8, 256), "causal",
        (("softcap", 50.0), ("window", 4096))),
    "window": Workload("Window 1024", Shape(1, 8192, 16, 8, 256), "causal", (("window", 1024),)),
    "sinks": Workload(
        "Sinks, window 128", Shape(2, 4096, 64, 8, 64), "causal sinks", (("window", 128),)),
    "alibi": Workload("ALiBi", Shape(4, 2048, 32, 32, 128), "causal alibi"),
    "bias": Workload("A learned bias, not causal", Shape(16, 512, 12, 12, 64), "bias"),
    "latent": Workload(
        "Latent attention, 128 for v", Shape(1, 4096, 64, 64, 192), "causal", v_dim=128),
    "decode": Workload("Paged decode", Shape(32, 4096, 32, 8, 128), "paged", new_tokens=1),
    "decode-one-key-head": Workload(
        "Paged decode, one key head", Shape(32, 8192, 64, 1, 128), "paged", new_tokens=1),
    "one-query": Workload(
        "One query through `attention`", Shape(1, 32768, 32, 8, 128), new_tokens=1),
    "one-query-masked": Workload(
        "The same with a mask", Shape(16, 4096, 32, 8, 128), "padded", new_tokens=1),
    "eight-tokens": Workload(
        "Eight new tokens, paged", Shape(16, 8192, 64, 8, 128), "causal paged", new_tokens=8),
    "prefill": Workload(
        "512 new tokens, paged", Shape(4, 8192, 32, 8, 128), "causal paged", new_tokens=512),
    "latent-decode": Workload(
        "Latent decode, paged: v is the first 512 of k", Shape(32, 4096, 128, 1, 576),
        "paged latent", new_tokens=1, v_dim=512),
}
# fmt: on


def make_problem(workload: Workload) -> Problem:
    batch, length, heads, kv_heads, dim = workload.shape
    features, v_dim = workload.features.split(), workload.v_dim or dim
    randn = partial(
        torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=not workload.new_tokens
    )
    q = randn(batch, workload.new_tokens or length, heads, dim)
    k = randn(batch, length, kv_heads, dim)
    v = k[..., :v_dim] if "latent" in features else randn(batch, length, kv_heads, v_dim)
    problem = Problem(q, k, v, causal="causal" in features, **dict(workload.options))
    if "padded" in features:  # Rows are from a quarter full to full.
        problem.lengths = torch.linspace(length // 4, length, batch, device="cuda").int()
    if "documents" in features:
        ends = torch.tensor([6, 21, 30, 50, 58, 73, 89], device="cuda") * length // 100
        problem.documents = torch.bucketize(torch.arange(length, device="cuda"), ends, right=True)
    if "alibi" in features:
        problem.slopes = 2 ** (-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    if "sinks" in features:
        problem.sinks = randn(heads)
    if "bias" in features:
        problem.bias = randn(heads, length, length)
    return problem


def ours(workload: Workload, problem: Problem) -> Attend:
    if "paged" in workload.features:
        batch, length = problem.k.shape[:2]
        table = torch.randperm(batch * length // PAGE_SIZE, device="cuda")
        k, v = (
            cache.unflatten(1, (-1, PAGE_SIZE)).flatten(0, 1)[table.argsort()]
            for cache in (problem.k, problem.v)
        )
        v = k[..., : v.shape[3]] if "latent" in workload.features else v
        lengths = torch.full((batch,), length, device="cuda", dtype=torch.int32)
        table = table.view(batch, -1).int()
        return lambda q, *_: tile_attn.decode(q, k, v, lengths, page_table=table)
    return partial(
        tile_attn.attention,
        causal=problem.causal and not problem.is_irregular,
        window=problem.window and (problem.window - 1, 0),
        mask=problem.dense_mask() if problem.is_irregular else problem.bias,
        dropout_p=problem.dropout_p,
        softcap=problem.softcap,
        alibi_slopes=problem.slopes,
        sinks=problem.sinks,
    )


def as_work(attend: Attend, problem: Problem, upstream: Tensor) -> Work:
    inputs = (problem.q, problem.k, problem.v)
    if not problem.q.requires_grad:
        return partial(attend, *inputs)
    leaves = [t for t in (*inputs, problem.sinks, problem.bias) if t is not None]
    return lambda: torch.autograd.grad(attend(*inputs), leaves, upstream)


def rivals(workload: Workload, peers: list[str]) -> Iterator[tuple[str, Work]]:
    """Ours, and each peer that can compute the workload. Their outputs must agree."""
    problem = make_problem(workload)
    inputs = (problem.q, problem.k, problem.v)
    attend = ours(workload, problem)
    expected = attend(*inputs).detach().float()
    upstream = torch.randn_like(expected, dtype=problem.q.dtype)
    yield OURS, as_work(attend, problem, upstream)

    folds = {1, problem.group} if workload.new_tokens else {1}
    for name, fold in ((name, fold) for name in peers for fold in sorted(folds)):
        attend = PEERS[name](problem, fold)
        if attend is None:
            continue
        work = as_work(attend, problem, upstream)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                out = attend(*inputs)
                work()
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                print(f"{workload.title}: {name} failed: {str(error).splitlines()[0]}", flush=True)
            continue
        if not problem.dropout_p and not (out - expected).norm() < 0.02 * expected.norm():
            raise AssertionError(f"{workload.title}: {name} and {OURS} disagree")
        yield name if fold == 1 else f"{name}, folded", work


def serve(workload: Workload, peers: list[str], parent: Connection) -> None:
    """Compiles beside the other workloads' processes, and measures when its turn comes."""
    torch.manual_seed(0)
    works = dict(rivals(workload, peers))
    for work in works.values():
        work()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    parent.send(dict(zip(works, device_seconds(list(works.values())), strict=True)))
    parent.poll(None)  # Leaving now would disturb the next measurement.


def measure(names: list[str], peers: list[str]) -> dict[str, dict[str, float] | None]:
    """The seconds of each rival, or None for a workload whose process failed."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(WORKLOADS[name], peers, theirs), daemon=True).start()
        theirs.close()

    def answer(name: str, step: Callable[[Connection], object] = lambda _: None) -> object:
        try:
            step(pipes[name])
            return pipes[name].recv()
        except (EOFError, BrokenPipeError):
            return None

    for name in names:
        answer(name)
    return {name: answer(name, lambda pipe: pipe.send("go")) for name in names}


def markdown(results: dict[str, dict[str, float] | None]) -> str:
    lines = [
        "| Workload | Shape | tile-attn, ms | Best peer | Its ms | Speed |",
        "|---|---|--:|---|--:|--:|",
    ]
    speeds = []
    for name, seconds in results.items():
        cells = ["failed", "", "", ""]
        if seconds is not None:
            cells[0] = f"{1e3 * seconds[OURS]:.3f}"
            peer = min(seconds.keys() - {OURS}, key=seconds.get, default=None)
            if peer is not None:
                speeds.append(seconds[peer] / seconds[OURS])
                cells[1:] = peer, f"{1e3 * seconds[peer]:.3f}", f"{speeds[-1]:.2f}"
        lines.append(f"| {WORKLOADS[name].title} | {WORKLOADS[name].shape} | {' | '.join(cells)} |")
    mean = statistics.geometric_mean(speeds) if speeds else math.nan
    lines.append(f"| Geometric mean of {len(speeds)} | | | | | **{mean:.2f}** |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--json", type=Path, help="also write every rival's seconds here")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(
            f"no workload {', '.join(sorted(unknown))}: choose from {', '.join(WORKLOADS)}"
        )
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of torch")

    results = measure(list(dict.fromkeys(arguments.names or WORKLOADS)), arguments.peers)
    print(setup(), markdown(results), sep="\n\n")
    if arguments.json:
        arguments.json.write_text(json.dumps({"setup": setup(), "seconds": results}, indent=1))
    if None in results.values():
        raise SystemExit(1)


if __name__ == "__main__":
    main()
