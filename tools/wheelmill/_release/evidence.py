"""Check that these very bytes were tested."""

from collections.abc import Iterator, Sequence

from wheelmill._index.entry import Entry
from wheelmill._plan.variant import Variant
from wheelmill._project.schema import GpuDemand
from wheelmill._release.model import Release
from wheelmill._targets.gpus import describe_gpu
from wheelmill._wheel.dist import DistFile
from wheelmill._wheel.evidence import EVIDENCE_FOLDER, Evidence, Level, load_evidence, path_of

_TESTS: dict[Level, tuple[str, str]] = {
    "built": ("build", "Run `wheelmill build --all`."),
    "inspected": ("gate", "Run `wheelmill build --all`."),
    "imported": ("smoke test", "Run `wheelmill test`."),
    "gpu": ("GPU tests", "Run `wheelmill test` on such a machine."),
}
_MERGE = f"Results from another machine count once its {EVIDENCE_FOLDER}/ is copied here."


def evidence_problems(release: Release, demands: Sequence[GpuDemand]) -> Iterator[str]:
    for file in release.files:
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
        if is_wheel and _lacks_its_smoke_script(file, release.variants[file.name]):
            yield (
                f"{file.name} was imported, but the package's smoke script never ran on it. "
                "Run `wheelmill test` beside the matrix."
            )
    for demand in demands:
        yield from _unmet(release, demand)


def never_run_on_a_gpu(release: Release) -> tuple[list[str], int]:
    """The wheels that no GPU has passed, and how many have code for one."""
    wheels = [wheel for wheel in release.wheels if release.variants[wheel.name].targets]
    return [wheel.name for wheel in wheels if wheel.outcome_at("gpu") != "passed"], len(wheels)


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
    concerned = [
        wheel
        for wheel in release.wheels
        if _concerns(demand, release.variants[wheel.name], release.entries[wheel.name])
    ]
    if not concerned:
        yield f"The matrix demands evidence from GPU {gpu}, but no such wheel has code for it."
    for file in concerned:
        passed = (r for r in file.results if (r.level, r.outcome) == ("gpu", "passed"))
        if not any(result.environment.get("capability") == str(demand.gpu) for result in passed):
            yield (
                f"{file.name} has not passed on GPU {gpu}, as the matrix demands. "
                f"{_TESTS['gpu'][1]} {_MERGE}"
            )


def _concerns(demand: GpuDemand, variant: Variant, entry: Entry) -> bool:
    return (
        entry.profile.support(demand.gpu).level == "native"
        and (not demand.cuda or variant.label.cuda in demand.cuda)
        and (not demand.platform or variant.platform in demand.platform)
    )
