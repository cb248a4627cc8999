"""Split a plan into CI jobs, none of which needs more than one torch on its disk.

A workflow pastes their fields into commands, so all are text, and no torch is an empty one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from wheelmill._plan.pairs import pairs_for_variant
from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import CudaVariant, PureVariant, Variant
from wheelmill._project.schema import Spec
from wheelmill._targets.platform import LINUX_X86_64, Platform

_USUAL_RUNNER = LINUX_X86_64
_MAC_RUNNER = Platform("macos")
# The job that makes the sdists and the pure wheels.
_SOURCE = "source"


@dataclass(frozen=True)
class BuildJob:
    """The wheels that share compiled code."""

    name: str
    cuda: str
    platform: str
    torch: str
    session: str
    system: str  # the kind of machine that builds it


@dataclass(frozen=True)
class TestJob:
    name: str
    cell: str  # the job that built its wheels
    torch: str
    pythons: tuple[str, ...]
    system: str
    emulated: bool


@dataclass(frozen=True)
class CiJobs:
    cells: list[BuildJob]
    tests: list[TestJob]


def session_of(variant: Variant) -> str:
    if isinstance(variant, CudaVariant) and variant.kind == "cuda":
        return f"build-{variant.cuda.label}"
    return "build-pypi"


def plan_ci_jobs(plan: Plan) -> CiJobs:
    spec, jobs = plan.matrix.spec, CiJobs([], [])
    cells = defaultdict(list)
    for variant in plan.variants:
        if isinstance(variant, CudaVariant):
            cells[variant.cuda, variant.platform].append(variant)
    for (cuda, platform), variants in cells.items():
        needs_own = any(variant.why_not_buildable_on(_USUAL_RUNNER) for variant in variants)
        runner = platform if needs_own else _USUAL_RUNNER
        for torch in sorted({v.pinned_torch for v in variants if v.pinned_torch}) or [""]:
            name = f"{cuda.label}-{platform}" + (f"-torch{torch}" if torch else "")
            session = session_of(variants[0])
            jobs.cells.append(BuildJob(name, str(cuda), str(platform), torch, session, str(runner)))
            built = [variant for variant in variants if variant.pinned_torch in (torch, None)]
            jobs.tests.extend(_tests(spec, name, built, runner))
    if pure := [variant for variant in plan.variants if isinstance(variant, PureVariant)]:
        jobs.tests.extend(_tests(spec, _SOURCE, pure, _USUAL_RUNNER))
        jobs.tests.extend(_tests(spec, _SOURCE, pure, _MAC_RUNNER)[-1:])
    return jobs


def _tests(spec: Spec, cell: str, variants: Sequence[Variant], runner: Platform) -> list[TestJob]:
    pairs = {pair for variant in variants for pair in pairs_for_variant(spec, variant, runner)}
    pythons = defaultdict(list)
    for pair in sorted(pairs, key=str):
        pythons[pair.torch or ""].append(pair.python)
    emulated = not runner.runs_wheels_for(variants[0].platform)
    jobs = []
    for torch, versions in pythons.items():
        name = f"{cell}-on-{runner}" + (f"-torch{torch}" if torch else "")
        jobs.append(TestJob(name, cell, torch, tuple(versions), str(runner), emulated))
    return jobs
