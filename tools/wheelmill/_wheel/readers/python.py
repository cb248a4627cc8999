"""Read a distribution's Python files without running them."""

import ast
import json
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import lz4.block

from wheelmill._base.environment import inherited_env
from wheelmill._base.process import capture
from wheelmill._wheel.facts import Library, PythonFile, Step, module_name
from wheelmill._wheel.readers.bounded import printable
from wheelmill._wheel.readers.import_trace import trace_imports
from wheelmill._wheel.readers.python_shapes import lightened, may_load

# A syntax tree takes about a hundred times the memory of its text.
MAX_PYTHON_FILE_SIZE = 1_500_000
_BATCH_SIZE = 8_000_000  # of text that is worth handing to another process
# Type parameters, aliases and freer f-strings (3.12); t-strings, bare except lists (3.14).
_NEWER_SYNTAX = re.compile(
    r"""\b(def|class) \w+\[|^\s*(type \w+|lazy |except\*? [\w.]+,)|\br?[ft]r?["']""", re.IGNORECASE
)
Screened = tuple[list[PythonFile], list[str]]  # each file, and the paths of those to parse in full

_LEAST_TEXT_FOR_RUFF = 500_000
_QUOTED_WORD = re.compile(rb"""["']([\w./*+{}-]{1,200})["']""")
_SOURCE_NAME = re.compile(r"(?!_)[\w./+-]*\w\.(?:cu|cuh|cpp)")
_WRITES = (b"write_text", b"write_bytes", b".write(", b'"w"', b"'w'")
_COMPILERS = (b"@triton.jit", b"load_inline(", b"@cuda.jit", b"RawKernel(")


class PythonSources:
    """Keeps the texts, compressed, until all are known, since imports may lead to any of them."""

    def __init__(self, stack: ExitStack, are_parsed: bool) -> None:
        self._stack, self._are_parsed = stack, are_parsed
        self._files: dict[str, PythonFile] = {}
        self._packed: dict[str, bytes] = {}
        self._parsed: set[str] = set()
        self._batch: dict[str, bytes] = {}
        self._batch_size = 0
        self._screenings: list[Future[Screened]] = []

    def add(self, path: str, text: bytes | None) -> None:
        self._files[path] = PythonFile(path, is_read=self._are_parsed and text is not None)
        if text is None or not self._are_parsed:
            return
        self._packed[path] = self._batch[path] = lz4.block.compress(text)
        self._batch_size += len(text)
        if self._batch_size > _BATCH_SIZE:
            self._screenings.append(self._workers.submit(screen, self._batch))
            self._batch, self._batch_size = {}, 0

    def read(
        self, libraries: Sequence[Library]
    ) -> tuple[tuple[PythonFile, ...], dict[str, tuple[Step, ...]]]:
        """Each file, and by each outermost module what importing it does."""
        if not self._are_parsed:
            return tuple(self._files.values()), {}
        compiled = [library.path for library in libraries if library.is_extension_module]
        paths = {name: path for path in (*self._files, *compiled) if (name := module_name(path))}
        formats = {library.format for library in libraries if library.role == "shared"}
        only_format = formats.pop() if len(formats) == 1 else None
        with warnings.catch_warnings(action="ignore"):
            traces = trace_imports(paths, self._body_of, only_format)
            screened = [screen(self._batch), *(future.result() for future in self._screenings)]
            for path in {path for _, suspects in screened for path in suspects} - self._parsed:
                self._parse(path)
        for file in (file for files, _ in screened for file in files):
            parsed = self._files[file.path]
            faults = {
                key: getattr(parsed, key) for key in ("syntax_error", "looks_newer", "is_read")
            }
            self._files[file.path] = replace(file, **faults)
        return tuple(self._files.values()), traces

    @cached_property
    def _workers(self) -> Executor:
        # Few wheels hold this much Python, so these are imported late.
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        ignoring = (signal.SIGINT, signal.SIG_IGN)
        pool = ProcessPoolExecutor(None, get_context("spawn"), signal.signal, ignoring)
        self._stack.callback(pool.shutdown, cancel_futures=True)
        return pool

    def _body_of(self, path: str) -> list[ast.stmt] | None:
        if path not in self._packed:
            return None
        text = lz4.block.decompress(self._packed[path])
        if (light := lightened(text)) != text:
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                return ast.parse(light).body
        return self._parse(path)

    def _parse(self, path: str) -> list[ast.stmt] | None:
        self._parsed.add(path)
        file, text = self._files[path], lz4.block.decompress(self._packed[path])
        try:
            tree: ast.Module = ast.parse(text)
            return tree.body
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
    with ExitStack() as stack:
        yield PythonSources(stack, are_parsed)


def screen(packed: Mapping[str, bytes]) -> Screened:
    texts = {path: lz4.block.decompress(data) for path, data in packed.items()}
    is_much = sum(map(len, texts.values())) > _LEAST_TEXT_FOR_RUFF
    files = [_skim(path, text) for path, text in texts.items()]
    return files, _suspects(texts) if is_much else list(texts)


def _skim(path: str, text: bytes) -> PythonFile:
    loads = may_load(text)
    is_near_itself = b"__file__" in text or b"resources" in text
    finds_sources = is_near_itself and not any(mark in text for mark in _WRITES)
    quoted = set(_QUOTED_WORD.findall(text)) if loads or finds_sources else ()
    words = frozenset(word.decode() for word in quoted)
    return PythonFile(
        path,
        load_words=words if loads else frozenset(),
        source_names=frozenset(filter(_SOURCE_NAME.fullmatch, words if finds_sources else ())),
        sets_modes=b"chmod" in text,
        compiles_kernels=any(mark in text for mark in _COMPILERS),
        extends_path=path.endswith("/__init__.py") and b"__path__" in text,
    )


def _suspects(texts: Mapping[str, bytes]) -> list[str]:
    """The files that ruff cannot parse. It is five times as fast as Python.

    All of them if it fails, as on very deep nesting. Python's parser has the last word either way.
    """
    command = [sys.executable, "-P", "-m", "ruff", "check", "--isolated", "--no-cache"]
    command += ["--no-respect-gitignore", "--ignore-noqa", "--select=E902", "--exit-zero"]
    command += [f"--target-version=py3{sys.version_info.minor}", "--output-format=json"]
    paths = list(texts)
    # Each core has a process of ours already, and ruff's idle threads spin.
    env = inherited_env(without="RUFF_.*") | {"RAYON_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(paths):
            Path(folder, f"{number}.py").write_bytes(texts[path])
        done = capture([*command, folder], env=env)
    if done.returncode:
        return paths
    return [paths[int(Path(row["filename"]).stem)] for row in json.loads(done.stdout)]
