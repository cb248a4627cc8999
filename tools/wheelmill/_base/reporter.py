"""How stages report progress without printing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str], None]


class Reporter:
    """Stays silent. The command line passes a subclass that prints."""

    @contextmanager
    def step(self, title: str) -> Iterator[Progress]:
        """Time a long step. The yielded function says how far it has got."""
        yield lambda detail: None

    def note(self, message: str) -> None:
        """Say something that the user should know, such as why a fallback was taken."""
