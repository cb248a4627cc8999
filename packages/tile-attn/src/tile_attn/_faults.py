"""Reports wrong offsets, lengths and pages, which the host cannot read without a wait for the GPU.

Whatever finds one sets a byte in the host's memory, and a later call sees that and raises. A CUDA
graph does the same each time that it replays.
"""

import atexit
import ctypes
import enum
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tile_attn import _ops
from tile_attn._call import Call


class Fault(enum.IntEnum):
    """The byte that each sets. csrc/params.h has the same numbers for those that kernels find."""

    OFFSETS = 0
    LENGTHS = 1
    PAGES = 2
    POSITIONS = 3


RULES = {
    Fault.OFFSETS: "offsets must not decrease, and must lie between 0 and the number of tokens",
    Fault.LENGTHS: "lengths must lie between 0 and the slots that a row of the cache has",
    Fault.PAGES: "each page that a row uses must lie between 0 and the last page of the cache",
    Fault.POSITIONS: "each token's position must have a row in the rotary cos and sin",
}

_BYTES = 4
_RELAXED_CAPTURE = 2

_lock = threading.Lock()
_pinned: Tensor | None = None  # The flags, then as many bytes that nobody reads.
_reported = ctypes.c_uint32()  # All flags at once.
_views: dict[int, Tensor] = {}


def synchronize() -> None:
    """Wait for the GPUs, and raise if any call so far had wrong offsets, lengths or pages.

    Otherwise the next call of tile-attn that follows their discovery raises. So this is for finding
    the call at fault, and for programs that only replay CUDA graphs.
    """
    _wait()
    raise_reported()


def raise_reported() -> None:
    # Waiting would spoil a graph that is being captured.
    if _reported.value and not torch.cuda.is_current_stream_capturing():
        _wait()  # Or work that is still queued would report the same fault again.
        raise ValueError(_take_message())


def report(value: Tensor, wrong: Tensor, fault: Fault) -> Tensor:
    """Report a fault if any of `wrong` is true. Go on with the copy of `value` that this returns.

    A compiler drops an op whose result is not used.
    """
    copy: Tensor = _report_op(value, wrong, fault.value)
    return copy


def checked_offsets(offsets: Tensor, tokens: int) -> Tensor:
    """Report offsets that decrease or leave the tokens, and give ones that are safe to follow."""
    in_order = offsets.clamp(0, tokens).cummax(0).values
    return report(in_order, in_order != offsets, Fault.OFFSETS)


def with_checked_offsets(call: Call) -> Call:
    if call.q_offsets is None or call.k_offsets is None:
        return call
    return call._replace(
        q_offsets=checked_offsets(call.q_offsets, call.q.shape[1]),
        k_offsets=checked_offsets(call.k_offsets, call.k.shape[1]),
    )


def flags_on(device: int) -> Tensor:
    """The flags, as a tensor that a GPU can write to."""
    if device not in _views:
        capturing = torch.cuda.is_current_stream_capturing()
        # In another thread, no capture, tracer or inference mode takes this for part of a model.
        with _lock, ThreadPoolExecutor(1) as apart:
            _views[device] = apart.submit(_view, device, capturing).result()
    return _views[device]


def _view(device: int, capturing: bool) -> Tensor:
    global _pinned, _reported
    if capturing and not torch.version.hip:
        # A capture forbids all threads to pin memory, but for those that say that it is safe.
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
    with torch.cuda.device(device):
        if _pinned is None:
            _pinned = torch.zeros(2 * _BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            _reported = ctypes.c_uint32.from_address(_pinned.data_ptr())
        # Pinned memory has the same address on every GPU.
        gpu = torch.device("cuda", device)
        storage = torch._C._construct_storage_from_data_pointer(_pinned.data_ptr(), gpu, 2 * _BYTES)
        return torch.empty(0, dtype=torch.uint8, device=gpu).set_(storage)


def _report(value: Tensor, wrong: Tensor, fault: int) -> Tensor:
    if wrong.is_cuda:
        raise_reported()
        flag_or_spare = flags_on(wrong.get_device())[fault::_BYTES]
        flag_or_spare.index_fill_(0, (~wrong.any()).long()[None], 1)
    elif wrong.any():
        raise ValueError(RULES[Fault(fault)])
    return value.clone()


_report_op = _ops.define_small(
    "report(Tensor value, Tensor wrong, int fault) -> Tensor",
    _report,
    lambda value, wrong, fault: torch.empty_like(value),
)


def _wait() -> None:
    for device in list(_views):
        torch.cuda.synchronize(device)


def _take_message() -> str:
    rules = [RULES[fault] for fault, flag in zip(Fault, bytes(_reported), strict=False) if flag]
    _reported.value = 0
    return (
        f"an earlier call of tile_attn gave wrong results: {'; '.join(rules)}. "
        "To find the call, put tile_attn.synchronize() after each"
    )


@atexit.register
def _say_what_no_call_raised() -> None:
    if _reported.value:
        print(f"error: {_take_message()}", file=sys.stderr)


def _forget() -> None:
    """A forked process does not inherit pinned memory."""
    global _reported
    _reported = ctypes.c_uint32()
    _views.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget)
