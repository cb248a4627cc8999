"""Finds out whether Triton can compile for a GPU, before it is asked to."""

import importlib
import importlib.util
import inspect
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from tile_attn import _library

_failures: dict[int, str | None] = {}


@_library.constant_when_compiled
def failure(device: int) -> str | None:
    """Say why Triton cannot run on a GPU, or return None."""
    if device not in _failures:
        _failures[device] = _find_failure(device)
    return _failures[device]


def _find_failure(device: int) -> str | None:
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability < (8, 0):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed: install tile-attn[triton]"
    try:
        return compiler_failure() or target_failure(capability) or _driver_failure()
    except Exception as error:  # A broken Triton can fail in any way, and torch can still serve.
        return f"Triton does not work ({type(error).__name__}: {error})"


def compiler_failure() -> str | None:
    """Triton launches each kernel through a Python module that it compiles from C."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return "Triton needs a C compiler: install gcc, or set CC"
    if Path(compiler).stem.lower() in ("cl", "clang-cl", "tcc"):  # These take other flags.
        return None
    # Debian's default scheme points into /usr/local, which has no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_paths(scheme)["include"])
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-x", "c", "-"]
    try:
        trial = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError as error:
        return f"Triton's C compiler, {compiler}, does not run ({error.strerror}): correct CC"
    if trial.returncode != 0:
        return (
            f"Triton needs Python.h, which {compiler} could not compile from {headers}: "
            "install Python's headers, such as Debian's python3-dev"
        )
    return None


def target_failure(capability: tuple[int, int]) -> str | None:
    """Triton aborts the process on some GPUs that its assembler does not know, so ask that."""
    compiler = importlib.import_module("triton.backends.nvidia.compiler")
    major, minor = capability
    number = 10 * major + minor
    # From Triton 3.6 on, the assembler depends on the GPU.
    by_gpu = inspect.signature(compiler.get_ptxas).parameters
    assembler = compiler.get_ptxas(number) if by_gpu else compiler.get_ptxas()
    target = compiler.sm_arch_from_capability(number)
    trial = subprocess.run([assembler.path, "--gpu-name", target, "--version"], capture_output=True)
    if trial.returncode == 0:
        return None
    version = importlib.import_module("triton").__version__
    return (
        f"Triton {version} cannot compile for compute capability {major}.{minor}: "
        "install a later torch, which brings a later Triton"
    )


def _driver_failure() -> str | None:
    """Starting Triton's driver builds its first module, and links that with libcuda."""
    driver = importlib.import_module("triton.runtime").driver.active
    return None if driver.is_active() else "Triton finds no GPU driver"
