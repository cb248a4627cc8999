"""Who could run the previous release, and cannot run this one."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from wheelmill._base.errors import InputError
from wheelmill._index.entry import Entry
from wheelmill._profile.changes import Loss, compare
from wheelmill._targets.label import WheelName
from wheelmill._targets.platform import ANY_PLATFORM, parse_platform, platforms_of
from wheelmill._targets.spelling import parse_targets


def previous_release(files: Iterable[str], package: str, version: Version) -> list[str]:
    """The wheels of the last release before `version`. Pre-releases count if there is no other."""
    releases: dict[Version, list[str]] = {}
    for file in files:
        with suppress(ValueError):  # not a wheel
            wheel = WheelName.parse(file)
            if wheel.name == package and wheel.release < version and not wheel.is_auto:
                releases.setdefault(wheel.release, []).append(file)
    last = max(releases, key=lambda release: (not release.is_prerelease, release), default=None)
    return releases[last] if last else []


def find_losses(old: Sequence[Entry], new: Sequence[Entry]) -> dict[Loss, str]:
    """Each with where it is gone from: the release, or one index, since users stay with one."""
    losses = dict.fromkeys(_lost(old, new), "the release")
    for index in sorted({e.wheel.index_name for e in old} & {e.wheel.index_name for e in new}):
        before, after = ([e for e in side if e.wheel.index_name == index] for side in (old, new))
        for loss in _lost(before, after):
            losses.setdefault(loss, index)
    return losses


def _lost(old: Sequence[Entry], new: Sequence[Entry]) -> Iterator[Loss]:
    for platform in platforms_of(tag for entry in old for tag in entry.wheel.tags):
        before, after = (
            [e.profile for e in side if platform in e.wheel.platforms] for side in (old, new)
        )
        where = "in the pure wheel" if platform == ANY_PLATFORM else f"on {platform}"
        for change in compare(before, after):
            for loss in change.losses:
                placed = replace(loss, what=f"{loss.what} {where}")
                yield loss if change.kind == "platform" else placed


def is_accepted(loss: Loss, words: Collection[str]) -> bool:
    return loss.word in map(_normalised, words)


def _normalised(word: str) -> str:
    with suppress(InputError):
        return str(parse_targets(word)[0].arch.plain)
    with suppress(InputError):
        return str(parse_platform(word))
    return word.lower()
