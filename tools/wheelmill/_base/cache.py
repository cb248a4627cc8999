"""The user cache: folders that are either complete or absent, shared safely between processes."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, ReadWriteLock, Timeout

from wheelmill._base.errors import StepError
from wheelmill._base.files import empty_folder
from wheelmill._base.reporter import Reporter

# Installed programs hold their own path, so a folder cannot be filled elsewhere and renamed.
# This file is written last instead, and touched at each use.
_COMPLETE = ".wheelmill-complete"

AREAS = {
    "toolchains": "compilers and Pythons",
    "torch-sdk": "torch's headers and link stubs",
    "envs": "build and test environments",
    "sdists": "source archives",
    "wheels": "compiled wheels",
    "sccache": "compiled objects",
    "downloads": "conda packages and their index",
    "work": "build folders",
    "logs": "logs",
    "solved": "pins of builds that had no lock file",
}


@dataclass(frozen=True)
class Cache:
    root: Path
    reporter: Reporter

    def area(self, name: str) -> Path:
        assert name in AREAS
        return self.root / name

    def new_log(self, name: str) -> Path:
        path = self.area("logs") / f"{name}.log"
        path.unlink(missing_ok=True)
        return path

    def entry(self, area: str, name: str, fill: Callable[[Path], object]) -> Path:
        """The folder, after calling `fill` on an empty one unless that was done before."""
        folder = self.area(area) / name
        with self.exclusive(f"{area}-{name}"):
            if not (folder / _COMPLETE).exists():
                try:
                    fill(empty_folder(folder))
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
            (folder / _COMPLETE).touch()
        return folder

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        lock = FileLock(self._lock_path(name))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            with self.reporter.step(f"Wait for another wheelmill, which is using {name}"):
                held = lock.acquire()
        with held:
            yield

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the cache from being pruned."""
        with ReadWriteLock(self._lock_path("in-use")).read_lock():
            yield

    def sizes(self) -> dict[str, int]:
        """Bytes per area. A file that is linked into several counts once."""
        seen: set[tuple[int, int]] = set()
        sizes = dict.fromkeys(AREAS, 0)
        for area in AREAS:
            for folder, _, names in os.walk(self.area(area)):
                for name in names:
                    with suppress(FileNotFoundError):  # a build may be running
                        status = Path(folder, name).lstat()
                        if (status.st_dev, status.st_ino) not in seen:
                            seen.add((status.st_dev, status.st_ino))
                            sizes[area] += status.st_size
        return sizes

    def prune(self, areas: Sequence[str], unused_since: float) -> None:
        try:
            held = ReadWriteLock(self._lock_path("in-use")).acquire_write(blocking=False)
        except Timeout:
            raise StepError(f"A build or test is using {self.root}. Prune after it.") from None
        with held:
            for entry in (entry for area in areas for entry in self.area(area).glob("*")):
                if _last_used(entry) > unused_since:
                    continue
                if entry.is_dir() and not entry.is_symlink():
                    # First, so that an interrupted prune leaves nothing that looks whole.
                    (entry / _COMPLETE).unlink(missing_ok=True)
                    shutil.rmtree(entry)
                else:
                    entry.unlink()

    def _lock_path(self, name: str) -> Path:
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return self.root / "locks" / f"{name}.lock"


def _last_used(entry: Path) -> float:
    """When an entry was last asked for. For anything else, when some part of it last changed."""
    if (entry / _COMPLETE).exists():
        return (entry / _COMPLETE).stat().st_mtime
    return max(path.lstat().st_mtime for path in (entry, *entry.glob("*"), *entry.glob("*/*")))
