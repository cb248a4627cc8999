"""The wheels that a wheel requires and that were built beside it. No index need have those yet."""

from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._plan.pairs import Pair
from wheelmill._targets import versions
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._wheel.dist import DistFile


def siblings_of(wheel: DistFile, pair: Pair | None) -> list[DistFile]:
    """One for each requirement that its folder can meet, and so on for theirs."""
    found = {wheel.distribution.name: wheel}
    waiting = list(wheel.distribution.requirements.required)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in found and (fitting := list(_fitting(requirement, wheel, pair))):
            found[name] = max(fitting, key=lambda sibling: _likeness(sibling, wheel))
            waiting += found[name].distribution.requirements.required
    return list(found.values())[1:]


def _fitting(requirement: Requirement, wheel: DistFile, pair: Pair | None) -> Iterator[DistFile]:
    platform = Platform.host() if wheel.platform == ANY_PLATFORM else wheel.platform
    python, torch = (pair.python, pair.torch) if pair else (versions.RUNNING_PYTHON, None)
    stem = canonicalize_name(requirement.name).replace("-", "_")
    for sibling in map(DistFile.read, sorted(wheel.path.parent.glob(f"{stem}-*.whl"))):
        other = sibling.distribution
        torches = other.requirements.torch
        if (
            requirement.specifier.contains(other.version, prereleases=True)
            and platform.runs_wheels_for(sibling.platform)
            and versions.takes(python, other.tags)
            and (not (torch and torches) or any(Version(torch) in t.versions for t in torches))
        ):
            yield sibling


def _likeness(sibling: DistFile, wheel: DistFile) -> tuple[object, ...]:
    """Of the same label, or else the same CUDA, and then the one that serves the most GPUs."""
    own, other, record = wheel.record, sibling.distribution, sibling.facts.record
    return (
        other.release == wheel.distribution.release,
        other.release,
        bool(own.cuda and record and record.label == own.label),
        bool(own.cuda and record and record.cuda == own.cuda),
        len(record.targets) if record else 0,
    )
