"""A clean environment for one wheel, laid over a torch that is installed once."""

import os
import shutil
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

from wheelmill._base.environment import CREDENTIALS, inherited_env
from wheelmill._base.errors import StepError
from wheelmill._base.process import run
from wheelmill._targets.platform import host_platform
from wheelmill._testing.cases import Pair, Subject
from wheelmill._toolchain.envs import create_venv, target_options, torch_layer, write_excludes
from wheelmill._toolchain.uv import run_uv
from wheelmill._toolchain.workshop import Workshop

# A release runs the tests with its credentials set, and a failing test's output becomes evidence.
_WITHHELD = f"(PYTHON|PYTEST_|VIRTUAL_ENV|CONDA_|TWINE_|GH_|ACTIONS_ID_TOKEN).*|{CREDENTIALS}"


@dataclass(frozen=True)
class Base:
    """What wheels tested with one pair share."""

    pair: Pair
    python: Path
    layers: tuple[Path, ...]
    emulator: tuple[str, ...] = ()


def find_emulator(subject: Subject) -> str | None:
    platform = subject.platform
    if not platform or not platform.is_linux or sys.platform != "linux":
        return None
    names = (f"qemu-{platform.machine}-static", f"qemu-{platform.machine}")
    return next(filter(None, map(shutil.which, names)), None)


def prepare_base(subject: Subject, pair: Pair, workshop: Workshop, glibc: str) -> Base:
    if not pair.python:
        known = {*site.getsitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)}
        folders = [p for p in sys.path if p and (p in known or p.endswith("-packages"))]
        return Base(
            pair, Path(sys.executable), tuple(Path(folder).absolute() for folder in folders)
        )
    platform = subject.platform or host_platform()
    layers = (torch_layer(workshop, pair.torch, pair.python, platform),) if pair.torch else ()
    python = workshop.python(pair.python, platform)
    if not subject.is_foreign:
        return Base(pair, python, layers)
    emulator = find_emulator(subject)
    assert emulator and platform and subject.record.cuda
    extras = subject.package.toolchain if subject.package else ()
    # The cross toolchain holds the target's glibc and C++ runtime.
    toolchain = workshop.toolchain(subject.record.cuda, platform, glibc, extras)
    libraries = f"LD_LIBRARY_PATH={toolchain.library_folders[0]}"
    return Base(pair, python, layers, (emulator, "-L", str(toolchain.sysroot), "-E", libraries))


class Sandbox:
    def __init__(self, folder: Path, base: Base, subject: Subject, log: Path) -> None:
        self.folder, self._base, self._subject, self._log = folder, base, subject, log
        self._env = inherited_env(without=_WITHHELD)
        self._env |= {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        if base.emulator:
            self.site = folder / "site"
            self._python = [*base.emulator, str(base.python)]
            self._env["PYTHONPATH"] = os.pathsep.join(map(str, (self.site, *base.layers)))
            options = target_options(base.pair.python, subject.platform)
            self._install_options = ["--target", str(self.site), *options]
        else:
            venv = create_venv(folder / "env", base.python, base.layers, log)
            self.site = venv.site_packages
            self._python = [str(venv.python)]
            self._install_options = ["--python", str(venv.python)]
        self._install_options += write_excludes(folder, base.layers, subject.distribution.name)

    def install_wheel(self) -> None:
        self._check_torch_allowed()
        self.install([str(self._subject.path.absolute())], "Installing the wheel")

    def install(self, requirements: Sequence[str], what: str) -> None:
        """From uv's cache where that suffices. With the current torch, from nowhere else."""
        command = ("pip", "install", *self._install_options, *requirements)
        try:
            run_uv(*command, "--offline", what=what, log=self._log)
        except StepError:
            if not self._base.pair.python:
                raise
            run_uv(*command, what=what, log=self._log)

    def run(self, *arguments: str | Path, what: str, env: Mapping[str, str]) -> None:
        command = [*self._python, *arguments]
        run(command, what=what, log=self._log, env={**self._env, **env}, cwd=self.folder)

    def _check_torch_allowed(self) -> None:
        """The installer never sees the torch below, so it cannot object to its version."""
        torch = next(
            iter(distributions(name="torch", path=list(map(str, self._base.layers)))), None
        )
        for requirement in self._subject.distribution.requirements:
            if torch and _rules_out(requirement, torch.version):
                raise StepError(f"The wheel requires '{requirement}', not torch {torch.version}.")


def _rules_out(requirement: Requirement, torch: str) -> bool:
    applies = requirement.name == "torch" and not requirement.marker
    return applies and not requirement.specifier.contains(torch, prereleases=True)
