"""Parse the command line, run the command, and turn its end into an exit code.

Only the chosen command is imported, so that light ones start fast.
"""

import argparse
import atexit
import errno
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from wheelmill._base.errors import InputError, StepError, WheelmillError
from wheelmill._cli.output import print_json

_EXIT_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_COMMANDS = {
    "init": "write a first matrix, lock, noxfile and workflows for a project",
    "plan": "show every wheel that the matrix implies",
    "lock": "pin the toolchains that the matrix needs",
    "build": "build, repair and verify wheels",
    "slice": "cut a wheel for fewer GPUs out of anyone's wheel",
    "triton": "write the file by which a package launches precompiled Triton kernels",
    "shell": "open a shell with the environment that a build has",
    "inspect": "show what a wheel holds and which GPUs it runs on",
    "verify": "check a wheel's claims against its bytes",
    "diff": "show what users lose or gain between two wheels",
    "test": "install built wheels into clean environments and test them",
    "index": "write one static package index per variant",
    "publish": "check a release, and upload it when told to",
    "confirm": "check that a deployed index is the one being served",
    "doctor": "say whether a wheel will run on a machine, and if not, why",
    "cache": "show or prune the caches",
}


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"wheelmill {version('wheelmill')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    # Imports and parsed sources make many objects and few cycles, so collect seldom, and
    # not at all on the way out.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if sys.stdout is None:
        print("error: Standard output is closed. To discard it, use >/dev/null.", file=sys.stderr)
        return InputError.exit_code
    try:
        try:
            return _run(_parse(list(sys.argv[1:] if argv is None else argv)))
        finally:
            sys.stdout.flush()
    except OSError as error:
        # Spare the interpreter a second failure at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # the reader left, as `head` does
            print(f"error: Cannot write to standard output: {error.strerror}.", file=sys.stderr)
        return StepError.exit_code


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="wheelmill", description="A factory for CUDA wheels.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"wheelmill._cli.commands.{name}")
            module.configure(command)
            command.add_argument("--json", action="store_true", help="print one JSON object")
            command.set_defaults(run=module.run)
    return parser.parse_args(words)


def _run(args: argparse.Namespace) -> int:
    # A cancelled CI job must clean up as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if args.run(args) else StepError.exit_code
    except WheelmillError as error:
        message, exit_code = str(error), error.exit_code
    except BrokenPipeError:
        raise
    except OSError as error:
        sys.stdout.flush()  # fails again if the fault lies there
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = " Free some space for the output or the cache (`wheelmill cache prune`)."
        message, exit_code = f"{error}.{advice if is_full else ''}", StepError.exit_code
    except KeyboardInterrupt:
        message, exit_code = "Interrupted. Run the command again to continue.", _EXIT_INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    print(f"error: {message}", file=sys.stderr)
    if args.json:
        print_json({"ok": False, "error": message})
    return exit_code
