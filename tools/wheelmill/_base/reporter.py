"""How stages report progress without printing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str], None]


class Reporter:
    """Stays silent. The command line passes a subclass that prints."""

    def __init__(self) -> None:
        self._noted: set[object] = set()

    @contextmanager
    def step(self, title: str) -> Iterator[Progress]:
        """Time a long step. The yielded function says how far it has got."""
        yield lambda detail: None

    def note(self, message: str) -> None:
        """Say something that the user should know, such as why a fallback was taken."""

    def note_once(self, subject: object, message: str) -> None:
        if subject not in self._noted:
            self._noted.add(subject)
            self.note(message)

    def output(self, line: str) -> None:
        """A line that a project's build printed."""
