"""Wheels that other tools made, and that `release.extra-wheels` adds to a release."""

import glob
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from packaging.version import Version

from wheelmill._base.errors import InputError, listing, suggest
from wheelmill._gate.judge import Verdict, judge
from wheelmill._gate.terms import Promise
from wheelmill._plan.plan import Plan
from wheelmill._release.model import Check, Release
from wheelmill._targets.label import WheelName, wheels_among
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.read import read_facts


def find_extra_wheels(plan: Plan, dist: Path) -> dict[str, list[Path]]:
    """What each pattern matches. In dist/, that is never a planned wheel or one that we built."""
    root, planned = plan.matrix.document.path.parent, {v.wheel for v in plan.variants}
    versions = {Version(variant.version) for variant in plan.variants}
    found = {}
    for pattern in plan.matrix.spec.release.extra_wheels:
        folder = str(PurePath(pattern).parent)
        paths = [] if folder == "dist" else _matches(root, pattern)
        if folder in (".", "dist"):  # which --dist may have moved
            paths += _matches(dist, PurePath(pattern).name)
        paths = [
            path
            for path in {path.resolve(): path for path in paths}.values()
            if path.parent.resolve() != dist.resolve()
            or not (path.name in planned or _has_a_record(path))
        ]
        # Other tools seldom know a nightly's number, and their released wheels may lie about.
        if plan.variants[0].nightly:
            named = wheels_among(path.name for path in paths)
            paths = [p for p in paths if p.name in named and named[p.name].release in versions]
        found[pattern] = paths
    return found


def _matches(folder: Path, pattern: str) -> list[Path]:
    # Path.glob refuses an absolute pattern.
    names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return [folder / name for name in names if name.endswith(".whl") and (folder / name).is_file()]


def _has_a_record(wheel: Path) -> bool:
    with suppress(InputError):
        return bool(read_facts(wheel).record)
    return False


def naming_problem(release: Release, path: Path) -> str | None:
    """Why a wheel of that name cannot join the release."""
    if not (wheel := wheels_among([path.name]).get(path.name)):
        return f"{path} does not have a wheel's name. Remove it, or build it again."
    if twin := release.planned_like(path.name):
        return (
            f"{path} would take the place of {twin}, which the matrix plans. Give it another "
            "label, or exclude that wheel in the matrix."
        )
    if wheel.name not in release.packages:
        hint = suggest(wheel.name, release.packages)
        return f"{path} is of {wheel.name}, which is no package of this release. {hint}"
    if not release.includes(wheel):
        version = release.packages[wheel.name]
        return f"{path} is version {wheel.release}, but this release is {version}. Remove it."
    if wheel.is_auto or wheel.variant:
        return f"{path} is a wheel variant or a copy for auto/. Give the ordinary wheel."
    return None


def check_extra_wheels(release: Release, held: Collection[str]) -> Check:
    """`held` has the names of this release's published files."""
    problems, remarks = list(_unmatched(release, held)), []
    problems += filter(None, (naming_problem(release, path) for path in release.matched))
    for file in release.extras:
        twins = (path for path in release.matched if path.name == file.name and path != file.path)
        if others := [path for path in twins if DistFile.read(path).sha256 != file.sha256]:
            problems.append(f"{file.path} and {others[0]} have one name. Remove either.")
        if file.facts.record and not file.facts.record.publishable:
            problems.append(f"{file.path} was built for local use only. Remove it.")
        verdict = judged(release, file)
        # No waiver makes an installer take a wheel whose name and METADATA differ.
        errors = (*verdict.errors, *(f for f in verdict.waived if f.code == "metadata/invalid"))
        problems += [f"{file.name}: {error}" for error in errors]
        remarks.append(f"{file.name} passed the gate. wheelmill did not build or test it.")
        if skipped := list(dict.fromkeys(skip.check for skip in verdict.skipped)):
            remarks[-1] += f" Skipped checks: {listing(skipped, len(skipped))}."
        warnings = (f for f in verdict.findings if f.code != "hygiene/stale-waiver")
        remarks += [f"warning: {file.name}: {warning}" for warning in warnings]
    return Check.of("extra wheels", problems, remarks)


def judged(release: Release, file: DistFile) -> Verdict:
    """With its package's waivers, and nothing that the matrix promises of its own wheels."""
    name = WheelName.parse(file.name).name
    variant = next(v for v in release.variants.values() if name in (v.distribution, v.name))
    promise = Promise.declared_by(variant.package.declared)
    return judge(file.facts, replace(promise, stable_abi=None))


def _unmatched(release: Release, held: Collection[str]) -> Iterator[str]:
    """An addition to a release does not need the wheels again that the release holds."""
    wheels = wheels_among(held)
    unplanned = [n for n in wheels if not wheels[n].is_auto and not release.planned_like(n)]
    for pattern, paths in () if release.is_nightly else release.matches.items():
        last = PurePath(pattern).name
        if not paths and not any(fnmatchcase(name, last) for name in unplanned):
            yield (
                f"'{pattern}' under 'extra-wheels' matches no wheel, and the release holds none "
                "like it. Put the wheels there, or correct the pattern."
            )
