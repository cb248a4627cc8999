"""A project to plan, lock or build: from its matrix, or from the one that some flags stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import change_mark
from wheelmill._base.reporter import Reporter
from wheelmill._build.compile.shell import open_shell
from wheelmill._build.pipeline import Built, Pipeline
from wheelmill._build.sources.fetch import fetch, source_needs
from wheelmill._build.sources.sdist import identify
from wheelmill._plan.plan import Fetch, Plan, make_plan
from wheelmill._plan.selection import Selection
from wheelmill._plan.variant import Variant
from wheelmill._project.document import Document
from wheelmill._project.freezing import frozen
from wheelmill._project.matrix import MATRIX_FILE, Matrix, load_matrix, parse_matrix
from wheelmill._project.package import Package, load_package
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
from wheelmill._toolchain.toolbox import Toolbox, linux_host


@dataclass(frozen=True)
class Project:
    matrix: Matrix
    toolbox: Toolbox
    is_adhoc: bool = False
    # The matrix and the lock, as they were when read. They must belong with the sources.
    read_from: Mapping[Path, object] = field(default_factory=dict)

    @property
    def dist(self) -> Path:
        return self.matrix.document.path.parent / "dist"

    def plan(self, *, nightly: bool = False, targets: tuple[Target, ...] | None = None) -> Plan:
        get = partial(fetch, root=self.matrix.root, toolbox=self.toolbox, outputs=[self.dist])
        return self._plan(get, nightly, targets)

    def _plan(self, get: Fetch, nightly: bool, targets: tuple[Target, ...] | None) -> Plan:
        ask_backend = partial(identify, toolbox=self.toolbox)
        plan = make_plan(
            self.matrix,
            nightly=nightly,
            targets=targets,
            identify=ask_backend,
            fetch=get,
            locked_arches=self.toolbox.pins.locked_arches,
        )
        for note in plan.notes:
            self.toolbox.reporter.note(note)
        return plan

    def _plan_of_snapshots(
        self, dist: Path, nightly: bool, targets: tuple[Target, ...] | None
    ) -> Plan:
        """All are taken first, since planning one package can take minutes."""
        toolbox, outputs, trees = self.toolbox, [dist.resolve()], {}
        entries = list(enumerate(self.matrix.spec.packages))
        for index, entry in sorted(entries, key=lambda item: not item[1].path):
            try:
                tree = fetch(entry, self.matrix.root, toolbox, outputs)
                trees[id(entry)] = frozen(tree, toolbox.cache, outputs)
            except InputError as error:
                raise self.matrix.document.error(("packages", index), str(error)) from None
            for path, mark in self.read_from.items() if entry.path else ():
                if change_mark(path) != mark:
                    raise StepError(f"{path} changed just after it was read. Run again.")
        return self._plan(lambda entry: trees[id(entry)], nightly, targets)

    def build(
        self,
        selection: Selection,
        targets: tuple[Target, ...] | None,
        nightly: bool,
        engine: str | None,
        dist: Path,
        is_clean: bool = False,
    ) -> tuple[list[Built], list[Path]]:
        """The chosen wheels, and their sdists. `targets` take the place of the matrix's groups."""
        toolbox = self.toolbox
        targets = None if self.is_adhoc else targets or toolbox.settings.targets
        if targets:
            _check_override(targets, selection, toolbox.reporter)
        with toolbox.cache.in_use():
            plan = self._plan_of_snapshots(dist, nightly, targets)
            variants = selection.variants(plan, Platform.host(), toolbox.reporter)
            for variant in variants:
                _check_targets(variant)
            engine = engine or self.matrix.spec.engine
            pipeline = Pipeline(plan, toolbox, engine, dist, self.is_adhoc, is_clean)
            wheels = pipeline.build(variants)
            return wheels, list(map(pipeline.deliver_sdist, selection.sdists(plan)))

    def shell(self, selection: Selection, targets: tuple[Target, ...] | None) -> int:
        """For the widest of the chosen wheels."""
        toolbox = self.toolbox
        targets = None if self.is_adhoc else targets or toolbox.settings.targets
        with toolbox.cache.in_use():
            plan = self._plan_of_snapshots(self.dist, False, targets)
            variants = selection.variants(plan, Platform.host(), toolbox.reporter)
            variants = [v for v in variants if not v.package.declared.pure] or variants
            if len(names := dict.fromkeys(variant.name for variant in variants)) > 1:
                raise InputError(f"Choose a package with --package: {', '.join(names)}.")
            variant = max(variants, key=lambda variant: len(variant.targets))
            _check_targets(variant)
            return open_shell(variant, toolbox)

    def lock(self, pins: Pins, upgrade: bool = False) -> dict[str, str]:
        """Pin all that the plan needs on this machine, and say what became of each entry."""
        host = linux_host()
        # A version that only the backend knows takes a build, before the lock can pin its tools.
        self.toolbox.pins.is_strict = False
        with self.toolbox.cache.in_use():
            # The sources first, since what else is needed is read from them.
            entries, root = self.matrix.spec.packages, self.matrix.root
            sources = [need for entry in entries for need in source_needs(entry, root)]
            self.toolbox.pins.settle(sources, upgrade)
            plan = self.plan()
            elsewhere = {v.platform for v in plan.variants if v.why_not_buildable_on(host)}
            for platform in filter(lambda platform: platform.is_linux, elsewhere):
                self.toolbox.reporter.note(
                    f"Some wheels must be built on {platform}. Their toolchain is pinned by "
                    "`wheelmill lock` on such a machine, and until then solved at each first use."
                )
            return pins.refresh([*sources, *needs.of_plan(plan, host)], host.conda_subdir, upgrade)


def open_project(path: Path | None, reporter: Reporter) -> Project:
    file = Path(path or MATRIX_FILE)
    read_from = {each: change_mark(each) for each in (file, file.parent / LOCK_FILE)}
    matrix = load_matrix(file)
    settings, lock = load_settings(matrix.root), matrix.root / LOCK_FILE
    return Project(matrix, Toolbox(settings, lock, reporter), read_from=read_from)


def open_source(
    entry: Mapping[str, object], gpus: str, axes: Selection, reporter: Reporter
) -> Project:
    """`entry` is the package as a matrix would list it, but for its torch."""
    toolbox = Toolbox(load_settings(Path.cwd()), None, reporter)
    host = Platform.host()
    data = {
        "cuda": axes.cudas,
        "gpus": gpus,
        "platforms": axes.platforms or [str(host if host in BUILD_PLATFORMS else LINUX_X86_64)],
    }

    def matrix_of(entry: Mapping[str, object]) -> Matrix:
        return parse_matrix(Document(Path("command line"), {**data, "packages": [entry]}, {}))

    (parsed,) = matrix_of({**entry, "torch": list(axes.torches)}).spec.packages
    with toolbox.cache.in_use():
        package = load_package(fetch(parsed, Path.cwd(), toolbox), parsed)
    settled = {**entry, "torch": _torches(package, axes.torches, reporter)}
    if not parsed.python and package.python_tag != "py3-none":
        settled["python"] = [RUNNING_PYTHON]
    return Project(matrix_of(settled), toolbox, is_adhoc=True)


def _torches(package: Package, given: Sequence[str], reporter: Reporter) -> list[str]:
    if package.torch_abi == "none" and not package.declared.triton:
        if given:
            reporter.note(
                f"{package.title} does not build against torch, so --torch has no effect."
            )
    elif not given:
        if package.declared.torch_headers_only or package.torch_abi == "none":
            return [DEFAULT_TORCH]
        raise InputError(
            f"{package.title} builds against torch, since {package.why_torch}. "
            "Say which, like `--torch 2.10.0`. Or, if it needs none, `--set torch-abi=none`."
        )
    return list(given)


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
