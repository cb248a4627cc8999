"""Which GPUs and drivers users lose or gain between two wheels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Change
from wheelmill._support.gpu_support import Unit, declared_units, own_gpus, support_of
from wheelmill._support.libraries import without_hash
from wheelmill._support.symbols import demangle, short_name
from wheelmill._targets.gpus import Arch
from wheelmill._targets.rules import GPU_MODELS, describe_gpu
from wheelmill._wheel.facts import Facts

_RANKS = {"none": 0, "partly": 1, "ptx": 2, "native": 2}
_WORDS = {"none": "not at all", "partly": "partly", "ptx": "by PTX", "native": "natively"}
_FUTURE_GPU = Arch(99, 0)


def gpu_changes(old: Facts, new: Facts) -> Iterator[Change]:
    old_units, new_units = declared_units(old), declared_units(new)
    gpus = {*own_gpus([*old_units, *new_units]), *(gpu.arch for gpu in GPU_MODELS), _FUTURE_GPU}
    moves: dict[tuple[str, str], list[str]] = defaultdict(list)
    drivers: dict[tuple[int, int], list[str]] = defaultdict(list)
    thinned: dict[frozenset[str], list[str]] = defaultdict(list)
    for gpu in sorted(gpus):
        before, after = support_of(old_units, gpu), support_of(new_units, gpu)
        name = "future GPUs" if gpu == _FUTURE_GPU else describe_gpu(gpu)
        if before.level != after.level:
            moves[before.level, after.level].append(name)
        if not _is_loss(before.level, after.level) and (
            kernels := _kernels_lost(old_units, new_units, gpu)
        ):
            thinned[kernels].append(name)
        if before.driver and after.driver and before.driver != after.driver:
            drivers[before.driver, after.driver].append(name)

    for (was, now), names in moves.items():
        verb = "Lost" if _is_loss(was, now) else "Gained" if _is_loss(now, was) else "Changed"
        message = f"{verb} {listing(names, 20)}: served {_WORDS[was]} before, {_WORDS[now]} now."
        yield Change("gpu", _is_loss(was, now), message)
    for kernels, names in thinned.items():
        examples = listing(sorted({short_name(demangle(kernel)) for kernel in kernels}), 3)
        yield Change("gpu", True, f"Lost kernels on {listing(names, 20)}: {examples}.")
    for (first, second), names in drivers.items():
        message = f"The oldest driver went from {first} to {second} on {listing(names, 20)}."
        yield Change("driver", second > first, message)


def _is_loss(was: str, now: str) -> bool:
    return _RANKS[now] < _RANKS[was]


def _kernels_lost(old: Sequence[Unit], new: Sequence[Unit], gpu: Arch) -> frozenset[str]:
    """Still in the wheel, but no longer for this GPU. "Partly" or a new exception can hide that."""
    gone = _kernels(unit for unit in new if not unit.serves(gpu))
    if gone:
        gone &= _kernels(unit for unit in old if unit.serves(gpu))
        gone -= _kernels(unit for unit in new if unit.serves(gpu))
    return frozenset(kernel for _, kernel in gone)


def _kernels(units: Iterable[Unit]) -> set[tuple[str, str]]:
    named = ((without_hash(unit.library.path), unit) for unit in units)
    return {(path, kernel) for path, unit in named for kernel in unit.fatbin.kernels}
