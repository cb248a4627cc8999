"""One run of `build`: the chosen wheels of a project's plan, and their sdists."""

from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._build.engines.choose import choose_engines
from wheelmill._build.pipeline import Built, Pipeline
from wheelmill._build.project import Project
from wheelmill._plan.selection import Selection
from wheelmill._plan.variant import Variant
from wheelmill._targets.gpus import Target
from wheelmill._targets.label import CUSTOM
from wheelmill._targets.platform import Platform
from wheelmill._targets.spelling import format_targets
from wheelmill._targets.toolkits import why_toolkit_cannot_target


@dataclass(frozen=True)
class BuildOptions:
    selection: Selection
    targets: tuple[Target, ...] | None  # in place of the matrix's groups
    nightly: bool
    engine: str | None
    dist: Path | None


def build_project(project: Project, options: BuildOptions) -> tuple[list[Built], list[Path]]:
    workshop, selection = project.workshop, options.selection
    targets = None if project.is_adhoc else options.targets or workshop.settings.targets
    if targets and (selection.scope != "labelled" or set(selection.groups) - {CUSTOM}):
        raise InputError(
            "An overridden GPU list (--gpus or WHEELMILL_GPUS) replaces the matrix's variants. "
            "Unset it, or drop --variant, --pypi and --all."
        )
    if targets:
        workshop.reporter.note(
            f"Building for {format_targets(targets)}, not for the matrix's groups. "
            "Such a wheel has its own label, and is never published."
        )
    with workshop.cache.in_use():
        plan = project.plan(nightly=options.nightly, targets=targets)
        variants = selection.variants(plan, Platform.host(), workshop.reporter)
        for variant in variants:
            _check_targets(variant)
        engines = choose_engines(options.engine or project.matrix.spec.engine, variants, workshop)
        dist = _make_folder(options.dist or project.dist)
        pipeline = Pipeline(workshop, engines, dist, adopt_python_tag=project.is_adhoc)
        wheels = pipeline.build(variants)
        return wheels, list(map(pipeline.deliver_sdist, selection.sdists(plan)))


def _check_targets(variant: Variant) -> None:
    cuda = variant.label.cuda
    if cuda and (reason := why_toolkit_cannot_target(cuda, variant.targets)):
        raise InputError(
            f"CUDA {cuda} cannot build this GPU list: {reason}. "
            "Change the list (--gpus or WHEELMILL_GPUS), or choose another CUDA version."
        )


def _make_folder(dist: Path) -> Path:
    try:
        dist.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write to {dist}: {error.strerror}. Give another --output."
        ) from None
    return dist
