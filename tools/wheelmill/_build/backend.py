"""Call a package's build backend, in an environment that holds nothing of the host's."""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import build
from build import ProjectBuilder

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


@dataclass(frozen=True)
class Backend:
    workshop: Workshop
    setup: Setup
    python: Path
    torch: Path | None  # the site-packages folder that holds a whole torch, if the build needs one
    # What the backend asked for. Wheels that differ only in their GPUs may share one answer.
    answers: dict[_Kind, list[str]] = field(default_factory=dict)

    def base_env(self, work: Path) -> dict[str, str]:
        return inherited_env(only=_INHERITED) | {
            "PATH": os.environ["PATH"] if sys.platform == "win32" else os.defpath,
            "HOME": str(work / "home"),
            "TMPDIR": str(work / "tmp"),
            "LC_ALL": "C.UTF-8",
            "TZ": "UTC",
            "SOURCE_DATE_EPOCH": str(EPOCH),
            "PYTHONHASHSEED": "0",
            "PYTHONNOUSERSITE": "1",
            "PYTHONUNBUFFERED": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "SKBUILD_BUILD_DIR": str(work / "build"),
        }

    def build(
        self,
        kind: _Kind,
        work: Path,
        extra_env: Mapping[str, str],
        log: Path,
        progress: Progress,
    ) -> Path:
        """Build `work`/src."""
        venv = self.venv_for(kind, work, extra_env, log)
        with self._builder(kind, work, venv, extra_env, log, progress) as builder:
            return Path(builder.build(kind, work / "out"))

    def venv_for(self, kind: _Kind, work: Path, extra_env: Mapping[str, str], log: Path) -> Venv:
        """The locked build requirements, and those that the backend asks for on top."""
        if kind not in self.answers:
            with self._builder(kind, work, self.venv(), extra_env, log, lambda _: None) as builder:
                self.answers[kind] = sorted(builder.get_requires_for_build(kind))
        return self.venv(self.answers[kind])

    def env(self, work: Path, venv: Venv, extra_env: Mapping[str, str]) -> dict[str, str]:
        """All that a build sees. A PATH in `extra_env` goes before the base one."""
        package, base = self.setup.package, self.base_env(work)
        pure_env = {} if isinstance(self.setup, CudaSetup) else package.pure_env or {}
        path = (extra_env.get("PATH"), str(venv.python.parent), base["PATH"])
        env = {**base, **extra_env, "PATH": os.pathsep.join(filter(None, path))}
        return env | {**package.env, **pure_env}

    @contextmanager
    def _builder(
        self,
        kind: _Kind,
        work: Path,
        venv: Venv,
        extra_env: Mapping[str, str],
        log: Path,
        progress: Progress,
    ) -> Iterator[ProjectBuilder]:
        package = self.setup.package

        def runner(
            cmd: Sequence[str],
            cwd: str | None = None,
            extra_environ: Mapping[str, str] | None = None,
        ) -> None:
            run(
                cmd,
                what=f"Building the {kind} of {package.title}",
                log=log,
                env={**self.env(work, venv, extra_env), **(extra_environ or {})},
                cwd=work / "src",
                on_line=lambda line: show_progress(line, progress),
            )

        try:
            # The backend's warnings are relayed as ours, and would break up the progress lines.
            with warnings.catch_warnings(action="ignore"):
                yield ProjectBuilder(work / "src", str(venv.python), runner)
        except build.BuildBackendException as error:
            if isinstance(error.exception, StepError):
                raise error.exception from None
            raise StepError(f"{package.folder}: {error}\nFull log: {log}") from None
        except build.BuildException as error:
            raise InputError(f"{package.folder}: {error}") from None

    def venv(self, more: Sequence[str] = ()) -> Venv:
        """The locked build requirements, and `more` that the backend asked for as it ran."""
        cache = self.workshop.cache
        pins = self.workshop.pins.of(needs.build_requirements(self.setup.package))
        layers = (self.torch,) if self.torch else ()
        more = without_torch(more)

        def fill(folder: Path) -> None:
            log = cache.new_log(folder.name)
            venv = create_venv(folder, self.python, layers, log)
            locked = folder / "locked.txt"
            locked.write_text(requirements_text(pins), encoding="utf-8")
            what = "Installing the build requirements"
            # Not Venv.install: a locked version must win over the one that came with torch.
            Venv(folder, ()).install(
                "--require-hashes", "--no-deps", "-r", locked, what=what, log=log
            )
            if more:
                venv.install(*more, what=what, log=log)

        name = f"build-{digest(self.python, pins, layers, more)}"
        return Venv(cache.entry("envs", name, fill), layers)


def show_progress(line: str, progress: Progress) -> None:
    if match := _NINJA_PROGRESS.match(line):
        progress(match[0])


def prepare_backend(setup: Setup, workshop: Workshop) -> Backend:
    torch = None
    if setup.torch and not setup.package.torch_headers_only:
        torch = torch_layer(workshop, setup.torch, setup.python, Platform.host())
    return Backend(workshop, setup, workshop.python(setup.python), torch)


@contextmanager
def work_folder(workshop: Workshop, name: str) -> Iterator[Path]:
    """An empty folder at a fixed place, since sccache's keys hold the sources' paths."""
    with workshop.cache.exclusive(f"work-{name}"):
        work = empty_folder(workshop.cache.area("work") / name)
        for folder in ("home", "tmp", "out"):
            (work / folder).mkdir()
        yield work
