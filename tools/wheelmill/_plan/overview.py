"""A plan as users see it, with CI jobs of which none needs more than one torch on its disk.

A workflow pastes the jobs' fields into commands, so all are text, and no torch is an empty one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wheelmill._base.calls import Result, text_of
from wheelmill._plan.pairs import pairs_for_variant
from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import CompiledVariant, PureVariant, Variant
from wheelmill._project.schema import Spec
from wheelmill._targets.cuda import cuda_label, cuda_text
from wheelmill._targets.gpus import for_cmake, for_nvcc, for_torch, format_targets
from wheelmill._targets.platform import LINUX_X86_64, Platform

_USUAL_RUNNER = LINUX_X86_64
_MAC_RUNNER = Platform("macos")
# The job that makes the sdists and the pure wheels.
_SOURCE = "source"


class BuildJob(NamedTuple):
    """The wheels that share compiled code."""

    name: str
    cuda: str
    platform: str
    torch: str
    session: str
    system: str  # the kind of machine that builds it


class TestJob(NamedTuple):
    name: str
    cell: str  # the job that built its wheels
    torch: str
    pythons: tuple[str, ...]
    system: str
    emulated: bool


class PlannedWheel(NamedTuple):
    wheel: str  # the file's name
    package: str
    distribution: str  # the name that it is installed by
    version: str
    kind: str  # cuda, cpu, default or pure
    label: str
    group: str
    cuda: str | None
    platform: str | None
    python: str | None  # set where it serves one Python only
    torch: str | None  # set where it pins one
    torches: tuple[str, ...]  # that one, and the later patch releases that it serves
    gpus: str
    nvcc_flags: tuple[str, ...]  # its GPUs, as each build tool spells them
    cmake_architectures: str
    torch_cuda_arch_list: str
    size_budget: int | None
    publishable: bool
    session: str  # the nox session that builds it


@dataclass(frozen=True)
class Overview(Result):
    variants: tuple[PlannedWheel, ...]
    sdists: tuple[str, ...]
    cells: tuple[BuildJob, ...]  # the jobs of a CI run
    tests: tuple[TestJob, ...]


def _planned(variant: Variant) -> PlannedWheel:
    label = variant.label
    return PlannedWheel(
        wheel=variant.wheel,
        package=variant.name,
        distribution=variant.distribution,
        version=variant.full_version,
        kind=variant.kind,
        label=str(variant.spelled_label),
        group=label.group,
        cuda=text_of(label.cuda),
        platform=str(variant.platform) if isinstance(variant, CompiledVariant) else None,
        python=variant.own_python,
        torch=variant.pinned_torch,
        torches=variant.pinned_torches,
        gpus=format_targets(variant.targets),
        nvcc_flags=tuple(for_nvcc(variant.targets)),
        cmake_architectures=for_cmake(variant.targets),
        torch_cuda_arch_list=for_torch(variant.targets),
        size_budget=variant.size_budget,
        publishable=label.is_publishable,
        session=session_of(variant),
    )


def session_of(variant: Variant) -> str:
    if isinstance(variant, CompiledVariant) and variant.kind != "default":
        return f"build-{cuda_label(variant.cuda)}"
    return "build-pypi"


def overview_of(plan: Plan) -> Overview:
    spec, builds, tests = plan.matrix.spec, [], []
    alike = defaultdict(list)
    for variant in plan.variants:
        if isinstance(variant, CompiledVariant):
            alike[variant.cuda, variant.platform].append(variant)
    for (cuda, platform), variants in alike.items():
        needs_own = any(variant.why_not_buildable_on(_USUAL_RUNNER) for variant in variants)
        runner = platform if needs_own else _USUAL_RUNNER
        for torch in sorted({v.pinned_torch for v in variants if v.pinned_torch}) or [""]:
            name = f"{cuda_label(cuda)}-{platform}" + (f"-torch{torch}" if torch else "")
            session = session_of(variants[0])
            builds.append(
                BuildJob(name, cuda_text(cuda), str(platform), torch, session, str(runner))
            )
            built = [variant for variant in variants if variant.pinned_torch in (torch, None)]
            tests.extend(_tests(spec, name, built, runner))
    if pure := [variant for variant in plan.variants if isinstance(variant, PureVariant)]:
        tests.extend(_tests(spec, _SOURCE, pure, _USUAL_RUNNER))
        tests.extend(_tests(spec, _SOURCE, pure, _MAC_RUNNER)[-1:])
    return Overview(tuple(map(_planned, plan.variants)), plan.sdists, tuple(builds), tuple(tests))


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
