"""The user cache: folders that are either whole or made again, shared safely between processes."""

import json
import os
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import BaseFileLock, FileLock, ReadWriteLock, Timeout

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import change_mark, empty_folder, remove_folder, sha256_file, write_text

# Installed programs hold their own path, so a folder cannot be filled elsewhere and renamed.
# This file, which lists the others, is written last instead, and touched at each use.
_COMPLETE = ".wheelmill-complete"
# Toolchains and environments are too large to hash at each use, and are checked by size.
_HASHED_AREAS = ("sdists", "wheels", "solved")
_SCRATCH = "scratch-"

AREAS = {
    "toolchains": "compilers and Pythons",
    "torch-sdk": "torch's headers and link stubs",
    "envs": "build and test environments",
    "sdists": "source archives",
    "wheels": "compiled wheels",
    "sccache": "compiled objects",
    "triton": "compiled Triton kernels",
    "downloads": "conda packages and their index",
    "work": "build folders",
    "logs": "logs",
    "solved": "pins of builds that had no lock file",
}
# Python and git rewrite these as they please.
_UNSEALED = ("__pycache__", ".git")


class Scratch:
    """A folder that lasts as long as this object does."""

    def __init__(self, folder: Path) -> None:
        self.folder, lock = folder, FileLock(folder / "lock", thread_local=False)
        lock.acquire()
        weakref.finalize(self, self._remove, folder, lock)

    @staticmethod
    def _remove(folder: Path, lock: BaseFileLock) -> None:
        lock.release()
        remove_folder(folder, ignore_errors=True)


@dataclass(frozen=True)
class Cache:
    root: Path
    reporter: Reporter
    _checked: set[Path] = field(default_factory=set, compare=False, repr=False)
    _filled: set[Path] = field(default_factory=set, compare=False, repr=False)

    def area(self, name: str) -> Path:
        assert name in AREAS
        return self.root / name

    def new_log(self, name: str) -> Path:
        path = self.area("logs") / f"{name}.log"
        path.unlink(missing_ok=True)
        return path

    def entry(
        self,
        area: str,
        name: str,
        fill: Callable[[Path], object],
        is_current: Callable[[Path], bool] = lambda _: True,
    ) -> Path:
        """The folder, after calling `fill` on an empty one unless an earlier result still holds."""
        folder = self.area(area) / name
        with self.exclusive(f"{area}-{name}"):
            if not (folder / _COMPLETE).exists():
                self._fill(folder, fill)
            elif folder not in self._checked and (damaged := _damaged_files(folder / _COMPLETE)):
                self._mend(folder, fill, damaged)
            elif not is_current(folder):
                self._fill(folder, fill)
            self._checked.add(folder)
            (folder / _COMPLETE).touch()
        return folder

    def intact(self, area: str, start: str, holding: str, most: int) -> Iterator[Path]:
        """The latest entries whose names begin so and that hold that file. None is waited for."""
        folders = (path.parent for path in self.area(area).glob(f"{start}*/{holding}"))
        seals = {folder: change_mark(folder / _COMPLETE) for folder in folders}
        times = {folder: mark[2] for folder, mark in seals.items() if mark}
        for folder in sorted(times, key=times.__getitem__, reverse=True)[:most]:
            lock = FileLock(self._lock_path(f"{area}-{folder.name}"))
            with suppress(Timeout), lock.acquire(blocking=False):
                if (folder / _COMPLETE).exists() and not _damaged_files(folder / _COMPLETE):
                    yield folder

    def is_new(self, folder: Path) -> bool:
        """Whether this very call has filled the entry."""
        return folder in self._filled

    def _fill(self, folder: Path, fill: Callable[[Path], object]) -> None:
        (folder / _COMPLETE).unlink(missing_ok=True)
        try:
            fill(empty_folder(folder))
            _write_seal(folder / _COMPLETE, with_hashes=folder.parent.name in _HASHED_AREAS)
        except BaseException:
            remove_folder(folder, ignore_errors=True)
            raise
        self._filled.add(folder)

    def _mend(self, folder: Path, fill: Callable[[Path], object], damaged: Sequence[Path]) -> None:
        self.reporter.note(f"The cache's {damaged[0]} is damaged or gone, so it is made again.")
        # Installers link files from their own caches, which then have the same damage.
        linked = {path: path.stat() for path in damaged if path.is_file()}
        linked = {path: status for path, status in linked.items() if status.st_nlink > 1}
        for package in self.area("downloads").glob("packages/*"):
            twins = (package / path.relative_to(folder) for path in linked)
            if any(t.is_file() and t.samefile(path) for t, path in zip(twins, linked, strict=True)):
                remove_folder(package)
        old_seal = (folder / _COMPLETE).read_bytes()
        self._fill(folder, fill)
        for path, old in linked.items():
            new = path.stat() if path.is_file() else None
            if new and os.path.samestat(new, old) and new.st_mtime_ns == old.st_mtime_ns:
                (folder / _COMPLETE).write_bytes(old_seal)  # the new one vouches for the damage
                raise StepError(f"{path} is damaged in uv's cache too. Run `uv cache clean` first.")

    def scratch(self) -> Scratch:
        """Those that killed processes left are swept here."""
        work = self.area("work")
        work.mkdir(parents=True, exist_ok=True)
        with self.exclusive(_SCRATCH):
            for old in work.glob(f"{_SCRATCH}*"):
                with suppress(Timeout):
                    lock = FileLock(old / "lock")
                    lock.acquire(blocking=False)
                    lock.release()  # Windows cannot delete a file that is open
                    remove_folder(old, ignore_errors=True)
            return Scratch(Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=work)))

    def exclusive(self, name: str) -> AbstractContextManager[object]:
        return waited_for(FileLock(self._lock_path(name)), f"using {name}", self.reporter)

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
                    remove_folder(entry)
                else:
                    entry.unlink()

    def _lock_path(self, name: str) -> Path:
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return self.root / "locks" / f"{name}.lock"


def waited_for(lock: BaseFileLock, what: str, reporter: Reporter) -> AbstractContextManager[object]:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        with reporter.step(f"Wait for another wheelmill, which is {what}"):
            return lock.acquire()


def _last_used(entry: Path) -> float:
    """When an entry was last asked for. For anything else, when some part of it last changed."""
    if (entry / _COMPLETE).exists():
        return (entry / _COMPLETE).stat().st_mtime
    return max(path.lstat().st_mtime for path in (entry, *entry.glob("*"), *entry.glob("*/*")))


def _write_seal(seal: Path, *, with_hashes: bool) -> None:
    """List the files of the folder that `seal` lies in, so that later damage shows."""
    top, marks = seal.parent, {}
    for folder, inner, names in os.walk(top):
        inner[:] = (name for name in inner if name not in _UNSEALED)
        for name in names:
            path = f"{folder}/{name}"
            marks[os.path.relpath(path, top)] = _mark(path, with_hashes)
    write_text(seal, json.dumps({"with_hashes": with_hashes, "files": marks}))


def _damaged_files(seal: Path) -> list[Path]:
    try:
        listed = json.loads(seal.read_bytes())
        marks, with_hashes, top = listed["files"].items(), listed["with_hashes"], str(seal.parent)
    except (ValueError, LookupError, TypeError, AttributeError):
        return [seal]
    paths = ((f"{top}/{name}", mark) for name, mark in marks)
    return [Path(path) for path, mark in paths if _mark(path, with_hashes) != mark]


def _mark(path: str, with_hashes: bool) -> str | int | None:
    """It takes text, since a Path for each of a toolchain's files would double the time."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_hashed = with_hashes and stat.S_ISREG(status.st_mode)
    return sha256_file(Path(path)) if is_hashed else status.st_size
