"""Servers take a while to show what they have accepted."""

import time
from collections.abc import Iterator

_LONGEST_PAUSE = 30


def pause(seconds: float) -> None:
    time.sleep(seconds)


def attempts(patience: float) -> Iterator[None]:
    """Yield at once, and again after growing pauses, until `patience` seconds have been waited."""
    yield
    seconds = 1.0
    while patience > 0:
        pause(min(seconds, patience))
        patience -= seconds
        seconds = min(2 * seconds, _LONGEST_PAUSE)
        yield
