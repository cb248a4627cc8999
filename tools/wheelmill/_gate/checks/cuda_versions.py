"""cuda-label and driver-floor: the code is from the CUDA, and runs on the driver, that it says."""

from collections import defaultdict
from collections.abc import Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.checks import cpu_only
from wheelmill._gate.declare import declaration
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if
from wheelmill._profile.gpu_support import (
    DriverNeed,
    Unit,
    driver_needs,
    loose_units,
    path_matches,
    triton_units,
    units_of,
)
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, describe_gpu
from wheelmill._targets.label import cuda_in_name
from wheelmill._targets.libraries import cuda_major_of
from wheelmill._targets.toolkits import (
    driver_for_cubins,
    driver_for_gpu,
    driver_for_ptx,
    write_the_same_ptx,
)
from wheelmill._wheel.facts import Facts, Library, is_bundled

_CHECK = "cuda-label"
_SYMPTOMS = {
    "ptx": "the provided PTX was compiled with an unsupported toolchain",
    "compression": "device kernel image is invalid",
    "toolkit": "CUDA driver version is insufficient for CUDA runtime version",
}
_FIXES = {
    "ptx": "Add cubins for those GPUs, or build with an older toolkit",
    "compression": "Drop --compress-mode, or set it to speed",
    "toolkit": "Build with an older toolkit",
}


def promised_cuda(facts: Facts, library: Library, promise: Promise) -> Cuda | None:
    """A library that stands beside others has its own, by declaration or by its file name."""
    for exception in promise.gpu_exceptions:
        if exception.cuda and path_matches(library.path, exception.library or ""):
            return exception.cuda
    return cuda_in_name(library.name) or promise.cuda or facts.named_cuda


def check_label(facts: Facts, promise: Promise) -> Outcomes:
    label = facts.named_cuda
    if label and promise.cuda and not label.agrees_with(promise.cuda):
        message = (
            f"The name {facts.name} says CUDA {label}, but the promise is "
            f"{promise.cuda}. Users pick a wheel by its name. Rebuild it, do not rename."
        )
        yield Finding("cuda-label/name", "error", facts.name, message)
    if promise.is_for_cpu:
        if promise.cuda or facts.label.cuda:
            message = (
                f"{facts.name} is for the CPU by one account, and for CUDA "
                f"{promise.cuda or facts.label.cuda} by another. Users pick a wheel by its name. "
                "Rebuild it, do not rename."
            )
            yield Finding("cuda-label/name", "error", facts.name, message)
        yield from cpu_only.check(facts)
        return
    for library in facts.libraries:
        if cuda := promised_cuda(facts, library, promise):
            yield from _linked_libraries(library, cuda)
            yield from _toolkits(library, cuda)
        elif library.images or any(map(cuda_major_of, library.needed)):
            yield Skipped(_CHECK, "the name has no CUDA version. Pass --cuda.")


def _linked_libraries(library: Library, cuda: Cuda) -> Outcomes:
    if wrong := [name for name in library.needed if cuda_major_of(name) not in (None, cuda.major)]:
        message = (
            f"{library.path} is labelled CUDA {cuda} but links {listing(wrong)}. "
            f"Beside CUDA {cuda.major}, loading it fails because {wrong[0]} is not found. Build "
            "with the labelled toolkit, or correct the label."
        )
        yield Finding("cuda-label/linked", "error", library.path, message)


def _toolkits(library: Library, cuda: Cuda) -> Outcomes:
    # NVIDIA's libraries, and other bundled ones, need only be of the same major version.
    expected = Cuda(cuda.major) if is_bundled(library) else cuda
    toolkits = list(library.toolkits)
    is_ptx_only = all(image.target.kind == "ptx" for image in library.images)
    if is_ptx_only and len(toolkits) == 1 and write_the_same_ptx(toolkits[0], expected):
        return
    wrong = [toolkit for toolkit in toolkits if not toolkit.agrees_with(expected)]
    # Older code beside the labelled toolkit's comes from prebuilt static libraries, and is fine.
    if not wrong or toolkits[-1].agrees_with(expected):
        return
    units = units_of(library, ())
    declare = declaration(units, units, wrong[-1]) if units else ""
    message = (
        f"{library.path} is labelled CUDA {cuda}, but its device code was made by "
        f"{listing(wrong)}. Users who match the label to their driver and torch "
        f"get other code than they chose. Put the labelled nvcc first, or correct the label. "
        f"{declare}"
    )
    yield Finding("cuda-label/toolkit", error_if(wrong == toolkits), library.path, message.rstrip())


def check_driver_floor(facts: Facts, promise: Promise) -> Outcomes:
    for library in facts.libraries:
        units = units_of(library, promise.gpu_exceptions)
        yield from _check_units(
            library.path, units, promised_cuda(facts, library, promise), promise
        )
    exceptions = promise.gpu_exceptions
    for unit in (*loose_units(facts, exceptions), *triton_units(facts, exceptions)):
        yield from _check_units(
            unit.library.path, [unit], promise.cuda or facts.named_cuda, promise
        )


def _check_units(path: str, units: Sequence[Unit], cuda: Cuda | None, promise: Promise) -> Outcomes:
    # With no driver named, a label of cu124 still promises the driver that came with 12.4.
    labelled = driver_for_ptx(cuda) if cuda and cuda.minor is not None else None
    promised = promise.driver or labelled

    raised: dict[tuple[DriverNeed, int, bool], set[Arch]] = defaultdict(set)
    for unit in units:
        toolkits = [image.toolkit for image in unit.fatbin.images if image.toolkit]
        usual = driver_for_cubins(max(toolkits)) if toolkits else 0
        for gpu in promise.gpus or {code.arch.plain for code in unit.fatbin.targets}:
            if not unit.is_meant_for(gpu) or not unit.serves(gpu):
                continue
            need = max(driver_needs(unit, gpu), default=None)
            if need is None or need.driver <= driver_for_gpu(gpu):
                continue
            if promised and need.driver > promised:
                raised[need, promised, True].add(gpu)
            elif need.driver > usual and not promise.driver:
                raised[need, usual, False].add(gpu)
    for (need, expected, is_broken), gpus in raised.items():
        against = (
            f"driver {expected} is promised" if is_broken else f"{expected} would otherwise do"
        )
        message = (
            f"{path} needs driver {need.driver} on "
            f"{listing(map(describe_gpu, sorted(gpus)))}, where {against}: {need.detail}. An older "
            f"driver fails with an error such as '{_SYMPTOMS[need.cause]}'. {_FIXES[need.cause]}, "
            f"or tell users to have driver {need.driver} and pass --driver {need.driver}."
        )
        yield Finding("driver-floor/raised", error_if(is_broken), path, message)
