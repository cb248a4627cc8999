"""The jobs of a CI run, of which none needs more than one torch version on its disk.

A workflow pastes the jobs' fields into commands, so a choice that is left open is an empty text.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelmill._plan.effort import Sources
from wheelmill._plan.pairs import pairs_for_variant
from wheelmill._plan.plan import Plan
from wheelmill._plan.split import Part, Sizing, split
from wheelmill._plan.variant import CompiledVariant, PureVariant, Variant
from wheelmill._project.ci_section import HOSTED_MINUTES, MOST_JOBS
from wheelmill._project.compile_times import read_times
from wheelmill._project.schema import Spec
from wheelmill._targets.cuda import cuda_label, cuda_text
from wheelmill._targets.platform import LINUX_X86_64, Platform

_USUAL_RUNNER = LINUX_X86_64
_MAC_RUNNER = Platform("macos")
# The job that makes the sdists and the pure wheels.
_SOURCE = "source"
# GitHub takes 1 MB of a job's outputs, counted as UTF-16.
_MOST_CHARACTERS = 500_000
# A job is given what two cores do in a quarter of its time, since the work is only estimated.
_CORES, _FILLED = 2, 1 / 4
# For what comes before and after the compiles: set-up, the gate and the uploads.
_MARGIN_MINUTES = 30
_STRETCHES = (1, 1.25, 1.5, 2, 3, 4, 6, 8, 16, 64, MOST_JOBS)


class BuildJob(NamedTuple):
    """The wheels that share compiled code."""

    name: str
    cuda: str
    platform: str
    torch: str
    session: str
    system: str  # the kind of machine that builds it
    runner: tuple[str, ...]  # the labels that the matrix gives that kind
    timeout: int  # in minutes
    time_limit: str  # for `--time-limit`
    packages: str = ""  # for `--package`
    pythons: str = ""  # for `--python`
    shard: str = ""  # for `--shard`
    takes: str = ""  # a pattern for the names of the shard jobs that compile for it


class TestJob(NamedTuple):
    name: str
    cell: str  # the job that built its wheels
    torch: str
    pythons: tuple[str, ...]
    system: str
    emulated: bool


class Jobs(NamedTuple):
    shards: tuple[BuildJob, ...] = ()
    builds: tuple[BuildJob, ...] = ()
    tests: tuple[TestJob, ...] = ()
    notes: tuple[str, ...] = ()  # on what is left out, and on jobs that are given too much
    error: str | None = None  # why GitHub cannot run them. Then none is listed


@dataclass(frozen=True)
class _Cell:
    """The wheels of one CUDA version, platform and torch."""

    job: BuildJob  # that builds them all
    runner: Platform
    variants: list[CompiledVariant]  # those that are wanted
    planned: list[CompiledVariant]  # all of its CUDA version and platform
    is_first: bool  # of those that differ only in their torch

    def job_for(self, name: str, variants: Sequence[CompiledVariant]) -> BuildJob:
        """It names packages and Pythons only where it would get others too."""
        torch = self.job.torch if any(variant.pinned_torch for variant in variants) else ""
        offered = [v for v in self.planned if not torch or v.pinned_torch in (torch, None)]
        packages = dict.fromkeys(variant.name for variant in variants)
        pythons = dict.fromkeys(v.own_python for v in variants if v.own_python)
        has_all_pythons = all(
            v.own_python in (*pythons, None) for v in offered if v.name in packages
        )
        return self.job._replace(
            name=name,
            torch=torch,
            packages="" if all(v.name in packages for v in offered) else ",".join(packages),
            pythons="" if has_all_pythons else ",".join(pythons),
        )


def whole_cells(plan: Plan, wanted: Sequence[Variant]) -> Jobs:
    """One build job for each cell, however large."""
    cells = [(cell, [Part("", {"": cell.variants})]) for cell in _cells(plan, wanted)]
    return _jobs(plan.matrix.spec, cells, wanted)


def sized_jobs(plan: Plan, wanted: Sequence[Variant]) -> Jobs:
    """Within GitHub's limits."""
    cells, times = list(_cells(plan, wanted)), read_times(plan.matrix.root)
    packages = {v.name: v.package for cell in cells for v in cell.variants}
    sources = {name: Sources(each.folder, times.get(name, {})) for name, each in packages.items()}
    usual = Sizing(0, sources, _ties(plan))
    for stretch in _STRETCHES:
        parted = []
        for cell in cells:
            sizing = replace(usual, room=cell.job.timeout * _CORES * _FILLED, stretch=stretch)
            parted.append((cell, split(cell.variants, sizing, cell.is_first)))
        jobs = _jobs(plan.matrix.spec, parted, wanted)
        if not (excess := _excess(jobs)):
            note = (
                f"To stay within GitHub's limits on jobs, each is given up to {stretch:g} times "
                "the usual work. If one runs out of time, re-run failed jobs to go on."
            )
            return jobs._replace(notes=(note,) if stretch > 1 else ())
    advice = "Exclude some wheels, or part the matrix among several repositories."
    return Jobs(error=f"Even when they are packed, this matrix needs {excess}. {advice}")


def _excess(jobs: Jobs) -> str | None:
    kinds: dict[str, Sequence[BuildJob | TestJob]]
    kinds = {"shard": jobs.shards, "build": jobs.builds, "test": jobs.tests}
    for kind, listed in kinds.items():
        if len(listed) > MOST_JOBS:
            return f"{len(listed)} {kind} jobs, and GitHub runs at most {MOST_JOBS}"
    text = json.dumps([job._asdict() for listed in kinds.values() for job in listed])
    if len(text) > _MOST_CHARACTERS:
        return "a list of jobs that is longer than the 1 MB which GitHub passes on"
    return None


def _cells(plan: Plan, wanted: Sequence[Variant]) -> Iterator[_Cell]:
    ci, planned = plan.matrix.spec.ci, _by_place(plan.variants)
    for place, variants in _by_place(wanted).items():
        cuda, platform = variants[0].cuda, variants[0].platform
        needs_own = any(variant.why_not_buildable_on(_USUAL_RUNNER) for variant in variants)
        runner = platform if needs_own else _USUAL_RUNNER
        labels = ci.runner.get(runner, ())
        timeout = ci.timeout if labels else min(ci.timeout, HOSTED_MINUTES)
        torches = sorted({v.pinned_torch for v in variants if v.pinned_torch}) or [""]
        for torch in torches:
            job = BuildJob(
                name=f"{cuda_label(cuda)}-{platform}" + (f"-torch{torch}" if torch else ""),
                cuda=cuda_text(cuda),
                platform=str(platform),
                torch=torch,
                session=f"build-{cuda_label(cuda)}",
                system=str(runner),
                runner=labels,
                timeout=timeout,
                time_limit=f"{timeout - min(_MARGIN_MINUTES, timeout // 2)}m",
            )
            built = [variant for variant in variants if variant.pinned_torch in (torch, None)]
            yield _Cell(job, runner, built, planned[place], torch == torches[0])


def _by_place(variants: Iterable[Variant]) -> dict[object, list[CompiledVariant]]:
    alike: dict[object, list[CompiledVariant]] = defaultdict(list)
    for variant in variants:
        if isinstance(variant, CompiledVariant):
            alike[variant.cuda, variant.platform].append(variant)
    return alike


def _ties(plan: Plan) -> dict[str, str]:
    """A wheel is tested with those that it requires, which must lie beside it."""
    compiled = {v.distribution: v for v in plan.variants if isinstance(v, CompiledVariant)}
    ties = {variant.name: variant.name for variant in compiled.values()}
    for variant in compiled.values():
        for name in variant.package.required_names():
            if other := compiled.get(canonicalize_name(name)):
                old, new = ties[other.name], ties[variant.name]
                ties = {each: new if tie == old else tie for each, tie in ties.items()}
    return ties


def _jobs(
    spec: Spec, cells: Sequence[tuple[_Cell, Sequence[Part]]], wanted: Sequence[Variant]
) -> Jobs:
    shards, builds, tests = [], [], []
    for cell, part in ((cell, part) for cell, parts in cells for part in parts):
        name, total = cell.job.name + part.suffix, part.shards
        for number in range(1, total + 1):
            shard = cell.job_for(f"{name}.shard{number}of{total}", part.sharded)
            shards.append(shard._replace(shard=f"{number}/{total}"))
        for suffix, variants in part.jobs.items():
            build = cell.job_for(name + suffix, variants)
            builds.append(build._replace(takes=f"{name}.shard*" if total else ""))
            tests += _tests(spec, build.name, variants, cell.runner)
    if pure := [variant for variant in wanted if isinstance(variant, PureVariant)]:
        tests += _tests(spec, _SOURCE, pure, _USUAL_RUNNER)
        tests += _tests(spec, _SOURCE, pure, _MAC_RUNNER)[-1:]
    return Jobs(tuple(shards), tuple(builds), tuple(tests))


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
