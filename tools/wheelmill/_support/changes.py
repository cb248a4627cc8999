"""What users lose or gain between two wheels."""

from collections.abc import Iterable, Iterator

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag

from wheelmill._base.errors import listing
from wheelmill._base.units import format_size
from wheelmill._gate.finding import Change, ChangeKind
from wheelmill._support.gpu_changes import gpu_changes
from wheelmill._support.libraries import is_bundled, is_driver, without_hash
from wheelmill._support.needs import Needs, needs_of
from wheelmill._support.policy import policy_for
from wheelmill._targets.rules import dotted
from wheelmill._wheel.facts import Distribution, Facts
from wheelmill._wheel.requirements import machine_of, torch_ranges

_PYTHON_MINORS = range(6, 30)


def compare(old: Facts, new: Facts) -> tuple[Change, ...]:
    """Breaking changes first."""
    changes = [*gpu_changes(old, new), *_floors(old, needs_of(old), new, needs_of(new))]
    if old.distribution and new.distribution:
        changes += _platforms(old.distribution, new.distribution)
        changes += _pythons(old.distribution, new.distribution)
        changes += _torches(old.distribution, new.distribution)
    if "library" not in (old.kind, new.kind):
        changes += _contents(old, new)
    if old.kind == new.kind and old.size != new.size:
        sizes = f"from {format_size(old.size)} to {format_size(new.size)}"
        growth = f" ({new.size / old.size - 1:+.1%})" if old.size else ""
        changes.append(Change("size", False, f"The size went {sizes}{growth}."))
    return tuple(sorted(changes, key=lambda change: not change.breaking))


def _floors(old: Facts, before: Needs, new: Facts, after: Needs) -> Iterator[Change]:
    was, now = _glibc(old, before), _glibc(new, after)
    if now and was != now:
        message = f"The oldest glibc went from {dotted(was) if was else 'any'} to {dotted(now)}."
        yield Change("glibc", now > (was or ()), message)
    if (before.glibcxx or ()) < (after.glibcxx or ()) and after.glibcxx:
        policies = [policy_for(tag.platform) for tag in _tags(old)]
        version = f"GLIBCXX_{dotted(after.glibcxx)}"
        is_promised = bool(policies) and all(p and p.allows(version) for p in policies)
        yield Change("glibc", not is_promised, f"It now needs libstdc++ with {version}.")
    if before.linked_cuda != after.linked_cuda:
        majors = [listing(needs.linked_cuda) or "none" for needs in (before, after)]
        is_lost = bool(after.linked_cuda) and not set(before.linked_cuda) <= set(after.linked_cuda)
        message = f"The CUDA libraries that it links went from {majors[0]} to {majors[1]}."
        yield Change("cuda", is_lost, message)
    if _links_driver(new) and not _links_driver(old):
        yield Change("driver", True, "It now links the driver, and cannot load without one.")
    if not (old.distribution and new.distribution) and set(before.machines) - set(after.machines):
        lost = listing(sorted(set(before.machines) - set(after.machines)))
        yield Change("platform", True, f"Lost the code for {lost}.")
    if (after.stable_torch_since or ()) > (before.stable_torch_since or (99,)):
        since = after.stable_torch_since or ()
        ranges = torch_ranges(old.distribution) if old.distribution else []
        is_lost = not ranges or any(r.series and r.series[0] < since for r in ranges)
        yield Change("torch", is_lost, f"Its libraries now need torch {dotted(since)}.")
    if before.torch_abi == "stable" and after.torch_abi == "unstable":
        yield Change("torch", True, "It left torch's stable ABI, and now loads in one torch only.")


def _tags(facts: Facts) -> frozenset[Tag]:
    return facts.distribution.tags if facts.distribution else frozenset()


def _glibc(facts: Facts, needs: Needs) -> tuple[int, ...] | None:
    """pip goes by the tag and the loader by the symbols, so the higher one is the floor."""
    policies = filter(None, (policy_for(tag.platform) for tag in _tags(facts)))
    tagged = min((policy.glibc for policy in policies if policy.glibc), default=None)
    return max(filter(None, (tagged, needs.glibc)), default=None)


def _links_driver(facts: Facts) -> bool:
    return any(is_driver(name) for library in facts.libraries for name in library.needed)


def _platforms(old: Distribution, new: Distribution) -> Iterator[Change]:
    before, after = ({_system(tag.platform) for tag in side.tags} for side in (old, new))
    lost = set() if "any" in after else before - after
    gained = set() if "any" in before else after - before
    yield from _lost_and_gained("platform", "the platform", sorted(lost), sorted(gained))


def _system(platform: str) -> str:
    if not (machine := machine_of(platform)):
        return platform
    system = "Windows" if platform.startswith("win") else "musl" if "musl" in platform else "Linux"
    return f"{system} {machine}"


def _pythons(old: Distribution, new: Distribution) -> Iterator[Change]:
    before, after = (
        {minor for minor in _PYTHON_MINORS if _installs_on(side, minor)} for side in (old, new)
    )
    lost, gained = (
        _span([f"3.{minor}" for minor in sorted(minors)], _PYTHON_MINORS[-1] in minors)
        for minors in (before - after, after - before)
    )
    yield from _lost_and_gained("python", "Python", lost, gained)


def _installs_on(distribution: Distribution, minor: int) -> bool:
    def accepts(tag: Tag) -> bool:
        digits = tag.interpreter[3:]
        if tag.interpreter[2:3] != "3" or not digits.isdecimal():
            return tag.interpreter == "py3"
        is_floor = tag.abi.startswith("abi3") or tag.interpreter.startswith("py")
        return minor >= int(digits) if is_floor else minor == int(digits)

    allowed = distribution.requires_python or SpecifierSet()
    is_allowed = f"3.{minor}.0" in allowed or f"3.{minor}.99" in allowed
    return is_allowed and any(map(accepts, distribution.tags))


def _span(versions: list[str], is_open: bool) -> list[str]:
    """Ranges that run on for ever are cut to their first version."""
    if not is_open:
        return versions
    minors = [int(version.partition(".")[2]) for version in versions]
    start = len(minors) - 1
    while start and minors[start - 1] == minors[start] - 1:
        start -= 1
    return [*versions[:start], f"{versions[start]} onward"]


def _torches(old: Distribution, new: Distribution) -> Iterator[Change]:
    before, after = torch_ranges(old), torch_ranges(new)
    if set(map(str, before)) == set(map(str, after)):
        return
    # A wheel that names no torch stands in nobody's way.
    is_lost = bool(after) and (
        any(
            not any(version in allowed.specifier for allowed in after)
            for was in before
            for version in was.allowed
        )
        or (not before and all(allowed.specifier for allowed in after))
    )
    was, now = (listing(ranges) or "no torch" for ranges in (before, after))
    yield Change("torch", is_lost, f"It required {was}, and now requires {now}.")


def _contents(old: Facts, new: Facts) -> Iterator[Change]:
    lost = sorted(old.modules.keys() - new.modules.keys())
    private = [name for name in lost if any(part.startswith("_") for part in name.split("."))]
    gained = sorted(new.modules.keys() - old.modules.keys())
    public = sorted(set(lost) - set(private))
    yield from _lost_and_gained("module", "the modules", public, gained)
    if private:
        yield Change("module", False, f"Lost the private modules {listing(private, 10)}.")

    before, after = _library_names(old), _library_names(new)
    if lost := sorted(before - after):
        # A bundled library may be no longer needed, and one that makes way for another is renamed.
        own = {without_hash(library.path) for library in old.libraries if not is_bundled(library)}
        is_breaking = bool(own - after) and not after - before
        yield Change("library", is_breaking, f"Lost the libraries {listing(lost, 10)}.")
    yield from _lost_and_gained("library", "the libraries", [], sorted(after - before))


def _library_names(facts: Facts) -> set[str]:
    return {without_hash(library.path) for library in facts.libraries}


def _lost_and_gained(
    kind: ChangeKind, noun: str, lost: Iterable[str], gained: Iterable[str]
) -> Iterator[Change]:
    for verb, names in (("Lost", lost), ("Gained", gained)):
        if text := listing(names, 10):
            yield Change(kind, verb == "Lost", f"{verb} {noun} {text}.")
