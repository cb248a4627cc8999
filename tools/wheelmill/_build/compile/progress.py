"""How many files a compile has done, how many are left, and how long those may take."""

import re
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from statistics import fmean

from wheelmill._base.units import format_duration
from wheelmill._build.compile.journal import Finished, Journal
from wheelmill._payloads.compiler_shim.shared import PLANNED
from wheelmill._project.compile_times import Times

_NINJA_PROGRESS = re.compile(r"\[(\d+)/(\d+)\]")


@dataclass
class Tally:
    """What is left is known from a shard's list, setuptools or ninja, and otherwise guessed."""

    expected: Sequence[str] | None = None  # all the sources, where they have been listed
    times: Times = field(default_factory=dict)  # from earlier builds
    kept: Collection[str] = ()  # the sources whose objects an earlier build has left
    gpus: int = 1
    jobs: int = 1
    _started: float = field(default_factory=time.monotonic)
    _ninja: tuple[int, int] | None = None

    def expect(self, *identities: str) -> None:
        self.expected = [identity.partition("\t")[0] for identity in identities]

    def for_our_gpus(self, times: Times) -> dict[str, float]:
        return {n: each * (self.gpus if n.endswith(".cu") else 1) for n, each in times.items()}

    def see(self, line: str) -> None:
        if found := _NINJA_PROGRESS.match(line):
            self._ninja = int(found[1]), int(found[2])

    def text(self, journal: Journal, project: Path) -> str:
        """Empty until something is known."""
        finished = journal.finished
        done = {each.source for each in finished}
        if self.expected is not None:
            left = _without(self.expected, finished)
            return self._sentence(finished, left, len(left))
        # Cython's and SWIG's sources are compiled under another suffix.
        stems = {PurePosixPath(name).with_suffix("") for name in done}
        left = [n for n in journal.lines[PLANNED] if PurePosixPath(n).with_suffix("") not in stems]
        steps_done, steps = self._ninja or (0, 0)
        if not finished and steps_done:  # the shim is not there to count, as on Windows
            return f"{steps_done} of {steps} steps done"
        if steps > steps_done or left:
            return self._sentence(finished, left, max(len(left), steps - steps_done))
        if not finished:
            return ""
        left = [] if self._ninja else sorted(self._likely(done, project) - done)
        return self._sentence(finished, left, len(left), is_guess=bool(left))

    def _likely(self, done: set[str], project: Path) -> set[str]:
        """Those of an earlier build, and those that lie beside a compiled one of their kind."""
        kinds = {(PurePosixPath(name).parent, PurePosixPath(name).suffix) for name in done}
        beside = (
            str(folder / path.name)
            for folder, suffix in kinds
            for path in (project / folder).glob(f"*{suffix}")
        )
        return {*self.times, *beside}

    def _sentence(
        self, finished: Sequence[Finished], left: Sequence[str], count: int, is_guess: bool = False
    ) -> str:
        files = "1 file" if len(finished) == 1 else f"{len(finished)} files"
        text = f"{files} done, {'perhaps ' if is_guess else ''}{count} left"
        seconds = self._seconds(finished, left, count)
        return f"{text}, about {format_duration(seconds)} to go" if seconds else text

    def _seconds(self, finished: Sequence[Finished], left: Sequence[str], count: int) -> float:
        """A file takes what it took before, or else the mean of those of its kind."""
        fresh = {each.source: each.seconds for each in finished if each.seconds is not None}
        if not (known := self.for_our_gpus(self.times) | fresh):
            return 0
        # Quick files end first, so the mean is too low while slow ones are still running.
        pace = (time.monotonic() - self._started) * self.jobs / len(finished) if fresh else 0
        usual = {"": max(pace, fmean(known.values()))}
        for suffix in {PurePosixPath(name).suffix for name in left}:
            alike = [each for name, each in known.items() if name.endswith(suffix)]
            usual[suffix] = max(pace, fmean(alike or known.values()))
        new = (name for name in left if name not in self.kept)
        costs = [known.get(name, usual[PurePosixPath(name).suffix]) for name in new]
        costs += [usual[""]] * (count - len(left))
        return max(sum(costs) / self.jobs, *costs) if costs else 0


def _without(sources: Sequence[str], finished: Sequence[Finished]) -> list[str]:
    """A source may be compiled several times, with other options."""
    return list((Counter(sources) - Counter(each.source for each in finished)).elements())
