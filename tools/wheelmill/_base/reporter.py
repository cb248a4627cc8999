"""How stages report progress without printing, and how sizes and times are spelled."""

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


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s"
