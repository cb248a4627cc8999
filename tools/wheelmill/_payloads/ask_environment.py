"""Runs in the Python of the environment that doctor examines, from 3.9 on.

Its argument is a JSON file with a request, and it writes the answer over that file.
"""

from __future__ import annotations

import sys

# The folder of this script would hide the environment's modules of the same names.
if sys.path[0] == __file__[: -len("/ask_environment.py")]:
    del sys.path[0]

import faulthandler
import importlib.machinery
import importlib.util
import json
import os
import platform
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def describe(request: dict[str, Any]) -> dict[str, Any]:
    return {
        "prefix": sys.prefix,
        "path": sys.path,
        "site": sysconfig.get_path("platlib"),
        "python": platform.python_version().rstrip("+"),
        "is_free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    }


def locate(request: dict[str, Any]) -> dict[str, Any]:
    """The folder or file of each top-level module. None of them is run."""
    places = {}
    for name in request["modules"]:
        with suppress(Exception):
            if spec := importlib.util.find_spec(name):
                places[name] = [*(spec.submodule_search_locations or ()), spec.origin][0]
    return places


def load(request: dict[str, Any]) -> dict[str, Any]:
    """Import modules, and then open libraries."""
    import ctypes

    faulthandler.enable()
    faulthandler.dump_traceback_later(request["seconds"], exit=True)
    # Packages catch the error of a library that does not load, and fail later with another.
    loads: dict[str, str] = {}
    _watch(ctypes.CDLL, "__init__", lambda _, name=None, *rest, **named: name, loads)
    _watch(importlib.machinery.ExtensionFileLoader, "create_module", lambda _, s: s.origin, loads)
    origins, error = {}, ""
    try:
        for name in request["modules"]:
            origins[name] = getattr(importlib.import_module(name), "__file__", None)
        for path in request["libraries"]:
            ctypes.CDLL(path)
    except BaseException:
        error = traceback.format_exc()
    mapped = set()
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        mapped = {line[line.index("/") :] for line in lines if ".so" in line and "/" in line}
    return {
        "error": error,
        "origins": origins,
        "loaded": sorted(mapped | {path for path in loads if not loads[path]}),
        "refused": {path: why for path, why in loads.items() if why},
    }


def _watch(owner: type, method: str, path_of: Callable[..., Any], loads: dict[str, str]) -> None:
    original = getattr(owner, method)

    def watched(*args: Any, **named: Any) -> Any:
        path = str(path_of(*args, **named))
        try:
            result = original(*args, **named)
        except Exception as error:
            loads[path] = f"{type(error).__name__}: {error}"
            raise
        loads[path] = ""
        return result

    setattr(owner, method, watched)


if __name__ == "__main__":
    file = Path(sys.argv.pop()).resolve()
    asked = json.loads(file.read_bytes())
    answer = {"describe": describe, "locate": locate, "load": load}[asked["ask"]](asked)
    file.write_text(json.dumps({"answer": answer}), encoding="utf-8")
    sys.stdout.flush()
    os._exit(0)  # a package's threads and exit handlers may never end
