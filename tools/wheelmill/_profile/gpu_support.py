"""A wheel's device code in the units that load as one, their drivers, and what a slice keeps."""

import glob
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from wheelmill._targets import toolkits
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, Target, best_code, runs_on
from wheelmill._targets.libraries import cuda_major_of, is_toolkit
from wheelmill._targets.toolkits import KNOWN_GPUS, gpus_named
from wheelmill._wheel.facts import Facts, Fatbin, Image, Library, LooseCode, is_bundled, is_sample
from wheelmill._wheel.record import GpuException


class TritonKernel(LooseCode):
    """All the cubins of one precompiled Triton kernel. Its name stands for a path."""


@dataclass(frozen=True)
class Unit:
    """Device code that loads as one: a GPU either has all of its kernels or none."""

    library: Library | LooseCode  # several loose files go by a pattern for their paths
    fatbin: Fatbin
    exceptions: tuple[GpuException, ...]

    @property
    def is_loose(self) -> bool:
        return isinstance(self.library, LooseCode)

    @property
    def is_triton(self) -> bool:
        return isinstance(self.library, TritonKernel)

    @property
    def is_bundled(self) -> bool:
        return isinstance(self.library, Library) and is_bundled(self.library)

    @property
    def is_nvidias(self) -> bool:
        return isinstance(self.library, Library) and is_nvidias_library(self.library)

    @property
    def working_kernels(self) -> frozenset[str]:
        """CUB puts an empty kernel into every file, which says nothing of what the file is for."""
        images = self.fatbin.images
        return frozenset().union(*(image.kernels - image.empty_kernels for image in images))

    def is_meant_for(self, gpu: Arch) -> bool:
        declared = [code for exception in self.exceptions for code in exception.targets]
        return not declared or any(runs_on(code, gpu) for code in declared)

    def images_for(self, gpu: Arch) -> list[Image]:
        """The driver picks by the entry's header, and then fails on code for another GPU."""
        code = best_code(self.fatbin.targets, gpu)
        picked = (image for image in self.fatbin.images if image.target == code)
        return [image for image in picked if runs_on(image.stated_target or image.target, gpu)]

    def serves(self, gpu: Arch) -> bool:
        return bool(self.images_for(gpu))

    def is_native_on(self, gpu: Arch) -> bool:
        return any(image.target.kind == "cubin" for image in self.images_for(gpu))


@dataclass(frozen=True, order=True)
class DriverNeed:
    driver: int
    cause: Literal["toolkit", "compression", "ptx"]
    detail: str


def units_of(library: Library, exceptions: Sequence[GpuException]) -> list[Unit]:
    fatbins = _with_kernels(library)
    if fatbins and is_nvidias_library(library):
        # NVIDIA's libraries keep fatbins for each GPU apart, and choose among them as they run.
        fatbins = [_merged(fatbins)]
    return [Unit(library, fatbin, _selecting(exceptions, library, fatbin)) for fatbin in fatbins]


def loose_units(facts: Facts, exceptions: Sequence[GpuException]) -> list[Unit]:
    """A package chooses among its loose files as it runs, so only exceptions set some apart."""
    groups: dict[tuple[GpuException, ...], list[tuple[LooseCode, Fatbin]]] = defaultdict(list)
    for file in facts.loose_code:
        for fatbin in () if is_sample(file.path) else _with_kernels(file):
            groups[_selecting(exceptions, file, fatbin)].append((file, fatbin))
    units = []
    for selecting, group in groups.items():
        sizes = {file.path: file.size for file, _ in group}
        fatbin = _merged([fatbin for _, fatbin in group])
        files = LooseCode(pattern_for(list(sizes)), sum(sizes.values()), (fatbin,))
        units.append(Unit(files, fatbin, selecting))
    return units


def triton_units(facts: Facts, exceptions: Sequence[GpuException]) -> list[Unit]:
    images: dict[str, list[Image]] = defaultdict(list)
    for cubin in (cubin for folder in facts.triton for cubin in folder.cubins):
        images[cubin.kernel] += [cubin.code] if cubin.code else []
    units = []
    for name, own in images.items():
        fatbin = _merged([Fatbin(tuple(own))])
        kernel = TritonKernel(name, sum(image.size for image in own), (fatbin,))
        units.append(Unit(kernel, fatbin, _selecting(exceptions, kernel, fatbin)))
    return units


def grouped_units(facts: Facts, exceptions: Sequence[GpuException]) -> list[list[Unit]]:
    """Those of each library that has some, and then those of the loose files."""
    groups = [units_of(library, exceptions) for library in facts.libraries]
    return [group for group in (*groups, loose_units(facts, exceptions)) if group]


def declared_units(facts: Facts, exceptions: Iterable[GpuException] = ()) -> list[Unit]:
    """The exceptions in the wheel's record always count.

    Triton's kernels can be compiled later, so they count only where there are no others.
    """
    declared = [*exceptions, *(facts.record.gpu_exceptions if facts.record else ())]
    units = [unit for group in grouped_units(facts, declared) for unit in group]
    return units or triton_units(facts, declared)


def own_units(facts: Facts, units: Sequence[Unit]) -> list[Unit]:
    """NVIDIA's kernels are a wheel's own only where it has no library but NVIDIA's."""
    own = [unit for unit in units if not unit.is_nvidias]
    return own if own or not all(map(is_nvidias_library, facts.libraries)) else list(units)


def own_gpus(units: Iterable[Unit]) -> tuple[Arch, ...]:
    return tuple(sorted({code.arch.plain for unit in units for code in unit.fatbin.targets}))


def pattern_for(paths: Sequence[str]) -> str:
    """Such as pkg/kernels/*.cubin."""
    if len(paths) == 1:
        return glob.escape(paths[0])
    suffixes = {posixpath.splitext(path)[1] for path in paths}
    name = f"*{suffixes.pop()}" if len(suffixes) == 1 else "*"
    return posixpath.join(glob.escape(posixpath.commonpath(paths)), name)


def is_nvidias_library(library: Library) -> bool:
    names = filter(None, (library.name, library.soname))
    return any(map(is_toolkit, names)) and not library.is_extension_module


def _with_kernels(file: Library | LooseCode) -> list[Fatbin]:
    # nvcc leaves a fatbin for a .cu file that has no kernels, and nothing is launched from it.
    return [fatbin for fatbin in file.fatbins if fatbin.kernels or fatbin.unknown_entries]


def _merged(fatbins: Sequence[Fatbin]) -> Fatbin:
    """With one image for each kind that there is, as there can be thousands."""
    kernels: dict[Image, set[str]] = defaultdict(set)
    for image in (image for fatbin in fatbins for image in fatbin.images):
        kind = Image(
            image.target, 0, image.toolkit, image.compression, stated_target=image.stated_target
        )
        kernels[kind] |= image.kernels
    images = tuple(replace(kind, kernels=frozenset(names)) for kind, names in kernels.items())
    unknown = tuple(entry for fatbin in fatbins for entry in fatbin.unknown_entries)
    return Fatbin(images, unknown_entries=unknown)


def _selecting(
    exceptions: Sequence[GpuException], file: Library | LooseCode, fatbin: Fatbin
) -> tuple[GpuException, ...]:
    return tuple(exception for exception in exceptions if _selects(exception, file.path, fatbin))


def _selects(exception: GpuException, path: str, fatbin: Fatbin) -> bool:
    if exception.library and not path_matches(path, exception.library):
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
    for name in unit.library.needed if isinstance(unit.library, Library) else ():
        if major := cuda_major_of(name):
            yield DriverNeed(toolkits.driver_for_cubins(Cuda(major)), "toolkit", f"it links {name}")
    images = unit.images_for(gpu)
    if any(i.compression == "zstd" for i in (images if unit.is_loose else unit.fatbin.images)):
        detail = "its device code is compressed with zstd"
        yield DriverNeed(toolkits.ZSTD_DRIVER, "compression", detail)
    yield from filter(None, map(toolkit_need, images))


def toolkit_need(image: Image) -> DriverNeed | None:
    if not image.toolkit:
        return None
    made_by = f"CUDA {image.toolkit}"
    if not toolkits.is_driver_known(image.toolkit, image.target.kind):
        made_by += " (whose own driver is not known, and may be a later one)"
    if image.target.kind == "ptx":
        detail = f"the driver must compile its PTX, which is from {made_by}"
        return DriverNeed(toolkits.driver_for_ptx(image.toolkit), "ptx", detail)
    return DriverNeed(toolkits.driver_for_cubins(image.toolkit), "toolkit", f"{made_by} made it")


def loaded_on(held: Collection[Target], gpu: Arch) -> set[Target]:
    """What the driver may load. Between sm_100a, sm_100f and sm_100, the choice is left to it."""
    best = best_code(held, gpu)
    return {
        code
        for code in held
        if best and (code.kind, code.arch.plain) == (best.kind, best.arch.plain)
        if runs_on(code, gpu)
    }


def kept_in_slice(held: Collection[Target], promised: Collection[Target]) -> set[Target]:
    kept = {code for gpu in gpus_named(promised) for code in loaded_on(held, gpu)}
    for target in promised:
        if target.kind == "ptx":
            kept |= _for_later_gpus(held, target)
    return kept


def _for_later_gpus(held: Collection[Target], promised: Target) -> set[Target]:
    # PTX with a suffix reaches no later GPU, so it keeps only a promise with that suffix.
    suffixes = ("", promised.arch.suffix)
    ptx = [code for code in held if code.kind == "ptx" and code.arch.suffix in suffixes]
    if found := loaded_on(ptx, promised.arch):
        return found
    # The host code still launches a file that is for later GPUs alone, once it meets one.
    later = (gpu for gpu in KNOWN_GPUS if runs_on(promised, gpu))
    return {code for gpu in later for code in loaded_on(held, gpu)}
