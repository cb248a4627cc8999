"""Carry compiled objects from one build to another, in dist/.shards.

A share is a folder of sccache's own entries. sccache finds each by all that went into it, so one
that does not fit a build is never used by it. An entry's name ends in the hash of its bytes.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from statistics import fmean

from wheelmill._base.errors import InputError, listing
from wheelmill._base.files import atomic_path, remove_folder, write_text
from wheelmill._base.stored import StoredFormat
from wheelmill._base.units import format_duration
from wheelmill._build.compile.backend import Backend
from wheelmill._build.compile.idle import repeating
from wheelmill._build.compile.portion import Portion, Shard
from wheelmill._build.compile.sccache import is_shared, local_part, with_room_for
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._project.compile_times import (
    SECONDS,
    TIMES_FILE,
    Times,
    longest,
    read_times,
    write_times,
)
from wheelmill._targets.cuda import cuda_label

_ENTRY = re.compile(r"([0-9a-f]{64})-([0-9a-f]{16})")
_UNFINISHED, _FACTS = "unfinished", "share.json"
_FORMAT = StoredFormat(1, "")
_CLOCK_SLACK = 2  # seconds by which a file's time may lag
# Worth a note: the longest share is this multiple of their mean, and these seconds over it.
_UNEVEN, _WORTH_SAVING = 1.2, 60


@dataclass(frozen=True)
class _Share:
    folder: Path
    cache: str | None  # the path that its keys hold
    times: Times

    @classmethod
    def read(cls, folder: Path) -> "_Share":
        """Its entries serve even if what it says of itself is lost."""
        with suppress(OSError, InputError):
            return _FORMAT.read(
                folder,
                (folder / _FACTS).read_bytes(),
                lambda said: cls(
                    folder, str(said["cache"]), SECONDS.validate_python(said["times"])
                ),
            )
        return cls(folder, None, {})

    @property
    def shard(self) -> Shard | None:
        with suppress(InputError):
            return Shard.parse(self.folder.name)
        return None

    def entries(self) -> dict[str, Path]:
        found = ((_ENTRY.fullmatch(path.name), path) for path in sorted(self.folder.glob("*")))
        return {name[1]: path for name, path in found if name}


def _cell_folder(top: Path, variant: CompiledVariant) -> Path:
    """Pythons and torches lie together, as they have objects in common."""
    return top / f"{variant.name}-{cuda_label(variant.cuda)}-{variant.platform}"


@contextmanager
def exchanged(
    store: Mapping[str, str], variant: CompiledVariant, backend: Backend
) -> Iterator[dict[str, str]]:
    """Put the shares into sccache's store, and this run's objects into a share as they come.

    Yields the store's settings. Its server must start and stop within the block.
    """
    portion, run = backend.portion, backend.run
    if not (store and portion.folder) or (run.rehearsal and not run.share):
        yield dict(store)
        return
    cell, local = _cell_folder(portion.folder, variant), Path(store["SCCACHE_DIR"])
    own = cell / (
        f"{portion.shard.number}-of-{portion.shard.total}" if portion.shard else _UNFINISHED
    )
    shares = [_Share.read(folder) for folder in sorted(cell.glob("*/"))]
    shares = [share for share in shares if share.folder == own or not portion.shard]
    shares = [] if backend.is_clean else shares
    taken = _take(shares, local, backend)
    backend.tally.kept = {name for share in shares for name in share.times}
    backend.tally.times = longest(backend.tally.times, *(share.times for share in shares))
    # sccache has one store at a time. A shared one carries the objects by itself.
    store = with_room_for(local_part(store), sum(taken.values())) if taken else dict(store)
    if portion.shard or portion.deadline is not None:
        giver = _Giver(None if is_shared(store) else local, own, set(taken), backend)
        try:
            with repeating(giver.try_to_give):
                yield store
        finally:
            giver.give(is_last=True)
    else:
        yield store
    if not portion.shard:
        _say_what_was_ready([share for share in shares if share.shard], variant, backend)
        if shares or portion.deadline is not None:
            _leave_times(shares, portion.folder, variant.name, backend)


def _take(shares: Sequence[_Share], store: Path, backend: Backend) -> dict[str, int]:
    """The size of each sound entry, by its key."""
    taken, reporter, here = {}, backend.toolbox.reporter, str(backend.toolbox.cache.root)
    # Older than what this run will use or make, which is how those are known.
    earlier = time.time() - 2 * _CLOCK_SLACK
    for share in shares:
        if share.cache not in (None, here):
            message = (
                f"The share in {share.folder} was made with the cache at {share.cache}, and "
                f"objects are known by their paths. To use it, set WHEELMILL_CACHE_DIR to that."
            )
            reporter.note_once(share.cache, message)
        damaged = 0
        for key, path in share.entries().items():
            content = path.read_bytes() if path.is_file() else b""
            if path.name != _entry_name(key, content):
                damaged += 1
                continue
            with atomic_path(place := store / key[0] / key[1] / key) as partial:
                partial.write_bytes(content)
            os.utime(place, (earlier, earlier))
            taken[key] = len(content)
        if damaged:
            message = f"{damaged} of the files in {share.folder} are damaged, and are passed over."
            reporter.note_once(share.folder, message)
    return taken


def _entry_name(key: str, content: bytes) -> str:
    return f"{key}-{sha256(content).hexdigest()[:16]}"


class _Giver:
    """Copies what a run makes or uses. sccache sets an entry's time whenever it reads it."""

    def __init__(self, store: Path | None, own: Path, given: set[str], backend: Backend) -> None:
        self._store, self._own, self._given, self._backend = store, own, given, backend
        self._started = self._looked = time.time() - _CLOCK_SLACK
        self._times: Times | None = None
        self._earlier_times = _Share.read(own).times

    def try_to_give(self) -> None:
        with suppress(OSError):  # the last time will report it
            self.give()

    def give(self, is_last: bool = False) -> None:
        """Until the last time, it looks only where an entry has been added."""
        since, self._looked = self._looked, time.time() - _CLOCK_SLACK
        for folder in self._store.glob("?/?") if self._store else ():
            if is_last or folder.stat().st_mtime >= since:
                for path in folder.glob("?" * 64):
                    self._give(path)
        if (times := longest(self._earlier_times, self._backend.journal.times)) != self._times:
            facts = {"cache": str(self._backend.toolbox.cache.root), "times": times}
            write_text(self._own / _FACTS, _FORMAT.to_json(facts))
            self._times = times

    def _give(self, path: Path) -> None:
        # sccache may have dropped it, and a container's may be root's alone.
        with suppress(FileNotFoundError, PermissionError):
            if path.name not in self._given and path.stat().st_mtime >= self._started:
                content = path.read_bytes()
                for damaged in self._own.glob(f"{path.name}-*"):
                    damaged.unlink()
                with atomic_path(self._own / _entry_name(path.name, content)) as partial:
                    partial.write_bytes(content)
                self._given.add(path.name)


def _say_what_was_ready(
    shares: Sequence[_Share], variant: CompiledVariant, backend: Backend
) -> None:
    shards, finished = {share.shard for share in shares if share.shard}, backend.journal.finished
    if not (shards and finished):
        return
    fresh = [each.source for each in finished if each.seconds is not None]
    text = f"{variant.name}: {len(finished) - len(fresh)} of {len(finished)} files were ready."
    total = max(shard.total for shard in shards)
    if fresh:
        text += f" This build compiled {listing(fresh, 3)}."
    if fresh and (missing := [n for n in range(1, total + 1) if (n, total) not in shards]):
        text += f" There is no share {listing(f'{number}/{total}' for number in missing)}."
    backend.toolbox.reporter.note_once(text, text)


def _leave_times(shares: Sequence[_Share], top: Path, package: str, backend: Backend) -> None:
    if not (times := longest(backend.journal.times, *(share.times for share in shares))):
        return
    packages = dict(backend.portion.times)
    with suppress(InputError):
        packages |= read_times(top)
    write_times(top, packages | {package: longest(packages.get(package, {}), times)})
    loads = [sum(backend.tally.for_our_gpus(s.times).values()) for s in shares if s.shard]
    if not loads or package in backend.portion.times:
        return
    if max(loads) > max(_UNEVEN * fmean(loads), fmean(loads) + _WORTH_SAVING):
        backend.toolbox.reporter.note_once(
            (package, TIMES_FILE),
            f"{package}: Its shares took from {format_duration(min(loads))} to "
            f"{format_duration(max(loads))} of one core. To even them, copy {top / TIMES_FILE} "
            "into the folder of your matrix, and commit it.",
        )


def forget_unfinished(portion: Portion, variants: Sequence[Variant]) -> None:
    """Once all the wheels are made. The shards' own shares stay, for whoever put them there."""
    for variant in variants:
        if portion.folder and isinstance(variant, CompiledVariant):
            cell = _cell_folder(portion.folder, variant)
            remove_folder(cell / _UNFINISHED, ignore_errors=True)
            with suppress(OSError):  # they hold more
                cell.rmdir()
                portion.folder.rmdir()
