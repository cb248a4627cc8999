"""Compile and repair one wheel, or find it in the cache."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import distributions
from pathlib import Path

from wheelmill._base.errors import Postponed, StepError, listing
from wheelmill._base.files import code_digest, digest, sha256_file
from wheelmill._base.reporter import Reporter
from wheelmill._build.compile.backend import Answers, Backend, Run, work_folder
from wheelmill._build.compile.compile_faults import failed_calls
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.rehearsals import (
    OneGpuError,
    check_any_gpu_serves,
    difference,
    note_members,
    rehearse_each_first_gpu,
    why_not_sliceable,
    why_unlike_rehearsal,
)
from wheelmill._build.compile.sccache import CacheCounts
from wheelmill._build.engines.protocol import Compiled, Engine
from wheelmill._build.finish.repair import check_made_here, links_torch, repair
from wheelmill._build.sources.sdist import Files, Sdist, check_version, wheel_difference
from wheelmill._build.triton.stage import with_triton_kernels
from wheelmill._gate.judge import apply_waivers
from wheelmill._payloads.compiler_shim.shared import ASKED, ASKS_FOR_A_GPU, NOT_UNDERSTOOD, RAN
from wheelmill._plan.variant import CudaVariant, Variant
from wheelmill._targets.gpus import Target
from wheelmill._targets.spelling import format_targets
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.read import read_facts

# The keys of [tool.wheelmill] that only act on a wheel that is compiled and repaired already.
_APPLIED_LATER = {"test", "triton", "waivers", "slice", "links_driver", "memory_per_job"}
_REPAIRS_WITH = ("auditwheel", "patchelf")


@dataclass(frozen=True)
class Repaired:
    wheel: Path
    journal: Journal
    files: Files  # what it was built from
    targets: tuple[Target, ...]
    counts: CacheCounts | None  # None: nothing was compiled, or sccache was off

    @cached_property
    def facts(self) -> Facts:
        return read_facts(self.wheel, for_gate=False)


class _BackendError(StepError):
    """The project's own build failed, and no stage of ours."""


class _AsksForGpu(Postponed):
    """The build script asked torch about a GPU, so the build is rehearsed first."""


class Cell:
    """Wheels that differ only in their GPUs. What one finds out holds for the rest."""

    def __init__(
        self, sdist: Sdist, pins: tuple[Pin, ...], toolbox: Toolbox, is_clean: bool
    ) -> None:
        self._sdist, self._pins, self._toolbox = sdist, pins, toolbox
        self._is_clean = is_clean
        self._outcomes: dict[tuple[Target, ...], Repaired | StepError] = {}
        self._rehearsals: dict[str, Journal | StepError] = {}
        self._answers: Answers = {}
        self._unprepared: StepError | None = None

    def compile(self, variant: Variant, engine: Engine) -> Repaired:
        """Only the first wheel that is made from a compile gets its counts."""
        repaired = self._compiled_once(variant, engine)
        self._outcomes[variant.targets] = replace(repaired, counts=None)
        return repaired

    def _compiled_once(self, variant: Variant, engine: Engine) -> Repaired:
        """Each GPU list is compiled once, whether that works or not."""
        if variant.targets not in self._outcomes:
            try:
                repaired = self._with_triton(self._compile(variant, engine), variant)
                self._outcomes[variant.targets] = repaired
            except StepError as error:
                self._outcomes[variant.targets] = error
        if isinstance(outcome := self._outcomes[variant.targets], StepError):
            raise outcome
        return outcome

    def _files(self, variant: Variant) -> Files:
        """What the variant is built from."""
        is_from_tree = variant.package.declared.adjusts("from-tree")
        return self._sdist.tree if is_from_tree else self._sdist.contents

    def _compile(self, variant: Variant, engine: Engine) -> Repaired:
        sdist, files = self._sdist, self._files(variant)
        # This makes the sdist, so that a fault in it shows before a compile that may take hours.
        may_be_unfit = files is sdist.tree and variant.package.tree.is_own and not sdist.is_whole
        try:
            repaired = self._cached(variant, engine, files)
        except _BackendError as error:
            if files is sdist.tree or not sdist.left_out:
                raise
            raise StepError(
                f"{error}\nhint: With from-tree off, it is built from the sdist, which lacks "
                f"{listing(sdist.left_out, 8)}."
            ) from None
        check_version(repaired.wheel, variant, files)
        if may_be_unfit:
            self._judge_sdist(variant, engine, repaired)
        return repaired

    def _with_triton(self, repaired: Repaired, variant: Variant) -> Repaired:
        if not isinstance(variant, CudaVariant) or not variant.has_triton:
            return repaired
        tree, toolbox = self._sdist.tree, self._toolbox
        wheel = with_triton_kernels(repaired.wheel, variant, tree, toolbox, self._is_clean)
        return replace(repaired, wheel=wheel)

    def _judge_sdist(self, variant: Variant, engine: Engine, repaired: Repaired) -> None:
        """Say so if the sdist would not give the wheel that the tree gave."""
        sdist, is_pure = self._sdist, not isinstance(variant, CudaVariant)
        if reason := sdist.lacks(repaired.journal.project_files, repaired.wheel):
            sdist.mark_unfit(reason)
            text = f"Built from the project's own files. {_unfit(reason)}"
            repaired.journal.adjusted("from-tree", text)
            return
        # Only a build shows what else the scripts read. It is spent on what could be released.
        commit = variant.package.commit()
        is_releasable = variant.label.is_publishable and not (commit and commit.dirty)
        if not (sdist.is_published and is_releasable) or is_pure in sdist.trials:
            return
        reporter = self._toolbox.reporter
        reporter.note(f"{variant.name}: Checking that its sdist gives the same wheel.")
        try:
            trial = self._cached(variant, engine, sdist.contents)
            reason, details = wheel_difference(repaired.wheel, trial.wheel), ""
        except StepError as error:
            reason, details = "no wheel can be built from it", f"\n{error}"
        sdist.trials[is_pure] = reason
        if reason:
            reporter.note(f"{variant.name}: {_unfit(reason)}{details}")

    def why_not_sliced(
        self, part: Variant, whole: Variant, engine: Callable[[Variant], Engine]
    ) -> str | None:
        """None if `part` gets from the compile of `whole` just what its own would make."""
        if not part.platform.is_linux:
            return "builds on Windows are not rehearsed"
        rehearsed = []
        for variant in (whole, part):
            try:
                rehearsed.append(self._rehearsed(variant, engine(variant), Run("text")))
            except StepError:
                return f"its rehearsal for {format_targets(variant.targets)} failed"
        if what := difference(*rehearsed):
            return f"the GPU list decides how it builds {what}"
        try:
            repaired = self._compiled_once(whole, engine(whole))
        except (_BackendError, OneGpuError):
            return f"it does not build for all of {format_targets(whole.targets)}"
        unlike = why_unlike_rehearsal(repaired.journal, rehearsed[0])
        return unlike or why_not_sliceable(repaired.journal, repaired.facts)

    def _rehearsed(self, variant: Variant, engine: Engine, run: Run) -> Journal:
        """The journal of a run whose wheel is not wanted."""
        files = self._files(variant)
        name = f"{variant.name}-rehearsal-{digest(self._key(variant, engine, files), run)}"

        def fill(folder: Path) -> None:
            device = f", with {run.first_gpu} as device 0" if run.first_gpu else ""
            title = f"Rehearse {variant.name} for {format_targets(variant.targets)}{device}"
            with self._backend(variant, engine, files, title, run) as backend:
                note_members(_run(engine, backend).wheel, backend.journal)
                is_spoilt = self._has_failure(variant, backend.journal, files)
                if run.rehearsal and (is_spoilt or backend.journal.lines[RAN]):
                    raise StepError(f"The rehearsal went astray.\nFull log: {backend.log}")
                backend.journal.write(folder)

        if name not in self._rehearsals:
            try:
                folder = self._entry(variant, name, fill)
                self._rehearsals[name] = _journal_in(folder, variant, Reporter())
            except StepError as error:
                self._rehearsals[name] = error
        if isinstance(outcome := self._rehearsals[name], StepError):
            raise outcome
        return outcome

    def _cached(self, variant: Variant, engine: Engine, files: Files) -> Repaired:
        counts = None

        def attempt(folder: Path, run: Run) -> None:
            nonlocal counts
            with self._backend(variant, engine, files, f"Compile {variant.wheel}", run) as backend:
                compiled = _run(engine, backend)
                backend.progress("repairing")
                shutil.move(_repaired(compiled, variant, backend), folder)
                backend.journal.write(folder)
            counts = compiled.counts

        def fill(folder: Path) -> None:
            try:
                attempt(folder, Run(may_ask=False))
            except _AsksForGpu:
                rehearse = partial(self._rehearsed, variant, engine)
                rehearsed = rehearse_each_first_gpu(variant, rehearse)
                attempt(folder, Run())
                compiled = _journal_in(folder, variant, Reporter())
                if not rehearsed or why_unlike_rehearsal(compiled, rehearsed):
                    # Real builds must show it. sccache has all that they have in common.
                    check_any_gpu_serves(variant, rehearse, depth=None)

        name = f"{variant.name}-{self._key(variant, engine, files)}"
        # A failure may have had a passing cause, such as a compiler that ran out of memory.
        folder = self._entry(variant, name, fill, partial(self._has_failure, variant, files=files))
        journal = _journal_in(folder, variant, self._toolbox.reporter)
        return Repaired(next(folder.glob("*.whl")), journal, files, variant.targets, counts)

    def _has_failure(self, variant: Variant, journal: Journal, files: Files) -> bool:
        failed = list(failed_calls(journal, files.project_names))
        standing, _ = apply_waivers(failed, (), variant.package.declared.waivers, "")
        return any(finding.severity == "error" for finding in standing)

    def _key(self, variant: Variant, engine: Engine, files: Files) -> str:
        cell = (files.key, engine.name, self._pins, variant.tag, variant.python, variant.torch)
        declared = variant.package.declared
        settings = [(key, value) for key, value in declared if key not in _APPLIED_LATER]
        tools = [each.version for name in _REPAIRS_WITH for each in distributions(name=name)]
        return digest(cell, variant.targets, settings, declared.passed_env(), tools, code_digest())

    def _entry(
        self,
        variant: Variant,
        name: str,
        fill: Callable[[Path], None],
        is_spoilt: Callable[[Journal], bool] = lambda _: False,
    ) -> Path:
        def is_current(folder: Path) -> bool:
            journal = _journal_in(folder, variant, Reporter())
            return not (self._is_clean or is_spoilt(journal) or self._has_outside_change(journal))

        return self._toolbox.cache.entry("wheels", name, fill, is_current)

    def _has_outside_change(self, journal: Journal) -> bool:
        """No key can hold the files beyond the project that a compile turns out to read."""
        for name, sha256 in journal.outside_files.items():
            if not Path(name).is_file() or sha256_file(Path(name)) != sha256:
                message = f"{journal.package} is compiled again, since {name} has changed."
                self._toolbox.reporter.note_once(message, message)
                return True
        return False

    @contextmanager
    def _backend(
        self, variant: Variant, engine: Engine, files: Files, title: str, run: Run
    ) -> Iterator[Backend]:
        toolbox = self._toolbox
        self._prepare(engine)
        with work_folder(toolbox, variant.name) as work, toolbox.reporter.step(title) as progress:
            purpose = "-rehearsal" if run.rehearsal else ""
            log = toolbox.cache.new_log(variant.wheel.removesuffix(".whl") + purpose)
            journal = Journal(variant.name, toolbox.reporter)
            backend = Backend(toolbox, variant, work, log, progress, journal, self._answers)
            backend.is_clean, backend.run = self._is_clean, run
            files.lay_out(backend)
            try:
                yield backend
            except KeyboardInterrupt:
                toolbox.reporter.note(f"The log so far: {log}")
                raise

    def _prepare(self, engine: Engine) -> None:
        if self._unprepared:
            raise self._unprepared
        try:
            engine.prepare()
        except StepError as error:
            self._unprepared = error
            raise


def _run(engine: Engine, backend: Backend) -> Compiled:
    """A script may swallow the end that wheelmill put to a step, so the journal counts too."""
    lines, failure = backend.journal.lines, None
    try:
        compiled = engine.compile(backend)
    except StepError as error:
        failure = error
    if not backend.run.may_ask and (lines[ASKED] or ASKS_FOR_A_GPU in backend.read_log()):
        raise _AsksForGpu
    if lines[NOT_UNDERSTOOD]:
        raise _BackendError(f"{min(lines[NOT_UNDERSTOOD])}\nFull log: {backend.log}")
    if failure:
        raise _BackendError(backend.explained(failure))
    return compiled


def _journal_in(folder: Path, variant: Variant, reporter: Reporter) -> Journal:
    journal = Journal(variant.name, reporter)
    journal.read(folder)
    return journal


def _unfit(reason: str) -> str:
    return (
        f"The sdist is unfit to publish: {reason}. "
        "Add what it lacks to MANIFEST.in, or to the backend's list of sdist files."
    )


def _repaired(compiled: Compiled, variant: Variant, backend: Backend) -> Path:
    facts, declared = read_facts(compiled.wheel, for_gate=False), variant.package.declared
    # A wheel with nothing compiled has nothing to repair. The gate says what that means.
    if not isinstance(variant, CudaVariant) or not facts.libraries:
        return compiled.wheel
    is_guessed = variant.pinned_torch and not declared.torch_abi and declared.adjusts("torch-pin")
    needs_no_pin = is_guessed and not links_torch(facts)
    if needs_no_pin:
        text = "Pinned no torch, since no library links it. The project's own requirement stands."
        backend.journal.adjusted("torch-pin", text)
    if not variant.platform.is_linux:
        return compiled.wheel
    if declared.adjusts("own-libraries"):
        check_made_here(compiled.wheel, facts, backend.journal.fingerprints)
    if needs_no_pin or not variant.pinned_torch:
        compiled = replace(compiled, torch=None)
    return repair(compiled, facts, variant, backend)
