"""How well a wheel serves a GPU, and from which driver on.

Projects compile some files for some GPUs on purpose, and choose among them as they run. With no
promise to go by, the code itself must tell such a file from one that was left short.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from wheelmill._profile.gpu_support import Unit, driver_needs, own_gpus, toolkit_need
from wheelmill._targets.gpus import Arch, Target, runs_on
from wheelmill._targets.label import without_cuda_version
from wheelmill._targets.toolkits import driver_for_cubins, driver_for_gpu

SupportLevel = Literal["native", "ptx", "partly", "none"]

_MANGLED = re.compile(r"_ZN?L?(?=\d)")
_NVIDIAS_KERNEL = re.compile(r"_ZN\d+(?:cu(?:blas|dnn|sparse|solver)\d|cask_|xmma_)")
_LENGTH = re.compile(r"L?(\d{1,6})")


@dataclass(frozen=True)
class GpuSupport:
    """native: all code that is meant for it has a cubin. ptx: all of that runs, some as PTX."""

    level: SupportLevel
    driver: int | None = None  # the oldest branch that runs it all, such as 525
    driver_for_some: int | None = None  # an older one, which runs a part
    has_some_cubins: bool = False  # though its level is ptx
    for_other_gpus: int = 0  # source files that have no code for it, and are taken to need none

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if value}


class _Batch:
    """The files of one library that were compiled alike. A large wheel has a few dozen."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.units, self.first = units, units[0]
        self.targets = self.first.fatbin.targets
        self.gpus = frozenset(own_gpus(units))
        self.family = without_cuda_version(self.first.library.path)

    @cached_property
    def templates_by_unit(self) -> list[frozenset[str]]:
        return [_templates(unit) for unit in self.units]

    @cached_property
    def templates(self) -> frozenset[str]:
        return frozenset().union(*self.templates_by_unit)


class Coverage:
    def __init__(self, units: Sequence[Unit]) -> None:
        alike: dict[object, list[Unit]] = defaultdict(list)
        for unit in units:
            code = (
                (i.target, i.stated_target, i.toolkit, i.compression) for i in unit.fatbin.images
            )
            alike[unit.library.path, unit.exceptions, frozenset(code)].append(unit)
        self._batches = list(map(_Batch, alike.values()))
        self._linked_in = _linked_in(self._batches)

    def gaps(self, gpu: Arch) -> list[Unit]:
        """The files that lack code for the GPU, less those that are for other GPUs only."""
        serving, lacking = self._split(gpu)
        own = (batch for batch in lacking if batch not in self._linked_in)
        return [unit for batch in own for unit in _left_short(batch, serving, gpu)]

    def support(self, gpu: Arch) -> GpuSupport:
        serving, lacking = self._split(gpu)
        own = [batch for batch in serving if not batch.first.is_nvidias]
        if all(batch.first.is_nvidias for batch in self._batches):
            own = serving
        if not own:
            return GpuSupport("none")
        gaps = self.gaps(gpu)
        is_native = [batch.first.is_native_on(gpu) for batch in serving]
        level: SupportLevel = "partly" if gaps else "native" if all(is_native) else "ptx"
        driver = max(driver_for_gpu(gpu), _driver_for_all(serving, gpu))
        for_some = max(driver_for_gpu(gpu), _driver_for_some(own, gpu))
        return GpuSupport(
            level,
            driver or None,
            driver_for_some=for_some if 0 < for_some < driver else None,
            has_some_cubins=level == "ptx" and any(batch.first.is_native_on(gpu) for batch in own),
            for_other_gpus=sum(len(batch.units) for batch in lacking) - len(gaps),
        )

    def _split(self, gpu: Arch) -> tuple[list[_Batch], list[_Batch]]:
        wanted = [batch for batch in self._batches if batch.first.is_meant_for(gpu)]
        serving = [batch for batch in wanted if batch.first.serves(gpu)]
        return serving, [batch for batch in wanted if batch not in serving]


def _linked_in(batches: Sequence[_Batch]) -> set[_Batch]:
    """What came from NVIDIA's static libraries, which choose among their files as they run.

    Few of those files are known by their kernels. But a linker puts a project's own files first,
    so in a library that has some, those that are compiled unlike its first are taken for NVIDIA's.
    """
    hosts = {
        batch.first.library.path
        for batch in batches
        if any(_NVIDIAS_KERNEL.match(name) for unit in batch.units for name in unit.fatbin.kernels)
    }
    firsts = {batch.first.library.path: batch for batch in reversed(batches)}
    return {
        batch
        for batch in batches
        if (path := batch.first.library.path) in hosts and batch.targets != firsts[path].targets
    }


def _left_short(batch: _Batch, serving: Sequence[_Batch], gpu: Arch) -> Sequence[Unit]:
    is_unreadable = not batch.targets
    is_misnamed = any(runs_on(code, gpu) for code in batch.targets)
    if not serving or is_unreadable or is_misnamed or batch.first.exceptions:
        return batch.units
    # Code with a suffix uses instructions that other GPUs lack.
    if all(code.arch.suffix for code in batch.targets):
        return ()
    # Of libraries for several CUDA versions side by side, a package loads just one.
    path = batch.first.library.path
    family = {other.first.library.path for other in serving if other.family == batch.family}
    if family and path not in family:
        return ()
    # A file that shares no GPU with another was not built from the same list less an entry.
    apart = [other for other in serving if other.gpus.isdisjoint(batch.gpus)]
    if len(apart) == len(serving) and all(_is_later(code, gpu) for code in batch.targets):
        return ()
    provided = frozenset().union(*(other.templates for other in apart))
    if not provided:
        return batch.units
    named = zip(batch.units, batch.templates_by_unit, strict=True)
    return [unit for unit, templates in named if not templates or not templates <= provided]


def _is_later(code: Target, gpu: Arch) -> bool:
    return code.arch.plain > gpu


def _templates(unit: Unit) -> frozenset[str]:
    """Its kernels' names without their arguments."""
    return frozenset(map(_bare_name, unit.working_kernels))


def _bare_name(kernel: str) -> str:
    """`gemm` for `void ns::gemm<half>(half*)`. Demangling thousands of them would take seconds."""
    start = _MANGLED.match(kernel)
    name, at = kernel, start.end() if start else len(kernel)
    while length := _LENGTH.match(kernel, at):
        at = length.end() + int(length[1])
        name = kernel[length.end() : at]
    return name


def _driver_for_all(serving: Sequence[_Batch], gpu: Arch) -> int:
    by_library: dict[str, int] = {}
    for unit in (batch.first for batch in serving):
        floors = (need.driver for need in driver_needs(unit, gpu))
        by_library[unit.library.path] = max([by_library.get(unit.library.path, 0), *floors])
    by_family: dict[str, int] = {}
    for path, driver in by_library.items():
        family = without_cuda_version(path)
        by_family[family] = min(driver, by_family.get(family, driver))
    return max(by_family.values())


def _driver_for_some(serving: Sequence[_Batch], gpu: Arch) -> int:
    # A library launches all of its kernels through one runtime, which is its newest toolkit's.
    runtimes: dict[str, int] = defaultdict(int)
    for unit in (batch.first for batch in serving):
        floors = (driver_for_cubins(i.toolkit) for i in unit.images_for(gpu) if i.toolkit)
        runtimes[unit.library.path] = max([runtimes[unit.library.path], *floors])
    drivers = []
    for unit in (batch.first for batch in serving):
        if unit.is_loose:
            drivers += [need.driver for need in map(toolkit_need, unit.images_for(gpu)) if need]
        else:
            floors = (need.driver for need in driver_needs(unit, gpu))
            drivers.append(max([runtimes[unit.library.path], *floors]))
    return min(drivers, default=0)
