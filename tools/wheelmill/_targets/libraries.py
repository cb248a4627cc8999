"""Whose library a file name is, and where a build and a user get each of NVIDIA's."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from wheelmill._targets.cuda import Cuda

_FIRST_MAJOR_WITH_ONE_FOLDER = 13
# auditwheel and delvewheel put a hash after a dash, and PyTorch's scripts after a dot.
_HASH = re.compile(r"[-.][0-9a-f]{8,32}(?=[-.])")
_STEM = re.compile(r"(?:lib)?(.+?)(?:64_\d+(?:_\d+)?)?(?:\.so(?:\..*)?|\.dll)?")
# Glob patterns for stems, so that auditwheel can be given them too.
_DRIVER = (
    "cuda",
    "nvcuda",
    "nvml",
    "nvcuvid",
    "nvoptix",
    "cudadebugger",
    "nvidia-*",
    "nvencodeapi64",
)
_TORCH = re.compile(
    r"c10(_(cuda|hip|xpu))?|torch(_(cpu|cuda|cuda_linalg|hip|xpu|python|global_deps|nvshmem))?|"
    r"caffe2_nvrtc"
)
_ROCM = re.compile(
    r"amdhip(64)?|amd_comgr|hsa-runtime64|miopen|rccl|hip(blas|fft|rand|rtc|solver|sparse)[\w-]*|"
    r"roc(blas|fft|rand|solver|sparse|tracer|tx|profiler|m)[\w-]*"
)
_BROUGHT_BY_TORCH = re.compile(
    r"cudart|cublas(lt)?|cudnn.*|cufft|cufile|cupti|curand|cusolver|cusparse(lt)?|nccl|nvjitlink|"
    r"nvrtc.*|nvshmem_host|nvtoolsext|gomp|shm"
)
# NVIDIA's libraries for which no row below names a wheel.
_OTHERS_OF_NVIDIA = re.compile(
    r"cudla|cudss.*|cusparselt|cutensor.*|nvcomp.*|nvinfer.*|nvjpeg2k|nvonnxparser|"
    r"nvshmem.*|nvtiff|nvvm|pcsamplingutil"
)
# The driver must be the machine's own, and torch's libraries the ones that it has loaded.
NEVER_COPIED = tuple(f"lib{name}.so*" for name in (*_DRIVER, "torch*", "c10*", "caffe2*", "shm"))
DRIVER_DLLS = tuple(f"{name}.dll" for name in _DRIVER)
# These alone carry the toolkit's major version. libcusparse.so.12, for one, also serves CUDA 13.
_NUMBERED_BY_TOOLKIT = re.compile(
    r"(?:lib)?(?:cudart|cublas|cublaslt|nvrtc|nvjitlink)(?:\.so\.|64_|_)(1\d)"
)
# Windows' own, Python's, and msvcp140, which nearly every machine has.
_ON_WINDOWS = re.compile(
    r"(api|ext)-ms-.*|python3\w*|vcruntime140(_1)?|msvcp140|ucrtbase|msvcrt|ntdll|kernel(32|base)|"
    r"(advapi|user|gdi|shell|ole|oleaut|ws2_|wsock|crypt|secur|imm|comctl|comdlg|opengl|glu|mpr|"
    r"netapi|wldap|rpcrt|cfgmgr|wtsapi|odbc|avicap|msvfw)(32|4)?|bcrypt(primitives)?|ncrypt|"
    r"dbghelp|imagehlp|psapi|shlwapi|version|winmm|iphlpapi|userenv|setupapi|powrprof|pdh|dwmapi|"
    r"uxtheme|winhttp|wininet|wintrust|mswsock|dnsapi|normaliz|hid|propsys|combase|shcore|avrt|"
    r"msimg32|urlmon|oleacc|oledlg|credui|dsound|dinput8|xinput\w*|aclui|activeds|ktmw32|loadperf|"
    r"lz32|ntdsapi|query|rasapi32|sfc|usp10|msi|cabinet|wevtapi|winusb|wlanapi|authz|sspicli|"
    r"d3d\w+|dxgi|dxcore|d2d1|dwrite|gdiplus|mf|mfplat|mfreadwrite|winspool\.drv"
)


@dataclass(frozen=True)
class CudaLibrary:
    names: str  # a pattern for its headers, libraries and CMake targets, without `lib` or suffix
    conda: str  # the toolchain package that a build needs
    component: str | None = None  # NVIDIA's wheel is nvidia-COMPONENT, with or without -cuNN
    static: str | None = None  # the package with its archives, which goes beside `conda`
    is_in_toolkit: bool = True  # every install of CUDA has it

    def requirement(self, cuda: Cuda) -> str:
        suffix = "" if self._shares_a_folder(cuda) else f"-cu{cuda.major}"
        return f"nvidia-{self.component}{suffix}"

    def folder(self, cuda: Cuda) -> str:
        """Where that wheel installs it, from site-packages."""
        name = f"cu{cuda.major}" if self._shares_a_folder(cuda) else str(self.component)
        return f"nvidia/{name.replace('-', '_')}/lib"

    def _shares_a_folder(self, cuda: Cuda) -> bool:
        return self.is_in_toolkit and cuda.major >= _FIRST_MAJOR_WITH_ONE_FOLDER


CUDA_LIBRARIES = (
    CudaLibrary("cudart(_static)?", "cuda-cudart-dev", "cuda-runtime", "cuda-cudart-static"),
    CudaLibrary(r"cublas\w*|nvblas", "libcublas-dev", "cublas", "libcublas-static"),
    CudaLibrary(r"curand\w*", "libcurand-dev", "curand", "libcurand-static"),
    CudaLibrary(r"cufft\w*|cudalibxt", "libcufft-dev", "cufft", "libcufft-static"),
    CudaLibrary(r"cusparse(_\w+)?", "libcusparse-dev", "cusparse", "libcusparse-static"),
    CudaLibrary(r"cusolver\w*", "libcusolver-dev", "cusolver", "libcusolver-static"),
    CudaLibrary(r"cufile\w*", "libcufile-dev", "cufile", "libcufile-static"),
    CudaLibrary(r"npp\w*", "libnpp-dev", "npp", "libnpp-static"),
    CudaLibrary("nvjpeg(_static)?", "libnvjpeg-dev", "nvjpeg", "libnvjpeg-static"),
    CudaLibrary("nvjitlink(_static)?", "libnvjitlink-dev", "nvjitlink", "libnvjitlink-static"),
    CudaLibrary("nvfatbin", "libnvfatbin-dev", "nvfatbin"),
    CudaLibrary(r"nvrtc[\w.-]*", "cuda-nvrtc-dev", "cuda-nvrtc", "cuda-nvrtc-static"),
    CudaLibrary(r"cupti\w*|nvperf_\w+", "cuda-cupti-dev", "cuda-cupti", "cuda-cupti-static"),
    CudaLibrary(r"nvtx\w*|nvtoolsext\w*", "cuda-nvtx-dev", "nvtx"),
    CudaLibrary("cudaprofiler|cuda_profiler_api", "cuda-profiler-api"),
    CudaLibrary("nvml(_static)?|nvidia-ml", "cuda-nvml-dev"),
    CudaLibrary("nv_decode|cufilt", "cuda-cuxxfilt"),
    # Every toolchain before CUDA 13 has these two.
    CudaLibrary("culibos", "cuda-culibos-static"),
    CudaLibrary("nvptxcompiler(_static)?", "libnvptxcompiler-dev"),
    CudaLibrary(r"cudnn\w*", "cudnn", "cudnn", is_in_toolkit=False),
    CudaLibrary("nccl(_device)?", "nccl", "nccl", is_in_toolkit=False),
    CudaLibrary("cusparselt", "cusparselt", is_in_toolkit=False),
    CudaLibrary("cutensor(m[gp])?", "cutensor", is_in_toolkit=False),
    CudaLibrary("cudss", "libcudss-dev", is_in_toolkit=False),
    CudaLibrary(r"nvshmem\w*", "libnvshmem-dev", static="libnvshmem-static", is_in_toolkit=False),
    CudaLibrary("cutlass|cute", "cutlass", is_in_toolkit=False),
)


@cache  # it is asked for each need of each library
def cuda_library_named(name: str) -> CudaLibrary | None:
    return next((row for row in CUDA_LIBRARIES if re.fullmatch(row.names, name.lower())), None)


def without_hash(name: str) -> str:
    return _HASH.sub("", name)


def stem(name: str) -> str:
    """`cudart` for libcudart-1a2b3c4d.so.12 and for cudart64_12.dll."""
    match = _STEM.fullmatch(without_hash(name.lower()))
    return match[1] if match else name


def is_driver(name: str) -> bool:
    return any(fnmatchcase(stem(name), pattern) for pattern in _DRIVER)


def is_torch(name: str) -> bool:
    return _TORCH.fullmatch(stem(name)) is not None


def is_torchs_cuda(name: str) -> bool:
    """One that only a CUDA build of torch has."""
    return is_torch(name) and re.search("cuda|nvshmem|nvrtc", stem(name)) is not None


def is_rocm(name: str) -> bool:
    """AMD's, which users install for the whole system, or get with a ROCm build of torch."""
    return _ROCM.fullmatch(stem(name)) is not None


def comes_with_torch(name: str) -> bool:
    return is_torch(name) or is_rocm(name) or _BROUGHT_BY_TORCH.fullmatch(stem(name)) is not None


def is_toolkit(name: str) -> bool:
    """The toolkit's own libraries, and NVIDIA's others for CUDA."""
    row = cuda_library_named(stem(name))
    return bool((row and row.component) or _OTHERS_OF_NVIDIA.fullmatch(stem(name)))


def is_part_of(name: str, library: str) -> bool:
    """Such as nvrtc-builtins and cudnn_ops. NVIDIA's library opens it by name, with no link."""
    return is_toolkit(library) and bool(re.match(rf"{re.escape(stem(library))}[-_]", stem(name)))


def is_nvidias_package(name: str) -> bool:
    """One that holds such a library, and no module."""
    return re.sub(r"-cu\d+$", "", name) in {f"nvidia-{row.component}" for row in CUDA_LIBRARIES}


def is_nvidias_conda_package(name: str) -> bool:
    library = re.sub(r"^lib|-(dev|static)$", "", name)
    return name.startswith("cuda") or cuda_library_named(library) is not None


def is_toolkits_conda_package(name: str) -> bool:
    """One whose files every install of CUDA has."""
    row = cuda_library_named(re.sub(r"^lib|-(dev|static)$", "", name))
    return row.is_in_toolkit if row else name.startswith("cuda")


def comes_with_windows(name: str) -> bool:
    return _ON_WINDOWS.fullmatch(name.removesuffix(".dll")) is not None


def cuda_major_of(name: str) -> int | None:
    match = _NUMBERED_BY_TOOLKIT.match(without_hash(name.lower()))
    return int(match[1]) if match else None


def is_relative_rpath(folder: str) -> bool:
    return re.match(r"\$(?:ORIGIN|\{ORIGIN\})(?:/|$)", folder) is not None
