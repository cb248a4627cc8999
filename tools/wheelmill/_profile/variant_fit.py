"""Which machines a wheel variant may be offered to, by what the wheel holds."""

from collections.abc import Iterable

from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import TEGRA, Arch
from wheelmill._targets.toolkits import KNOWN_GPUS, driver_for_gpu, driver_for_ptx
from wheelmill._targets.wheel_variants import DRIVER_CUDAS, Properties


def properties_for(profile: Profile) -> Properties | None:
    """None where every value that names one of its GPUs also matches one that cannot run it."""
    own = {target.arch.plain for target in profile.code}
    gpus: list[Arch] = []
    for gpu in _possible_gpus(profile):
        # A GPU is named where it has code of its own, so that the nearest code ranks highest.
        is_reached = bool(gpus) and Properties.of(gpus, ()).takes_gpu(gpu)
        is_wanted = gpu in own or (profile.support(gpu).level == "native" and not is_reached)
        if is_wanted and not unserved_gpus(Properties.of([gpu], ()), profile):
            gpus.append(gpu)
    if not gpus:
        return None
    offered = offered_gpus(Properties.of(gpus, ()), profile)
    oldest = min(profile.support(gpu).driver or 0 for gpu in offered)
    floor = first_cuda_with(max(oldest, driver_needed(profile, offered)))
    if not (toolkit := profile.cuda):
        return Properties.of(gpus, [floor])
    # The table of drivers may end before this toolkit.
    own_cuda = Cuda(toolkit.major, toolkit.minor or 0)
    needs_ptx = any(profile.support(gpu).level == "ptx" for gpu in offered)
    floor = max(floor, own_cuda if needs_ptx else Cuda(toolkit.major, 0))
    # Its own version ranks it above an older toolkit's wheel, on a driver that is as new.
    return Properties.of(gpus, [floor, max(floor, own_cuda)])


def offered_gpus(properties: Properties, profile: Profile) -> list[Arch]:
    return [gpu for gpu in _possible_gpus(profile) if properties.takes_gpu(gpu)]


def unserved_gpus(properties: Properties, profile: Profile) -> list[Arch]:
    offered = offered_gpus(properties, profile)
    return [gpu for gpu in offered if profile.support(gpu).level in ("none", "partly")]


def driver_needed(profile: Profile, gpus: Iterable[Arch]) -> int:
    """Less what a GPU needs by itself, since no machine has it with an older driver."""
    needs = ((profile.support(gpu).driver or 0, driver_for_gpu(gpu)) for gpu in gpus)
    return max((need for need, by_itself in needs if need > by_itself), default=0)


def first_cuda_with(driver: int) -> Cuda:
    """The oldest version that only drivers of that branch or later report."""
    able = (cuda for cuda in DRIVER_CUDAS if driver_for_ptx(cuda) >= driver)
    return next(able, DRIVER_CUDAS[-1])


def cuda_of_driver(driver: int) -> Cuda:
    """The version that a driver of that branch reports, at the least."""
    reached = max((d for d in map(driver_for_ptx, DRIVER_CUDAS) if d <= driver), default=None)
    return first_cuda_with(reached) if reached else Cuda(0, 0)


def _possible_gpus(profile: Profile) -> list[Arch]:
    """A Tegra part has an Arm CPU, so it never takes a wheel for another."""
    gpus = KNOWN_GPUS | {target.arch.plain for target in profile.code}
    cpus = {platform.cpu for platform in profile.platforms}
    return sorted(gpus - TEGRA if cpus and cpus.isdisjoint(("aarch64", None)) else gpus)
