"""Read dist/, and check that it is the plan, made from the tagged commit, and tested."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.git import git_output, read_commit
from wheelmill._base.process import run
from wheelmill._index.entry import Entry
from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import Variant
from wheelmill._project.release_section import GpuDemand
from wheelmill._project.snapshot import Tree
from wheelmill._release.extras import find_extra_wheels, naming_problem
from wheelmill._release.model import NIGHTLY_TAG, Check, Release
from wheelmill._targets.gpus import best_code, describe_gpu, format_targets
from wheelmill._targets.label import PURE
from wheelmill._wheel.evidence import (
    EVIDENCE_FOLDER,
    DistFile,
    Evidence,
    Level,
    load_evidence,
    path_of,
)

ATTESTATION_SUFFIX = ".publish.attestation"
# What a dry run leaves in dist/.
SUBJECTS_FILE = ".subjects.sha256"  # as sha256sum writes it
REPOSITORY_FILE = ".repository-files"  # paths, since PyPI's attestations lie beside their files
_SHORT_SHA = 10
_TESTS: dict[Level, tuple[str, str]] = {
    "built": ("build", "Run `wheelmill build --all`."),
    "inspected": ("gate", "Run `wheelmill build --all`."),
    "imported": ("smoke test", "Run `wheelmill test`."),
    "gpu": ("GPU tests", "Run `wheelmill test` on such a machine."),
}
_MERGE = f"Results from another machine count once its {EVIDENCE_FOLDER}/ is copied here."


def planned_release(plan: Plan, dist: Path) -> Release:
    """With no file read yet."""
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
    nightly, ref = plan.variants[0].nightly, plan.ref
    tag = NIGHTLY_TAG if nightly else ref or section.tag.format(version=version)
    tagged = None if nightly else _commit_of(plan.matrix.root, f"refs/tags/{tag}")
    if ref and not tagged:
        message = f"A release goes by its tag, and there is no tag {ref}. Run `git fetch --tags`."
        raise InputError("unknown-name", message)
    return Release(
        dist=dist,
        packages={n: Version(v.version) for v in plan.variants for n in (v.name, v.distribution)},
        version=version,
        tag=tag,
        commit=nightly.sha if nightly else tagged or _commit_of(plan.matrix.root, "HEAD"),
        checkout=read_commit(plan.matrix.root),
        is_tagged=bool(tagged),
        is_nightly=bool(nightly),
        ref=ref,
        planned=(*variants, *plan.sdists),
        variants=variants,
        matches=find_extra_wheels(plan, dist),
    )


def read_release(plan: Plan, dist: Path) -> Release:
    release = planned_release(plan, dist)
    paths = {path.name: path for path in release.matched if not naming_problem(release, path)}
    paths |= {name: dist / name for name in release.planned if (dist / name).is_file()}
    files, entries, damage = tuple(map(DistFile.read, paths.values())), {}, {}
    for wheel in (file for file in files if file.path.suffix == ".whl"):
        try:
            entries[wheel.name] = Entry.of(wheel)
        except InputError as error:
            damage[wheel.name] = str(error)
    return replace(release, files=files, entries=entries, damage=damage)


def _commit_of(root: Path, ref: str) -> str | None:
    return git_output(root, "rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}")


def remove_lists(dist: Path) -> None:
    for name in (SUBJECTS_FILE, REPOSITORY_FILE) if dist.is_dir() else ():
        (dist / name).unlink(missing_ok=True)


def check_before_building(plan: Plan, dist: Path) -> None:
    """What the names of the files at hand show, hours before `publish` would refuse them."""
    release = planned_release(plan, dist)
    misnamed = (naming_problem(release, path) for path in release.matched)
    if problems := [*_stray_files(release), *filter(None, misnamed)]:
        raise InputError("wrong-file", "\n".join(problems))


def _stray_files(release: Release) -> Iterator[str]:
    extras = {place for p in release.matched for place in (p.resolve(), *p.resolve().parents)}
    for path in sorted(release.dist.glob("[!.]*")):
        name = path.name.removesuffix(ATTESTATION_SUFFIX)
        if name not in release.planned and path.with_name(name).resolve() not in extras:
            yield (
                f"{path.name} is not in the plan for {release.version}. "
                f"Remove it from {release.dist}."
            )


def file_problems(release: Release, missing: Collection[str]) -> Iterator[str]:
    """`missing` has the planned files that no destination holds."""
    present = {file.name for file in release.files}
    for name in missing:
        if name not in present:
            yield f"{name} is missing. Build it, or copy it here from the machine that did."
    yield from _stray_files(release)
    yield from release.damage.values()
    for file in release.built_wheels:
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
        elif record.pinned_torches not in ((), variant.pinned_torches):
            yield (
                f"{file.name} was built for torch {listing(record.pinned_torches)}, but the plan "
                f"has {listing(variant.pinned_torches)}. Rebuild it."
            )


def commit_problems(release: Release) -> Iterator[str]:
    if not release.commit:
        yield "The project is not in a git repository with a commit. Commit it, and build again."
        return
    owner = f"the tag {release.tag}" if release.is_tagged else "the checkout"
    for file in release.wheels:
        record = file.facts.record if file.name in release.fetched else None
        if record and not release.is_farm and record.commit != release.commit:
            yield (
                f"{file.name} is published from another commit than {owner} is at. Move the tag "
                "back, or release a new version."
            )
    for file in release.built:
        if file.name in release.damage:
            continue
        variant = release.variants.get(file.name)
        if variant and variant.package.tree.upstream:
            yield from _recipe_problems(file, variant.package.tree, release)
            continue
        commit, is_dirty = _origin(file, release.commit)
        if commit != release.commit:
            origin = f"commit {commit[:_SHORT_SHA]}" if commit else "no known commit"
            how = f", as with --ref {release.tag}" if release.is_tagged else ""
            yield (
                f"{file.name} is from {origin}, but {owner} is at "
                f"{release.commit[:_SHORT_SHA]}. Build it again from there{how}."
            )
        elif is_dirty:
            yield f"{file.name} has uncommitted changes in it. Build from a clean checkout."


def _recipe_problems(file: DistFile, tree: Tree, release: Release) -> Iterator[str]:
    """Somebody else's package is held to the source and recipe in the release's commit."""
    record, checkout = file.facts.record, release.checkout
    if not checkout or (checkout.sha != release.commit and not release.ref):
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
    is_for_another = started_by != f"refs/tags/{release.tag}" and not release.ref
    if started_by.startswith("refs/tags/") and is_for_another:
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
    if not (files := (*release.built, *release.extras)):
        return Check("twine check", "passed", ("There is no new file to check.",))
    command = [sys.executable, "-P", "-m", "twine", "--no-color", "check"]
    # A warning, such as for a missing description, is upstream's to mend, or too late to.
    by_flags: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in files:
        variant = release.variants.get(file.name)
        is_upstream = variant and variant.package.tree.upstream
        is_lenient = is_upstream or release.ref or file in release.extras
        by_flags[() if is_lenient else ("--strict",)].append(file.path.absolute())
    try:
        for flags, paths in by_flags.items():
            what = " ".join(["twine check", *flags])
            run([*command, *flags, *paths], what=what, env=os.environ | {"COLUMNS": "280"})
    except StepError as error:
        return Check.of("twine check", [str(error)])
    return Check("twine check", "passed")


def evidence_problems(release: Release, demands: Sequence[GpuDemand]) -> Iterator[str]:
    for file in release.built:
        if not file.results:
            yield _untested(release, file)
            continue
        for result in file.results:
            if result.outcome == "failed":
                yield (
                    f"{file.name} failed its {_describe(result)}. Fix that and test again, or if "
                    f"that test was a mistake, delete {path_of(release.dist, result)}."
                )
        is_wheel = file.name in release.variants
        levels: tuple[Level, ...] = ("inspected", "imported") if is_wheel else ("built",)
        for level in levels:
            yield from _lacking(file, level)
        if file.name in release.entries and (torches := _torches_never_imported_on(file)):
            yield (
                f"{file.name} is made for torch {listing(torches)}, but was never imported on "
                f"that. Run `wheelmill test`. {_MERGE}"
            )
        if is_wheel and _lacks_its_smoke_script(file, release.variants[file.name]):
            yield (
                f"{file.name} was imported, but the package's smoke script never ran on it. "
                "Run `wheelmill test` beside the matrix."
            )
    for demand in demands:
        yield from _unmet(release, demand)


def never_run_on_a_gpu(release: Release) -> tuple[list[str], int]:
    """The wheels that no GPU has passed, and how many have code for one."""
    wheels = [wheel for wheel in release.built_wheels if release.variants[wheel.name].targets]
    return [wheel.name for wheel in wheels if wheel.outcome_at("gpu") != "passed"], len(wheels)


def _torches_never_imported_on(file: DistFile) -> list[str]:
    if not file.facts.record or file.outcome_at("imported") != "passed":
        return []
    passes = (r for r in file.results if (r.level, r.outcome) == ("imported", "passed"))
    tried = {result.environment.get("torch", "").partition("+")[0] for result in passes}
    return [torch for torch in file.facts.record.pinned_torches if torch not in tried]


def _lacks_its_smoke_script(file: DistFile, variant: Variant) -> bool:
    if not variant.package.declared.test.smoke or file.outcome_at("imported") != "passed":
        return False
    passes = (r for r in file.results if (r.level, r.outcome) == ("imported", "passed"))
    return not any("smoke" in result.known_steps for result in passes)


def _untested(release: Release, file: DistFile) -> str:
    paths = (release.dist / EVIDENCE_FOLDER).glob("*.json")
    hashes = {path.name.partition(".")[0] for path in paths}
    if any(r.file == file.name for other in hashes for r in load_evidence(release.dist, other)):
        return (
            f"{file.name} changed after its test: the evidence is for other bytes. "
            "Build and test it again."
        )
    return f"{file.name} has no evidence. Build and test it. {_MERGE}"


def _lacking(file: DistFile, level: Level) -> Iterator[str]:
    test, fix = _TESTS[level]
    match file.outcome_at(level):
        case None:
            yield f"{file.name} has no result of its {test}. {fix}"
        case "skipped":
            skipped = next(result for result in file.results if result.level == level)
            yield f"{file.name} skipped its {_describe(skipped)}. {_MERGE}"


def _describe(result: Evidence) -> str:
    detail = result.detail.strip().partition("\n")[0].rstrip(".:")
    return _TESTS[result.level][0] + result.place + (detail and f": {detail}")


def _unmet(release: Release, demand: GpuDemand) -> Iterator[str]:
    gpu = describe_gpu(demand.gpu)
    named = {name for name, variant in release.variants.items() if _names(demand, variant)}
    concerned = [
        wheel
        for wheel in release.built_wheels
        if wheel.name in named
        and release.entries[wheel.name].profile.support(demand.gpu).level == "native"
    ]
    # The published wheels of the plan had their turn when they were released.
    others = (release.variants[name] for name in named - {file.name for file in release.built})
    code = (best_code(variant.targets, demand.gpu) for variant in others)
    if not concerned and not any(target and target.kind == "cubin" for target in code):
        yield f"The matrix demands evidence from GPU {gpu}, but no such wheel has code for it."
    for file in concerned:
        passed = (r for r in file.results if (r.level, r.outcome) == ("gpu", "passed"))
        if not any(result.environment.get("capability") == str(demand.gpu) for result in passed):
            yield (
                f"{file.name} has not passed on GPU {gpu}, as the matrix demands. "
                f"{_TESTS['gpu'][1]} {_MERGE}"
            )


def _names(demand: GpuDemand, variant: Variant) -> bool:
    return (
        bool(variant.targets)
        and (not demand.cuda or variant.label.cuda in demand.cuda)
        and (not demand.platform or variant.platform in demand.platform)
    )
