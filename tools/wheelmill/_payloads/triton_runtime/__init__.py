"""Precompiled Triton kernels and their launcher, which wheelmill added to this wheel."""

from .launcher import Launcher

__all__ = ["Launcher"]
