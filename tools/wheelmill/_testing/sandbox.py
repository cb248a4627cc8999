"""A clean environment for one wheel, laid over a torch that is installed once."""

import os
import re
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from wheelmill._base.environment import CREDENTIALS, inherited_env
from wheelmill._base.errors import StepError
from wheelmill._base.files import empty_folder
from wheelmill._base.process import run
from wheelmill._base.reporter import Progress
from wheelmill._plan.pairs import Pair
from wheelmill._support.machine import Torch
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._toolchain.envs import create_venv, torch_layer, write_excludes
from wheelmill._toolchain.torch_index import torch_for_test
from wheelmill._toolchain.uv import FindPython, run_uv, target_options
from wheelmill._toolchain.workshop import Workshop
from wheelmill._wheel.dist import DistFile
from wheelmill._wheel.requirements import names_torch

# A release runs the tests with its credentials set, and a failing test's output becomes evidence.
_WITHHELD = f"(PYTHON|PYTEST_|VIRTUAL_ENV|CONDA_|TWINE_|GH_|ACTIONS_ID_TOKEN).*|{CREDENTIALS}"
# With one of these left in the shell, kernels would run on the CPU and count as run on the GPU.
_SIMULATORS = "TRITON_INTERPRET|NUMBA_ENABLE_CUDASIM"


@dataclass(frozen=True)
class Base:
    """What wheels tested with one pair share."""

    pair: Pair | None
    python: Path
    layers: tuple[Path, ...]
    emulator: tuple[str, ...] = ()
    find_python: FindPython | None = None  # of this machine, for uv to run


def current_base() -> Base:
    known = {*site.getsitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    folders = [p for p in sys.path if p and (p in known or p.endswith("-packages"))]
    return Base(None, Path(sys.executable), tuple(Path(folder).absolute() for folder in folders))


def prepare_base(
    pair: Pair, platform: Platform, wheel: DistFile, torch_index: str | None, workshop: Workshop
) -> Base:
    """Its pair is the true one: off Linux, the running Python stands in for a missing one."""
    python = workshop.python(pair.python, platform)
    if python == Path(sys.executable):
        pair = replace(pair, python=RUNNING_PYTHON)
    torch = torch_for_test(pair, platform, wheel.record, torch_index, workshop)
    layers = (torch_layer(workshop, torch, pair.python, platform),) if torch else ()
    return Base(pair, python, layers, find_python=workshop.python)


class Sandbox:
    def __init__(self, folder: Path, base: Base, wheel: DistFile, log: Path, progress: Progress):
        self.folder, self.base = folder, base
        self._wheel, self._log, self._progress = wheel, log, progress
        self._env = inherited_env(without=f"{_WITHHELD}|{_SIMULATORS}")
        self._env |= {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        if base.emulator and base.pair:
            self.site = folder / "site"
            self._python = [*base.emulator, str(base.python)]
            self._env["PYTHONPATH"] = os.pathsep.join(map(str, (self.site, *base.layers)))
            options = target_options(base.pair.python, wheel.platform, base.find_python)
            self._install_options = ["--target", str(self.site), *options]
        else:
            venv = create_venv(folder / "env", base.python, base.layers, log)
            self.site, self._python = venv.site_packages, [str(venv.python)]
            self._install_options = ["--python", str(venv.python)]
        self._install_options.append("--only-binary=:all:")
        keep = {wheel.distribution.name, *_in_another_version(wheel, base)}
        self._install_options += write_excludes(folder, base.layers, keep)

    def allow_compiling(self, names: Sequence[str]) -> None:
        """Any other dependency must come as a wheel: this machine's compiler is not the user's."""
        self._install_options += [f"--no-binary={name}" for name in names]

    def use_driver_stub(self, stub: Path) -> None:
        folder = empty_folder(self.folder / "driver")
        (folder / "libcuda.so.1").symlink_to(stub)
        self._env["LD_LIBRARY_PATH"] = str(folder)

    def install_wheel(self) -> Torch | None:
        """Gives the torch that it found below."""
        # The installer never sees the torch below, so it cannot object to its version.
        torch, required = Torch.installed(self.base.layers), self._wheel.distribution.requirements
        ranges = required.torch if required.needs_torch else ()
        if torch and ranges and not any(torch.version in allowed.versions for allowed in ranges):
            raise StepError(f"The wheel requires '{ranges[0]}', not torch {torch.version}.")
        self.install([str(self._wheel.path.absolute())], "Installing the wheel")
        return torch

    def install(self, requirements: Sequence[str], what: str) -> None:
        """From uv's cache where that suffices. With the current torch, from nowhere else."""
        command = ("pip", "install", *self._install_options, *requirements)
        try:
            run_uv(*command, "--offline", what=what, log=self._log)
        except StepError:
            if not self.base.pair:
                raise
            try:
                run_uv(*command, what=what, log=self._log)
            except StepError as error:
                raise StepError(f"{error}{_source_hint(str(error))}") from None

    def run(self, *arguments: str | Path, what: str, env: Mapping[str, str]) -> None:
        self._progress(what)
        command = [*self._python, *arguments]
        run(command, what=what, log=self._log, env={**self._env, **env}, cwd=self.folder)


def _in_another_version(wheel: DistFile, base: Base) -> set[str]:
    """What the wheel requires in a version other than the one that came with torch."""
    found = distributions(path=list(map(str, base.layers))) if base.pair else ()
    held = {canonicalize_name(dist.name): dist.version for dist in found}
    return {
        name
        for requirement in wheel.distribution.requirements.all
        if (name := canonicalize_name(requirement.name)) in held
        and not names_torch(requirement)
        and not requirement.specifier.contains(held[name], prereleases=True)
    }


def _source_hint(error: str) -> str:
    found = re.search(r"Wheels are required for `([\w.-]+)`", " ".join(error.split()))
    if not found:
        return ""
    return (
        f"\nhint: {found[1]} has no wheel for this Python, so every user would have to build it. "
        f"To build it here too, pass --from-source {found[1]}, or set test.from-source."
    )
