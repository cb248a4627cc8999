"""Read a distribution's Python files without running them."""

import ast
import marshal
import os
import re
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from itertools import chain

import lz4.block

from wheelmill._base.process import capture
from wheelmill._payloads import syntax
from wheelmill._wheel.facts import Library, PythonFile, Step, module_name
from wheelmill._wheel.readers.import_trace import trace_imports
from wheelmill._wheel.readers.members import printable
from wheelmill._wheel.readers.python_shapes import lightened, may_load

# A syntax tree takes about a hundred times the memory of its text.
MAX_PYTHON_FILE_SIZE = 1_500_000
_BATCH_SIZE = 1_000_000  # of text that is worth handing to another process
# Type parameters, aliases and freer f-strings (3.12); t-strings, bare except lists (3.14).
_NEWER_SYNTAX = re.compile(
    r"""\b(def|class) \w+\[|^\s*(type \w+|lazy |except\*? [\w.]+,)|\br?[ft]r?["']""", re.IGNORECASE
)

_QUOTED_WORD = re.compile(rb"""["']([\w./*+{}-]{1,200})["']""")
_SOURCE_NAME = re.compile(r"(?!_)[\w./+-]*\w\.(?:cu|cuh|cpp)")
_WRITES = (b"write_text", b"write_bytes", b".write(", b'"w"', b"'w'")
_COMPILERS = (b"@triton.jit", b"load_inline(", b"@cuda.jit", b"RawKernel(")


class PythonSources:
    """Keeps the texts, compressed, until all are known, since imports may lead to any of them."""

    def __init__(self) -> None:
        self._files: dict[str, PythonFile] = {}
        self._packed: dict[str, bytes] = {}
        self._batch: dict[str, bytes] = {}
        self._batch_size = 0
        self._threads = ThreadPoolExecutor(os.cpu_count())
        self._answers: list[Future[list[str]]] = []

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def add(self, path: str, text: bytes | None) -> None:
        if text is None:
            self._files[path] = PythonFile(path, is_read=False)
            return
        self._files[path], self._packed[path] = _skim(path, text), lz4.block.compress(text)
        self._batch[path] = text
        self._batch_size += len(text)
        if self._batch_size > _BATCH_SIZE:
            self._answers.append(self._threads.submit(copy_context().run, _ask_apart, self._batch))
            self._batch, self._batch_size = {}, 0

    def read(
        self, libraries: Sequence[Library]
    ) -> tuple[tuple[PythonFile, ...], dict[str, tuple[Step, ...]]]:
        """Each file, and by each outermost module what importing it does."""
        compiled = [library.path for library in libraries if library.is_extension_module]
        paths = {name: path for path in (*self._files, *compiled) if (name := module_name(path))}
        formats = {library.format for library in libraries if library.role == "shared"}
        only_format = formats.pop() if len(formats) == 1 else None
        with warnings.catch_warnings(action="ignore"):
            traces = trace_imports(paths, self._body_of, only_format)
            for path in chain(
                syntax.unparsable(self._batch), *(each.result() for each in self._answers)
            ):
                self._parse(path)
        return tuple(self._files.values()), traces

    def _body_of(self, path: str) -> list[ast.stmt] | None:
        if path not in self._packed:
            return None
        text = lz4.block.decompress(self._packed[path])
        if (light := lightened(text)) != text:
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                return ast.parse(light).body
        return self._parse(path)

    def _parse(self, path: str) -> list[ast.stmt] | None:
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


def _ask_apart(texts: dict[str, bytes]) -> list[str]:
    """Threads cannot parse side by side, and multiprocessing would rerun the caller's script."""
    done = capture([sys.executable, "-I", "-S", syntax.__file__], given=marshal.dumps(texts))
    return list(texts) if done.returncode else marshal.loads(done.stdout)
