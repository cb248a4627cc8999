"""Call a package's build backend, in an environment that holds nothing of the host's."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from build import BuildBackendException, BuildException, ProjectBuilder
from pyproject_hooks import BuildBackendWarning

from wheelmill._base.calls import Progress
from wheelmill._base.environment import FOR_WINDOWS_BUILDS, NETWORK, inherited_env
from wheelmill._base.errors import InputError, OutOfTime, StepError, ignoring
from wheelmill._base.files import EPOCH, empty_folder
from wheelmill._base.process import run
from wheelmill._build.compile.cures import (
    DRIVER_WARNING,
    BackendError,
    Failure,
    cpu_only_message,
    plans_refused_link,
)
from wheelmill._build.compile.idle import IdleWatch, repeating
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.portion import Portion
from wheelmill._build.compile.progress import Tally
from wheelmill._build.compile.sccache import CacheCounts
from wheelmill._build.compile.without_cuda import path_without_cuda
from wheelmill._payloads.compiler_shim.replay import as_private
from wheelmill._payloads.compiler_shim.shared import CPU_ONLY, Depth, Share, Trial
from wheelmill._plan.variant import CompiledSetup, Setup
from wheelmill._project.build_files import BuildFiles
from wheelmill._project.pyproject import fill_placeholders
from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.envs import Venv, locked_venv, torch_layer
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_index import torch_of
from wheelmill._wheel.requirements import without_torch

# What a package puts into these is added to ours, with this between.
_JOINED = dict.fromkeys(("LDFLAGS", "CMAKE_ARGS"), " ") | dict.fromkeys(
    (
        *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH"),
        *("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "CMAKE_PREFIX_PATH", "INCLUDE", "LIB"),
    ),
    os.pathsep,
)
_Kind = Literal["sdist", "wheel"]
Answers = dict[_Kind, list[str]]  # the further requirements that a backend has asked for


@dataclass(frozen=True)
class Run:
    """How the compilers and torch answer in one run of a backend."""

    rehearsal: Depth | None = None  # None: everything is really compiled
    first_gpu: Arch | None = None  # torch's device 0, where that is not the oldest
    may_ask: bool = True  # False: the run ends if the script asks about a GPU
    trial: Trial | None = None
    share: Share | None = None

    @property
    def compiles(self) -> bool:
        """Whether any of the project's files is really compiled."""
        return not self.rehearsal or bool(self.trial or self.share)


@dataclass
class Backend:
    """It builds `project`, a copy in the folder `work`."""

    toolbox: Toolbox
    setup: Setup
    work: Path
    log: Path
    progress: Progress
    journal: Journal
    answers: Answers = field(default_factory=dict)
    extra_env: dict[str, str] = field(default_factory=dict)  # a PATH here goes before the base one
    subfolder: Path = Path()
    is_clean: bool = False  # nothing that was compiled earlier may be reused
    run: Run = field(default_factory=Run)
    portion: Portion = field(default_factory=Portion)
    tally: Tally = field(default_factory=Tally)

    @property
    def project(self) -> Path:
        return self.work / "src" / self.subfolder

    @property
    def is_for_cpu(self) -> bool:
        return isinstance(self.setup, CompiledSetup) and not self.setup.cuda

    def base_env(self) -> dict[str, str]:
        is_time_fixed = self.setup.package.declared.adjusts("fixed-time")
        system = {"PATH": os.defpath}
        if sys.platform == "win32":
            system = inherited_env(only=FOR_WINDOWS_BUILDS)
            system |= dict.fromkeys(("TEMP", "TMP"), str(self.work / "tmp"))
            system["PYTHONUTF8"] = "1"  # as LC_ALL does elsewhere
        return inherited_env(only=NETWORK) | {
            **system,
            "HOME": str(self.work / "home"),
            "TMPDIR": str(self.work / "tmp"),
            "LC_ALL": "C.UTF-8",
            "TZ": "UTC",
            **({"SOURCE_DATE_EPOCH": str(EPOCH)} if is_time_fixed else {}),
            "PYTHONHASHSEED": "0",
            "PYTHONNOUSERSITE": "1",
            "PYTHONUNBUFFERED": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "SKBUILD_BUILD_DIR": str(self.work / "build"),
        }

    def callers_env(self) -> dict[str, str]:
        """What a build gets of the caller's variables, which may hold logins."""
        return self.setup.package.declared.passed_env() | inherited_env(only=NETWORK)

    def env(self, venv: Venv, is_on_host: bool = True) -> dict[str, str]:
        """All that a build sees."""
        base = self.base_env() | (as_private(self.callers_env()) if self.run.share else {})
        if self.is_for_cpu and is_on_host and sys.platform != "darwin":
            base["PATH"] = path_without_cuda(base["PATH"], self.work / "bin")
        path = filter(None, (self.extra_env.get("PATH"), str(venv.python.parent), base["PATH"]))
        return self.with_package_env({**base, **self.extra_env, "PATH": os.pathsep.join(path)})

    def with_package_env(self, ours: Mapping[str, str]) -> dict[str, str]:
        declared = self.setup.package.declared
        env = declared.passed_env() | dict(ours)
        pure_env = {} if isinstance(self.setup, CompiledSetup) else declared.pure_env or {}
        if declared.adjusts("force-build"):
            for name, value in BuildFiles(self.project).force_build_switches().items():
                if name not in declared.env:
                    env[name] = value
                    text = f"Set {name}={value}, so that it compiles and downloads no wheel."
                    self.journal.adjusted("force-build", text)
        for name, text in (declared.env | pure_env).items():
            parts = [env[name]] if name in _JOINED and name in env else []
            env[name] = _JOINED.get(name, "").join([*parts, self._filled(text)])
        return env

    def config_settings(self) -> dict[str, str | list[str]]:
        settings = self.setup.package.declared.config_settings
        filled = {key: list(map(self._filled, values)) for key, values in settings.items()}
        return {key: values[0] if len(values) == 1 else values for key, values in filled.items()}

    def _filled(self, text: str) -> str:
        if isinstance(self.setup, CompiledSetup):
            return fill_placeholders(text, self.setup.cuda, self.setup.targets, self.project)
        return fill_placeholders(text, None, (), self.project)

    def build(self, kind: _Kind) -> Path:
        with self._builder(kind, self.venv_for(kind)) as builder:
            return Path(builder.build(kind, self.work / "out", self.config_settings()))

    def metadata(self) -> Path | None:
        """The wheel's .dist-info, as pip asks for it. None where the backend has no such hook."""
        with self._builder("wheel", self.venv_for("wheel")) as builder:
            folder = builder.prepare("wheel", self.work / "out", self.config_settings())
        return Path(folder) if folder else None

    def venv_for(self, kind: _Kind) -> Venv:
        if kind not in self.answers:
            with self._builder(kind, build_venv(self.setup, self.toolbox)) as builder:
                asked = builder.get_requires_for_build(kind, self.config_settings())
            self.answers[kind] = sorted(asked)
        return build_venv(self.setup, self.toolbox, without_torch(self.answers[kind]))

    def show_progress(self, line: str) -> None:
        self.toolbox.reporter.output(line)
        self.tally.see(line)

    def run_tool(
        self,
        command: Sequence[str | Path],
        what: str,
        env: Mapping[str, str],
        folder: Path,
        on_line: Callable[[str], None],
        is_in_sight: bool = True,
    ) -> None:
        """One that may compile: it is watched, and it ends at the time limit.

        A container's processes are out of sight, so one that is at work would seem idle.
        """
        deadline = self.portion.deadline
        with self._watched(IdleWatch(what, self.toolbox.reporter) if is_in_sight else None):
            run(
                command,
                what=what,
                log=self.log,
                env=env,
                cwd=folder,
                on_line=on_line,
                deadline=deadline,
            )

    def how_far(self) -> str:
        is_idle = self.run.rehearsal and self.tally.expected is None
        return "" if is_idle else self.tally.text(self.journal, self.project)

    def read_log(self) -> str:
        return self.log.read_text(encoding="utf-8") if self.log.exists() else ""

    def explained(self, error: StepError) -> BackendError:
        log, said = f"{self.read_log()}\n{error}", str(error)
        if CPU_ONLY in log:
            said = f"{cpu_only_message(self.setup.package)}\nFull log: {self.log}"
        return BackendError(said, Failure(self.setup, log, self.journal, self.work))

    @contextmanager
    def _watched(self, idle: IdleWatch | None) -> Iterator[None]:
        def look() -> None:
            self.journal.read(self.work)
            self._warn_early()
            if text := self.how_far():
                self.progress(text)
            if idle:
                idle.look()

        try:
            with repeating(look):
                yield
        finally:
            self.journal.read(self.work)
            self._warn_early()

    def _warn_early(self) -> None:
        if plans_refused_link(self.setup.package, self.journal):
            message = f"{self.setup.package.title}: {DRIVER_WARNING}"
            self.toolbox.reporter.note_once(message, message)

    @contextmanager
    def _builder(self, kind: _Kind, venv: Venv) -> Iterator[ProjectBuilder]:
        package, source = self.setup.package, self.project

        def runner(cmd: Sequence[str], cwd: object = None, extra_environ: Any = None) -> None:
            what, env = f"Building the {kind} of {package.title}", self.env(venv)
            env.update(extra_environ or {})
            self.run_tool(cmd, what, env, source, self.show_progress)

        try:
            # The backend's warnings are relayed as ours, and would break up the progress lines.
            with ignoring(BuildBackendWarning, module=""), ignoring(module=r"build\."):
                yield ProjectBuilder(source, str(venv.python), runner)
        except BuildBackendException as error:
            if isinstance(error.exception, StepError | OutOfTime):
                raise error.exception from None
            raise StepError(f"{package.folder}: {error}\nFull log: {self.log}") from None
        except BuildException as error:
            raise InputError("not-a-project", f"{package.folder}: {error}") from None


def build_venv(setup: Setup, toolbox: Toolbox, more: Sequence[str] = ()) -> Venv:
    """The locked build requirements, and `more` that the backend asked for as it ran."""
    need = needs.build_requirements(setup.package)
    return locked_venv(toolbox, need, setup.python, torch_folder(setup, toolbox), more)


@contextmanager
def work_folder(toolbox: Toolbox, name: str) -> Iterator[Path]:
    """An empty folder at a fixed place, since sccache's keys hold the sources' paths."""
    with toolbox.cache.exclusive(f"work-{name}"):
        work = empty_folder(toolbox.cache.area("work") / name)
        for folder in ("home", "tmp", "out"):
            (work / folder).mkdir()
        yield work


def torch_folder(setup: Setup, toolbox: Toolbox) -> Path | None:
    """Its site-packages, if the build needs more than its headers."""
    if not setup.torch or setup.package.declared.torch_headers_only:
        return None
    return importable_torch(setup, toolbox)


def importable_torch(setup: Setup, toolbox: Toolbox) -> Path:
    return torch_layer(toolbox, torch_of(setup, toolbox), setup.python, Platform.host())


@dataclass(frozen=True)
class Compiled:
    wheel: Path  # as the backend made it
    counts: CacheCounts | None = None  # None: sccache was off
    library_folders: tuple[Path, ...] = ()  # where repair may take libraries from
    torch: Path | None = None  # the site-packages folder of the torch that it was built with


class Engine(Protocol):
    """It compiles one variant, and refuses one that it cannot as soon as it is made."""

    name: str  # compiled wheels are cached under it, so it holds whatever could change them

    def inputs(self) -> tuple[Pin, ...]:
        """What the variant is built with. This installs nothing."""

    def prepare(self) -> None:
        """Install what `compile` needs."""

    def compile(self, backend: Backend) -> Compiled: ...
