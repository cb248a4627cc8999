"""A project to plan, lock, build, test and publish: from its matrix, or from a source alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, get_args

from wheelmill._base.calls import Redacting, Reporter, Result, Words, as_text, as_words, public
from wheelmill._base.errors import InputError, suggest
from wheelmill._base.files import AnyPath
from wheelmill._build.compile.cures import Cure
from wheelmill._build.compile.portion import Portion
from wheelmill._build.compile.shell import open_shell
from wheelmill._build.engines.linux import HostRunner
from wheelmill._build.pipeline import Build, Pipeline
from wheelmill._build.project import OpenProject, check_targets, open_matrix, open_source
from wheelmill._build.remedies import build_with_cures
from wheelmill._plan.overview import Overview, overview_of
from wheelmill._plan.plan import Plan
from wheelmill._plan.selection import Scope, Selection
from wheelmill._project.matrix import load_matrix
from wheelmill._project.pyproject import SuiteDeclarations
from wheelmill._release.contents import check_before_building, remove_lists
from wheelmill._release.extras import find_extra_wheels
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import parse_torch
from wheelmill._testing.run import Tester, Trials
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.evidence import DistFile, read_wheels

if TYPE_CHECKING:
    from wheelmill._release.publishing import Publication


@dataclass(frozen=True)
class Locked(Result):
    changes: Mapping[str, str]  # by each entry of the lock: added, kept, updated or removed


@dataclass(frozen=True)
class ShellExit(Result):
    ok: bool
    status: int  # the shell's exit status


class Project:
    """Each call reads the matrix, the lock and the settings anew, as a command would."""

    def __init__(self, read: Callable[..., OpenProject] | None, reporter: Reporter | None):
        self._read, self._reporter, self._folder = read, reporter, Path.cwd()

    @classmethod
    @public
    def open(
        cls,
        matrix: AnyPath = "matrix.yaml",
        *,
        ref: str | None = None,
        reporter: Reporter | None = None,
    ) -> Self:
        """The project that a matrix describes. `ref` is a tag to take its own packages from."""
        file = load_matrix(Path(matrix)).document.path
        return cls(partial(open_matrix, file, ref=ref or None), reporter)

    @classmethod
    @public
    def of_source(
        cls,
        source: AnyPath,
        *,
        cuda: Words,
        gpus: Words,
        torch: Words = (),
        platform: Words = (),
        settings: Mapping[str, object] | None = None,
        reporter: Reporter | None = None,
    ) -> Self:
        """A folder, an sdist, NAME==VERSION or a git address, to build with no matrix.

        `settings` holds the keys that the package's entry in a matrix would.
        """
        entry = {**(settings or {}), "source": str(source)}
        axes = Selection(
            cudas=as_words(cuda), platforms=as_words(platform), torches=as_words(torch)
        )
        return cls(partial(open_source, entry, as_text(gpus), axes), reporter)

    @classmethod
    def without_matrix(cls, *, reporter: Reporter | None = None) -> Self:
        """It can only `test` wheels, and knows no smoke script or test suite of theirs."""
        return cls(None, reporter)

    def _opened(self, needs_matrix: bool = False) -> OpenProject:
        # Paths stay as the user gave them, unless the working folder has changed since.
        folder = Path() if Path.cwd() == self._folder else self._folder
        project = self._read(Redacting(self._reporter), folder) if self._read else None
        if not project or (needs_matrix and project.is_adhoc):
            raise InputError("bad-usage", "This needs a matrix. Use `Project.open`.")
        return project

    @public
    def plan(
        self,
        *,
        nightly: bool = False,
        missing: bool = False,
        for_release: bool = False,
        pull_request: bool = False,
    ) -> Overview:
        """List every wheel that the matrix implies, or with `missing` those not yet published.

        For a `pull_request` it lists a small part, unless the matrix asks for all.
        """
        project = self._opened(needs_matrix=missing or for_release)
        if targets := None if project.is_adhoc else project.toolbox.settings.targets:
            project.toolbox.reporter.note("WHEELMILL_GPUS replaces the matrix's GPU groups.")
        unknown = None if nightly or missing or for_release else "VERSION"
        plan = project.plan(nightly=nightly, targets=targets, unknown=unknown)
        files = _wanted(project, plan, project.dist, missing) if missing or for_release else None
        overview = overview_of(plan, files, pull_request)
        for note in filter(None, (*overview.jobs.notes, overview.jobs.error)):
            project.toolbox.reporter.note(note)
        return overview

    @public
    def lock(self, *, upgrade: bool = False) -> Locked:
        """Pin the toolchains that the matrix needs."""
        project = self._opened(needs_matrix=True)
        return Locked(project.lock(project.toolbox.pins, upgrade))

    @public
    def build(
        self,
        *,
        package: Words = (),
        cuda: Words = (),
        variant: Words = (),
        platform: Words = (),
        torch: Words = (),
        python: Words = (),
        gpus: Words | None = None,
        scope: Scope = "labelled",
        nightly: bool = False,
        missing: bool = False,
        for_release: bool = False,
        engine: Literal["native", "cibuildwheel"] | None = None,
        clean: bool = False,
        trial: bool = False,
        shard: str | None = None,
        time_limit: str | None = None,
        output: AnyPath | None = None,
    ) -> Build:
        """Build, repair and verify wheels. One that fails is listed so, and the others go on.

        The scopes "pypi" and "all" stand for the flags of those names. A `trial` compiles one
        CUDA file of each, and makes no wheel. Nor does a `shard`, like "2/4", which compiles its
        share of the files. After a `time_limit`, like "5h", the rest is listed as unfinished.
        """
        _check_choice("scope", scope, get_args(Scope))
        _check_choice("engine", engine or "native", ("native", "cibuildwheel"))
        selection = Selection.of(
            package, cuda, variant, platform, torch, scope=scope, pythons=python
        )
        project = self._opened(needs_matrix=missing or for_release)
        dist, toolbox = Path(output or project.dist), project.toolbox
        portion = Portion.of(shard, time_limit, project.matrix.root, dist)
        _check_portion(portion, toolbox, trial, clean)
        # A container compiles with the same tools at the same paths, and so takes the same shares.
        chosen_engine = HostRunner.name if portion.shard else engine or project.matrix.spec.engine
        makes_files = not (trial or portion.shard)

        def attempt(project: OpenProject) -> tuple[Build, list[Cure]]:
            plan, variants = project.chosen(selection, gpus, dist, nightly)
            host = Platform.host()
            sources = selection.sdists(plan, host, toolbox.reporter) if makes_files else []
            if for_release:
                check_before_building(plan, dist)
            if missing or for_release:
                # The pipeline keeps the whole plan, so that no wheel's bytes depend on this.
                wanted = _wanted(project, plan, dist, missing)
                variants = [each for each in variants if each.wheel in wanted]
                sources = [each for each in sources if each.sdist in wanted]
            for each in variants:
                check_targets(each)
            if makes_files:
                remove_lists(dist)
            pipeline = Pipeline(
                plan,
                toolbox,
                chosen_engine,
                dist,
                project.is_adhoc,
                clean,
                project.cures,
                project.advice,
                portion,
            )
            if portion.shard:
                wheels = tuple(pipeline.share(variants, portion.shard))
            else:
                wheels = tuple((pipeline.trial if trial else pipeline.build)(variants))
            is_sound = not any(wheel.error for wheel in wheels)
            is_finished = all(wheel.status != "unfinished" for wheel in wheels)
            sdists = tuple(map(pipeline.deliver_sdist, sources if is_finished else ()))
            build = Build(is_sound and is_finished, wheels, sdists, tuple(pipeline.learnt))
            return replace(build, out_of_time=is_sound and not is_finished), pipeline.wanted

        with toolbox.cache.in_use():
            if project.is_adhoc:
                return build_with_cures(project, attempt, clean)
            return attempt(project)[0]

    @public
    def shell(
        self,
        *,
        package: Words = (),
        cuda: Words = (),
        variant: Words = (),
        torch: Words = (),
        python: Words = (),
        gpus: Words | None = None,
    ) -> ShellExit:
        """Open a shell with the environment that the build of the widest chosen wheel has."""
        selection = Selection.of(package, cuda, variant, (), torch, pythons=python)
        project = self._opened()
        with project.toolbox.cache.in_use():
            _, variants = project.chosen(selection, gpus, project.dist)
            variants = [v for v in variants if not v.package.declared.pure] or variants
            if len(names := dict.fromkeys(each.name for each in variants)) > 1:
                message = f"Choose a package with --package: {', '.join(names)}."
                raise InputError("ambiguous", message)
            widest = max(variants, key=lambda each: len(each.targets))
            check_targets(widest)
            status = open_shell(widest, project.toolbox)
        return ShellExit(status == 0, status)

    @public
    def test(
        self,
        *wheels: AnyPath,
        dist: AnyPath | None = None,
        cuda: Words = (),
        variant: Words = (),
        platform: Words = (),
        torch: str | None = None,
        current_torch: bool = False,
        cpu_suite: bool = False,
        skip_imports: Words = (),
        from_source: Words = (),
        require_gpu: bool = False,
        for_release: bool = False,
    ) -> Trials:
        """Install built wheels into clean environments, test them, and save the evidence."""
        given = {"skip-imports": as_words(skip_imports), "from-source": as_words(from_source)}
        if torch and current_torch:
            raise InputError("bad-usage", "Give either a torch, or the current one.")
        if project := self._read and self._opened():
            toolbox, dist = project.toolbox, dist or project.dist
            plan = project.plan(needs_versions=False)
        else:
            toolbox = Toolbox(load_settings(Path.cwd()), None, Redacting(self._reporter))
            plan = None
        tester = Tester(toolbox, plan, cpu_suite, SuiteDeclarations.model_validate(given))
        files = [DistFile.read(Path(each)) for each in wheels]
        files = files or _wheels_to_test(plan, Path(dist or "dist"), may_be_none=for_release)
        if not files:
            toolbox.reporter.note("There is no new wheel to test.")
            return tester.summed_up([], require_gpu=False)
        files = Selection.of((), cuda, variant, platform, ()).wheels(files)
        if current_torch:
            return tester.summed_up([tester.trial(file, None) for file in files], require_gpu)
        trials = tester.with_pairs(files, torch and parse_torch(torch))
        return tester.summed_up(trials, require_gpu)

    @public
    def publish(
        self,
        *,
        upload: bool = False,
        dist: AnyPath | None = None,
        accept_loss: Words = (),
        new_index: bool = False,
        nightly: bool = False,
        on_checked: "Callable[[Publication], object] | None" = None,
    ) -> "Publication":
        """Check a release, and upload it if told to. `on_checked` sees it before any upload."""
        from wheelmill._release.publishing import publish_release  # late: twine is slow to import

        project = self._opened(needs_matrix=True)
        plan, folder = project.plan(nightly=nightly), Path(dist or project.dist)
        accepted = [accept_loss] if isinstance(accept_loss, str) else accept_loss
        reporter = project.toolbox.reporter
        return publish_release(plan, folder, upload, accepted, new_index, reporter, on_checked)


def _check_portion(portion: Portion, toolbox: Toolbox, trial: bool, clean: bool) -> None:
    if portion.shard and trial:
        raise InputError("conflict", "A trial compiles one file, and has no shards. Drop either.")
    if portion.shard and not toolbox.settings.use_sccache:
        message = "sccache carries a shard's objects, and WHEELMILL_SCCACHE is off. Unset that."
        raise InputError("conflict", message)
    if portion.deadline is not None and clean:
        message = (
            "--clean starts afresh each time, so a build with a time limit would never end. Drop "
            f"it. To start afresh once, delete {portion.folder} and run `wheelmill cache prune`."
        )
        raise InputError("conflict", message)


def _wanted(project: OpenProject, plan: Plan, dist: Path, missing: bool) -> set[str]:
    """The files to make for a release. A farm never makes one that it has published."""
    from wheelmill._release.holdings import missing_files  # late: twine is slow to import

    if not all(variant.label.is_publishable for variant in plan.variants):
        message = "A release has the matrix's GPUs. Drop --gpus, or unset WHEELMILL_GPUS."
        raise InputError("conflict", message)
    if missing or any(variant.package.tree.upstream for variant in plan.variants):
        return missing_files(plan, dist, project.toolbox.reporter)
    return {*(variant.wheel for variant in plan.variants), *plan.sdists}


def _wheels_to_test(plan: Plan | None, dist: Path, may_be_none: bool) -> list[DistFile]:
    """Not those of other tools, which `release.extra-wheels` names."""
    if may_be_none and not any(dist.glob("*.whl")):
        return []
    matches = find_extra_wheels(plan, dist).values() if plan else ()
    extras = {path.resolve() for paths in matches for path in paths}
    return [wheel for wheel in read_wheels(dist) if wheel.path.resolve() not in extras]


def _check_choice(what: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise InputError("bad-usage", f"There is no {what} '{given}'. {suggest(given, choices)}")
