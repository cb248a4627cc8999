"""The list of commands. Run the chosen one, and turn its end into an exit code."""

import argparse
import atexit
import errno
import gc
import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NamedTuple

from wheelmill import InputError, StepError, WheelmillError
from wheelmill._cli import building, doctor, reading, releasing, setting_up, verifying

_INTERRUPTED = "Interrupted. Run the command again to continue."
_OUT_OF_TIME = 3
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Command(NamedTuple):
    summary: str
    example: str  # what follows its name


COMMANDS = {
    "init": Command(
        "write a first matrix, lock, noxfile and workflows for a project",
        '--cuda 12.8 --gpus "8.0;9.0"',
    ),
    "plan": Command("show every wheel that the matrix implies", "--matrix matrix.yaml"),
    "lock": Command("pin the toolchains that the matrix needs", "--upgrade"),
    "build": Command(
        "build, repair and verify wheels",
        "causal-conv1d==1.7.0 --cuda 12.8 --gpus 9.0 --torch 2.10.0",
    ),
    "slice": Command(
        "cut a wheel for fewer GPUs out of anyone's wheel", "some.whl --gpus 9.0 --output sliced"
    ),
    "triton": Command(
        "write the file by which a package launches precompiled Triton kernels", "src/my_package"
    ),
    "shell": Command(
        "open a shell with the environment that a build has", ". --cuda 12.8 --gpus 9.0"
    ),
    "inspect": Command("show what a wheel holds and which GPUs it runs on", "some.whl"),
    "verify": Command("check a wheel's claims against its bytes", 'dist/ --gpus "8.0;9.0"'),
    "diff": Command("show what users lose or gain between two wheels", "old.whl new.whl"),
    "test": Command(
        "install built wheels into clean environments and test them", "--variant sm90 --require-gpu"
    ),
    "index": Command(
        "write a static site from which pip and uv install the wheels",
        "dist --output site --url https://example.org/whl/",
    ),
    "publish": Command("check a release, and upload it when told to", "--upload"),
    "confirm": Command("check that a deployed index is the one being served", "site --wait 60"),
    "doctor": Command(
        "find which GPU package is broken and why, or whether a wheel will run",
        "some.whl --gpus A100 --driver 550",
    ),
    "cache": Command("show or prune the caches", "prune --older-than 30"),
    "schema": Command(
        "write the JSON Schema by which an editor completes matrix.yaml", "matrix.schema.json"
    ),
}


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"wheelmill {version('wheelmill')}")
        parser.exit()


def top_parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wheelmill",
        description="A factory for CUDA wheels. Each command has a --help of its own.",
        epilog='example:\n  wheelmill build path/to/project --cuda 12.8 --gpus "8.0;9.0"',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, example) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  wheelmill {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name == chosen:
            add_flags(command, name)
    return parser


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Each command has a function of its name, which adds its flags and says what runs it."""
    modules = (building, doctor, reading, releasing, setting_up, verifying)
    next(vars(module)[command] for module in modules if command in vars(module))(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


class _InterruptedError(WheelmillError):
    exit_code, code = 130, "interrupted"


def main(argv: Sequence[str] | None = None) -> int:
    # Imports and parsed sources make many objects and few cycles, so collect seldom, and
    # not at all on the way out.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if sys.stdout is None:
        print("error: Standard output is closed. To discard it, use >/dev/null.", file=sys.stderr)
        return InputError.exit_code
    _print_any_text()
    try:
        try:
            words = list(sys.argv[1:] if argv is None else argv)
            return _run(top_parser(words[0] if words else None).parse_args(words))
        finally:
            sys.stdout.flush()
    except OSError as error:
        # Spare the interpreter a second failure at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # The reader may have left, as `head` does. Windows has the second number for that.
        if error.errno not in (errno.EPIPE, errno.EINVAL):
            print(f"error: Cannot write to standard output: {error.strerror}.", file=sys.stderr)
        return StepError.exit_code


def _print_any_text() -> None:
    """On Windows a pipe gets the system's code page, which lacks most of the world's letters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            errors = "backslashreplace" if stream.errors == "strict" else stream.errors
            is_code_page = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
            encoding = "utf-8" if is_code_page else None
            stream.reconfigure(encoding=encoding, errors=errors, newline="\n")


def _run(args: argparse.Namespace) -> int:
    # A cancelled CI job must clean up as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(io.StringIO() if args.json else sys.stdout):
            result = args.run(args)
        fields = result.to_json()
        exit_code = 0 if fields.get("ok", True) else StepError.exit_code
        exit_code = _OUT_OF_TIME if fields.get("out_of_time") else exit_code
    except (WheelmillError, KeyboardInterrupt) as caught:
        error = caught if isinstance(caught, WheelmillError) else _InterruptedError(_INTERRUPTED)
        code = f" [{error.code}]" if isinstance(error, InputError) else ""
        print(f"error: {error}{code}", file=sys.stderr)
        fields, exit_code = error.to_json(), error.exit_code
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if args.json:
        print(json.dumps(fields, indent=2))
    return exit_code
