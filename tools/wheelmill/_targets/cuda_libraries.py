"""NVIDIA's libraries for CUDA: where a build gets each, and where a user does."""

import re
from dataclasses import dataclass

from wheelmill._targets.cuda import Cuda

_FIRST_MAJOR_WITH_ONE_FOLDER = 13


@dataclass(frozen=True)
class CudaLibrary:
    names: str  # a pattern for its headers, libraries and CMake targets, without `lib` or suffix
    conda: str  # the toolchain package that a build needs
    component: str | None = None  # NVIDIA's wheel is nvidia-COMPONENT, with or without -cuNN
    is_in_toolkit: bool = True

    def requirement(self, cuda: Cuda) -> str:
        suffix = "" if self._shares_a_folder(cuda) else f"-cu{cuda.major}"
        return f"nvidia-{self.component}{suffix}"

    def folder(self, cuda: Cuda) -> str:
        """Where that wheel installs it, from site-packages."""
        name = f"cu{cuda.major}" if self._shares_a_folder(cuda) else str(self.component)
        return f"nvidia/{name.replace('-', '_')}/lib"

    def _shares_a_folder(self, cuda: Cuda) -> bool:
        return self.is_in_toolkit and cuda.major >= _FIRST_MAJOR_WITH_ONE_FOLDER


_LIBRARIES = (
    CudaLibrary("cudart", "cuda-cudart-dev", "cuda-runtime"),
    CudaLibrary(r"cublas\w*|nvblas", "libcublas-dev", "cublas"),
    CudaLibrary(r"curand\w*", "libcurand-dev", "curand"),
    CudaLibrary(r"cufft\w*", "libcufft-dev", "cufft"),
    CudaLibrary(r"cusparse(_\w+)?", "libcusparse-dev", "cusparse"),
    CudaLibrary(r"cusolver\w*", "libcusolver-dev", "cusolver"),
    CudaLibrary(r"cufile\w*", "libcufile-dev", "cufile"),
    CudaLibrary(r"npp\w*", "libnpp-dev", "npp"),
    CudaLibrary("nvjpeg", "libnvjpeg-dev", "nvjpeg"),
    CudaLibrary("nvjitlink", "libnvjitlink-dev", "nvjitlink"),
    CudaLibrary("nvfatbin", "libnvfatbin-dev", "nvfatbin"),
    CudaLibrary(r"nvrtc[\w-]*", "cuda-nvrtc-dev", "cuda-nvrtc"),
    CudaLibrary(r"cupti\w*", "cuda-cupti-dev", "cuda-cupti"),
    CudaLibrary(r"nvtx\w*|nvtoolsext\w*", "cuda-nvtx-dev", "nvtx"),
    CudaLibrary("cudaprofiler|cuda_profiler_api", "cuda-profiler-api"),
    CudaLibrary("nvml|nvidia-ml", "cuda-nvml-dev"),
    CudaLibrary(r"cudnn\w*", "cudnn", "cudnn", is_in_toolkit=False),
    CudaLibrary("nccl", "nccl", "nccl", is_in_toolkit=False),
    CudaLibrary("cutensor", "cutensor"),
    CudaLibrary("cutlass|cute", "cutlass"),
)


def cuda_library_named(name: str) -> CudaLibrary | None:
    return next((row for row in _LIBRARIES if re.fullmatch(row.names, name.lower())), None)
