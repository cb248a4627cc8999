"""The torch that a build imports: the slim one, or a whole one where that cannot serve."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from wheelmill._base.errors import StepError, listing
from wheelmill._plan.variant import CudaSetup, Setup
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.envs import torch_layer
from wheelmill._toolchain.nvidia_stubs import MARK
from wheelmill._toolchain.slim_torch import TRITON, slim_torch
from wheelmill._toolchain.torch_index import torch_of
from wheelmill._toolchain.workshop import Workshop

_Result = TypeVar("_Result")
_LARGEST_STUB = 2**20
# What this run has found to need a whole torch: a package's title, or a torch's key.
_unserved: set[str] = set()


class _NeedsWholeTorchError(Exception):
    pass


def torch_folder(setup: Setup, workshop: Workshop) -> Path | None:
    """Its site-packages, if the build needs more than its headers."""
    if not setup.torch or setup.package.declared.torch_headers_only:
        return None
    return importable_torch(setup, workshop)


def importable_torch(setup: Setup, workshop: Workshop) -> Path:
    torch, host = torch_of(setup, workshop), Platform.host()
    if isinstance(setup, CudaSetup) and _is_slim(setup, workshop):
        toolchain = workshop.toolchain(setup.cuda, host, setup.glibc, setup.package.declared)
        try:
            return slim_torch(workshop, torch, setup.python, toolchain)
        except StepError as error:
            _unserved.add(torch.key)
            workshop.reporter.note(f"torch {torch.version} is installed whole, since: {error}")
    return torch_layer(workshop, torch, setup.python, host)


def _is_slim(setup: Setup, workshop: Workshop) -> bool:
    """Stubs need a compiler, which a pure wheel and one of Triton's kernels alone lack."""
    package = setup.package
    if not setup.torch or package.is_triton_only or not package.declared.adjusts("slim-torch"):
        return False
    is_unserved = _unserved & {setup.package.title, torch_of(setup, workshop).key}
    return isinstance(setup, CudaSetup) and Platform.host().is_linux and not is_unserved


def check_slim_torch_served(
    setup: Setup, workshop: Workshop, used: set[str], log: str, made: Path | None
) -> None:
    """After a backend has run. `used` names the stand-ins that it called, or linked against."""
    if setup.package.declared.torch_headers_only or not _is_slim(setup, workshop):
        return
    used = used | (_stand_ins_in(made) if made and made.suffix == ".whl" else set())
    if not made:
        used |= set(re.findall(rf"{MARK} (\S+?)\.?(?:\s|$)", log))
        used |= set(re.findall(rf"No module named '({TRITON})", log))
        used |= set(re.findall(r"/envs/torch-\S+-slim-\S+/nvidia/\S+/lib/([\w.-]+)", _errors(log)))
    if used:
        _unserved.add(setup.package.title)
        workshop.reporter.note(
            f"{setup.package.title} is built again with a whole torch, since it uses "
            f"{listing(sorted(used))}. To start with that: no-adjust slim-torch."
        )
        raise _NeedsWholeTorchError


def _errors(log: str) -> str:
    """The lines in which a tool refuses a placeholder."""
    return "\n".join(re.findall(r".*(?:file too short|invalid ELF|not recognized|fatal).*", log))


def _stand_ins_in(wheel: Path) -> set[str]:
    with zipfile.ZipFile(wheel) as archive:
        small = (member for member in archive.infolist() if member.file_size < _LARGEST_STUB)
        return {member.filename for member in small if MARK.encode() in archive.read(member)}


def with_enough_torch(build: Callable[[], _Result]) -> _Result:
    """`build` must start from an empty folder each time."""
    try:
        return build()
    except _NeedsWholeTorchError:
        return build()
