"""Let a package's launch code run on CPU tensors, as if for one GPU.

A guess here can cost a match at run time, but never a right answer: the guards see to that.
"""

import contextlib
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

WARP_SIZE = 32
_MULTIPROCESSORS = 128  # products of one compute capability differ in this
_MOST_THREADS = 1024  # registers can allow a kernel fewer, which the launcher asks the driver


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
