"""Compile one shard's files. A first run lists the compiles, and the second does its own.

Shards never hear of each other. They agree since each divides the same list by the same rule.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wheelmill._base.errors import listing
from wheelmill._build.compile.backend import Engine, Run
from wheelmill._build.compile.cures import BackendError
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.portion import Shard
from wheelmill._build.compile.runs import Runs
from wheelmill._payloads.compiler_shim.rehearsal import mark_of
from wheelmill._payloads.compiler_shim.shared import JOINED, LISTED, RAN, SHARE_FAILED, Share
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
    files: Sequence[tuple[str, int]]  # the project's own that it reads, with their sizes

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
    def attempt(title: str, share: Share) -> tuple[Journal, BackendError | None]:
        try:
            run = Run("name", share=share)
            with runs.running(variant, engine, files, title, run) as (backend, _):
                return backend.journal, None
        except BackendError as error:
            return error.failure.journal, error

    share: Share = {"number": 0, "count": shard.total, "owners": {}, "needed": []}
    for _ in range(_MOST_LISTINGS):
        journal, error = attempt(f"List the compiles of {variant.wheel}", share)
        listed = _listed(journal)
        if not (needed := _parts_of_programs(listed, journal)):
            break
        share["needed"] += needed
    if error and (error.cures or not listed):  # it is no placeholder's doing
        raise error
    if error:
        # How far a build got before it stopped is chance, but for what went into the part that ran.
        marks = _marks_in_what_ran(journal, "library")
        listed = [each for each in listed if mark_of(each.identity) in marks]
    fit = [each for each in listed if each.can_be_cached]
    # Or the first shard would get the dearest file of every package.
    first = int(mark_of(variant.name), 16)
    share |= {"number": shard.number, "owners": divide(costs(fit, times), shard.total, first)}
    journal, error = attempt(f"Compile share {shard} of {variant.wheel}", share)
    if error and journal.lines[SHARE_FAILED]:
        raise error
    unfit = {each.source for each in listed if not each.can_be_cached}
    unfit |= {each.source for each in journal.finished if not each.is_kept}
    problems = []
    if unfit:
        problems.append(
            f"sccache cannot keep what is made of {listing(sorted(unfit), 3)}, as when one call "
            "compiles and links, or has -dlto or --keep. That is left to the last build."
        )
    if error:
        problems.append(
            "Its build stops where it needs a real object. What it would compile after that is "
            "left to the last build."
        )
    return Shared(tuple(each.source for each in journal.finished if each.is_kept), tuple(problems))


def _listed(journal: Journal) -> list[Compile]:
    found = (Compile(*json.loads(text)) for text in sorted(journal.lines[LISTED]))
    return list({each.identity: each for each in found}.values())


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
