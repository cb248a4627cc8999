"""Timing that treats rivals alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

import tile_attn

Work = Callable[[], object]

ROUNDS = 3
SECONDS_PER_ROUND = 0.034  # So each rival is timed for at least 100 ms.
QUEUED_CALLS = 40  # More could fill the launch queue, and let the host's time in.
REST_SECONDS = 0.02
FLUSH_BYTES = 256 * 2**20
CYCLES_PER_SECOND = 2e9
LEAST_HEAD_START = 5e-5  # Seconds for each call.


def setup() -> str:
    return (
        f"{torch.cuda.get_device_name()}, tile-attn {tile_attn.__version__}, "
        f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )


def captured(work: Work) -> Work:
    """The same work, replayed from a CUDA graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay(holds_the_inputs: Work = work) -> object:
        graph.replay()
        return result

    return replay


def _device_seconds(
    work: Work, repeats: int, flush: torch.Tensor, head_start: float
) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    # Lets the host run ahead, so that its time is left out.
    torch.cuda._sleep(int(repeats * head_start * CYCLES_PER_SECOND))
    for start, end in events:
        flush.sum()  # A write would leave lines for the rival to write back.
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in events]


def device_seconds(rivals: Sequence[Work]) -> list[float]:
    """The median GPU time of each rival, with L2 flushed before every call.

    A GPU slows down as it draws power, so the rivals take turns, each after the same rest.
    """
    flush = torch.zeros(FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    # A backward pass can take the host longer than the GPU.
    head_starts = [LEAST_HEAD_START + 1.5 * host_seconds(work, calls=1, runs=3) for work in rivals]
    samples: list[list[float]] = [[] for _ in rivals]
    for _ in range(ROUNDS):
        for work, head_start, times in zip(rivals, head_starts, samples, strict=True):
            time.sleep(REST_SECONDS)
            turn = _device_seconds(work, 2, flush, head_start)
            while (left := SECONDS_PER_ROUND - sum(turn)) > 0:
                repeats = min(math.ceil(left / min(turn)), QUEUED_CALLS)
                turn += _device_seconds(work, repeats, flush, head_start)
            times += turn
    return [statistics.median(times) for times in samples]


def host_seconds(work: Work, calls: int = 200, runs: int = 15) -> float:
    """The median host time of a call, in runs short enough not to fill the launch queue."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)
