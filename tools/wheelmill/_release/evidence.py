"""Check that these very bytes were tested."""

from collections.abc import Iterator, Sequence

from wheelmill._project.release_schema import GpuDemand
from wheelmill._release.model import Artifact, Release
from wheelmill._targets.rules import describe_gpu
from wheelmill._wheel.evidence import EVIDENCE_FOLDER, Level, Result, load_results, outcome_at

_TESTS: dict[Level, tuple[str, str]] = {
    "built": ("build", "Run `wheelmill build --all`."),
    "inspected": ("gate", "Run `wheelmill build --all`."),
    "imported": ("smoke test", "Run `wheelmill test`."),
    "gpu": ("GPU tests", "Run `wheelmill test` on such a machine."),
}
_MERGE = f"Results from another machine count once its {EVIDENCE_FOLDER}/ is copied here."


def evidence_problems(release: Release, demands: Sequence[GpuDemand]) -> Iterator[str]:
    for artifact in release.artifacts:
        if not artifact.results:
            yield _untested(release, artifact)
            continue
        for result in artifact.results:
            if result.outcome == "failed":
                yield f"{artifact.name} failed its {_describe(result)}. Fix that, and test again."
        levels: tuple[Level, ...] = ("inspected", "imported") if artifact.variant else ("built",)
        for level in levels:
            yield from _lacking(artifact, level)
    for demand in demands:
        yield from _unmet(release, demand)


def _untested(release: Release, artifact: Artifact) -> str:
    paths = (release.dist / EVIDENCE_FOLDER).glob("*.json")
    hashes = {path.name.partition(".")[0] for path in paths}
    if any(r.file == artifact.name for other in hashes for r in load_results(release.dist, other)):
        return (
            f"{artifact.name} changed after its test: the evidence is for other bytes. "
            "Build and test it again."
        )
    return f"{artifact.name} has no evidence. Build and test it. {_MERGE}"


def _lacking(artifact: Artifact, level: Level) -> Iterator[str]:
    test, fix = _TESTS[level]
    match outcome_at(list(artifact.results), level):
        case None:
            yield f"{artifact.name} has no result of its {test}. {fix}"
        case "skipped":
            skipped = next(result for result in artifact.results if result.level == level)
            yield f"{artifact.name} skipped its {_describe(skipped)}. {_MERGE}"


def _describe(result: Result) -> str:
    where = ", ".join(f"{key} {value}" for key, value in result.environment.items())
    detail = result.detail.strip().partition("\n")[0].rstrip(".:")
    return _TESTS[result.level][0] + (f" ({where})" if where else "") + (detail and f": {detail}")


def _unmet(release: Release, demand: GpuDemand) -> Iterator[str]:
    gpu = describe_gpu(demand.gpu)
    concerned = [artifact for artifact in release.artifacts if _concerns(demand, artifact)]
    if not concerned:
        yield f"The matrix demands evidence from GPU {gpu}, but no such wheel has code for it."
    for artifact in concerned:
        passed = (r for r in artifact.results if (r.level, r.outcome) == ("gpu", "passed"))
        if not any(result.environment.get("capability") == str(demand.gpu) for result in passed):
            yield (
                f"{artifact.name} has not passed on GPU {gpu}, as the matrix demands. "
                f"{_TESTS['gpu'][1]} {_MERGE}"
            )


def _concerns(demand: GpuDemand, artifact: Artifact) -> bool:
    variant, entry = artifact.variant, artifact.entry
    return bool(
        variant
        and entry
        and entry.profile.support(demand.gpu).level == "native"
        and (not demand.cuda or variant.cuda in demand.cuda)
        and (not demand.platform or variant.platform in demand.platform)
    )
