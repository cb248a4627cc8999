# /// script
# dependencies = ["nox>=2025.10", "ruamel.yaml>=0.18", "uv>=0.9.8"]
# ///
"""`nox -l` lists the sessions. Those that build, test and release come from matrix.yaml."""

import shutil
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))

from wheelmill.sessions import add_sessions

nox.needs_version = ">=2025.10"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

WHEELMILL = ("--editable", ".")
QUICK = ("-m", "not (toolchain or integration)", "-o", "testpaths=tools/tests")
GIT_FOR_WINDOWS = ("core.autocrlf=true", "core.symlinks=false", "core.filemode=false")
_NO_TEST_CHOSEN = 5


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
    session.run("pytest", *QUICK, *session.posargs)


@nox.session(default=False)
def windows(session: nox.Session) -> None:
    """Run the quick tests, the commands and the Windows builds under wine. It is slow."""
    session.install(*WHEELMILL, "--group=quick", "pip>=23")
    session.chdir(_clone_for_windows(session))
    # What is asked for may be among the tests of only one of the two runs.
    fine = [0, _NO_TEST_CHOSEN] if session.posargs else [0]
    under_wine = ("python", "tools/dev/wine.py", "python", "-m", "pytest")
    session.run(*under_wine, *QUICK, *session.posargs, success_codes=fine)
    from_linux = ("pytest", "-m", "wine", "-o", "testpaths=tools/tests")
    session.run(*from_linux, *session.posargs, success_codes=fine)


def _clone_for_windows(session: nox.Session) -> Path:
    """As Git for Windows makes it, with what is not yet committed here as one more commit."""
    here, clone = Path.cwd(), session.cache_dir.resolve() / "windows-clone"
    shutil.rmtree(clone, ignore_errors=True)

    def git(*words: str | Path) -> None:
        session.run("git", *words, external=True, silent=True, log=False)

    git("clone", "--no-checkout", *(f"--config={each}" for each in GIT_FOR_WINDOWS), here, clone)
    git("-C", clone, "read-tree", "HEAD")
    git("-C", clone, "-c", "core.autocrlf=false", f"--work-tree={here}", "add", "--all")
    author = ("-c", "user.name=nox", "-c", "user.email=", "-c", "commit.gpgsign=false")
    git("-C", clone, *author, "commit", "--allow-empty", "--no-verify", "--message=Edits")
    git("-C", clone, "reset", "--hard")
    return clone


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
