"""Part of gpu-coverage: exceptions that excuse nothing."""

from collections.abc import Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Finding, Outcomes
from wheelmill._gate.promise import Promise
from wheelmill._profile.gpu_support import Unit, own_gpus, path_matches
from wheelmill._targets.gpus import runs_on
from wheelmill._wheel.facts import Facts


def check(facts: Facts, units: Sequence[Unit], promise: Promise) -> Outcomes:
    for exception in promise.gpu_exceptions:
        selected = [unit for unit in units if exception in unit.exceptions]
        gpus = promise.gpus or own_gpus(units)
        excused = [gpu for gpu in gpus if not any(runs_on(code, gpu) for code in exception.targets)]
        if selected:
            is_unneeded = all(
                u.serves(gpu) and not _has_stubs(u) for u in selected for gpu in excused
            )
            if exception.cuda or not excused or not is_unneeded:
                continue
            state = f"is not needed: that code also runs on {listing(excused)}"
        elif promise.gpus and len(excused) == len(gpus):
            continue  # a wheel for other GPUs may leave that code out
        elif exception.cuda and any(
            path_matches(library.path, exception.library or "") for library in facts.libraries
        ):
            continue
        else:
            state = "matches no device code"
            if exception.source and not any(unit.fatbin.source for unit in units):
                state += ", as none names its source (compile with -Xfatbin=--ident=PATH)"
        selectors = filter(None, (exception.library, exception.source, exception.kernel))
        message = (
            f"The GPU exception for {' '.join(map(repr, selectors))} {state}. A stale exception "
            "can hide a real gap. Correct it or remove it."
        )
        yield Finding("gpu-coverage", "warning", facts.name, message)


def _has_stubs(unit: Unit) -> bool:
    cubins = (image for image in unit.fatbin.images if image.target.kind == "cubin")
    return any(image.empty_kernels or not image.kernels for image in cubins)
