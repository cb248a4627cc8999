"""Let a kernel's own `autotune` and `heuristics` drive something other than the JIT."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .guards import MissError

Timer = Callable[[Callable[[], None]], float]
_TIMED_RUNS = 15
_LARGER_THAN_ANY_L2 = 2**27


def is_wrapper(kernel: Any) -> bool:
    return hasattr(kernel.fn, "fn")


def innermost(kernel: Any) -> Any:
    return innermost(kernel.fn) if is_wrapper(kernel) else kernel


def rewrapped(kernel: Any, core: Any, timer: Timer) -> Any:
    """Copies of the wrappers, around `core`. They call its `run`."""
    if not is_wrapper(kernel):
        return core
    wrapper = copy.copy(kernel)
    wrapper.fn = rewrapped(kernel.fn, core, timer)
    if hasattr(wrapper, "configs"):
        # Triton's own timer and its file of timings need its driver, and that a C compiler.
        wrapper.cache, wrapper.cache_results = {}, False
        wrapper.do_bench = lambda launch, quantiles: _each(timer(launch), quantiles)
    return wrapper


def _each(time: float, quantiles: Sequence[float]) -> list[float]:
    return [time] * len(quantiles)


def time_on_gpu(launch: Callable[[], None]) -> float:
    """A configuration that the wheel lacks is never the fastest."""
    try:
        launch()
    except MissError:
        return math.inf
    evicting = torch.empty(_LARGER_THAN_ANY_L2, dtype=torch.uint8, device="cuda")
    spans = []
    for _ in range(_TIMED_RUNS):
        start, end = _event(), _event()
        evicting.zero_()
        start.record()
        launch()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in spans))


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
