"""Read a distribution's Python files without running them."""

import ast
import marshal
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import lz4.block
from packaging.utils import canonicalize_name

from wheelmill._base.errors import ignoring
from wheelmill._base.process import capture
from wheelmill._payloads import syntax
from wheelmill._wheel.facts import (
    Certainty,
    Distribution,
    Library,
    Mention,
    PythonFile,
    Step,
    Unparsed,
    module_name,
)
from wheelmill._wheel.readers.import_trace import absolute_module, trace_imports
from wheelmill._wheel.readers.members import printable
from wheelmill._wheel.readers.python_shapes import guards_of_mentions, may_load

# A syntax tree takes about a hundred times the memory of its text.
MAX_PYTHON_FILE_SIZE = 1_500_000
_BATCH_SIZE = 3_000_000  # of text that is worth handing to another process
_LEAST_BATCH_SIZE = 400_000  # less text is parsed sooner than a process starts
# Type parameters, aliases and freer f-strings (3.12); t-strings, bare except lists (3.14).
_NEWER_SYNTAX = re.compile(
    r"""\b(def|class) \w+\[|^\s*(type \w+|lazy |except\*? [\w.]+,)|\br?[ft]r?["']""", re.IGNORECASE
)

_QUOTED_WORD = re.compile(rb"""["']([\w./*+{}-]{1,200})["']""")
_SOURCE_NAME = re.compile(r"(?!_)[\w./+-]*\w\.(?:cu|cuh|cpp)")
_WRITES = (b"write_text", b"write_bytes", b".write(", b'"w"', b"'w'")
_IMPORT_HOOKS = (b"sys.modules[", b"sys.modules.set", b"sys.modules.update", b"meta_path")
_SETS_PATH = re.compile(rb"__path__(?: *[+:]?=|\.(?:append|insert|extend)|\[[^]]*\] *=)")
# Another module's variables bring its __path__ along.
_TAKES_VARIABLES = re.compile(rb"globals\(\)\.update\((?:vars\(|[\w.]+\.__dict__)")
_TOP_IMPORT = re.compile(rb"\n(?:from|import) (\.*)([\w.]*)")
_ADDS_FOLDER = (b"sys.path.insert", b"sys.path.append", b"sys.path.extend", b"addsitedir")
_COMPILERS = (b"@triton.jit", b"load_inline(", b"@cuda.jit", b"RawKernel(")
# Words that must all stand in a file. Many name nvcc or cpp_extension only to report a version.
_BUILDERS = (
    *((b"cpp_extension", call) for call in (b"load(", b"_jit_compile", b"ninja")),
    *((b"nvcc", flag) for flag in (b"-gencode", b"-arch", b'"-o"', b"'-o'", b" -o ")),
    *((word,) for word in (b"nvrtc", b"RawModule(", b"SourceModule(")),
)


class PythonSources:
    """Keeps the texts, compressed. Parsing is slow, so it waits until an answer is asked for.

    With `ahead`, the check of syntax starts while the other members are still being read.
    """

    def __init__(self, ahead: bool) -> None:
        self.files: list[PythonFile] = []
        self._libraries: Sequence[Library] = ()
        self._distribution: Distribution | None = None
        self._ahead = ahead
        self._packed: dict[str, bytes] = {}
        self._parsed: set[str] = set()  # those that the tracer has found to be sound
        self._batch: list[str] = []
        self._batch_size = 0
        # One core is this process's, which reads, follows imports, and then takes what is left.
        self._threads = ThreadPoolExecutor(max((os.cpu_count() or 1) - 1, 1))
        self._cleanup = ExitStack()
        self._jobs: list[tuple[Future[list[str]], list[str]]] = []

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._cleanup.close()

    @cached_property
    def _scratch(self) -> Path:
        """Most reads hand nothing over, and need no folder."""
        return Path(self._cleanup.enter_context(TemporaryDirectory(prefix="wheelmill-")))

    def add(self, path: str, text: bytes | None) -> None:
        self.files.append(PythonFile(path) if text is None else _skim(path, text))
        if text is None:
            return
        self._packed[path] = lz4.block.compress(text)
        self._batch.append(path)
        self._batch_size += len(text)
        self._hand_over(_BATCH_SIZE)

    def hand_over_rest(self) -> None:
        self._hand_over(_LEAST_BATCH_SIZE)

    def finish(self, libraries: Sequence[Library], distribution: Distribution | None) -> None:
        """With `ahead`, imports are followed now, while the other processes still parse."""
        self._libraries, self._distribution = libraries, distribution
        if self._ahead:
            _ = self.traces, self.unparsed

    def _hand_over(self, least: int) -> None:
        if self._ahead and self._batch_size > least:
            # A thread would feed a pipe slowly, since it waits for the GIL after each piece.
            file = self._scratch / str(len(self._jobs))
            file.write_bytes(marshal.dumps(self._texts(self._batch)))
            job = self._threads.submit(copy_context().run, _ask_apart, file, self._batch)
            self._jobs.append((job, self._batch))
            self._batch, self._batch_size = [], 0

    @cached_property
    def traces(self) -> dict[str, tuple[Step, ...]]:
        shared = [library for library in self._libraries if library.role == "shared"]
        # Python tries to import any library that lies under a module's name.
        others = [library.path for library in shared if not library.is_extension_module]
        compiled = [library.path for library in shared if library.is_extension_module]
        paths = [*others, *(file.path for file in self.files), *compiled]
        modules = {name: path for path in paths if (name := module_name(path))}
        formats: set[str | None] = {library.format for library in shared}
        stated = self._distribution
        platforms, commands = (stated.platforms, stated.commands) if stated else ((), ())
        named = (name for name in modules if stated and canonicalize_name(name) == stated.name)
        formats = formats or {platform.library_format for platform in platforms}
        only_format = formats.pop() if len(formats) == 1 else None
        with ignoring():
            return trace_imports(modules, {*commands, *named}, self._body_of, only_format)

    def mentions(self, name: str) -> list[Mention]:
        """Of a module's last name, or of a library's without its ending."""
        found = []
        for path in self._counts(rf"(?<![\w-]){re.escape(name)}(?![A-Za-z])", name):
            with ignoring():
                body = self._body_of(path)
            if body is None:
                found.append(Mention(path, False, frozenset([path])))
            for node in body or ():
                if guards := guards_of_mentions([node], name):
                    found.append(Mention(path, all(guards), self._users_of(node, path)))
        return found

    def _users_of(self, node: ast.stmt, path: str) -> frozenset[str]:
        if not isinstance(node, ast.FunctionDef) or node.decorator_list or node.name[:2] == "__":
            return frozenset([path])
        counts = self._counts(rf"\b{node.name}\b", node.name)
        return frozenset(other for other, count in counts.items() if count > (other == path))

    def _counts(self, pattern: str, part: str) -> dict[str, int]:
        """By each file that has it. Looking for `part` first is quicker."""
        texts = ((path, lz4.block.decompress(packed)) for path, packed in self._packed.items())
        word, plain = re.compile(pattern.encode()), part.encode()
        counts = {path: len(word.findall(text)) for path, text in texts if plain in text}
        return {path: count for path, count in counts.items() if count}

    def certain_imports(self, path: str) -> list[Step]:
        """Those that one file makes itself, outside any block."""
        steps = []
        with ignoring():
            body = self._body_of(path) or ()
        for node in body:
            names = {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
            if isinstance(node, ast.ImportFrom):
                names = {absolute_module(node.module, node.level, path)}
            if names:
                steps.append(Step("import", frozenset(names), Certainty.ALWAYS, path, node.lineno))
        return steps

    @cached_property
    def unparsed(self) -> list[Unparsed]:
        with ignoring():
            suspects = syntax.unparsable(self._texts(self._batch))
            for job, batch in reversed(self._jobs):
                suspects += syntax.unparsable(self._texts(batch)) if job.cancel() else job.result()
            found = {path: self._parse(path) for path in suspects}
        found |= {f.path: Unparsed(f.path) for f in self.files if f.path not in self._packed}
        return [each for f in self.files if isinstance(each := found.get(f.path), Unparsed)]

    def _texts(self, paths: Sequence[str]) -> dict[str, bytes]:
        return {
            path: lz4.block.decompress(self._packed[path])
            for path in paths
            if path not in self._parsed
        }

    def _body_of(self, path: str) -> list[ast.stmt] | None:
        if path not in self._packed:
            return None
        return None if isinstance(tree := self._parse(path), Unparsed) else tree.body

    def _parse(self, path: str) -> ast.Module | Unparsed:
        try:
            tree: ast.Module = ast.parse(lz4.block.decompress(self._packed[path]))
            self._parsed.add(path)
            return tree
        except SyntaxError as error:
            where = f" on line {error.lineno}" if error.lineno else ""
            description = printable(f"{type(error).__name__}{where}: {error.msg}")
            is_like_newer = "f-string" in error.msg or _NEWER_SYNTAX.search(error.text or "")
            return Unparsed(path, description, type(error) is SyntaxError and bool(is_like_newer))
        except ValueError as error:
            return Unparsed(path, printable(f"SyntaxError: {error}"))
        except (RecursionError, MemoryError):
            return Unparsed(path)


def _ask_apart(file: Path, paths: list[str]) -> list[str]:
    """Threads cannot parse side by side, and multiprocessing reruns the caller's script."""
    done = capture([sys.executable, "-I", "-S", syntax.__file__, file])
    return paths if done.returncode else marshal.loads(done.stdout)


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
        top_imports=frozenset(
            absolute_module(name.decode(), len(dots), path)
            for dots, name in _TOP_IMPORT.findall(b"\n" + text)
        ),
        sets_modes=b"chmod" in text,
        compiles_kernels=any(mark in text for mark in _COMPILERS),
        builds_sources=any(all(word in text for word in words) for words in _BUILDERS),
        makes_modules=any(mark in text for mark in _IMPORT_HOOKS)
        or bool(_SETS_PATH.search(text) or _TAKES_VARIABLES.search(text)),
        adds_folders=any(mark in text for mark in _ADDS_FOLDER),
    )
