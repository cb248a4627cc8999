"""Load and launch a cubin through CUDA's driver API, on torch's device and stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import torch

from .guards import MissError

# From cuda.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MOST_SHARED_MEMORY = 75, 76, 97
_MOST_THREADS, _DYNAMIC_SHARED_SIZE, _PREFER_SHARED = 0, 8, 1
_PARAMETERS_FOLLOW, _THEIR_SIZE_FOLLOWS = 1, 2
_SHARED_WITHOUT_ASKING = 48 * 1024
# A CUlaunchConfig: the grid, the block, shared memory, the stream, and no attributes.
_CONFIG = struct.Struct("7IPPI4x")


@functools.cache
def _library() -> ctypes.CDLL:
    if not torch.version.cuda or not torch.cuda.is_available():
        raise MissError("torch has no NVIDIA GPU here")
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed: {_error_text(status)}")


def _error_text(status: int) -> str:
    text = c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return (text.value or b"error %d" % status).decode()


def current_device() -> int:
    _library()
    return torch._C._cuda_getDevice()


def _handle(device: int) -> c_int:
    handle = c_int()
    _call("cuDeviceGet", byref(handle), device)
    return handle


def _attribute(device: int, attribute: int) -> int:
    value = c_int()
    _call("cuDeviceGetAttribute", byref(value), attribute, _handle(device))
    return value.value


def capability(device: int) -> tuple[int, int]:
    return _attribute(device, _CAPABILITY_MAJOR), _attribute(device, _CAPABILITY_MINOR)


def shared_memory(device: int) -> int:
    return _attribute(device, _MOST_SHARED_MEMORY)


def _enter_context(device: int) -> bool:
    """Whether there was none, as in a thread that has not yet used CUDA."""
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    if context:
        return False
    _call("cuDevicePrimaryCtxRetain", byref(context), _handle(device))
    _call("cuCtxSetCurrent", context)
    return True


class Function:
    """A kernel on one device, which must be the current one. Once it is made, it stays loaded."""

    def __init__(
        self, device: int, cubin: bytes, entry: str, threads: int, shared: int, size: int
    ) -> None:
        """`size` is that of its parameters."""
        self._device, self._entry, self._block = device, entry, (threads, 1, 1, shared)
        handle, module = c_void_p(), c_void_p()
        _enter_context(device)
        if status := _library().cuModuleLoadData(byref(module), cubin):
            raise MissError(f"the driver refuses the precompiled code: {_error_text(status)}")
        _call("cuModuleGetFunction", byref(handle), module, entry.encode())
        most = c_int()
        _call("cuFuncGetAttribute", byref(most), _MOST_THREADS, handle)
        if threads > most.value:
            _call("cuModuleUnload", module)
            raise MissError(f"this GPU has registers for {most.value} of its {threads} threads")
        if shared > _SHARED_WITHOUT_ASKING:
            _call("cuFuncSetCacheConfig", handle, _PREFER_SHARED)
            _call("cuFuncSetAttribute", handle, _DYNAMIC_SHARED_SIZE, shared)
        # Made once and filled for each launch, since making them takes longer than launching.
        self._config, self._parameters = map(ctypes.create_string_buffer, (_CONFIG.size, size))
        self._size, self._lock = c_size_t(size), threading.Lock()
        parameters, its_size = map(ctypes.addressof, (self._parameters, self._size))
        extra = (c_void_p * 5)(_PARAMETERS_FOLLOW, parameters, _THEIR_SIZE_FOLLOWS, its_size)
        self._send = functools.partial(
            _library().cuLaunchKernelEx, self._config, handle, None, extra
        )

    def launch(self, x: int, y: int, z: int, parameters: bytes) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        with self._lock:
            _CONFIG.pack_into(self._config, 0, x, y, z, *self._block, stream, 0, 0)
            self._parameters.raw = parameters
            status = self._send()
            if status and _enter_context(self._device):
                status = self._send()
        if status:
            raise RuntimeError(f"Launching {self._entry} failed: {_error_text(status)}")
