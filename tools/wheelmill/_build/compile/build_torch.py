"""The torch that a build imports."""

from pathlib import Path

from wheelmill._plan.variant import Setup
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.envs import torch_layer
from wheelmill._toolchain.torch_index import torch_of
from wheelmill._toolchain.workshop import Workshop


def torch_folder(setup: Setup, workshop: Workshop) -> Path | None:
    """Its site-packages, if the build needs more than its headers."""
    if not setup.torch or setup.package.declared.torch_headers_only:
        return None
    return importable_torch(setup, workshop)


def importable_torch(setup: Setup, workshop: Workshop) -> Path:
    return torch_layer(workshop, torch_of(setup, workshop), setup.python, Platform.host())
