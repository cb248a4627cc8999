"""nox sessions generated from a matrix. A noxfile needs only this:

    from wheelmill.sessions import add_sessions

    add_sessions("matrix.yaml")

Each session passes what follows `--` on to the wheelmill command that it runs. A build that
reaches its `--time-limit` ends nox with the same exit status, 3.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import nox
from nox.command import CommandFailed

from wheelmill._base.errors import InputError
from wheelmill._base.units import split_words
from wheelmill._project.document import read_document
from wheelmill._targets.cuda import CPU, Cuda, cuda_label, cuda_text, parse_cuda_or_cpu

__all__ = ["add_sessions"]
_WITHOUT_MATRIX = ("index", "confirm")
_OUT_OF_TIME = 3


def add_sessions(matrix: str | Path = "matrix.yaml", *, install: Sequence[str] = ()) -> None:
    """Add `plan`, a `build-cuXYZ` per CUDA version, `build-pypi`, `test-wheels` and `release`, and
    the release workflow's `publish-wheels`, `index-wheels` and `confirm-index`.

    They run the wheelmill that is installed beside nox. With `install`, the arguments of a
    `pip install` that gives another, each session installs that one into its own environment.
    """

    def wheelmill(session: nox.Session, command: str, *arguments: str) -> None:
        python = sys.executable
        # --current-torch is for machines with no network, where nothing can be installed.
        if install and "--current-torch" not in session.posargs:
            session.install(*install)
            python = "python"
        flags = () if command in _WITHOUT_MATRIX else ("--matrix", str(matrix))
        words = (command, *flags, *arguments)
        try:
            session.run(python, "-m", "wheelmill", *words, external=True, stderr=None)
        except CommandFailed as error:
            # nox would make it 1, and a workflow could not tell that going on is all it takes.
            if error.reason == f"Returned code {_OUT_OF_TIME}":
                sys.exit(_OUT_OF_TIME)
            raise

    def register(name: str, summary: str, body: Callable[[nox.Session], None]) -> None:
        body.__doc__ = summary
        python = None if install else False
        nox.session(name=name, python=python, reuse_venv=True, default=False)(body)

    def runs(command: str, *arguments: str) -> Callable[[nox.Session], None]:
        return lambda session: wheelmill(session, command, *arguments, *session.posargs)

    def release(session: nox.Session) -> None:
        parser = argparse.ArgumentParser("nox -s release --", add_help=False, allow_abbrev=False)
        parser.add_argument("--ref", default="")
        parser.add_argument("--missing", action="store_true")
        given, for_publish = parser.parse_known_args(session.posargs)
        for_build = [flag for flag in ("--nightly", "--missing") if flag in session.posargs]
        wheelmill(session, "build", "--all", "--for-release", f"--ref={given.ref}", *for_build)
        wheelmill(session, "test", "--for-release", f"--ref={given.ref}")
        wheelmill(session, "publish", f"--ref={given.ref}", *for_publish)

    register("plan", "Show every wheel that the matrix implies.", runs("plan"))
    for cuda in _cuda_versions(Path(matrix)):
        summary = f"Build and verify the CUDA {cuda} wheels. For one: -- --variant GROUP"
        summary = summary if cuda else "Build and verify the wheels that need no CUDA."
        register(f"build-{cuda_label(cuda)}", summary, runs("build", "--cuda", cuda_text(cuda)))
    summary = "Build the sdist, the pure wheel and the default variant."
    register("build-pypi", summary, runs("build", "--pypi"))
    register("test-wheels", "Install each wheel in dist/ and test it.", runs("test"))
    register("release", "Build, test and publish. A dry run without -- --upload", release)
    summary = "Publish dist/ as it is. A dry run without -- --upload"
    register("publish-wheels", summary, runs("publish"))
    register("index-wheels", "Add to a static index, or yank from it.", runs("index"))
    register("confirm-index", "Check that the deployed index is being served.", runs("confirm"))


def _cuda_versions(matrix: Path) -> list[Cuda | None]:
    """Only the names are read here. wheelmill itself judges the matrix when a session runs."""
    try:
        document = read_document(matrix)
        versions = split_words(document.data.get("cuda"))
        if not versions or not isinstance(versions, list):
            message = "List the CUDA versions, like `cuda: [12.8, 13.0]`."
            raise document.error("missing-key", ("cuda",), message)
        if "macos" in str(document.data.get("platforms")).lower():
            versions = [*versions, CPU]  # its wheels have no CUDA, whatever is listed
        try:
            return list(dict.fromkeys(parse_cuda_or_cpu(str(version)) for version in versions))
        except InputError as error:
            raise document.error(error.code, ("cuda",), str(error)) from None
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
