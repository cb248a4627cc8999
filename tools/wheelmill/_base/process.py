"""Run a tool with its output in a log, and leave none of its children behind."""

import contextlib
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from wheelmill._base import windows_job
from wheelmill._base.environment import redactor
from wheelmill._base.errors import OutOfTime, StepError
from wheelmill._payloads import reaper

_ERROR_LINE = re.compile(
    r"(?<![-\w/.])(error|fatal|killed)(?![-\w/.])|Error:|undefined reference|No space left",
    re.IGNORECASE,
)
COMPILER_ERROR = re.compile(
    r"(\d\)?|\w): (fatal |catastrophic )?error( #[\w-]+)?:|^CMake Error|undefined reference"
    r"|: cannot find -l|^(nvcc|ptxas|nvlink|fatbinary) .*(fatal|error)",
    re.MULTILINE,
)
_EXCERPT_LINES = 30
_LONGEST_SHOWN_LINE = 400


def run(
    command: Sequence[str | Path],
    *,
    what: str,
    log: Path | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    deadline: float | None = None,
) -> str:
    """Return the output. On failure raise, with `what` failed, the tool's words and the log.

    Neither the log nor the error holds a secret that wheelmill knows of. The deadline is by
    `time.monotonic`.
    """
    lines: list[str] = []
    redact = redactor()
    with contextlib.ExitStack() as stack:
        log_file = None
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            log_file = stack.enter_context(log.open("a", encoding="utf-8", buffering=1))
            log_file.write(f"$ {shlex.join(redact(str(word)) for word in command)}\n")
        process = stack.enter_context(spawn(command, what=what, env=env, cwd=cwd))
        stack.enter_context(_ended_at(deadline, process))
        assert process.stdout is not None
        for line in io.TextIOWrapper(process.stdout, encoding="utf-8", errors="replace"):
            lines.append(line)
            if log_file:
                log_file.write(redact(line))
            if on_line:
                on_line(line.rstrip())
        status = process.wait()
    if status:
        ending = f"killed by {_signal_name(-status)}" if status < 0 else f"exit status {status}"
        where = f"\nFull log: {log}" if log else ""
        said = excerpt(list(map(redact, lines)))
        raise StepError(f"{redact(what)} failed ({ending}):\n{said}{where}")
    return "".join(lines)


@contextlib.contextmanager
def _ended_at(deadline: float | None, process: "Process") -> Iterator[None]:
    """Its exit status does not count then: a script may outlive its compilers by a moment."""
    if deadline is None:
        yield
        return
    has_ended = threading.Event()

    def end() -> None:
        has_ended.set()
        process.kill_all()

    timer = threading.Timer(min(deadline - time.monotonic(), threading.TIMEOUT_MAX), end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
    if has_ended.is_set():
        raise OutOfTime


def run_attached(command: Sequence[str | Path], *, env: Mapping[str, str], cwd: Path) -> int:
    """For a program that the user talks to. Ctrl-C is its to answer."""
    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    previous = signal.signal(signal.SIGINT, lambda *_: None) if is_main else None
    try:
        return subprocess.call(command, env=env, cwd=cwd)
    except OSError as error:
        raise StepError(f"Cannot run {command[0]}: {error.strerror}.") from None
    finally:
        if is_main:
            signal.signal(signal.SIGINT, previous)


def capture(
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    given: bytes = b"",
    stdout: IO[bytes] | int = subprocess.PIPE,
) -> "subprocess.CompletedProcess[bytes]":
    """For a program whose output is data, and whose failure may be an answer."""
    what, pipe = f"Asking {command[0]}", subprocess.PIPE
    with spawn(command, what=what, env=env, stdin=pipe, stdout=stdout, stderr=pipe) as process:
        answer, complaint = process.communicate(given)
    return subprocess.CompletedProcess(command, process.returncode, answer, complaint)


class Process(subprocess.Popen[bytes]):
    kill_all: Callable[[], object]  # kills it, and all that it started


@contextlib.contextmanager
def spawn(
    command: Sequence[str | Path],
    *,
    what: str,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: IO[bytes] | int = subprocess.PIPE,
    stderr: int = subprocess.STDOUT,
) -> Iterator[Process]:
    """A process that ends, with all that it started, when the block or wheelmill does."""
    if is_windows := sys.platform == "win32":
        # Or a Python would write to its pipe in the system's code page, and fail at other letters.
        env = {**(os.environ if env is None else env), "PYTHONIOENCODING": "utf-8"}
    try:
        process = Process(
            command,
            env=env,
            cwd=cwd,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            creationflags=windows_job.SUSPENDED if is_windows else 0,
        )
    except OSError as error:
        raise StepError(f"{what} failed: cannot run {command[0]}: {error.strerror}.") from None
    with process:
        try:
            with (windows_job.in_job if is_windows else _in_session)(process.pid) as kill_all:
                process.kill_all = kill_all
                yield process
        finally:
            process.kill()  # it may never have got into its job


@contextlib.contextmanager
def _in_session(leader: int) -> Iterator[Callable[[], object]]:
    try:
        _tell_reaper(f"+{leader}")
        yield lambda: reaper.kill_session(leader)
    finally:
        reaper.kill_session(leader)
        _tell_reaper(f"-{leader}")


def excerpt(lines: Sequence[str]) -> str:
    """The first error with the lines after it, or else the end of the output."""
    shown = [line.rstrip() for line in lines if line.strip()]
    shown = [line for line in shown if len(line) <= _LONGEST_SHOWN_LINE or _ERROR_LINE.search(line)]
    first = _first_match(COMPILER_ERROR, shown)
    if first is None:
        first = _first_match(_ERROR_LINE, shown)
    else:
        # A traceback after a compiler's error says only that the compiler failed.
        end = _first_match(re.compile("^Traceback"), shown[first:])
        shown = shown[: first + end] if end else shown
    is_traceback = first is not None and re.match(r"[\w.]+Error\b", shown[first])
    start = -_EXCERPT_LINES if first is None or is_traceback else max(0, first - 2)
    return "\n".join(f"  {line[:_LONGEST_SHOWN_LINE]}" for line in shown[start:][:_EXCERPT_LINES])


def _first_match(pattern: re.Pattern[str], lines: Sequence[str]) -> int | None:
    return next((number for number, line in enumerate(lines) if pattern.search(line)), None)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


class Reaper:
    """A process that kills what a call has started, should wheelmill itself be killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def tell(self, line: str) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", reaper.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            assert self._process.stdin is not None
            self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        if self._process:
            self._process.kill()  # every child has ended by now
            self._process.communicate()


REAPER: ContextVar[Reaper] = ContextVar("reaper")


def _tell_reaper(line: str) -> None:
    if current := REAPER.get(None):
        current.tell(line)
