"""Run a package's script on CPU tensors, as if for one GPU, and note each launch.

A guess here can cost a match at run time, but never a right answer: the guards see to that.
"""

import contextlib
import inspect
import runpy
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ..triton_runtime import wrappers

jit_run = JITFunction.run
WARP_SIZE = 32
_MULTIPROCESSORS = 128  # products of one compute capability differ in this
_MOST_THREADS = 1024  # registers can allow a kernel fewer, which the launcher asks the driver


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


def record(script: str, kernels_module: str) -> Recording:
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
    sys.modules[kernels_module] = types.ModuleType(kernels_module)
    vars(sys.modules[kernels_module])["Launcher"] = Launcher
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


class _AnyDevice(contextlib.nullcontext):  # type: ignore[type-arg]
    """For `with torch.cuda.device(...)`."""


def pretend(major: int, minor: int, name: str, shared: int) -> None:
    tritons_view = {"max_shared_mem": shared, "multiprocessor_count": _MULTIPROCESSORS}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, WARP_SIZE),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        get_benchmarker=lambda: None,
        launcher_cls=lambda *_: None,
        utils=SimpleNamespace(
            get_device_properties=lambda device: tritons_view,
            # A module, a function, its registers, its spills, and the threads that it may have.
            load_binary=lambda *_: (None, None, 0, 0, _MOST_THREADS),
        ),
    )
    triton.runtime.driver.set_active(driver)
    torchs_view = SimpleNamespace(
        name=f"NVIDIA {name}",
        major=major,
        minor=minor,
        multi_processor_count=_MULTIPROCESSORS,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared,
        warp_size=WARP_SIZE,
    )
    vars(torch.cuda).update(
        get_device_properties=lambda device=None: torchs_view,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=_AnyDevice,
    )
    # Launch code often starts by asserting this.
    torch.Tensor.is_cuda = True
