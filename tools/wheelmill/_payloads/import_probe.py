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


def why_not_imported(name: str) -> str:
    """In a child, since the module may need a GPU, and may end the process for want of one."""
    with tempfile.TemporaryFile("w+") as cause:
        if not (child := os.fork()):
            signal.alarm(_SECONDS_PER_MODULE)
            try:
                importlib.import_module(name)
            except BaseException:
                cause.write(traceback.format_exc().strip().splitlines()[-1][:400])
                cause.flush()
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        cause.seek(0)
        return "it ended the process" if status else cause.read()


def load_libraries(paths: list[str], site: Path) -> list[str]:
    """Each in a child of its own, since two builds of one op may not share a process."""
    problems = []
    for path in paths if hasattr(os, "fork") else ():
        if not (child := os.fork()):
            try:
                ctypes.CDLL(str(site / path))
            except OSError as error:
                print(f"error: {error}", flush=True)
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            problems.append(f"{path} does not load")
    return problems


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    site = Path(request["site"])
    torch = importlib.import_module("torch") if request["torch"] else None
    problems = load_libraries(request["libraries"], site) + import_modules(request["modules"], site)
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    optional = request["optional"] if hasattr(os, "fork") else ()
    causes = {name: why_not_imported(name) for name in optional if name not in sys.modules}
    answer = {
        "not_imported": {name: cause for name, cause in causes.items() if cause},
        "python": platform.python_version(),
        "torch": str(torch.__version__) if torch else None,
        "torch_sees_gpu": torch.cuda.is_available() if torch and request["gpu"] else None,
    }
    Path(request["answer"]).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main()
