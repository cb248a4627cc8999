"""Tell a build that is slow from one that is stuck."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import copy_context

import psutil

from wheelmill._base.calls import Reporter

_IDLE_SECONDS = 45
_LONGEST_COMMAND = 160
_TICK = 1.0
# A waiting server still wakes up now and then.
_BUSY_CPU_SECONDS = 0.5


class IdleWatch:
    """Notes once that none of wheelmill's children works, and again after they have."""

    def __init__(self, what: str, reporter: Reporter, patience: float = _IDLE_SECONDS) -> None:
        self._what, self._reporter, self._patience = what, reporter, patience
        self._since, self._cpu, self._is_noted = time.monotonic(), 0.0, False

    def look(self) -> None:
        children = psutil.Process().children(recursive=True)
        cpu = sum(map(_cpu_seconds, children))
        if abs(cpu - self._cpu) > _BUSY_CPU_SECONDS:
            self._since, self._cpu, self._is_noted = time.monotonic(), cpu, False
        elif time.monotonic() - self._since > self._patience and not self._is_noted:
            self._is_noted = True
            waits = "".join(f"\n  {wait}" for wait in filter(None, map(_describe, children)))
            self._reporter.note(
                f"{self._what} has been idle for {self._patience:g} s. It waits on:{waits}"
            )


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float = _TICK) -> Iterator[None]:
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            action()

    thread = threading.Thread(target=copy_context().run, args=(repeat,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return float(sum(process.cpu_times()[:4]))  # its own, and its ended children's
    return 0


def _describe(process: psutil.Process) -> str | None:
    """The last process of a chain is the one that the others wait for."""
    with contextlib.suppress(psutil.Error):
        # wheelmill's own helpers are its direct children, with none of theirs.
        is_helper = process.name() == "sccache" or "reaper.py" in " ".join(process.cmdline())
        if process.children() or (is_helper and process.ppid() == psutil.Process().pid):
            return None
        peers = {f"{c.raddr.ip}:{c.raddr.port}" for c in process.net_connections() if c.raddr}
        command = " ".join(" ".join(process.cmdline()).split())[:_LONGEST_COMMAND]
        return command + (f" (talking to {', '.join(sorted(peers))})" if peers else "")
    return None
