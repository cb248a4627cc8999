"""Part of gpu-coverage: kernels that a __CUDA_ARCH__ guard left empty for some GPU."""

from collections import defaultdict
from collections.abc import Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Finding, Outcomes
from wheelmill._gate.promise import Promise
from wheelmill._profile.gpu_support import Unit
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.gpus import Arch, best_code
from wheelmill._wheel.facts import Image


def check(units: Sequence[Unit], promise: Promise) -> Outcomes:
    library = units[0].library
    hollow: dict[str, set[str]] = defaultdict(set)
    for unit in units:
        cubins = [image for image in unit.fatbin.images if image.target.kind == "cubin"]
        # Before sm_75 the instructions differ, and an empty kernel is not recognised.
        known = [image for image in cubins if image.target.arch >= Arch(7, 5)]
        real = frozenset().union(*(image.kernels - image.empty_kernels for image in known))
        for image in known:
            if _is_used(image, unit, promise):
                hollow[image.arch_name] |= real & image.empty_kernels if image.kernels else real
    if arches := [arch for arch, kernels in hollow.items() if kernels]:
        kernels = sorted(set().union(*hollow.values()))
        names = dict.fromkeys(short_name(demangle(kernel)) for kernel in kernels)
        message = (
            f"In {library.path}, kernels that have code for other GPUs are empty for "
            f"{listing(arches, 8)}: {listing(names)} ({len(kernels)} in all). A launch there "
            "traps, or succeeds and computes nothing. Check their __CUDA_ARCH__ guards, or declare "
            "an exception with the GPUs that they serve."
        )
        yield Finding("gpu-coverage", "warning", library.path, message)


def _is_used(image: Image, unit: Unit, promise: Promise) -> bool:
    gpus = promise.gpus or (image.target.arch.plain,)
    return any(
        unit.is_meant_for(gpu) and best_code(unit.fatbin.targets, gpu) == image.target
        for gpu in gpus
    )
