"""Which of a fatbin's code a wheel for fewer GPUs must keep."""

from collections.abc import Collection

from wheelmill._targets.gpus import Arch, Target, best_code, runs_on
from wheelmill._targets.toolkits import KNOWN_GPUS, gpus_named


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
