"""Runs as a script beside an installed wheel: import all of it, and describe the environment.

It must work on the oldest Python that wheels support, with the standard library alone.
"""

import ctypes
import importlib
import json
import os
import platform
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECONDS_PER_MODULE = 120


def import_modules(names: list[str], site: Path) -> list[str]:
    problems = []
    for name in names:
        try:
            origin = getattr(importlib.import_module(name), "__file__", None)
        except (Exception, SystemExit):
            problems.append(f"import {name}: {traceback.format_exc().strip().splitlines()[-1]}")
            traceback.print_exc()
            continue
        if origin and not Path(origin).resolve().is_relative_to(site.resolve()):
            problems.append(f"import {name}: it came from {origin}, not from the wheel")
    return problems


def why_not(load: Callable[[str], object], name: str) -> str:
    """In a child, since it may need a GPU, and may end the process for want of one."""
    with tempfile.TemporaryFile("w+") as cause:
        if not (child := os.fork()):
            signal.alarm(_SECONDS_PER_MODULE)
            try:
                load(name)
            except BaseException:
                cause.write(traceback.format_exc().strip().splitlines()[-1][:400])
                cause.flush()
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        cause.seek(0)
        if os.waitstatus_to_exitcode(status) in (-signal.SIGSEGV, -signal.SIGILL):
            return f"it crashed with {signal.Signals(os.WTERMSIG(status)).name}"
        return "it ended the process" if status else cause.read()


def imported_together(names: list[str]) -> list[str]:
    """One child for all is much quicker than one for each, and leaves few to be tried apart."""
    with tempfile.TemporaryFile("w+") as imported:

        def import_each(_: str) -> None:
            for name in names:
                with suppress(Exception, SystemExit):
                    importlib.import_module(name)
                    print(name, file=imported, flush=True)

        why_not(import_each, "")
        imported.seek(0)
        return imported.read().split()


def why_not_with_help(load: Callable[[str], object], name: str, request: Any) -> str:
    """The package's own code may load what it needs first."""

    def after_the_others(name: str) -> None:
        others = [f"{request['site']}/{path}" for path in request["preloads"]]
        for opener, names in ((importlib.import_module, request["helpers"]), (ctypes.CDLL, others)):
            for other in names:
                with suppress(Exception, SystemExit):
                    opener(other)
        load(name)

    cause = why_not(load, name)
    may_be_helped = name not in request["helpers"] and (request["helpers"] or request["preloads"])
    if cause and may_be_helped and not why_not(after_the_others, name):
        return ""
    return cause.replace(f"{request['site']}/", "")


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    site = Path(request["site"])
    problems = import_modules(request["first"], site)
    torch = importlib.import_module("torch") if request["torch"] else None
    for path in request["libraries"]:  # apart, since two builds of one op may not share a process
        if cause := why_not(ctypes.CDLL, str(site / path)):
            problems.append(f"{path} does not load: {cause}")
    problems += import_modules(request["modules"], site)
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    optional = request["optional"] if hasattr(os, "fork") else []
    imported = {
        *sys.modules,
        *(imported_together(optional) if optional and request["helpers"] else ()),
    }
    waiting = [name for name in optional if name not in imported]
    causes = {name: why_not_with_help(importlib.import_module, name, request) for name in waiting}
    answer = {
        "not_imported": {name: cause for name, cause in causes.items() if cause},
        "later": {
            p: why_not_with_help(ctypes.CDLL, f"{site}/{p}", request) for p in request["later"]
        },
        "python": platform.python_version(),
        "torch": str(torch.__version__) if torch else None,
        "torch_sees_gpu": torch.cuda.is_available() if torch and request["gpu"] else None,
    }
    Path(request["answer"]).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main()
