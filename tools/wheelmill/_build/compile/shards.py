"""Compile one shard's files. A rehearsal lists the compiles, and the shard then runs its own.

Shards never hear of each other. They agree since each divides the same list by the same rule.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wheelmill._base.errors import listing
from wheelmill._base.files import digest, write_text
from wheelmill._build.compile.backend import Backend, Engine, Run
from wheelmill._build.compile.cures import BackendError
from wheelmill._build.compile.jobs import most_jobs
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.portion import Shard
from wheelmill._build.compile.runs import Runs
from wheelmill._build.engines.linux import LinuxEngine, compile_cache
from wheelmill._payloads.compiler_shim.rehearsal import mark_of
from wheelmill._payloads.compiler_shim.shared import JOINED, LISTED, RAN, SHARE_FAILED
from wheelmill._plan.variant import Variant
from wheelmill._project.compile_times import Times
from wheelmill._project.snapshot import Snapshot

# What the headers of the toolkit and of torch cost any file, as if they were bytes of its own.
_FIXED_BYTES = 10_000
_MOST_LISTINGS = 5


class Compile(NamedTuple):
    identity: str
    gpus: int  # 0 for a source that is not CUDA
    can_be_cached: bool
    files: tuple[tuple[str, int], ...]  # the project's own that it reads, with their sizes

    @property
    def source(self) -> str:
        return self.identity.partition("\t")[0]


@dataclass(frozen=True)
class Shared:
    sources: tuple[str, ...]  # those whose objects this shard has left
    problems: tuple[str, ...]  # what the last build will have to do by itself


def costs(compiles: Sequence[Compile], times: Times) -> dict[str, float]:
    """A source's measured time, or else a guess from its size, scaled to match the measured ones.

    A header counts for each file that reads it by an equal part, so a private one counts whole.
    """
    readers = Counter(name for each in compiles for name, _ in each.files)
    guessed, measured = {}, {}
    for each in compiles:
        size = sum(size / readers[name] for name, size in each.files)
        guessed[each.identity] = (_FIXED_BYTES + size) * (1 + each.gpus)
        if each.source in times:
            measured[each.identity] = times[each.source] * max(1, each.gpus)
    scale = sum(measured.values()) / sum(guessed[name] for name in measured) if measured else 1
    return {identity: cost * scale for identity, cost in guessed.items()} | measured


def divide(costs: Mapping[str, float], total: int, first: int = 0) -> dict[str, int]:
    """The shard of each compile. The dearest goes first, each to the shard that has least."""
    loads = {(first + step) % total + 1: (0.0, 0) for step in range(total)}
    owners = {}
    for identity in sorted(costs, key=lambda identity: (-costs[identity], identity)):
        number = owners[identity] = min(loads, key=loads.__getitem__)
        loads[number] = (loads[number][0] + costs[identity], loads[number][1] + 1)
    return owners


def compile_share(
    runs: Runs, variant: Variant, engine: Engine, files: Snapshot, shard: Shard, times: Times
) -> Shared:
    assert isinstance(engine, LinuxEngine)
    title, needed = f"Compile share {shard} of {variant.wheel}", list[str]()
    for attempts_left in reversed(range(_MOST_LISTINGS)):
        run = Run("name", share={"own": [], "needed": needed})
        with runs.ended(variant, engine, files, title, run) as (backend, stop):
            listed = _listed(backend.journal)
            if attempts_left and (parts := _parts_of_programs(listed, backend.journal)):
                needed = [*needed, *parts]
                continue
            if stop and (stop.cures or not listed):  # it is no placeholder's doing
                raise stop
            own = _own(listed, backend.journal if stop else None, shard, variant.name, times)
            _replay(own, needed, engine, backend)
            break
    finished = backend.journal.finished
    if failed := sorted(backend.journal.lines[SHARE_FAILED]):
        # Within the build, they have what it deleted at its end, or fail in the usual way.
        run = Run("name", share={"own": failed, "needed": needed})
        try:
            with runs.running(variant, engine, files, title, run) as (backend, _):
                finished += backend.journal.finished
        except BackendError as error:
            if error.failure.journal.lines[SHARE_FAILED]:
                raise
            finished += error.failure.journal.finished
    kept = {each.output: each.source for each in finished if each.is_kept}
    unfit = {each.source for each in listed if not each.can_be_cached}
    unfit |= {each.source for each in finished if not each.is_kept}
    return Shared(tuple(kept.values()), tuple(_problems(sorted(unfit), bool(stop))))


def _own(
    listed: Sequence[Compile], stopped: Journal | None, shard: Shard, package: str, times: Times
) -> dict[Compile, float]:
    """This shard's compiles with their costs. `stopped` is the journal of a run that failed."""
    fit = [each for each in listed if each.can_be_cached]
    # How far a run got before it failed is chance, but for what went into the part that it ran.
    marks = _marks_in_what_ran(stopped, "library") if stopped else None
    agreed = [each for each in fit if marks is None or mark_of(each.identity) in marks]
    # Or the first shard would get the dearest file of every package.
    owners = divide(costs(agreed, times), shard.total, first=_number_for(package))
    prices = costs(fit, times)
    return {
        each: prices[each.identity]
        for each in fit
        if owners.get(each.identity, _number_for(each.source) % shard.total + 1) == shard.number
    }


def _number_for(name: str) -> int:
    return int(digest(name), 16)


def in_order(own: Mapping[Compile, float], jobs: int, most: int) -> dict[str, int]:
    """The dearest first, each with its threads. The memory holds `most` compilers.

    A file that would outlast all the others compiles for its GPUs side by side.
    """
    fair = sum(own.values()) / jobs
    huge = [each for each in own if each.gpus > 1 and own[each] > fair]
    spare = max(0, most - min(jobs, len(own))) // max(1, len(huge))
    order = sorted(own, key=own.__getitem__, reverse=True)
    return {each.identity: min(each.gpus, 1 + spare) if each in huge else 1 for each in order}


def _replay(
    own: Mapping[Compile, float], needed: Sequence[str], engine: LinuxEngine, backend: Backend
) -> None:
    threads = in_order(own, backend.tally.jobs, most_jobs(backend))
    backend.tally.expect(*threads, *needed)
    with compile_cache(engine.variant, backend, engine.cacher()) as env:
        write_text(order := backend.work / "replay.json", json.dumps([threads, env]))
        command, what = [backend.work / "cuda/host/replay", order], "Compiling the share"
        own_env = backend.callers_env() | backend.base_env()
        backend.run_tool(command, what, own_env, backend.work, backend.show_progress)


def _problems(unfit: Sequence[str], has_stopped: bool) -> Iterator[str]:
    if unfit:
        yield (
            f"sccache cannot keep what is made of {listing(unfit, 3)}, as when one call compiles "
            "and links, or has -dlto or --keep. That is left to the last build."
        )
    if has_stopped:
        yield (
            "Its build stops where it needs a real object. What it would compile after that is "
            "left to the last build."
        )


def _listed(journal: Journal) -> list[Compile]:
    found = {}
    for identity, gpus, can_be_cached, files in map(json.loads, sorted(journal.lines[LISTED])):
        found[identity] = Compile(identity, gpus, can_be_cached, tuple(map(tuple, files)))
    return list(found.values())


def _marks_in_what_ran(journal: Journal, kind: str) -> set[str]:
    ran = {text.rpartition(" ")[2] for text in journal.lines[RAN]}
    links = (text.split() for text in journal.lines[JOINED])
    return {mark for made, *marks in links if made == kind and ran & {*marks} for mark in marks}


def _parts_of_programs(listed: Sequence[Compile], journal: Journal) -> list[str]:
    """A build may run a program of its own, such as a generator, which must then be real.

    Not one that holds the kernels, such as a test: each shard would compile them all.
    """
    marks = _marks_in_what_ran(journal, "program")
    parts = [each for each in listed if mark_of(each.identity) in marks]
    return [each.identity for each in parts] if sum(bool(p.gpus) for p in parts) <= 1 else []
