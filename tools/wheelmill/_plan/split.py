"""Part a cell's wheels among build jobs, and say which compiles go to shards first.

Work is counted in minutes of one core. docs/guides/workflows.md has these rules in words.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from packaging.version import Version

from wheelmill._plan.effort import Effort, Sources
from wheelmill._plan.variant import CompiledVariant

# A guess at what any compile costs besides its sources: its environment, bindings and gate.
_SET_UP = 6.0
# Each Python installs a torch of its own, and a hosted runner has 14 GB of disk.
_MOST_TORCHES = 3


class Part(NamedTuple):
    """Build jobs that take the shares of the same shards."""

    suffix: str  # of the cell's name
    jobs: Mapping[str, list[CompiledVariant]]  # the wheels of each, by what it adds to the suffix
    shards: int = 0
    sharded: Sequence[CompiledVariant] = ()  # what the shards compile for


@dataclass(frozen=True)
class Sizing:
    room: float  # the work that a job is given
    sources: Mapping[str, Sources]  # by package
    ties: Mapping[str, str]  # packages that require one another have one value, and one job
    stretch: float = 1  # how much more a job must take, if there would be too many


@dataclass(frozen=True)
class _Batch:
    variants: list[CompiledVariant]
    efforts: Mapping[str, Effort]
    stretch: float

    @cached_property
    def packages(self) -> dict[str, CompiledVariant]:
        """Each with its wheel for its first Python."""
        return {variant.name: variant for variant in reversed(self.variants)}

    @cached_property
    def pythons(self) -> list[str]:
        return list(dict.fromkeys(v.own_python for v in self.variants if v.own_python))

    @property
    def torches(self) -> set[str]:
        return {variant.torch for variant in self.variants if variant.torch}

    @property
    def asked(self) -> int | None:
        """The number of shards in the matrix. It is meant for the kernels, not the CPU wheel."""
        entries = (v.package.entry for v in self.packages.values() if v.cuda)
        most = max((entry.shards for entry in entries if entry and entry.shards), default=0)
        return ceil(most / self.stretch) if most == 1 or most > self.stretch else None

    @property
    def effort(self) -> Effort:
        own = [self.efforts[name] for name in self.packages]
        return Effort(sum(each.once for each in own), sum(each.each for each in own))

    @property
    def total(self) -> float:
        compiles = {(variant.name, variant.own_python) for variant in self.variants}
        return self.effort.once + sum(self.efforts[name].each + _SET_UP for name, _ in compiles)

    def joined(self, other: "_Batch") -> "_Batch":
        return replace(self, variants=[*self.variants, *other.variants])

    def of_pythons(self, pythons: Sequence[str]) -> list[CompiledVariant]:
        return [variant for variant in self.variants if variant.own_python in (*pythons, None)]


def split(variants: list[CompiledVariant], sizing: Sizing, is_first: bool) -> list[Part]:
    """`is_first`: no cell of an earlier torch has built the wheels that serve every torch."""
    room, efforts = sizing.room * sizing.stretch, _efforts(variants, sizing)
    whole = _Batch(variants, efforts, sizing.stretch)
    torches = {variant.python for variant in variants if variant.torch}
    if whole.total <= room and (whole.asked or 1) == 1 and len(torches) <= _MOST_TORCHES:
        return [Part("", {"": variants})]
    tied: dict[str, list[CompiledVariant]] = {}
    for variant in variants:
        tied.setdefault(sizing.ties[variant.name], []).append(variant)
    wanted = (each for each in tied.values() if is_first or any(v.pinned_torch for v in each))
    batches = _packed([replace(whole, variants=each) for each in wanted], room)
    return [
        part
        for batch in batches
        for part in _parts(batch, f"-{batch.variants[0].name}" if batches[1:] else "", sizing)
    ]


def _efforts(variants: Sequence[CompiledVariant], sizing: Sizing) -> dict[str, Effort]:
    lists: dict[str, set[frozenset[object]]] = {}
    for variant in variants:
        lists.setdefault(variant.name, set()).add(frozenset(t.arch for t in variant.targets))
    efforts = {}
    for name, variant in {variant.name: variant for variant in variants}.items():
        # Groups that are sliced come from one compile for all their GPUs.
        is_sliced = variant.package.declared.slice
        compiles = [frozenset().union(*lists[name])] if is_sliced else lists[name]
        efforts[name] = sizing.sources[name].effort(sum(map(len, compiles)))
    return efforts


def _packed(small: Sequence[_Batch], room: float) -> list[_Batch]:
    """Each joins the first batch that has its Pythons, its torch and room for it."""
    batches: list[_Batch] = []
    for new in small:
        for index, old in enumerate(batches):
            is_alike = (old.pythons, old.torches) == (new.pythons, new.torches)
            if is_alike and not (old.asked or new.asked) and old.total + new.total <= room:
                batches[index] = old.joined(new)
                break
        else:
            batches.append(new)
    return batches


def _parts(batch: _Batch, suffix: str, sizing: Sizing) -> Iterator[Part]:
    room, (once, each), pythons = sizing.room * sizing.stretch, batch.effort, batch.pythons
    files = sum(len(sizing.sources[name]) for name in batch.packages)
    can_shard = batch.variants[0].platform.is_linux and batch.asked != 1
    shards = (batch.asked or min(ceil((once + each) / room), files)) if can_shard else 1
    if shards > 1 and each > once and pythons[1:]:
        # Its Pythons have little in common, so that each needs shards of its own.
        for python in pythons:
            own = batch.of_pythons([python])
            yield Part(f"{suffix}-py{python}", {"": own}, shards, own)
        return
    most = max(1, int(room // (each + _SET_UP * len(batch.packages))))
    count = ceil(len(pythons) / (min(most, _MOST_TORCHES) if batch.torches else most))
    jobs = {"": batch.variants}
    if count > 1:
        pythons = sorted(pythons, key=lambda python: Version(python.removesuffix("t")))
        ends = [ceil(len(pythons) * number / count) for number in range(count + 1)]
        groups = [pythons[start:end] for start, end in pairwise(ends)]
        jobs = {f"-py{group[0]}": batch.of_pythons(group) for group in groups}
    # Or each of those jobs would compile the kernels again.
    needs_one = count > 1 and can_shard and once > _SET_UP * sizing.stretch
    yield Part(
        suffix, jobs, shards if shards > 1 else int(needs_one), list(batch.packages.values())
    )
