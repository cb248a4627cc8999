"""Chooses between the Triton kernels for the small steps and their equals in plain torch."""

import importlib
from typing import Any

import torch
from torch import Tensor

from tile_attn import _ops
from tile_attn._triton import backend, support


def fused(x: Tensor) -> Any:
    """The module of kernels, or None where torch must serve. A compiler fuses that by itself."""
    if _ops.is_watched(x) or x.dtype == torch.float64 or x.numel() == 0:
        return None
    if backend.INTERPRETED or (x.is_cuda and not support.failure(x.get_device())):
        return importlib.import_module("tile_attn._triton.small_steps")
    return None
