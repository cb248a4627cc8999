"""Really import packages, each in a new process of the environment's own Python."""

import os
import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

from wheelmill._base.process import Process
from wheelmill._doctor.environment import Environment, ask

SECONDS_TO_IMPORT = 120
_MOST_AT_ONCE = 6  # each holds a torch
Variables = Mapping[str, str]


@dataclass(frozen=True)
class Attempt:
    error: str = ""  # with its traceback
    is_late: bool = False
    refused: Mapping[str, str] = field(default_factory=dict)  # the error of each failed library
    loaded: Sequence[str] = ()
    origins: Mapping[str, str | None] = field(default_factory=dict)  # the file of each module
    output: str = ""


class Importer:
    def __init__(self, environment: Environment, pool: ThreadPoolExecutor, cache: Path) -> None:
        self._python, self._pool, self.running = environment.python, pool, set[Process]()
        folders = [str(environment.python.parent), *os.get_exec_path()]
        self.variables = {**os.environ, "PATH": os.pathsep.join(folders)}
        torch = environment.packages.get("torch")
        self._lacks_bytecode = bool(torch and not (torch.root / "torch/__pycache__").is_dir())
        self._first: Future[Attempt] | None = None
        # Or else every process would compile torch's Python anew.
        if self._lacks_bytecode and self.variables.pop("PYTHONDONTWRITEBYTECODE", ""):
            self.variables["PYTHONPYCACHEPREFIX"] = str(cache)

    def start(self, modules: Sequence[str], libraries: Sequence[Path]) -> Future[Attempt]:
        """The first import leaves bytecode, so the others are quicker if they wait for it."""
        before = self._first if self._lacks_bytecode else None

        def run() -> Attempt:
            if before:
                before.result()
            return self.attempt(modules, libraries)

        started = self._pool.submit(copy_context().run, run)
        self._first = self._first or started
        return started

    def attempt(
        self,
        modules: Sequence[str],
        libraries: Sequence[Path] = (),
        variables: Variables | None = None,
    ) -> Attempt:
        paths = list(map(str, libraries))
        request = {
            "ask": "load",
            "modules": modules,
            "libraries": paths,
            "seconds": SECONDS_TO_IMPORT,
        }
        started: list[Process] = []

        def on_start(process: Process) -> None:
            started.append(process)
            self.running.add(process)

        answer, status, output = ask(self._python, request, variables or self.variables, on_start)
        self.running.difference_update(started)
        if answer:
            return Attempt(**answer, output=output)
        if re.search(r"^Timeout \(\d", output, re.MULTILINE):
            return Attempt(is_late=True, output=output)
        ending = f"Python ended with exit status {status}"
        if status < 0:
            ending = f"Python crashed with {signal.Signals(-status).name}"
        said = re.split("^Fatal Python error", output, flags=re.MULTILINE)[0].strip().splitlines()
        return Attempt(f"{output}\n{': '.join([ending, *map(str.strip, said[-1:])])}")


@contextmanager
def importing(environment: Environment) -> Iterator[Importer]:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE))
    with TemporaryDirectory(prefix="wheelmill-") as cache:
        importer = Importer(environment, pool, Path(cache))
        try:
            yield importer
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in list(importer.running):
                process.kill()  # whatever it started ends with it
            pool.shutdown()


class Change(NamedTuple):
    variable: str
    removed: str
    value: str | None  # None where it is unset

    @classmethod
    def of(cls, variable: str, parts: Sequence[str], kept: Sequence[str]) -> Self:
        removed = os.pathsep.join(dict.fromkeys(part for part in parts if part not in kept))
        return cls(variable, removed, os.pathsep.join(kept) or None)


def curing_change(
    variables: Variables, names: Sequence[str], is_cured: Callable[[Variables], object]
) -> Change | None:
    """The least that must go from one of those variables, found by trying."""

    def cures(name: str, kept: Sequence[str]) -> object:
        others = {key: value for key, value in variables.items() if key != name}
        return is_cured(others | {name: os.pathsep.join(kept)} if kept else others)

    for name in (name for name in names if name in variables):
        parts = list(dict.fromkeys(variables[name].split(os.pathsep)))
        kept = [part for part in parts if name == "LD_LIBRARY_PATH" and _is_harmless(part)]
        if kept == parts or not cures(name, kept):
            continue
        for part in (part for part in parts if part not in kept):
            more = [other for other in parts if other == part or other in kept]
            if more != parts and cures(name, more):
                kept = more
        return Change.of(name, parts, kept)
    return None


def _is_harmless(folder: str) -> bool:
    """It does not exist, or has the real driver, which a container may find in no other way."""
    has_driver = any(Path(folder).glob("libnvidia-ml.so.*.*"))
    return has_driver or not Path(folder).is_dir()
