"""Have cibuildwheel make one wheel, in a container or on a Mac."""

import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import tomlkit

from wheelmill._base.calls import Reporter
from wheelmill._base.environment import inherited_env
from wheelmill._build.compile.backend import Backend
from wheelmill._project.macos import build_identifier

PROGRAM = (sys.executable, "-P", "-m", "cibuildwheel")
# The rest of cibuildwheel's variables would change what the plan decides.
_HONOURED = r"CIBW_(CONTAINER_ENGINE|MANYLINUX_\w+_IMAGE|CACHE_PATH)"
# The build requirements come from the lock, and torch from the matrix.
FRONTEND_ARGS = ("--no-isolation", "--skip-dependency-check")
# In a container, repair and audit are left to wheelmill's stages.
_FIXED_OPTIONS = {
    "repair-wheel-command": "",
    "audit-command": "",
    "build-frontend": {"name": "build", "args": FRONTEND_ARGS},
}


def engine_name() -> str:
    """cibuildwheel's version stands for the images that it pins."""
    images = sorted(inherited_env(only=r"CIBW_MANYLINUX_\w+_IMAGE").items())
    return f"cibuildwheel {version('cibuildwheel')} {images}"


def note_ignored_variables(reporter: Reporter) -> None:
    if ignored := sorted(inherited_env(only="CIBW_.*", without=_HONOURED)):
        reporter.note(f"Ignoring {', '.join(ignored)}: the matrix and the package decide that.")


def cibw_env(listed: str) -> dict[str, str]:
    env = inherited_env(only=listed)
    return env | {name: text for name, text in inherited_env(only=_HONOURED).items() if text}


def write_config(work: Path, options: Mapping[str, object]) -> Path:
    """It takes the place of the project's own [tool.cibuildwheel]."""
    path = work / "cibuildwheel.toml"
    document = {"tool": {"cibuildwheel": {**_FIXED_OPTIONS, **options}}}
    path.write_text(tomlkit.dumps(document), encoding="utf-8")
    return path


def build_wheel(
    backend: Backend,
    system: str,
    options: Mapping[str, object],
    env: Mapping[str, str],
    on_line: Callable[[str], None],
) -> Path:
    """With `options` in place of the project's own. The whole work folder goes with it."""
    if settings := backend.config_settings():
        options = {**options, "config-settings": settings}
    config = write_config(backend.work, options)
    return run(backend, system, backend.work, env, on_line, "--config-file", config)


def run(
    backend: Backend,
    system: str,
    folder: Path,
    env: Mapping[str, str],
    on_line: Callable[[str], None],
    *arguments: str | Path,
) -> Path:
    """`system` is like manylinux_x86_64 or macosx_arm64. `folder` is cibuildwheel's {project}."""
    output, package = backend.work / "out", backend.project.relative_to(folder)
    only = build_identifier(backend.setup.python, system)
    command = [*PROGRAM, "--only", only, *arguments, "--output-dir", output, package]
    is_in_sight = "linux" not in system
    backend.run_tool(command, "cibuildwheel", env, folder, on_line, is_in_sight=is_in_sight)
    (wheel,) = output.glob("*.whl")
    return wheel
