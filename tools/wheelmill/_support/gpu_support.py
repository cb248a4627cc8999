"""How well a wheel serves a GPU, and from which driver on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from wheelmill._support.libraries import cuda_major_of, is_toolkit
from wheelmill._targets import toolkits
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, best_code, runs_on
from wheelmill._targets.label import without_cuda_version
from wheelmill._wheel.facts import Facts, Fatbin, Library
from wheelmill._wheel.record import GpuException

SupportLevel = Literal["native", "ptx", "partly", "none"]


@dataclass(frozen=True)
class GpuSupport:
    """native: all code has a cubin. ptx: all of it runs, some compiled by the driver."""

    level: SupportLevel
    driver: int | None = None  # the oldest branch, such as 525; None where nothing runs

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if value}


@dataclass(frozen=True)
class Unit:
    """Device code that loads as one: a GPU either has all of its kernels or none."""

    library: Library
    fatbin: Fatbin
    exceptions: tuple[GpuException, ...]

    def is_meant_for(self, gpu: Arch) -> bool:
        declared = [code for exception in self.exceptions for code in exception.targets]
        return not declared or any(runs_on(code, gpu) for code in declared)

    def serves(self, gpu: Arch) -> bool:
        return best_code(self.fatbin.targets, gpu) is not None

    def is_native_on(self, gpu: Arch) -> bool:
        code = best_code(self.fatbin.targets, gpu)
        return code is not None and code.kind == "cubin"


@dataclass(frozen=True, order=True)
class DriverNeed:
    driver: int
    cause: Literal["toolkit", "compression", "ptx"]
    detail: str


def units_of(library: Library, exceptions: Sequence[GpuException]) -> list[Unit]:
    # nvcc leaves a fatbin for a .cu file that has no kernels, and nothing is launched from it.
    fatbins = [fatbin for fatbin in library.fatbins if fatbin.kernels or fatbin.unknown_entries]
    if fatbins and is_toolkit(library.name):
        # NVIDIA's libraries keep fatbins for each GPU apart, and choose among them as they run.
        unknown = tuple(entry for fatbin in fatbins for entry in fatbin.unknown_entries)
        images = tuple(image for fatbin in fatbins for image in fatbin.images)
        fatbins = [Fatbin(images, unknown_entries=unknown)]
    return [
        Unit(library, fatbin, tuple(e for e in exceptions if _selects(e, library, fatbin)))
        for fatbin in fatbins
    ]


def own_gpus(units: Iterable[Unit]) -> tuple[Arch, ...]:
    return tuple(sorted({code.arch.plain for unit in units for code in unit.fatbin.targets}))


def _selects(exception: GpuException, library: Library, fatbin: Fatbin) -> bool:
    if exception.library and not path_matches(library.path, exception.library):
        return False
    if exception.source and not path_matches(fatbin.source, exception.source):
        return False
    pattern = exception.kernel
    return not pattern or any(fnmatchcase(kernel, pattern) for kernel in fatbin.kernels)


def path_matches(path: str | None, pattern: str) -> bool:
    return path is not None and fnmatchcase(f"/{path}", as_glob(pattern))


def as_glob(pattern: str) -> str:
    """A pattern may leave out leading folders. `*` crosses folders, so `**/` adds nothing."""
    return "*/" + pattern.removeprefix("./").replace("**/", "*").removeprefix("/")


def driver_needs(unit: Unit, gpu: Arch) -> Iterator[DriverNeed]:
    """Each thing that sets a floor under the driver when this code runs on this GPU."""
    code = best_code(unit.fatbin.targets, gpu)
    for name in unit.library.needed:
        if major := cuda_major_of(name):
            yield DriverNeed(toolkits.driver_for_cubins(Cuda(major)), "toolkit", f"it links {name}")
    for image in unit.fatbin.images:
        if image.compression == "zstd":
            yield DriverNeed(
                toolkits.ZSTD_DRIVER, "compression", "its device code is compressed with zstd"
            )
        if image.target == code and image.toolkit:
            made_by = f"CUDA {image.toolkit}"
            if image.target.kind == "ptx":
                detail = f"the driver must compile its PTX, which is from {made_by}"
                yield DriverNeed(toolkits.driver_for_ptx(image.toolkit), "ptx", detail)
            else:
                yield DriverNeed(
                    toolkits.driver_for_cubins(image.toolkit), "toolkit", f"{made_by} made it"
                )


def declared_units(facts: Facts, exceptions: Iterable[GpuException] = ()) -> list[Unit]:
    """The exceptions in the wheel's record always count."""
    declared = [*exceptions, *(facts.record.gpu_exceptions if facts.record else ())]
    return [unit for library in facts.libraries for unit in units_of(library, declared)]


def support_of(units: Sequence[Unit], gpu: Arch) -> GpuSupport:
    wanted = [unit for unit in units if unit.is_meant_for(gpu)]
    serving = [unit for unit in wanted if unit.serves(gpu)]
    if not serving:
        return GpuSupport("none")
    level: SupportLevel = "native" if all(unit.is_native_on(gpu) for unit in serving) else "ptx"
    driver = max(toolkits.driver_for_gpu(gpu), _oldest_driver(serving, gpu))
    return GpuSupport(level if len(serving) == len(wanted) else "partly", driver or None)


def _oldest_driver(units: Iterable[Unit], gpu: Arch) -> int:
    by_library: dict[str, int] = {}
    for unit in units:
        floors = (need.driver for need in driver_needs(unit, gpu))
        by_library[unit.library.path] = max([by_library.get(unit.library.path, 0), *floors])
    # Of libraries for several CUDA versions side by side, a package loads just one.
    by_family: dict[str, int] = {}
    for path, driver in by_library.items():
        family = without_cuda_version(path)
        by_family[family] = min(driver, by_family.get(family, driver))
    return max(by_family.values())
