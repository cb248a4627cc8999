"""Read dist/, and check that it is the plan, made from the tagged commit."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.git import git_output, read_commit
from wheelmill._base.process import run
from wheelmill._index.entry import Entry
from wheelmill._plan.plan import Plan
from wheelmill._project.package import Tree
from wheelmill._release.model import Check, Release
from wheelmill._targets.label import PURE
from wheelmill._targets.spelling import format_targets
from wheelmill._wheel.dist import DistFile

ATTESTATION_SUFFIX = ".publish.attestation"
_SHORT_SHA = 10


def read_release(plan: Plan, dist: Path) -> Release:
    if not dist.is_dir():
        raise InputError(
            "no-wheels", f"There is no folder {dist}. Run `wheelmill build --all` first."
        )
    versions = sorted({variant.version for variant in plan.variants})
    section = plan.matrix.spec.release
    if len(versions) > 1 and not section.version:
        raise InputError(
            "ambiguous",
            f"A release has one version, but the packages have {' and '.join(versions)}. "
            "Make them the same, or give the release its own, like `version: 1` under 'release'.",
        )
    version = section.version or Version(versions[0])
    variants = {v.wheel: v for v in sorted(plan.variants, key=lambda v: v.kind == PURE)}
    planned = (*variants, *plan.sdists)
    files = tuple(DistFile.read(dist / name) for name in planned if (dist / name).is_file())
    entries, damage = {}, {}
    for wheel in (file for file in files if file.name in variants):
        try:
            entries[wheel.name] = Entry.of(wheel)
        except InputError as error:
            damage[wheel.name] = str(error)
    tag = section.tag.format(version=version)
    tagged = _commit_of(plan.matrix.root, f"refs/tags/{tag}")
    nightly = plan.variants[0].nightly
    return Release(
        dist=dist,
        packages={variant.name: Version(variant.version) for variant in plan.variants},
        version=version,
        tag=tag,
        commit=nightly.sha if nightly else tagged or _commit_of(plan.matrix.root, "HEAD"),
        checkout=read_commit(plan.matrix.root),
        is_tagged=bool(tagged),
        is_nightly=bool(nightly),
        planned=planned,
        files=files,
        variants=variants,
        entries=entries,
        damage=damage,
    )


def _commit_of(root: Path, ref: str) -> str | None:
    return git_output(root, "rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}")


def file_problems(release: Release) -> Iterator[str]:
    present = {path.name for path in release.dist.iterdir() if not path.name.startswith(".")}
    for name in release.planned:
        if name not in present:
            yield f"{name} is missing. Build it, or copy it here from the machine that did."
    for name in sorted(present):
        if name.removesuffix(ATTESTATION_SUFFIX) not in release.planned:
            yield f"{name} is not in the plan for {release.version}. Remove it from {release.dist}."
    yield from release.damage.values()
    for file in release.wheels:
        record, variant = file.facts.record, release.variants[file.name]
        if not record:
            yield f"{file.name} has no build record. Build it with wheelmill."
        elif not record.publishable:
            yield f"{file.name} was built for local use only. Build it from the matrix."
        elif (record.label, record.targets) != (variant.label, variant.targets):
            yield (
                f"{file.name} was built as {record.label} for "
                f"{format_targets(record.targets)}, but the plan has {variant.label} for "
                f"{format_targets(variant.targets)}. Rebuild it."
            )


def commit_problems(release: Release) -> Iterator[str]:
    if not release.commit:
        yield "The project is not in a git repository with a commit. Commit it, and build again."
        return
    owner = f"the tag {release.tag}" if release.is_tagged else "the checkout"
    for file in release.files:
        if file.name in release.damage:
            continue
        variant = release.variants.get(file.name)
        if variant and variant.package.tree.upstream:
            yield from _recipe_problems(file, variant.package.tree, release)
            continue
        commit, is_dirty = _origin(file, release.commit)
        if commit != release.commit:
            origin = f"commit {commit[:_SHORT_SHA]}" if commit else "no known commit"
            yield (
                f"{file.name} is from {origin}, but {owner} is at "
                f"{release.commit[:_SHORT_SHA]}. Build it again from there."
            )
        elif is_dirty:
            yield f"{file.name} has uncommitted changes in it. Build from a clean checkout."


def _recipe_problems(file: DistFile, tree: Tree, release: Release) -> Iterator[str]:
    """Somebody else's package is held to the source and recipe in the release's commit."""
    record, checkout = file.facts.record, release.checkout
    if not checkout or checkout.sha != release.commit:
        yield f"The recipes are read from the checkout, which is not at {release.tag}. Go there."
    elif checkout.dirty:
        yield "The checkout, which holds the recipes, has uncommitted changes. Commit them."
    if record and record.upstream != tree.upstream:
        yield f"{file.name} is not from the source that the lock pins. Build it again."
    elif record and record.recipe != tree.recipe:
        yield f"{file.name} was built with other patches or settings. Build it again."


def _origin(file: DistFile, wanted: str) -> tuple[str | None, bool]:
    if file.path.suffix == ".whl":
        record = file.facts.record
        return (record.commit, record.dirty) if record else (None, False)
    # An unchanged sdist has the same bytes at several commits, and so several results.
    built = (result.environment for result in file.results if result.level == "built")
    origins = [(found.get("commit"), found.get("dirty") != "false") for found in built]
    return min(origins, key=lambda origin: (origin[0] != wanted, origin[1]), default=(None, False))


def check_tag(release: Release) -> Check:
    if release.is_nightly:
        return Check("tag", "passed", ("A nightly needs no tag.",))
    started_by = os.environ.get("GITHUB_REF", "")
    if started_by.startswith("refs/tags/") and started_by != f"refs/tags/{release.tag}":
        problem = (
            f"This run is for the tag {started_by.removeprefix('refs/tags/')}, but the package's "
            f"version is {release.version}. Change the version, or tag {release.tag}."
        )
        return Check.of("tag", [problem])
    if not release.is_tagged:
        reason = f"There is no tag {release.tag} yet. Run `git tag {release.tag}`."
        return Check("tag", "skipped", (reason,))
    return Check("tag", "passed")


def check_with_twine(release: Release) -> Check:
    if not release.files:
        return Check("twine check", "skipped", ("There is no file to check.",))
    command = [sys.executable, "-P", "-m", "twine", "--no-color", "check"]
    # A warning, such as for a missing description, is upstream's to mend.
    by_flags: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in release.files:
        variant = release.variants.get(file.name)
        is_upstream = variant and variant.package.tree.upstream
        by_flags[() if is_upstream else ("--strict",)].append(file.path.absolute())
    try:
        for flags, paths in by_flags.items():
            what = " ".join(["twine check", *flags])
            run([*command, *flags, *paths], what=what, env=os.environ | {"COLUMNS": "280"})
    except StepError as error:
        return Check.of("twine check", [str(error)])
    return Check("twine check", "passed")
