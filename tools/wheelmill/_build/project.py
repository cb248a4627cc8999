"""A project to plan, lock or build: from its matrix, or from the one that some flags stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.errors import InputError
from wheelmill._base.files import sha256_file
from wheelmill._base.reporter import Reporter
from wheelmill._build.archives import unpack_sdist
from wheelmill._build.engines.choose import choose_engines
from wheelmill._build.pipeline import Built, Pipeline
from wheelmill._build.sdist import identify
from wheelmill._plan.plan import Plan, make_plan
from wheelmill._plan.selection import Selection
from wheelmill._plan.variant import Variant
from wheelmill._project.document import Document
from wheelmill._project.matrix import MATRIX_FILE, Matrix, load_matrix, parse_matrix
from wheelmill._project.package import load_package
from wheelmill._project.schema import DEFAULT_TORCH
from wheelmill._targets.gpus import Target
from wheelmill._targets.label import CUSTOM
from wheelmill._targets.platform import BUILD_PLATFORMS, LINUX_X86_64, Platform
from wheelmill._targets.spelling import format_targets
from wheelmill._targets.toolkits import why_toolkit_cannot_target
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.pins import Pins
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.workshop import Workshop, linux_host


@dataclass(frozen=True)
class Project:
    matrix: Matrix
    workshop: Workshop
    is_adhoc: bool = False

    @property
    def dist(self) -> Path:
        return self.matrix.document.path.parent / "dist"

    def plan(self, *, nightly: bool = False, targets: tuple[Target, ...] | None = None) -> Plan:
        ask_backend = partial(identify, workshop=self.workshop)
        plan = make_plan(self.matrix, nightly=nightly, targets=targets, identify=ask_backend)
        for note in plan.notes:
            self.workshop.reporter.note(note)
        return plan

    def build(
        self,
        selection: Selection,
        targets: tuple[Target, ...] | None,
        nightly: bool,
        engine: str | None,
        dist: Path,
    ) -> tuple[list[Built], list[Path]]:
        """The chosen wheels, and their sdists. `targets` take the place of the matrix's groups."""
        workshop = self.workshop
        targets = None if self.is_adhoc else targets or workshop.settings.targets
        if targets:
            _check_override(targets, selection, workshop.reporter)
        with workshop.cache.in_use():
            plan = self.plan(nightly=nightly, targets=targets)
            variants = selection.variants(plan, Platform.host(), workshop.reporter)
            for variant in variants:
                _check_targets(variant)
            engines = choose_engines(engine or self.matrix.spec.engine, variants, workshop)
            pipeline = Pipeline(workshop, engines, dist, adopt_python_tag=self.is_adhoc)
            wheels = pipeline.build(variants)
            return wheels, list(map(pipeline.deliver_sdist, selection.sdists(plan)))

    def lock(self, pins: Pins, upgrade: bool = False) -> dict[str, str]:
        """Pin all that the plan needs on this machine, and say what became of each entry."""
        host = linux_host()
        # A version that only the backend knows takes a build, before the lock can pin its tools.
        self.workshop.pins.is_strict = False
        with self.workshop.cache.in_use():
            plan = self.plan()
            elsewhere = {v.platform for v in plan.variants if v.why_not_buildable_on(host)}
            for platform in filter(lambda platform: platform.is_linux, elsewhere):
                self.workshop.reporter.note(
                    f"Some wheels must be built on {platform}. Their toolchain is pinned by "
                    "`wheelmill lock` on such a machine, and until then solved at each first use."
                )
            return pins.refresh(needs.of_plan(plan, host), host.conda_subdir, upgrade)


def open_project(path: Path | None, reporter: Reporter) -> Project:
    matrix = load_matrix(path or MATRIX_FILE)
    settings, lock = load_settings(matrix.root), matrix.root / LOCK_FILE
    return Project(matrix, Workshop(settings, lock, reporter))


def open_source(
    source: Path, gpus: str, pythons: Sequence[str], axes: Selection, reporter: Reporter
) -> Project:
    workshop = Workshop(load_settings(Path.cwd()), None, reporter)
    folder = _project_folder(source, workshop.cache)
    package, torches = load_package(folder), list(axes.torches)
    if package.torch_abi != "none" and not torches:
        if not package.declared.torch_headers_only:
            raise InputError(f"{source} builds against torch. Say which, like `--torch 2.10.0`.")
        torches = [DEFAULT_TORCH]
    entry = {"path": str(folder), "torch": torches}
    if pythons or package.python_tag != "py3-none":
        entry["python"] = list(pythons) or [RUNNING_PYTHON]
    host = Platform.host()
    data = {
        "packages": [entry],
        "cuda": axes.cudas,
        "gpus": gpus,
        "platforms": axes.platforms or [str(host if host in BUILD_PLATFORMS else LINUX_X86_64)],
    }
    return Project(parse_matrix(Document(Path("command line"), data, {})), workshop, is_adhoc=True)


def _project_folder(source: Path, cache: Cache) -> Path:
    if source.is_dir():
        return source.resolve()
    if not source.is_file():
        raise InputError(f"{source} does not exist. Name a project's folder or its sdist.")
    name = f"given-{sha256_file(source)[:16]}"
    return cache.entry("sdists", name, lambda folder: unpack_sdist(source, folder / "src")) / "src"


def _check_override(targets: tuple[Target, ...], selection: Selection, reporter: Reporter) -> None:
    if selection.scope != "labelled" or set(selection.groups) - {CUSTOM}:
        raise InputError(
            "An overridden GPU list (--gpus or WHEELMILL_GPUS) replaces the matrix's variants. "
            "Unset it, or drop --variant, --pypi and --all."
        )
    reporter.note(
        f"Building for {format_targets(targets)}, not for the matrix's groups. "
        "Such a wheel has its own label, and is never published."
    )


def _check_targets(variant: Variant) -> None:
    cuda = variant.label.cuda
    if cuda and (reason := why_toolkit_cannot_target(cuda, variant.targets)):
        raise InputError(
            f"CUDA {cuda} cannot build this GPU list: {reason}. "
            "Change the list (--gpus or WHEELMILL_GPUS), or choose another CUDA version."
        )
