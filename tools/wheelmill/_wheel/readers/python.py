"""Read a distribution's Python files without running them."""

import ast
import re
import signal
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import lz4.block

from wheelmill._wheel.facts import Library, PythonFile, Step, module_name
from wheelmill._wheel.readers.bounded import printable
from wheelmill._wheel.readers.import_trace import trace_imports
from wheelmill._wheel.readers.python_screening import Screened, screen
from wheelmill._wheel.readers.python_shapes import lightened

# A syntax tree takes about a hundred times the memory of its text.
MAX_PYTHON_FILE_SIZE = 1_500_000
_BATCH_SIZE = 8_000_000  # of text that is worth handing to another process
# Type parameters, aliases and freer f-strings (3.12); t-strings, bare except lists (3.14).
_NEWER_SYNTAX = re.compile(
    r"""\b(def|class) \w+\[|^\s*(type \w+|lazy |except\*? [\w.]+,)|\br?[ft]r?["']""", re.IGNORECASE
)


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
