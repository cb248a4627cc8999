"""The command line: the only layer that prints and exits.

Each command is the module of its name, with `configure(parser)` and `run(args) -> exit code`.
Only the chosen one is imported, so that light commands start fast.
"""

import argparse
import errno
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from wheelmill._base.errors import EXIT_FAILED, EXIT_INTERRUPTED, WheelmillError

_COMMANDS = {
    "init": "write a first matrix, lock, noxfile and workflow for a project",
    "plan": "show every wheel that the matrix implies",
    "lock": "pin the toolchains that the matrix needs",
    "build": "build, repair and verify wheels",
    "inspect": "show what a wheel holds and which GPUs it runs on",
    "verify": "check a wheel's claims against its bytes",
    "diff": "show what users lose or gain between two wheels",
    "test": "install built wheels into clean environments and test them",
    "index": "write one static package index per variant",
    "publish": "check a release, and upload it when told to",
    "doctor": "say whether a wheel will run on a machine, and if not, why",
    "cache": "show or prune the caches",
}


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"wheelmill {version('wheelmill')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="wheelmill", description="A factory for CUDA wheels.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"wheelmill._cli.commands.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return _run(parser.parse_args(words))


def _run(args: argparse.Namespace) -> int:
    # A cancelled CI job must clean up as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        exit_code: int = args.run(args)
        sys.stdout.flush()
        return exit_code
    except WheelmillError as error:
        return _fail(args, str(error), error.exit_code)
    except BrokenPipeError:
        # The reader left, as `head` does. Spare the interpreter a second failure at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = " Free some space (`wheelmill cache prune`) and run again." if is_full else ""
        return _fail(args, f"{error}.{advice}", EXIT_FAILED)
    except KeyboardInterrupt:
        return _fail(args, "Interrupted. Run the command again to continue.", EXIT_INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _fail(args: argparse.Namespace, message: str, exit_code: int) -> int:
    from wheelmill._cli.output import print_json

    print(f"error: {message}", file=sys.stderr)
    if getattr(args, "json", False):
        print_json({"ok": False, "error": message})
    return exit_code
