"""A project as one call has read it: from its matrix, or from the one that a source stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from wheelmill._base.calls import Reporter, Words, as_text
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import change_mark
from wheelmill._build.compile.cures import CurableError, Cure
from wheelmill._build.engines.choose import choose_engine
from wheelmill._build.engines.linux import HostRunner
from wheelmill._build.entries import entry_that_cures
from wheelmill._build.sources.fetch import fetch, source_needs
from wheelmill._build.sources.sdist import NO_VERSION, identify
from wheelmill._plan.plan import Fetch, Plan, make_plan
from wheelmill._plan.selection import Selection
from wheelmill._plan.variant import Variant
from wheelmill._project.document import Document
from wheelmill._project.matrix import Matrix, load_matrix, parse_matrix
from wheelmill._project.package import Package, load_package
from wheelmill._project.schema import DEFAULT_TORCH
from wheelmill._project.snapshot import frozen
from wheelmill._targets.gpus import Target, format_targets, parse_targets
from wheelmill._targets.label import ALL, CUSTOM
from wheelmill._targets.platform import BUILD_PLATFORMS, LINUX_X86_64, Platform
from wheelmill._targets.toolkits import why_toolkit_cannot_target
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.pins import Pins
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox


@dataclass(frozen=True)
class OpenProject:
    matrix: Matrix
    toolbox: Toolbox
    source: Package | None = None  # set if it has no matrix of the user's
    # The matrix and the lock, as they were when read. They must belong with the sources.
    read_from: Mapping[Path, object] = field(default_factory=dict)
    ref: str | None = None  # the tag that its own packages are taken from
    cures: tuple[Cure, ...] = ()  # those that the matrix of a source has been given

    @property
    def is_adhoc(self) -> bool:
        return self.source is not None

    @property
    def dist(self) -> Path:
        return self.matrix.document.path.parent / "dist"

    def advice(self, error: CurableError) -> str:
        """A build with no matrix needs none, since it applies the cures."""
        return "" if self.is_adhoc else entry_that_cures(self.matrix, error)

    def plan(
        self,
        *,
        nightly: bool = False,
        targets: tuple[Target, ...] | None = None,
        needs_versions: bool = True,
        unknown: str | None = None,
    ) -> Plan:
        """`unknown` stands for a version that this machine cannot learn."""
        get = partial(
            fetch, root=self.matrix.root, toolbox=self.toolbox, outputs=[self.dist], ref=self.ref
        )
        return self._plan(get, nightly, targets, None, needs_versions, unknown)

    def _plan(
        self,
        get: Fetch,
        nightly: bool,
        targets: tuple[Target, ...] | None,
        selection: Selection | None,
        needs_versions: bool = True,
        unknown: str | None = NO_VERSION,
    ) -> Plan:
        if nightly and self.ref:
            message = "A nightly is made from the checkout, and --ref names a release. Drop either."
            raise InputError("bad-usage", message)
        ask_backend = partial(
            identify, toolbox=self.toolbox, needs_version=needs_versions, unknown=unknown
        )
        try:
            plan = make_plan(
                self.matrix,
                nightly=nightly,
                targets=targets,
                identify=ask_backend,
                fetch=get,
                check_draft=partial(self._check_draft, selection),
                locked_arches=self.toolbox.pins.locked_arches,
            )
        except CurableError as error:
            error.args = (f"{error}{self.advice(error)}",)
            raise
        for note in plan.notes:
            self.toolbox.reporter.note(note)
        return replace(plan, ref=self.ref)

    def _check_draft(self, selection: Selection | None, draft: Plan) -> None:
        # A package's name may not be known yet, and without it the other flags may choose more.
        if selection and not selection.packages:
            for variant in selection.variants(draft, Platform.host(), Reporter()):
                check_targets(variant)
                choose_engine(HostRunner.name, variant, self.toolbox)  # refuses an unknown torch

    def _plan_of_snapshots(
        self, dist: Path, nightly: bool, targets: tuple[Target, ...] | None, selection: Selection
    ) -> Plan:
        """All are taken first, since planning one package can take minutes."""
        toolbox, outputs, trees = self.toolbox, [dist.resolve()], {}
        entries = list(enumerate(self.matrix.spec.packages))
        for index, entry in sorted(entries, key=lambda item: not item[1].path):
            try:
                tree = fetch(entry, self.matrix.root, toolbox, outputs, self.ref)
                trees[id(entry)] = frozen(tree, toolbox.cache, outputs)
            except InputError as error:
                raise self.matrix.document.error(
                    error.code, ("packages", index), str(error)
                ) from None
            for path, mark in self.read_from.items() if entry.path else ():
                if change_mark(path) != mark:
                    raise StepError(f"{path} changed just after it was read. Run again.")
        return self._plan(lambda entry: trees[id(entry)], nightly, targets, selection)

    def chosen(
        self, selection: Selection, gpus: Words | None, dist: Path, nightly: bool = False
    ) -> tuple[Plan, list[Variant]]:
        """The plan of a snapshot, and those of its wheels that are to be built."""
        toolbox = self.toolbox
        targets = toolbox.settings.targets if gpus is None else parse_targets(as_text(gpus))
        if self.is_adhoc:
            selection, targets = _for_source(selection, gpus), None
        if targets:
            _check_override(targets, selection, toolbox.reporter)
        plan = self._plan_of_snapshots(dist, nightly, targets, selection)
        return plan, selection.variants(plan, Platform.host(), toolbox.reporter)

    def lock(self, pins: Pins, upgrade: bool = False) -> dict[str, str]:
        """Pin all that the plan needs on any machine, and say what became of each entry."""
        # A name that only the backend knows takes a build, before the lock can pin its tools.
        self.toolbox.pins.is_strict = False
        with self.toolbox.cache.in_use():
            # The sources first, since what else is needed is read from them.
            entries, root = self.matrix.spec.packages, self.matrix.root
            sources = [need for entry in entries for need in source_needs(entry, root)]
            self.toolbox.pins.settle(sources, upgrade)
            # One lock serves the tag and the checkout.
            refs = dict.fromkeys((None, self.ref))
            plans = [replace(self, ref=ref).plan(needs_versions=False) for ref in refs]
            return pins.refresh(plans, sources, upgrade)


def open_matrix(
    file: Path, reporter: Reporter, folder: Path = Path(), ref: str | None = None
) -> OpenProject:
    file = folder / file
    read_from = {each: change_mark(each) for each in (file, file.parent / LOCK_FILE)}
    matrix = load_matrix(file)
    settings, lock = load_settings(matrix.root), matrix.root / LOCK_FILE
    tag = ref and ref.strip().removeprefix("refs/tags/")
    return OpenProject(matrix, Toolbox(settings, lock, reporter, tag), read_from=read_from, ref=tag)


def open_source(
    entry: Mapping[str, object], gpus: str, axes: Selection, reporter: Reporter, folder: Path
) -> OpenProject:
    """`entry` is the package as a matrix would list it, but for its torch."""
    toolbox = Toolbox(load_settings(folder.resolve()), None, reporter)
    host = Platform.host()
    data = {
        "cuda": list(axes.cudas),
        **({"gpus": gpus} if gpus else {}),
        "platforms": axes.platforms or [str(host if host in BUILD_PLATFORMS else LINUX_X86_64)],
    }

    def matrix_of(entry: Mapping[str, object]) -> Matrix:
        return parse_matrix(Document(folder / "command line", {**data, "packages": [entry]}, {}))

    (parsed,) = matrix_of({**entry, "torch": list(axes.torches)}).spec.packages
    with toolbox.cache.in_use():
        package = load_package(fetch(parsed, folder.resolve(), toolbox), parsed)
    settled = {**entry, "torch": _torches(package, axes.torches, reporter)}
    if not parsed.python and package.python_tag != "py3-none":
        settled["python"] = [RUNNING_PYTHON]
    given = {key: value for key, value in settled.items() if value not in ([], {})}
    return OpenProject(matrix_of({"source": entry["source"], **given}), toolbox, package)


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
            "needs-torch",
            f"{package.title} builds against torch, since {package.why_torch}. "
            "Say which, like `--torch 2.10.0`. Or, if it needs none, `--set torch-abi=none`.",
        )
    return list(given)


def _check_override(targets: tuple[Target, ...], selection: Selection, reporter: Reporter) -> None:
    if selection.scope != "labelled" or set(selection.groups) - {CUSTOM}:
        raise InputError(
            "conflict",
            "An overridden GPU list (--gpus or WHEELMILL_GPUS) replaces the matrix's variants. "
            "Unset it, or drop --variant, --pypi and --all.",
        )
    reporter.note(
        f"Building for {format_targets(targets)}, not for the matrix's groups. "
        "Such a wheel has its own label, and is never published."
    )


def check_targets(variant: Variant) -> None:
    cuda = variant.label.cuda
    if cuda and (reason := why_toolkit_cannot_target(cuda, variant.targets)):
        raise InputError(
            "unsupported-gpu",
            f"CUDA {cuda} cannot build this GPU list: {reason}. "
            "Change the list (--gpus or WHEELMILL_GPUS), or choose another CUDA version.",
        )


def _for_source(selection: Selection, gpus: Words | None) -> Selection:
    if selection != Selection() or gpus is not None:
        message = "A source has no matrix to choose from. Give its CUDA and GPUs when you open it."
        raise InputError("bad-usage", message)
    return Selection(platforms=[ALL])
