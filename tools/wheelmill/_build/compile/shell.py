"""Open a shell where a wheel would be compiled, with all that its build would see."""

import os
import sys

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.process import run_attached
from wheelmill._build.compile.backend import Backend, build_venv, work_folder
from wheelmill._build.compile.journal import Journal
from wheelmill._build.engines.choose import choose_engine
from wheelmill._build.engines.linux import HostRunner, LinuxEngine, compile_cache
from wheelmill._build.sources.sdist import lay_out, project_files
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._toolchain.envs import Venv
from wheelmill._toolchain.toolbox import Toolbox

_BUILD_COMMAND = "build-wheel"


def open_shell(variant: Variant, toolbox: Toolbox) -> int:
    """It starts from the project's own files, so it opens even where no sdist can be made."""
    engine = choose_engine(HostRunner.name, variant, toolbox)
    if not isinstance(engine, LinuxEngine) or not isinstance(variant, CompiledVariant):
        message = "The shell is for compiled wheels on Linux. Choose such a variant."
        raise InputError("conflict", message)
    engine.prepare()
    log, journal = toolbox.cache.new_log("shell"), Journal(variant.name, toolbox.reporter)
    with work_folder(toolbox, variant.name) as work:
        backend = Backend(toolbox, variant, work, log, lambda _: None, journal)
        lay_out(project_files(variant), backend)
        with compile_cache(variant, backend, engine.configure(backend)):
            venv = _venv(backend)
            _write_build_command(backend, venv)
            env = inherited_env(only="TERM|COLORTERM") | backend.env(venv)
            toolbox.reporter.note(
                f"This shell has the environment of {variant.wheel}, in a copy of the project "
                f"that the next build discards. `{_BUILD_COMMAND}` compiles it, and `exit` leaves."
            )
            return run_attached([os.environ.get("SHELL", "/bin/sh")], env=env, cwd=backend.project)


def _venv(backend: Backend) -> Venv:
    try:
        return backend.venv_for("wheel")
    except StepError:
        backend.toolbox.reporter.note(
            "The backend failed when asked what more it needs, so only the declared build "
            "requirements are installed."
        )
        return build_venv(backend.setup, backend.toolbox)


def _write_build_command(backend: Backend, venv: Venv) -> None:
    """It calls the project's backend as a build does."""
    arguments = ("wheel", str(backend.work / "out"), backend.config_settings())
    script = (
        f"#!{sys.executable} -I\nfrom build import ProjectBuilder\n"
        f"builder = ProjectBuilder({str(backend.project)!r}, {str(venv.python)!r})\n"
        f"print(builder.build{arguments!r})\n"
    )
    path = backend.work / "cuda/bin" / _BUILD_COMMAND
    path.write_text(script, encoding="utf-8")
    path.chmod(0o755)
