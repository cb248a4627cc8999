"""Call a package's build backend, in an environment that holds nothing of the host's."""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from build import BuildBackendException, BuildException, ProjectBuilder

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest, empty_folder
from wheelmill._base.process import run
from wheelmill._base.reporter import Progress
from wheelmill._build.archives import EPOCH
from wheelmill._plan.variant import CudaSetup, Setup
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.envs import Venv, create_venv, torch_layer
from wheelmill._toolchain.uv import requirements_text
from wheelmill._toolchain.workshop import Workshop
from wheelmill._wheel.requirements import without_torch

# All that a build inherits: the way to the network, for projects that fetch their dependencies.
_INHERITED = r"(?i)(https?|no|all)_proxy|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|SYSTEMROOT"
_NINJA_PROGRESS = re.compile(r"\[\d+/\d+\]")
_Kind = Literal["sdist", "wheel"]
Answers = dict[_Kind, list[str]]  # the further requirements that a backend has asked for


@dataclass
class Backend:
    """It builds `work`/src."""

    workshop: Workshop
    setup: Setup
    work: Path
    log: Path
    progress: Progress
    answers: Answers = field(default_factory=dict)
    extra_env: dict[str, str] = field(default_factory=dict)  # a PATH here goes before the base one

    def base_env(self) -> dict[str, str]:
        return inherited_env(only=_INHERITED) | {
            "PATH": os.environ["PATH"] if sys.platform == "win32" else os.defpath,
            "HOME": str(self.work / "home"),
            "TMPDIR": str(self.work / "tmp"),
            "LC_ALL": "C.UTF-8",
            "TZ": "UTC",
            "SOURCE_DATE_EPOCH": str(EPOCH),
            "PYTHONHASHSEED": "0",
            "PYTHONNOUSERSITE": "1",
            "PYTHONUNBUFFERED": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "SKBUILD_BUILD_DIR": str(self.work / "build"),
        }

    def env(self, venv: Venv) -> dict[str, str]:
        """All that a build sees."""
        package, base = self.setup.package, self.base_env()
        pure_env = {} if isinstance(self.setup, CudaSetup) else package.declared.pure_env or {}
        path = filter(None, (self.extra_env.get("PATH"), str(venv.python.parent), base["PATH"]))
        return {**base, **self.extra_env, "PATH": os.pathsep.join(path), **package.env, **pure_env}

    def build(self, kind: _Kind) -> Path:
        with self._builder(kind, self.venv_for(kind)) as builder:
            return Path(builder.build(kind, self.work / "out"))

    def venv_for(self, kind: _Kind) -> Venv:
        if kind not in self.answers:
            with self._builder(kind, build_venv(self.setup, self.workshop)) as builder:
                self.answers[kind] = sorted(builder.get_requires_for_build(kind))
        return build_venv(self.setup, self.workshop, without_torch(self.answers[kind]))

    def show_progress(self, line: str) -> None:
        if match := _NINJA_PROGRESS.match(line):
            self.progress(match[0])

    @contextmanager
    def _builder(self, kind: _Kind, venv: Venv) -> Iterator[ProjectBuilder]:
        package, source = self.setup.package, self.work / "src"

        def runner(cmd: Sequence[str], cwd: object = None, extra_environ: Any = None) -> None:
            what, env = f"Building the {kind} of {package.title}", self.env(venv)
            env.update(extra_environ or {})
            run(cmd, what=what, log=self.log, env=env, cwd=source, on_line=self.show_progress)

        try:
            # The backend's warnings are relayed as ours, and would break up the progress lines.
            with warnings.catch_warnings(action="ignore"):
                yield ProjectBuilder(source, str(venv.python), runner)
        except BuildBackendException as error:
            if isinstance(error.exception, StepError):
                raise error.exception from None
            raise StepError(f"{package.folder}: {error}\nFull log: {self.log}") from None
        except BuildException as error:
            raise InputError(f"{package.folder}: {error}") from None


def whole_torch(setup: Setup, workshop: Workshop) -> Path | None:
    """The folder that it is installed in, if the build needs more than its headers."""
    if not setup.torch or setup.package.declared.torch_headers_only:
        return None
    return torch_layer(workshop, setup.torch, setup.python, Platform.host())


def build_venv(setup: Setup, workshop: Workshop, more: Sequence[str] = ()) -> Venv:
    """The locked build requirements, and `more` that the backend asked for as it ran."""
    pins = workshop.pins.of(needs.build_requirements(setup.package))
    python, torch = workshop.python(setup.python), whole_torch(setup, workshop)
    layers, what = (torch,) if torch else (), "Installing the build requirements"

    def fill(folder: Path) -> None:
        log, locked = workshop.cache.new_log(folder.name), folder / "locked.txt"
        venv = create_venv(folder, python, layers, log)
        locked.write_text(requirements_text(pins), encoding="utf-8")
        # With no layers: a locked version must win over the one that came with torch.
        Venv(folder, ()).install("--require-hashes", "--no-deps", "-r", locked, what=what, log=log)
        if more:
            venv.install(*more, what=what, log=log)

    name = f"build-{digest(python, pins, layers, list(more))}"
    return Venv(workshop.cache.entry("envs", name, fill), layers)


@contextmanager
def work_folder(workshop: Workshop, name: str) -> Iterator[Path]:
    """An empty folder at a fixed place, since sccache's keys hold the sources' paths."""
    with workshop.cache.exclusive(f"work-{name}"):
        work = empty_folder(workshop.cache.area("work") / name)
        for folder in ("home", "tmp", "out"):
            (work / folder).mkdir()
        yield work
