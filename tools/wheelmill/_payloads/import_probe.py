"""Runs as a script beside an installed wheel: import all of it, and describe the environment.

It must work on the oldest Python that wheels support, with the standard library alone.
"""

import ctypes
import importlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECONDS_PER_MODULE = 120
_CRASHES = {-signal.SIGSEGV: "SIGSEGV", -signal.SIGILL: "SIGILL"}
_CRASHES |= {0xC0000005: "an access violation", 0xC000001D: "an illegal instruction"}  # Windows'


def import_modules(names: list[str], site: Path, lacking: dict[str, str]) -> list[str]:
    """`lacking` gains each submodule that asks for a package which is not installed."""
    problems = []
    for name in names:
        try:
            origin = getattr(importlib.import_module(name), "__file__", None)
        except (Exception, SystemExit) as error:
            absent = error.name if isinstance(error, ModuleNotFoundError) else None
            if absent and "." not in absent and name.partition(".")[0] in sys.modules:
                lacking[name] = absent
            else:
                problems.append(f"import {name}: {last_line()}")
            traceback.print_exc()
            continue
        if origin and not Path(origin).resolve().is_relative_to(site.resolve()):
            problems.append(f"import {name}: it came from {origin}, not from the wheel")
    return problems


def last_line() -> str:
    return traceback.format_exc().strip().splitlines()[-1]


def attempt(request: Any, job: Any) -> None:
    """In a child. It notes each name that it has loaded, and why the last one failed."""
    load = ctypes.CDLL if job["is_library"] else importlib.import_module
    if job["with_help"]:  # the package's own code may load what it needs first
        others = [f"{request['site']}/{path}" for path in request["preloads"]]
        for opener, names in ((importlib.import_module, request["helpers"]), (ctypes.CDLL, others)):
            for other in names:
                with suppress(Exception, SystemExit):
                    opener(other)
    for name in job["names"]:
        try:
            load(name)
        except BaseException:
            Path(job["folder"], "cause").write_text(last_line()[:400], encoding="utf-8")
        else:
            with Path(job["folder"], "loaded").open("a", encoding="utf-8") as loaded:
                print(name, file=loaded)


def run_child(request: Any, job: Any) -> int:
    """Its exit status. Windows cannot fork, and macOS cannot safely once torch is loaded."""
    if sys.platform != "linux":
        command = [sys.executable, __file__, sys.argv[1], "-"]
        sent, seconds = json.dumps(job).encode(), _SECONDS_PER_MODULE
        try:
            return subprocess.run(command, input=sent, timeout=seconds, check=False).returncode
        except subprocess.TimeoutExpired:
            return 1
    if not (child := os.fork()):
        try:
            signal.alarm(_SECONDS_PER_MODULE)
            attempt(request, job)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_child(
    request: Any, names: list[str], is_library: bool = False, with_help: bool = False
) -> tuple[list[str], str]:
    """Those that loaded, and why another did not. It may end the process for want of a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        loaded, cause = Path(folder, "loaded"), Path(folder, "cause")
        loaded.touch()
        cause.touch()
        job = {"names": names, "is_library": is_library, "with_help": with_help, "folder": folder}
        status = run_child(request, job)
        why = "it ended the process" if status else cause.read_text(encoding="utf-8")
        if status in _CRASHES:
            why = f"it crashed with {_CRASHES[status]}"
        return loaded.read_text(encoding="utf-8").splitlines(), why


def why_not_with_help(request: Any, name: str, is_library: bool = False) -> str:
    cause = in_child(request, [name], is_library)[1]
    may_be_helped = name not in request["helpers"] and (request["helpers"] or request["preloads"])
    if cause and may_be_helped and not in_child(request, [name], is_library, with_help=True)[1]:
        return ""
    return cause.replace(f"{request['site']}/", "")


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    site, lacking = Path(request["site"]), dict[str, str]()
    problems = import_modules(request["first"], site, lacking)
    torch = importlib.import_module("torch") if request["torch"] else None
    if sys.argv[2:]:  # a child that was not forked
        attempt(request, json.load(sys.stdin))
        os._exit(0)
    for path in request["libraries"]:  # apart, since two builds of one op may not share a process
        if cause := in_child(request, [str(site / path)], is_library=True)[1]:
            problems.append(f"{path} does not load: {cause}")
    problems += import_modules(request["modules"], site, lacking)
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    optional = request["optional"]
    # One child for all is much quicker than one for each, and leaves few to be tried apart.
    is_together = optional and (request["helpers"] or sys.platform != "linux")
    imported = {*sys.modules, *(in_child(request, optional)[0] if is_together else ())}
    causes = {name: why_not_with_help(request, name) for name in optional if name not in imported}
    answer = {
        "not_imported": {name: cause for name, cause in causes.items() if cause},
        "lacking": lacking,
        "later": {p: why_not_with_help(request, f"{site}/{p}", True) for p in request["later"]},
        "python": platform.python_version(),
        "torch": str(torch.__version__) if torch else None,
        "torch_sees_gpu": torch.cuda.is_available() if torch and request["gpu"] else None,
    }
    Path(request["answer"]).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main()
