"""Who could run the previous release, and cannot run this one."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from wheelmill._base.errors import InputError
from wheelmill._index.entry import Entry
from wheelmill._support.profile import FUTURE_GPU
from wheelmill._targets.gpus import Arch, parse_targets
from wheelmill._targets.rules import GPU_MODELS, describe_gpu
from wheelmill._targets.tags import ANY_PLATFORM

_LATER_GPUS = "later-gpus"


@dataclass(frozen=True)
class Loss:
    word: str  # what accepts it: 8.6, later-gpus, linux-aarch64 or glibc-2.28
    what: str
    where: str

    def is_accepted(self, words: Collection[str]) -> bool:
        return self.word in map(_normalised, words)


def previous_release(files: Iterable[str], package: str, version: Version) -> list[str]:
    """The wheels of the last release before `version`. Pre-releases count if there is no other."""
    releases: dict[Version, list[str]] = {}
    for file in files:
        try:
            name, full_version, _, _ = parse_wheel_filename(file)
        except InvalidWheelFilename:
            continue
        if name == package and Version(full_version.public) < version:
            releases.setdefault(Version(full_version.public), []).append(file)
    last = max(releases, key=lambda release: (not release.is_prerelease, release), default=None)
    return releases[last] if last else []


def find_losses(old: Sequence[Entry], new: Sequence[Entry]) -> list[Loss]:
    """Over the whole release, and within each variant that goes on, since users stay with one."""
    losses = {(loss.word, loss.what): loss for loss in _lost(old, new, "the release")}
    for variant in sorted(
        {entry.index_name for entry in old} & {entry.index_name for entry in new}
    ):
        before, after = ([e for e in side if e.index_name == variant] for side in (old, new))
        for loss in _lost(before, after, variant):
            losses.setdefault((loss.word, loss.what), loss)
    return list(losses.values())


def _lost(old: Sequence[Entry], new: Sequence[Entry], where: str) -> Iterator[Loss]:
    for platform in sorted({platform for entry in old for platform in entry.platforms}):
        before, after = ([e for e in side if platform in e.platforms] for side in (old, new))
        if not after:
            what = "the pure wheel" if platform == ANY_PLATFORM else f"the platform {platform}"
            yield Loss(platform, what, where)
            continue
        was, now = (min(e.glibc or Version("0") for e in side) for side in (before, after))
        if now > was > Version("0"):
            yield Loss(f"glibc-{was}", f"glibc {was} on {platform} (now {now})", where)
        for gpu in _gpus_of(before):
            if not any(entry.profile.runs_on(gpu) for entry in after):
                is_future = gpu == FUTURE_GPU
                name = "PTX for later GPUs" if is_future else f"GPU {describe_gpu(gpu)}"
                yield Loss(_LATER_GPUS if is_future else str(gpu), f"{name} on {platform}", where)


def _gpus_of(entries: Sequence[Entry]) -> list[Arch]:
    named = {target.arch.plain for entry in entries for target in entry.profile.targets}
    gpus = sorted({*named, *(gpu.arch for gpu in GPU_MODELS), FUTURE_GPU})
    return [gpu for gpu in gpus if any(entry.profile.runs_on(gpu) for entry in entries)]


def _normalised(word: str) -> str:
    try:
        return str(parse_targets(word)[0].arch.plain)
    except InputError:
        return word.lower()
