"""What the one install command gives a machine, and whether to advise it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wheelmill._base.units import format_size
from wheelmill._index.advice import Advice
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._profile.variant_fit import cuda_of_driver
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.toolkits import driver_for_gpu, driver_for_ptx

# What installers check by a wheel's name and by its link.
_SEEN_BY_INSTALLERS = ("platform", "python", "glibc")


@dataclass(frozen=True)
class Pick:
    copy: AutoEntry
    source: Entry
    since_driver: int | None = None  # set where the driver is not known, and matters


@dataclass(frozen=True)
class AutoAdvice:
    """A tool has a pick only if that serves the machine as well as the recommended wheel does."""

    uv: Sequence[Pick]  # by the driver, oldest first. There is one where that is known
    pip: Pick | None

    def picks_of(self, tool: str) -> Sequence[Pick]:
        return self.uv if tool == "uv" else [self.pip] if self.pip else []


def advise_auto(copies: Iterable[AutoEntry], advice: Advice) -> AutoAdvice:
    if not advice.recommended:
        return AutoAdvice((), None)
    sources = {entry.file: entry for entry in advice.entries}
    version = advice.recommended.auto_version
    seen = [
        copy
        for copy in copies
        if copy.wheel.version == version
        and copy.source in sources
        and not any(
            remark.status == "fails" and remark.topic in _SEEN_BY_INSTALLERS
            for remark in advice.remarks[copy.source]
        )
    ]

    def pick(copy: AutoEntry | None, since_driver: int | None = None) -> Pick | None:
        is_good = copy and advice.is_as_good(sources[copy.source])
        return Pick(copy, sources[copy.source], since_driver) if copy and is_good else None

    # With several GPUs, uv looks at the newest alone.
    gpu = max((device.arch for device in advice.machine.devices), default=None)
    plain = _plain(seen)
    if not gpu:
        picks = [pick(plain)]
    elif driver := advice.machine.driver:
        picks = [pick(_variant(seen, gpu, cuda_of_driver(driver.major)) or plain)]
    else:
        picks = [pick(*step) for step in _by_driver(seen, gpu)] or [pick(plain)]
    return AutoAdvice(list(filter(None, picks)) if all(picks) else (), pick(plain))


def _plain(copies: Iterable[AutoEntry]) -> AutoEntry | None:
    plain = (copy for copy in copies if not copy.properties)
    return max(plain, key=lambda copy: (not copy.is_pure, copy.wheel.build), default=None)


def _variant(copies: Iterable[AutoEntry], gpu: Arch, cuda: Cuda) -> AutoEntry | None:
    ranks = [
        (copy.properties.rank(gpu, cuda), copy)
        for copy in sorted(copies, key=lambda copy: copy.wheel.variant or "")
        if copy.properties and copy.properties.takes_gpu(gpu) and copy.properties.takes_driver(cuda)
    ]
    return max(ranks, key=lambda row: row[0])[1] if ranks else None


def _by_driver(copies: Sequence[AutoEntry], gpu: Arch) -> list[tuple[AutoEntry, int]]:
    """Each variant that the GPU can get, with the driver from which on it does."""
    bounds = (cuda for copy in copies if copy.properties for cuda in copy.properties.lower_bounds)
    steps: list[tuple[AutoEntry, int]] = []
    for driver in sorted({max(driver_for_gpu(gpu), driver_for_ptx(cuda)) for cuda in bounds}):
        copy = _variant(copies, gpu, cuda_of_driver(driver))
        if copy and not (steps and steps[-1][0] is copy):
            steps.append((copy, driver))
    return steps


def describe_picks(picks: Sequence[Pick]) -> str:
    """Such as `cu128-sm90 (1.2 MB), or cu130-sm90 (1.1 MB) from driver 580`."""
    first, *later = picks
    words = (f"{_name(pick)} from driver {pick.since_driver}" for pick in later)
    return ", or ".join([_name(first), *words])


def _name(pick: Pick) -> str:
    return f"{pick.source.wheel.index_name} ({format_size(pick.copy.size)})"
