"""driver-floor: the code needs no newer driver than its users were told."""

from collections import defaultdict
from collections.abc import Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.checks.cuda_label import promised_cuda
from wheelmill._gate.finding import Finding, Outcomes, error_if
from wheelmill._gate.promise import Promise
from wheelmill._profile.gpu_support import (
    DriverNeed,
    Unit,
    driver_needs,
    loose_units,
    triton_units,
    units_of,
)
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, describe_gpu
from wheelmill._targets.toolkits import driver_for_cubins, driver_for_gpu, driver_for_ptx
from wheelmill._wheel.facts import Facts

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


def check(facts: Facts, promise: Promise) -> Outcomes:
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
        yield Finding("driver-floor", error_if(is_broken), path, message)
