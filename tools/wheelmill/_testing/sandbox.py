"""A clean environment for one wheel, laid over a torch that is installed once."""

import os
import re
import site
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._advice.machine import Torch
from wheelmill._base.calls import Progress
from wheelmill._base.environment import FOR_TESTS, inherited_env
from wheelmill._base.errors import StepError
from wheelmill._base.files import empty_folder, remove_folder
from wheelmill._base.process import run
from wheelmill._plan.pairs import Pair
from wheelmill._project.schema import Spec
from wheelmill._targets import versions
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._testing.torch_choice import TorchChoice
from wheelmill._toolchain.envs import create_venv, torch_layer, write_excludes
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_index import TorchBuild
from wheelmill._toolchain.uv import FindPython, NotOnIndexError, run_uv, target_options
from wheelmill._wheel.evidence import DistFile


@dataclass(frozen=True)
class Base:
    """What wheels tested with one pair share."""

    pair: Pair | None
    python: Path
    layers: tuple[Path, ...]
    emulator: tuple[str, ...] = ()
    find_python: FindPython | None = None  # of this machine, for uv to run
    torch: TorchBuild | None = None  # what the layer holds, unless that is the current torch


def current_base() -> Base:
    known = {*site.getsitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    folders = [p for p in sys.path if p and (p in known or p.endswith("-packages"))]
    return Base(None, Path(sys.executable), tuple(Path(folder).absolute() for folder in folders))


def prepare_base(
    pair: Pair, platform: Platform, wheel: DistFile, spec: Spec | None, toolbox: Toolbox
) -> Base:
    """Its pair is the true one: where no Python is pinned, the running one may stand in."""
    python = toolbox.python(pair.python, platform)
    if python == Path(sys.executable):
        pair = replace(pair, python=RUNNING_PYTHON)
    torch = TorchChoice(wheel, pair, platform, spec, toolbox).build()
    if not torch:
        return Base(replace(pair, torch=None), python, (), find_python=toolbox.python)
    pair = replace(pair, torch=torch.version.partition("+")[0])
    layer = torch_layer(toolbox, torch, pair.python, platform)
    return Base(pair, python, (layer,), find_python=toolbox.python, torch=torch)


class Sandbox:
    def __init__(self, folder: Path, base: Base, wheel: DistFile, log: Path, progress: Progress):
        self.folder, self.base = folder, base
        self._wheel, self._log, self._progress = wheel, log, progress
        self.siblings = siblings_of(wheel, base.pair)
        self._own_names = {each.distribution.name for each in (wheel, *self.siblings)}
        self._env = inherited_env(only=FOR_TESTS)
        self._env |= {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        if base.emulator and base.pair:
            self.site = folder / "site"
            self._python = [*base.emulator, str(base.python)]
            self._env["PYTHONPATH"] = os.pathsep.join(map(str, (self.site, *base.layers)))
            options = target_options(base.pair.python, wheel.platform, base.find_python)
            self._target = ["--target", str(self.site), *options]
        else:
            venv = create_venv(folder / "env", base.python, base.layers, log)
            self.site, self._python = venv.site_packages, [str(venv.python)]
            self._target = ["--python", str(venv.python)]
        self._install_options = [*self._target, "--only-binary=:all:"]
        if base.torch:
            (pin := folder / "torch.txt").write_text(base.torch.requirement, encoding="utf-8")
            self._install_options += ["--constraints", pin.as_uri()]
        else:
            self._install_options += write_excludes(folder, base.layers, self._own_names)

    def pass_on(self, variables: Mapping[str, str]) -> None:
        """To the package's code. The sandbox's own settings win."""
        self._env = {**variables, **self._env}

    def allow_compiling(self, names: Sequence[str]) -> None:
        """Any other dependency must come as a wheel: this machine's compiler is not the user's."""
        self._install_options += [f"--no-binary={name}" for name in names]

    def use_driver_stub(self, stub: Path) -> None:
        folder = empty_folder(self.folder / "driver")
        (folder / "libcuda.so.1").symlink_to(stub)
        self._env["LD_LIBRARY_PATH"] = str(folder)

    def install_wheel(self) -> Torch | None:
        """Gives the torch that it found below."""
        # The installer never sees the current torch, so it cannot object to its version.
        torch, required = Torch.installed(self.base.layers), self._wheel.distribution.requirements
        ranges = required.torch if required.needs_torch else ()
        if torch and ranges and not any(torch.version in allowed.versions for allowed in ranges):
            raise StepError(f"The wheel requires '{ranges[0]}', not torch {torch.version}.")
        files = [str(each.path.absolute()) for each in (self._wheel, *self.siblings)]
        self.install(files, "Installing the wheel")
        self._link_nvidias_libraries()
        return torch

    def _link_nvidias_libraries(self) -> None:
        """A user has them beside the wheel, where its RPATH leads. Here a layer may hold them."""
        for layer in self.base.layers:
            for library in layer.glob("nvidia/*/lib/*.so*"):
                if not (link := self.site / library.relative_to(layer)).exists():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(library)

    def install(self, requirements: Sequence[str], what: str) -> None:
        with self._showing_the_layer():
            self._install(requirements, what)
        self._match_builds_to_torch()

    @contextmanager
    def _showing_the_layer(self) -> Iterator[None]:
        """uv takes its packages for installed, so it resolves the rest together with them.

        It is shown only their metadata. One that it must replace then lies before the layer's.
        """
        folders = list(map(str, self.base.layers)) if self.base.torch else []
        own = {canonicalize_name(dist.name) for dist in distributions(path=[str(self.site)])}
        marks = []
        for dist in distributions(path=folders):
            if (name := canonicalize_name(dist.name)) not in own | self._own_names:
                stem = f"{name.replace('-', '_')}-{dist.version}"
                info = empty_folder(self.site / f"{stem}.dist-info")
                (info / "METADATA").write_text(dist.read_text("METADATA") or "", encoding="utf-8")
                (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")
                marks.append(info)
        try:
            yield
        finally:
            for info in marks:
                if not (info / "WHEEL").exists():
                    remove_folder(info, ignore_errors=True)

    def _match_builds_to_torch(self) -> None:
        """An index that has its own torch has its own torchvision too, under the same label."""
        torch, pair = self.base.torch, self.base.pair
        if not (torch and pair and torch.index.address and (label := Version(torch.version).local)):
            return
        for dist in list(distributions(path=[str(self.site)])):
            needs_torch = any(
                re.match(r"(?i)torch(?![\w.-])", text) for text in dist.requires or ()
            )
            is_ours = canonicalize_name(dist.name) in self._own_names
            if not needs_torch or is_ours or Version(dist.version).local:
                continue
            wanted = f"{dist.name}=={dist.version}+{label}"
            try:
                torch.index.find(wanted, pair.python, self._platform)
            except NotOnIndexError:
                continue
            options = (*self._target, "--no-deps", "--only-binary=:all:", *torch.index.options)
            what = f"Installing {wanted}"
            run_uv(
                "pip", "install", *options, wanted, what=what, log=self._log, env=torch.index.env
            )

    @property
    def _platform(self) -> Platform:
        return self._wheel.platform if self.base.emulator else Platform.host()

    def _install(self, requirements: Sequence[str], what: str) -> None:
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


def _source_hint(error: str) -> str:
    found = re.search(r"Wheels are required for `([\w.-]+)`", " ".join(error.split()))
    if not found:
        return ""
    return (
        f"\nhint: {found[1]} has no wheel for this Python, so every user would have to build it. "
        f"To build it here too, pass --from-source {found[1]}, or set test.from-source."
    )


def siblings_of(wheel: DistFile, pair: Pair | None) -> list[DistFile]:
    """The wheels beside it that it requires, and theirs. No index need have those yet."""
    found = {wheel.distribution.name: wheel}
    waiting = list(wheel.distribution.requirements.required)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in found and (fitting := list(_fitting(requirement, wheel, pair))):
            found[name] = max(fitting, key=lambda sibling: _likeness(sibling, wheel))
            waiting += found[name].distribution.requirements.required
    return list(found.values())[1:]


def _fitting(requirement: Requirement, wheel: DistFile, pair: Pair | None) -> Iterator[DistFile]:
    platform = Platform.host() if wheel.platform == ANY_PLATFORM else wheel.platform
    python, torch = (pair.python, pair.torch) if pair else (versions.RUNNING_PYTHON, None)
    stem = canonicalize_name(requirement.name).replace("-", "_")
    for sibling in map(DistFile.read, sorted(wheel.path.parent.glob(f"{stem}-*.whl"))):
        other = sibling.distribution
        torches = other.requirements.torch
        if (
            requirement.specifier.contains(other.version, prereleases=True)
            and platform.runs_wheels_for(sibling.platform)
            and versions.takes(python, other.tags)
            and (not (torch and torches) or any(Version(torch) in t.versions for t in torches))
        ):
            yield sibling


def _likeness(sibling: DistFile, wheel: DistFile) -> tuple[object, ...]:
    """Of the same label, or else the same CUDA, and then the one that serves the most GPUs."""
    own, other, record = wheel.record, sibling.distribution, sibling.facts.record
    is_compiled = own.cuda or own.label.is_for_cpu
    return (
        other.release == wheel.distribution.release,
        other.release,
        bool(is_compiled and record and record.label == own.label),
        bool(own.cuda and record and record.cuda == own.cuda),
        bool(own.label.is_for_cpu and record and record.label.is_for_cpu),
        len(record.targets) if record else 0,
    )
