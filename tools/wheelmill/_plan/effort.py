"""How long a package takes to compile: from its measured times, or guessed from its sources."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wheelmill._project.compile_times import Times
from wheelmill._wheel.facts import SAMPLE_FOLDER

# Not a measurement. Real files take from seconds to many minutes, for which the jobs leave room.
_GUESSED_SECONDS = 60.0
_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".inl")
_NOT_COMPILED = re.compile(
    rf"\..*|build|site-packages|third[-_]?party|cutlass|benchmarks?|{SAMPLE_FOLDER.pattern}"
)
_INCLUDE = re.compile(r'(?m)^\s*#\s*include\s*["<]([^">]+)')
_PYTHONS_HEADER = re.compile(r"Python\.h|torch/(extension|python)\.h|(pybind11|nanobind)/.*")


class Effort(NamedTuple):
    """In minutes of one core."""

    once: float  # on objects that all Pythons share
    each: float  # for each Python


class Sources:
    """A package's files, each with its seconds. Those of a CUDA file are for one GPU."""

    def __init__(self, folder: Path, times: Times) -> None:
        paths = list(_native_files(folder))
        for_python = _reaching_python(paths)
        guessed = (path.relative_to(folder).as_posix() for path in paths if path.suffix == ".cu")
        self._times = times or dict.fromkeys(guessed, _GUESSED_SECONDS)
        self._shared = {
            name
            for name in self._times
            if name.endswith(".cu") and Path(name).name not in for_python
        }

    def __len__(self) -> int:
        return len(self._times)

    def effort(self, gpus: int) -> Effort:
        minutes = {
            name: seconds / 60 * (gpus if name.endswith(".cu") else 1)
            for name, seconds in self._times.items()
        }
        once = sum(each for name, each in minutes.items() if name in self._shared)
        return Effort(once, sum(minutes.values()) - once)


def _native_files(folder: Path) -> Iterator[Path]:
    for place, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _NOT_COMPILED.fullmatch(name))
        paths = (Path(place, name) for name in sorted(names) if name.endswith(_SUFFIXES))
        yield from filter(Path.is_file, paths)


def _reaching_python(paths: list[Path]) -> set[str]:
    """The names of those that include Python.h, by themselves or through one another."""
    includers, waiting = defaultdict(list), []
    for path in paths:
        for header in _INCLUDE.findall(path.read_text(encoding="utf-8", errors="replace")):
            includers[header.rpartition("/")[2]].append(path.name)
            waiting += [path.name] if _PYTHONS_HEADER.fullmatch(header) else []
    for name in waiting:
        waiting += includers.pop(name, ())
    return set(waiting)
