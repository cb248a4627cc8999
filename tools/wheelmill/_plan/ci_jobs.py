"""Split a plan into CI jobs, none of which needs more than one torch on its disk."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.tags import Tag

from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import Variant, cuda_label
from wheelmill._project.schema import Spec
from wheelmill._testing.cases import Pair, narrow_pairs
from wheelmill._toolchain.needs import OLDEST_CROSS_CUDA

_USUAL_SYSTEM = "linux-x86_64"
# The job that makes the sdists and the pure wheels.
_SOURCE = "source"


@dataclass(frozen=True)
class Cell:
    """The wheels that share compiled code."""

    name: str
    cuda: str
    platform: str
    torch: str  # empty unless its wheels pin one
    session: str
    system: str  # the kind of machine that builds it


@dataclass(frozen=True)
class TestJob:
    __test__ = False

    name: str
    cell: str
    torch: str
    pythons: tuple[str, ...]
    system: str
    emulated: bool


@dataclass(frozen=True)
class Jobs:
    cells: tuple[Cell, ...]
    tests: tuple[TestJob, ...]


def plan_jobs(plan: Plan) -> Jobs:
    spec, cells = plan.matrix.spec, dict(_cells(plan))
    tests = []
    for cell, variants in cells.items():
        tests += _tests(spec, cell.name, variants, cell.system, cell.system != cell.platform)
    if pure := [variant for variant in plan.variants if not variant.cuda]:
        tests += _tests(spec, _SOURCE, pure, _USUAL_SYSTEM, emulated=False)
        tests += _tests(spec, _SOURCE, pure, "macos", emulated=False)[-1:]
    return Jobs(tuple(cells), tuple(tests))


def _cells(plan: Plan) -> Iterator[tuple[Cell, list[Variant]]]:
    groups = defaultdict(list)
    for variant in plan.variants:
        if variant.cuda and variant.platform:
            groups[variant.cuda, variant.platform].append(variant)
    for (cuda, platform), variants in groups.items():
        needs_own = (
            not platform.is_linux
            or int(cuda.split(".")[0]) < OLDEST_CROSS_CUDA
            or any(variant.needs_target_python for variant in variants)
        )
        system, label = platform.name if needs_own else _USUAL_SYSTEM, cuda_label(cuda)
        for torch in sorted({v.pinned_torch for v in variants if v.pinned_torch}) or [""]:
            name = f"{label}-{platform.name}" + (f"-torch{torch}" if torch else "")
            cell = Cell(name, cuda, platform.name, torch, f"build-{label}", system)
            yield cell, [variant for variant in variants if variant.pinned_torch in (torch, None)]


def _tests(
    spec: Spec, cell: str, variants: list[Variant], system: str, emulated: bool
) -> list[TestJob]:
    pairs = sorted({pair for variant in variants for pair in _pairs(spec, variant, emulated)})
    jobs = []
    for torch in dict.fromkeys(pair.torch for pair in pairs):
        pythons = tuple(pair.python for pair in pairs if pair.torch == torch and pair.python)
        name = f"{cell}-on-{system}" + (f"-torch{torch}" if torch else "")
        jobs.append(TestJob(name, cell, torch, pythons, system, emulated))
    return jobs


def _pairs(spec: Spec, variant: Variant, emulated: bool) -> list[Pair]:
    """What `wheelmill test` will choose for the wheel, once it is built."""
    default = Pair(torch=spec.torch.build or "")
    required = (Requirement(text).name for text in variant.package.dependencies)
    built = variant.torch if variant.cuda else None
    built = built or (default.torch if "torch" in required else None)
    tag = Tag(*variant.tag.split("-"))
    return narrow_pairs(spec.tests, default, tag, built, variant.pinned_torch, emulated)
