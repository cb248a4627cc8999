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
from pathlib import Path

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
        return "it ended the process" if status else cause.read()


def load_libraries(paths: list[str], site: Path) -> dict[str, str]:
    """Each in a child of its own, since two builds of one op may not share a process."""
    causes = {path: why_not(ctypes.CDLL, str(site / path)) for path in paths}
    return {path: cause.replace(f"{site}/", "") for path, cause in causes.items()}


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    site = Path(request["site"])
    problems = import_modules(request["first"], site)
    torch = importlib.import_module("torch") if request["torch"] else None
    for path, cause in load_libraries(request["libraries"], site).items():
        problems += [f"{path} does not load: {cause}"] if cause else []
    problems += import_modules(request["modules"], site)
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    optional = request["optional"] if hasattr(os, "fork") else ()
    waiting = [name for name in optional if name not in sys.modules]
    causes = {name: why_not(importlib.import_module, name) for name in waiting}
    answer = {
        "not_imported": {name: cause for name, cause in causes.items() if cause},
        "later": load_libraries(request["later"], site),
        "python": platform.python_version(),
        "torch": str(torch.__version__) if torch else None,
        "torch_sees_gpu": torch.cuda.is_available() if torch and request["gpu"] else None,
    }
    Path(request["answer"]).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main()
