"""Run a package's script, and note each launch in place of making it."""

import inspect
import runpy
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from triton.runtime.jit import JITFunction

from ..triton_runtime import wrappers

jit_run = JITFunction.run


@dataclass(frozen=True)
class Launch:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass
class Call:
    """One `kernel[grid](...)`. With autotuning, it has a launch for each configuration."""

    name: str
    kernel: Any  # with its wrappers
    place: str  # the script's line that led to it
    launches: list[Launch] = field(default_factory=list)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        self.launches.append(Launch(args, kwargs))


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    unmarked: set[str] = field(default_factory=set)  # kernels that were launched by the JIT itself


def record(script: str, carried_module: str) -> Recording:
    recording = Recording()

    class Launcher:
        def __init__(self, name: str, load_kernel: Callable[[], Any]) -> None:
            self._name, self._load_kernel = name, load_kernel

        def why_unavailable(self, device: int) -> None:
            return None

        def launch(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
            call = Call(self._name, self._load_kernel(), _line_of(script))
            recording.calls.append(call)
            runner = wrappers.rewrapped(call.kernel, call, _launch_once)
            runner.run(*args, grid=grid, warmup=False, **kwargs)

        def repeater(self, *launch: Any) -> None:
            return None

    def pass_over(kernel: Any, *args: Any, **kwargs: Any) -> None:
        recording.unmarked.add(f"{kernel.fn.__module__}:{kernel.fn.__qualname__}")

    JITFunction.run = pass_over
    sys.modules[carried_module] = types.ModuleType(carried_module)
    vars(sys.modules[carried_module])["Launcher"] = Launcher
    sys.argv = [script]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    return recording


def _launch_once(launch: Callable[[], None]) -> float:
    launch()
    return 0


def _line_of(script: str) -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename != script:
        frame = frame.f_back
    return f"line {frame.f_lineno}" if frame else "a thread"
