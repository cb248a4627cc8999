"""What users lose or gain when some wheels give way to others. `diff` and `publish` both ask."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from packaging.ranges import VersionRange
from packaging.version import Version

from wheelmill._base.errors import listing
from wheelmill._loader.policy import policy_for
from wheelmill._profile.coverage import GpuSupport
from wheelmill._profile.profile import Profile
from wheelmill._targets.gpus import FUTURE_GPU, MODEL_OF, Arch, describe_gpu
from wheelmill._targets.platform import ANY_PLATFORM
from wheelmill._targets.versions import PYTHONS, is_free_threaded, pythons_in, takes, union

ChangeKind = Literal[
    "gpu", "driver", "platform", "glibc", "cuda", "python", "torch", "module", "library", "size"
]

_RANKS = {"none": 0, "partly": 1, "ptx": 2, "native": 2}
_WORDS = {"none": "not at all", "partly": "partly", "ptx": "by PTX", "native": "natively"}
# Wheels that a user chooses among. It is enough that one of them runs.
_Choice = Sequence[Profile]


@dataclass(frozen=True)
class Loss:
    word: str  # what accepts it in a release, such as 8.6, linux-aarch64 or python-3.10
    what: str


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    message: str
    losses: Sequence[Loss] = ()

    @property
    def breaking(self) -> bool:
        return bool(self.losses)


def compare(old: _Choice, new: _Choice) -> list[Change]:
    if not new:
        return list(_platforms(old, new))
    aspects = (_gpus, _drivers, _system_libraries, _cuda, _platforms, _pythons, _torches)
    return [change for aspect in aspects for change in aspect(old, new)]


def gpus_to_compare(profiles: _Choice) -> dict[Arch, str]:
    """With their names: those that are sold, and any other that some wheel has code for."""
    gpus = {*MODEL_OF, *(target.arch.plain for profile in profiles for target in profile.code)}
    return {gpu: describe_gpu(gpu) for gpu in sorted(gpus)} | {FUTURE_GPU: "future GPUs"}


def is_lost(before: GpuSupport, after: GpuSupport) -> bool:
    return _RANKS[after.level] < _RANKS[before.level]


def _best_support(choice: _Choice, gpu: Arch) -> GpuSupport:
    supports = (profile.support(gpu) for profile in choice)
    return max(supports, key=lambda support: (_RANKS[support.level], -(support.driver or 0)))


def _gpus(old: _Choice, new: _Choice) -> Iterator[Change]:
    names = gpus_to_compare([*old, *new])
    moves = defaultdict(list)
    for gpu in names:
        before, after = _best_support(old, gpu), _best_support(new, gpu)
        if before.level != after.level:
            moves[GpuSupport(before.level), GpuSupport(after.level)].append(gpu)
    for (before, after), gpus in moves.items():
        lost = gpus if is_lost(before, after) else []
        verb = "Lost" if lost else "Gained" if is_lost(after, before) else "Changed"
        how = f"served {_WORDS[before.level]} before, {_WORDS[after.level]} now"
        message = f"{verb} {listing(map(names.get, gpus), 20)}: {how}."
        yield Change("gpu", message, list(map(_gpu_loss, lost)))


def _gpu_loss(gpu: Arch) -> Loss:
    if gpu == FUTURE_GPU:
        return Loss("later-gpus", "PTX for later GPUs")
    return Loss(str(gpu), f"GPU {describe_gpu(gpu)}")


def _drivers(old: _Choice, new: _Choice) -> Iterator[Change]:
    moves = defaultdict(list)
    for gpu, name in gpus_to_compare([*old, *new]).items():
        was, now = _best_support(old, gpu).driver, _best_support(new, gpu).driver
        if was and now and was != now:
            moves[was, now].append(name)
    for (was, now), names in moves.items():
        message = f"The oldest driver went from {was} to {now} on {listing(names, 20)}."
        loss = Loss(f"driver-{was}", f"support for driver {was} (now {now})")
        yield Change("driver", message, [loss] if now > was else [])
    if all(p.links_driver for p in new) and any(p.links_driver is False for p in old):
        loss = Loss("no-driver", "support for machines with no driver")
        yield Change("driver", "It now links the driver, and cannot load without one.", [loss])


def _system_libraries(old: _Choice, new: _Choice) -> Iterator[Change]:
    was, now = (_lowest([profile.oldest_glibc for profile in side]) for side in (old, new))
    if now and was != now:
        loss = Loss(f"glibc-{was or 'any'}", f"support for glibc {was or 'any'} (now {now})")
        message = f"The oldest glibc went from {was or 'any'} to {now}."
        yield Change("glibc", message, [] if was and now < was else [loss])
    was, now = (_lowest([profile.glibcxx for profile in side]) for side in (old, new))
    is_known = all(profile.links_driver is not None for profile in old)
    if is_known and now and (not was or was < now):
        policies = [policy_for(tag.platform) for profile in old for tag in profile.tags]
        is_promised = policies and all(p and p.allows(f"GLIBCXX_{now}") for p in policies)
        loss = Loss(f"glibcxx-{now}", f"support for a libstdc++ without GLIBCXX_{now}")
        message = f"It now needs libstdc++ with GLIBCXX_{now}."
        yield Change("glibc", message, [] if is_promised else [loss])


def _lowest(floors: Sequence[Version | None]) -> Version | None:
    """A wheel with no floor is lower than any."""
    return min(filter(None, floors)) if all(floors) else None


def _cuda(old: _Choice, new: _Choice) -> Iterator[Change]:
    before, after = (
        sorted({major for p in side for major in (*p.linked_cuda, *p.brought_cuda)})
        for side in (old, new)
    )
    if before != after:
        lost = [major for major in before if after and major not in after]
        majors = f"from {listing(before) or 'none'} to {listing(after) or 'none'}"
        losses = [Loss(f"cuda-{major}", f"support for CUDA {major}'s libraries") for major in lost]
        yield Change("cuda", f"The CUDA libraries that it links went {majors}.", losses)


def _platforms(old: _Choice, new: _Choice) -> Iterator[Change]:
    has_tags = all(profile.tags for profile in (*old, *new))
    before, after = (
        {str(name) for p in side for name in (p.platforms if has_tags else p.cpus)}
        for side in (old, new)
    )
    anywhere = str(ANY_PLATFORM)
    if anywhere not in after and (lost := sorted(before - after)):
        losses = [Loss(n, "the pure wheel" if n == anywhere else f"the platform {n}") for n in lost]
        yield Change("platform", f"Lost the platform {listing(lost, 10)}.", losses)
    if anywhere not in before and (gained := sorted(after - before)):
        yield Change("platform", f"Gained the platform {listing(gained, 10)}.")


def _pythons(old: _Choice, new: _Choice) -> Iterator[Change]:
    if not all(profile.tags for profile in (*old, *new)):
        return
    before, after = map(_usual_pythons, (old, new))
    lost = _spans([python for python in before if python not in after])
    if lost := lost + _free_threaded_only_in(old, new):
        losses = [Loss(f"python-{span.split()[0]}", f"support for Python {span}") for span in lost]
        yield Change("python", f"Lost Python {listing(lost, 10)}.", losses)
    gained = _spans([python for python in after if python not in before])
    if gained := gained + _free_threaded_only_in(new, old):
        yield Change("python", f"Gained Python {listing(gained, 10)}.")


def _usual_pythons(side: _Choice) -> list[str]:
    usual = (p for p in side if not all(is_free_threaded(tag.abi) for tag in p.tags))
    return pythons_in(union(profile.pythons for profile in usual))


def _free_threaded_only_in(side: _Choice, other: _Choice) -> list[str]:
    """Those that a wheel on one side was built for, and in which none on the other installs."""
    abis = {tag.abi for profile in side for tag in profile.tags}
    pythons = sorted(f"3.{abi[3:]}" for abi in abis if re.fullmatch(r"cp3\d\dt", abi))
    return [python for python in pythons if not any(takes(python, p.tags) for p in other)]


def _spans(pythons: list[str]) -> list[str]:
    """A run of versions that has no end is cut to its first."""
    for start, python in enumerate(pythons):
        if tuple(pythons[start:]) == PYTHONS[PYTHONS.index(python) :]:
            return [*pythons[:start], f"{python} onward"]
    return pythons


def _torches(old: _Choice, new: _Choice) -> Iterator[Change]:
    before, after = (sorted({t for p in side for t in p.torch}, key=str) for side in (old, new))
    if before != after:
        was, now = (listing(ranges) or "no torch" for ranges in (before, after))
        lost = _torch_versions(old) - _torch_versions(new)
        named = (version for torch in (*before, *after) for version in torch.named)
        first = min((version for version in named if version in lost), default="any")
        loss = Loss(f"torch-{first}", f"support for torch {first} (now {now})")
        message = f"It required {was}, and now requires {now}."
        yield Change("torch", message, [] if lost.is_empty else [loss])
    if any(p.torch_abi == "stable" for p in old) and all(p.torch_abi == "unstable" for p in new):
        message = "It left torch's stable ABI, and now loads in one torch only."
        yield Change("torch", message, [Loss("stable-abi", "torch's stable ABI")])


def _torch_versions(choice: _Choice) -> VersionRange:
    # A wheel that requires no torch stands in nobody's way.
    if not all(profile.needs_torch for profile in choice):
        return VersionRange.full()
    return union(torch.versions for profile in choice for torch in profile.torch)
