"""Which device code runs on which GPU, from NVIDIA's guides."""

from collections.abc import Iterable

from wheelmill._targets.gpus import Arch, Target
from wheelmill._targets.toolkits import KNOWN_GPUS

# NVIDIA promises no binary compatibility to or from these parts.
TEGRA = frozenset(map(Arch.from_number, (32, 53, 62, 72, 87, 88, 101, 110)))


def runs_on(code: Target, gpu: Arch) -> bool:
    arch, gpu = code.arch.plain, gpu.plain
    if arch == gpu:
        return True
    if code.arch.suffix == "a" or arch > gpu:
        return False
    if code.kind == "ptx" and not code.arch.suffix:
        return True
    return arch.major == gpu.major and arch not in TEGRA and gpu not in TEGRA


def best_code(choices: Iterable[Target], gpu: Arch) -> Target | None:
    """What the driver would load: the newest cubin that runs, or else the newest such PTX."""
    usable = (code for code in choices if runs_on(code, gpu))
    return max(usable, key=lambda code: (code.kind == "cubin", code.arch), default=None)


def gpus_named(targets: Iterable[Target]) -> tuple[Arch, ...]:
    """The GPUs that a list promises. `9.0a` names 9.0, and `10.0f` its whole family."""
    gpus = set()
    for target in targets:
        gpus.add(target.arch.plain)
        if target.arch.suffix == "f":
            gpus.update(gpu for gpu in KNOWN_GPUS if runs_on(target, gpu))
    return tuple(sorted(gpus))
