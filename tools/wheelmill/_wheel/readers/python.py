"""Read a distribution's Python files without running them."""

import ast
import gc
import json
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.process import capture
from wheelmill._wheel.facts import Library, PythonFile, Step, module_name
from wheelmill._wheel.readers.bounded import printable
from wheelmill._wheel.readers.import_trace import trace_imports
from wheelmill._wheel.readers.python_shapes import may_load

# A syntax tree takes about a hundred times the memory of its text.
MAX_PYTHON_FILE_SIZE = 1_500_000
_MOST_TEXT_FOR_PYTHONS_OWN_PARSER = 500_000
# Type parameters, aliases and freer f-strings (3.12); t-strings, bare except lists (3.14).
_NEWER_SYNTAX = re.compile(
    r"""\b(def|class) \w+\[|^\s*(type \w+|lazy |except\*? [\w.]+,)|\br?[ft]r?["']""", re.IGNORECASE
)
_QUOTED_WORD = re.compile(rb"""["']([\w./*+{}-]{1,200})["']""")
_SOURCE_NAME = re.compile(r"(?!_)[\w./+-]*\w\.(?:cu|cuh|cpp)")
_WRITES_FILES = re.compile(rb"""write|["']w[bt]?["']""")


class PythonSources:
    """Keeps the texts in a folder until all are known, since imports may lead to any of them."""

    def __init__(self, folder: Path | None) -> None:
        """With no folder, the files are listed and never parsed."""
        self._folder = folder
        self._files: dict[str, PythonFile] = {}
        self._unparsed: dict[str, Path] = {}
        self._kept: dict[str, Path] = {}
        self._size = 0

    def add(self, path: str, text: bytes | None) -> None:
        if text is None or self._folder is None:
            self._files[path] = PythonFile(path, is_read=False)
            return
        self._files[path] = _skim(path, text)
        self._kept[path] = self._unparsed[path] = self._folder / f"{len(self._kept)}.py"
        self._kept[path].write_bytes(text)
        self._size += len(text)

    def read(
        self, libraries: Sequence[Library]
    ) -> tuple[tuple[PythonFile, ...], dict[str, tuple[Step, ...]]]:
        """Each file, and by each outermost module what importing it does."""
        if self._folder is None:
            return tuple(self._files.values()), {}
        compiled = [library.path for library in libraries if library.is_extension_module]
        paths = {name: path for path in (*self._files, *compiled) if (name := module_name(path))}
        is_large = self._size > _MOST_TEXT_FOR_PYTHONS_OWN_PARSER
        with ThreadPoolExecutor(max_workers=1) as helper, _without_collector():
            screening = helper.submit(_suspects, self._folder) if is_large else None
            traces = trace_imports(paths, self._parse)
            suspects = screening.result() if screening else None
            for path, kept in list(self._unparsed.items()):
                if suspects is None or kept.name in suspects:
                    self._parse(path)
        return tuple(self._files.values()), traces

    def _parse(self, path: str) -> tuple[ast.Module, bytes] | None:
        if path not in self._kept:
            return None
        self._unparsed.pop(path, None)
        text, file = self._kept[path].read_bytes(), self._files[path]
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(text), text
        except SyntaxError as error:
            where = f" on line {error.lineno}" if error.lineno else ""
            description = printable(f"{type(error).__name__}{where}: {error.msg}")
            is_like_newer = "f-string" in error.msg or _NEWER_SYNTAX.search(error.text or "")
            looks_newer = type(error) is SyntaxError and bool(is_like_newer)
            self._files[path] = replace(file, syntax_error=description, looks_newer=looks_newer)
        except ValueError as error:
            self._files[path] = replace(file, syntax_error=printable(f"SyntaxError: {error}"))
        except (RecursionError, MemoryError):
            self._files[path] = replace(file, is_read=False)
        return None


@contextmanager
def python_sources(are_parsed: bool) -> Iterator[PythonSources]:
    with tempfile.TemporaryDirectory() as folder:
        yield PythonSources(Path(folder) if are_parsed else None)


@contextmanager
def _without_collector() -> Iterator[None]:
    # A syntax tree has no cycles, and the collector would walk it over and over as it grows.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _skim(path: str, text: bytes) -> PythonFile:
    loads = may_load(text)
    finds_sources = b"__file__" in text and not _WRITES_FILES.search(text)
    quoted = _QUOTED_WORD.findall(text) if loads or finds_sources else ()
    words = frozenset(word.decode() for word in quoted)
    return PythonFile(
        path,
        load_words=words if loads else frozenset(),
        source_names=frozenset(filter(_SOURCE_NAME.fullmatch, words if finds_sources else ())),
        sets_modes=b"chmod" in text,
        extends_path=path.endswith("/__init__.py") and b"__path__" in text,
    )


def _suspects(folder: Path) -> set[str] | None:
    """The files that ruff cannot parse. It is five times as fast as Python, and uses every core.

    None if it fails, as on very deep nesting. Python's parser then gives the same answer, slowly.
    """
    command = [sys.executable, "-P", "-m", "ruff", "check", "--isolated", "--no-cache"]
    command += ["--no-respect-gitignore", "--ignore-noqa", "--select=E902", "--exit-zero"]
    command += [f"--target-version=py3{sys.version_info.minor}", "--output-format=json"]
    done = capture([*command, folder], env=inherited_env(without="RUFF_.*"))
    if done.returncode:
        return None
    return {Path(row["filename"]).name for row in json.loads(done.stdout)}
