"""A plan as users see it: its files, and the jobs that make them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from wheelmill._base.calls import Result, text_of
from wheelmill._plan.jobs import BuildJob, Jobs, TestJob, sized_jobs, whole_cells
from wheelmill._plan.plan import Plan
from wheelmill._plan.sample import left_out, sample_of
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._targets.cuda import cuda_label
from wheelmill._targets.gpus import for_cmake, for_nvcc, for_torch, format_targets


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
    cells: tuple[BuildJob, ...]  # one job for each CUDA version, platform and torch
    tests: tuple[TestJob, ...]  # of those
    jobs: Jobs  # the same work as the workflow runs it, with large cells split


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


def overview_of(
    plan: Plan, files: Collection[str] | None = None, pull_request: bool = False
) -> Overview:
    """Of only the `files`, if they are given."""
    every = [variant for variant in plan.variants if files is None or variant.wheel in files]
    is_sampled = pull_request and plan.matrix.spec.ci.pull_requests == "sample"
    wanted = sample_of(every) if is_sampled else every
    cells, jobs = whole_cells(plan, wanted), sized_jobs(plan, wanted)
    return Overview(
        variants=tuple(map(_planned, wanted)),
        sdists=tuple(sdist for sdist in plan.sdists if files is None or sdist in files),
        cells=cells.builds,
        tests=cells.tests,
        jobs=jobs._replace(notes=(*left_out(every, wanted), *jobs.notes)),
    )
