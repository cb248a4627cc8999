# /// script
# dependencies = ["nox>=2025.10", "ruamel.yaml>=0.18", "uv>=0.9.8"]
# ///
"""`nox -l` lists the sessions. Those that build, test and release come from matrix.yaml."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))

from wheelmill.sessions import add_sessions

nox.needs_version = ">=2025.10"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

WHEELMILL = ("--editable", ".")


def _install(session: nox.Session, *groups: str) -> None:
    """wheelmill, the packages without their CUDA kernels, and the dependency groups."""
    folders = ("packages/tile-attn[triton]", "packages/tile-attn-as-flash")
    packages = (*WHEELMILL, *(f"--editable={folder}" for folder in folders))
    session.install(*packages, *(f"--group={g}" for g in groups), env={"TILE_ATTN_CUDA": "0"})


def _cuda_sources() -> list[Path]:
    return sorted(path for path in Path("packages").glob("*/csrc/**/*") if path.is_file())


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, layers, types and workflows."""
    _install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("clang-format", "--dry-run", "--Werror", *_cuda_sources())
    session.run("lint-imports", "--no-cache")
    session.run("mypy")
    session.run("python", "tools/dev/run_actionlint.py")
    session.run("zizmor", "--offline", "--strict-collection", "--quiet", ".github")


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Run those of wheelmill's tests that need no toolchain, torch or network."""
    session.install(*WHEELMILL, "--group=quick")
    session.run("pytest", "-m", "not (toolchain or integration)", "tools/tests", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Test wheelmill, and the packages on the CPU."""
    _install(session, "test")
    session.run("pytest", *session.posargs)


@nox.session(default=False)
def integration(session: nox.Session) -> None:
    """Run the slow tests: other toolkits, containers, qemu, Redis, index servers and a browser."""
    _install(session, "test", "integration")
    session.run("pytest", "-m", "integration", *session.posargs)


@nox.session(default=False)
def published(session: nox.Session) -> None:
    """Build other people's CUDA projects, test them, and ask the oracle. It takes hours."""
    session.install(*WHEELMILL)
    session.run("python", "tools/dev/surveys/published_projects.py", *session.posargs)


@nox.session(default=False)
def survey(session: nox.Session) -> None:
    """Run verify and doctor on popular published wheels, and hold them to a real import."""
    session.install(*WHEELMILL)
    session.run("python", "tools/dev/surveys/survey_wheels.py", *session.posargs)


add_sessions("matrix.yaml", install=WHEELMILL)
