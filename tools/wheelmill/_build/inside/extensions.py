"""setuptools' extensions: stop at once if none has CUDA code, and compile them on every core."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any

from . import shared
from .shared import Config

_KNOWN_BUILDERS = ("setuptools", "distutils", "Cython", "torch", "abc", "typing")


class Commands:
    """Runs a serial build's commands side by side, as far as that gives the same result."""

    def __init__(self, run: Callable[..., object], jobs: int) -> None:
        self._run, self._pool = run, ThreadPoolExecutor(jobs)
        self._started: list[tuple[Sequence[str], Future[None]]] = []
        self._error: BaseException | None = None
        self.compiles = 0

    def start(self, command: Sequence[str], **options: object) -> None:
        command = [os.fspath(word) for word in command]
        earlier = [future for _, future in self._started]
        # Two extensions may compile one source to the same object, each with its own flags.
        if "-c" in command and "-o" in command[:-1]:
            self.compiles += 1
            output = command[command.index("-o") + 1]
            earlier = [future for words, future in self._started if output in words]
        future: Future[None] = Future()
        self._started.append((command, future))

        def run() -> None:
            try:
                if not self._error:
                    self._run(command, **options)
            except BaseException as error:
                self._error = self._error or error
            future.set_result(None)

        self._after(earlier, run)

    def _after(self, earlier: list[Future[None]], run: Callable[[], None]) -> None:
        """A command that waits takes no core."""
        if waiting := [future for future in earlier if not future.done()]:
            waiting[-1].add_done_callback(lambda _: self._after(waiting, run))
        else:
            self._pool.submit(run)

    def finish(self) -> None:
        for _, future in self._started:
            future.result()
        if self._error:
            raise self._error


def watch_extensions(module: ModuleType, config: Config) -> None:
    base = next(c for c in module.build_ext.__mro__ if "_build_extensions_serial" in vars(c))
    build_serially = base._build_extensions_serial

    def build(command: Any) -> None:
        _stop_if_cpu_only(command, config)
        # torch puts ninja there, which uses every core, and whose compiles we could not order.
        has_own_compile = "compile" in vars(command.compiler)
        may_fail = any(extension.optional for extension in command.extensions)
        if "parallel" in config["off"] or has_own_compile or may_fail:
            build_serially(command)
        else:
            _build_side_by_side(command, build_serially, config)

    base._build_extensions_serial = build


def _stop_if_cpu_only(command: Any, config: Config) -> None:
    extensions = command.extensions
    sources = [os.fspath(source) for extension in extensions for source in extension.sources]
    if any(source.endswith(".cu") for source in sources):
        shared.note_cuda_source(config)
    # A project's own builder, or ready-made objects, may yet bring kernels.
    is_plain = not any(map(_may_run_nvcc, _own_builders(command)))
    is_plain = is_plain and not any(extension.extra_objects for extension in extensions)
    if sources and is_plain and shared.may_be_cpu_only(config):
        sys.exit(shared.CPU_ONLY)


def _own_builders(command: Any) -> list[type]:
    kinds = type(command).__mro__[:-1]
    return [kind for kind in kinds if kind.__module__.partition(".")[0] not in _KNOWN_BUILDERS]


def _may_run_nvcc(builder: type) -> bool:
    """By the names and texts in its methods, since setup.py runs with no file behind it."""
    codes = [method.__code__ for method in vars(builder).values() if hasattr(method, "__code__")]
    words = " ".join(str(word) for code in codes for word in (*code.co_names, *code.co_consts))
    return bool(re.search(r"(?i)nvcc|cuda|kernel|make|subprocess|spawn|system", words))


def _build_side_by_side(command: Any, build: Callable[[Any], None], config: Config) -> None:
    compiler = command.compiler
    runner = "call" if hasattr(compiler, "call") else "spawn"
    run, compile_all = getattr(compiler, runner), compiler.compile
    commands = Commands(run, int(os.environ.get("MAX_JOBS", "1")))

    def compile_and_wait(*arguments: object, **options: object) -> object:
        setattr(compiler, runner, commands.start)
        try:
            return compile_all(*arguments, **options)
        finally:
            setattr(compiler, runner, run)
            commands.finish()

    # A project's own builder may look at each file as soon as it is made.
    if any("build_extension" in vars(builder) for builder in _own_builders(command)):
        compiler.compile = compile_and_wait
    else:
        setattr(compiler, runner, commands.start)
    try:
        build(command)
    finally:
        setattr(compiler, runner, run)
        compiler.compile = compile_all
        commands.finish()
    if commands.compiles > 1:
        shared.report(config, "parallel", "Compiled on every core, where it would have used one.")
