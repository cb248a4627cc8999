"""Ask the NVIDIA driver's own libraries for `devices` or `versions`, and print JSON."""

import ctypes
import json
import sys

_WINDOWS = sys.platform == "win32"
_CAPABILITY = (75, 76)  # the CUdevice_attribute of the major version, and of the minor
_TEXT_SIZE = 256


def devices(cuda: ctypes.CDLL | None) -> list[tuple[str, int, int]]:
    count, found = ctypes.c_int(), []
    if cuda and not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count)):
        for ordinal in range(count.value):
            device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
            name = ctypes.create_string_buffer(_TEXT_SIZE)
            cuda.cuDeviceGet(ctypes.byref(device), ordinal)
            cuda.cuDeviceGetName(name, _TEXT_SIZE, device)
            for number, attribute in zip((major, minor), _CAPABILITY, strict=True):
                cuda.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
            found.append((name.value.decode(errors="replace"), major.value, minor.value))
    return found


def versions(cuda: ctypes.CDLL | None) -> tuple[str | None, int]:
    """The kernel module's, and that of the CUDA which the library came with, such as 13000."""
    kernel, loaded = ctypes.create_string_buffer(_TEXT_SIZE), ctypes.c_int()
    nvml = _load("nvml.dll" if _WINDOWS else "libnvidia-ml.so.1")
    if nvml and not nvml.nvmlInit_v2():
        nvml.nvmlSystemGetDriverVersion(kernel, _TEXT_SIZE)
    if cuda:
        cuda.cuDriverGetVersion(ctypes.byref(loaded))
    return kernel.value.decode() or None, loaded.value


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


if __name__ == "__main__":
    ask = devices if sys.argv[1] == "devices" else versions
    print(json.dumps(ask(_load("nvcuda.dll" if _WINDOWS else "libcuda.so.1"))))
