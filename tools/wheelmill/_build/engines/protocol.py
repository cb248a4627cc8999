"""What runs one compile. Every stage after it is the same for all engines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from wheelmill._build.compile.backend import Backend
from wheelmill._build.compile.sccache import CacheCounts
from wheelmill._toolchain.lockfile import Pin


@dataclass(frozen=True)
class Compiled:
    wheel: Path  # as the backend made it
    counts: CacheCounts | None = None  # None: sccache was off
    library_folders: tuple[Path, ...] = ()  # where repair may take libraries from
    torch: Path | None = None  # the site-packages folder of the torch that it was built with


class Engine(Protocol):
    """It compiles one variant, and refuses one that it cannot as soon as it is made."""

    name: str  # compiled wheels are cached under it, so it holds whatever could change them

    def inputs(self) -> tuple[Pin, ...]:
        """What the variant is built with. This installs nothing."""

    def prepare(self) -> None:
        """Install what `compile` needs."""

    def compile(self, backend: Backend) -> Compiled: ...
