"""Tables on standard output, and progress on standard error. rich is slow to import, so late."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wheelmill import Postponed, Reporter, format_duration

if TYPE_CHECKING:
    from rich.console import Console

_PIPED_WIDTH = 1000
_SECONDS_BETWEEN_LOG_LINES = 20


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text. They fold on a narrow terminal, and are never cut."""
    from rich import box
    from rich.table import Column, Table

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    _console(width=width).print(table)


class TerminalReporter(Reporter):
    def __init__(self, is_verbose: bool = False) -> None:
        super().__init__()
        self._is_verbose = is_verbose

    @cached_property
    def _console(self) -> "Console":
        return _console(stderr=True, soft_wrap=True)

    def note(self, message: str) -> None:
        self._console.print(f"note: {message}", style="yellow")

    def output(self, line: str) -> None:
        if self._is_verbose:
            self._console.print(line)

    @contextmanager
    def step(self, title: str) -> Iterator[Callable[[str], None]]:
        from rich.text import Text

        started = time.monotonic()
        detail = ""

        def describe() -> str:
            elapsed = format_duration(time.monotonic() - started)
            return f"{title} ({elapsed}) {detail}".rstrip()

        def progress(text: str) -> None:
            nonlocal detail
            detail = text

        finished = threading.Event()
        status = self._console.status(Text(title))

        def keep_showing() -> None:
            if self._console.is_terminal:
                while not finished.wait(0.2):
                    status.update(Text(describe()))
            else:
                while not finished.wait(_SECONDS_BETWEEN_LOG_LINES):
                    self._console.print(f"...    {describe()}")

        ticker = threading.Thread(target=keep_showing, daemon=True)
        outcome, style = "FAILED", "red"
        try:
            with status:
                ticker.start()
                yield progress
            outcome, style = "done", "green"
        except KeyboardInterrupt:
            outcome, style = "halted", "yellow"
            raise
        except Postponed:
            outcome, style = "later", "yellow"
            raise
        finally:
            finished.set()
            ticker.join()
            detail = ""
            self._console.print(Text.assemble((f"{outcome:<7}", style), describe()))


def _console(**options: Any) -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, **options)
