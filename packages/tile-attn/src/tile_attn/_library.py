"""Loads the compiled library, if this install has one, and finds out what a GPU can run."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])

_VARIANT_OF_MAJOR = {8: "sm80", 9: "sm90", 10: "sm100", 12: "sm120"}
_JETSON = {(8, 7), (8, 8), (10, 1), (11, 0)}  # These run no other GPU's machine code.


def constant_when_compiled(function: _Function) -> _Function:
    """Do what torch.compiler.assume_constant_result does, without its slow import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _version() -> str:
    try:
        return metadata.version("tile-attn")
    except metadata.PackageNotFoundError:  # Imported from a source tree.
        return "0+unknown"


def _load() -> str | None:
    """Load the library and return None, or say why there is none to use."""
    # An editable install keeps the library and the sources in different folders.
    folders = sys.modules["tile_attn"].__path__
    paths = [path for folder in folders for path in Path(folder, "_lib").glob("*tile_attn.*")]
    if not paths:
        return "this install of tile-attn holds no CUDA kernels"
    try:
        torch.ops.load_library(str(paths[0]))  # type: ignore[no-untyped-call]
    except OSError as error:
        return f"tile-attn's CUDA library did not load ({error.__cause__ or error})"
    return None


VERSION = _version()
LOAD_FAILURE = _load()
_probed: dict[int, tuple[str | None, bool]] = {}


def install_advice(capability: tuple[int, int]) -> str:
    """Name the wheel that serves a GPU."""
    major, minor = capability
    gpu = f"this GPU (compute capability {major}.{minor})"
    if major < 8:
        return f"{gpu} is older than any kernel, which need 8.0"
    if capability in _JETSON:
        return f"for {gpu}, build from source with TILE_ATTN_CUDA=1 CUDAARCHS={major}{minor}"
    variant = _VARIANT_OF_MAJOR.get(major, "all-GPU")
    return f"for {gpu}, install the {variant} variant of tile-attn"


def _probe(device: int) -> tuple[str | None, bool]:
    if torch.version.hip:
        return "the kernels run on NVIDIA GPUs only", False
    failure = LOAD_FAILURE
    if failure is None:
        try:
            # A tracer or a fake mode of this thread would take the question for part of a model.
            with ThreadPoolExecutor(1) as untraced:
                return None, bool(untraced.submit(torch.ops.tile_attn.probe, device).result())
        except RuntimeError as error:
            failure = f"{str(error).splitlines()[0]} (version {VERSION})"
            if "driver" in failure:
                return f"{failure}; update the driver, or install a wheel for an older CUDA", False
    return f"{failure}; {install_advice(torch.cuda.get_device_capability(device))}", False


@constant_when_compiled
def support(device: int) -> tuple[str | None, bool]:
    """Return why no kernel runs on a GPU (None if they do), and whether the Hopper kernels do."""
    if device not in _probed:
        _probed[device] = _probe(device)
    return _probed[device]
