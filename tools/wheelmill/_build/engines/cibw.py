"""Have cibuildwheel compile one wheel. Repair, audit and tests are left to wheelmill's stages."""

import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import tomlkit

from wheelmill._base.calls import Reporter
from wheelmill._base.environment import inherited_env
from wheelmill._build.compile.backend import Backend

# The rest of cibuildwheel's variables would change what the plan decides.
_HONOURED = r"CIBW_(CONTAINER_ENGINE|MANYLINUX_\w+_IMAGE|CACHE_PATH)"
_FIXED_OPTIONS = {
    "repair-wheel-command": "",
    "audit-command": "",
    # The build requirements come from the lock, and torch from the matrix.
    "build-frontend": {"name": "build", "args": ["--no-isolation", "--skip-dependency-check"]},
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
    """`system` is like manylinux_x86_64 or win_amd64."""
    work, identifier = backend.work, f"cp{backend.setup.python.replace('.', '')}-{system}"
    command: list[str | Path] = [sys.executable, "-P", "-m", "cibuildwheel", "--only", identifier]
    if settings := backend.config_settings():
        options = {**options, "config-settings": settings}
    project = backend.project.relative_to(work)
    command += ["--config-file", write_config(work, options), "--output-dir", "out", project]
    backend.run_tool(command, "cibuildwheel", env, work, on_line, is_in_sight="linux" not in system)
    (wheel,) = (work / "out").glob("*.whl")
    return wheel
