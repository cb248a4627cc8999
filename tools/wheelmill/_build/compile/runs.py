"""Single runs of a build backend, and the cache of what they made. None is repeated here."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import distributions
from pathlib import Path

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import OutOfTime, Postponed, StepError
from wheelmill._base.files import (
    code_digest,
    copy_file,
    digest,
    remove_folder,
    sha256_file,
    write_text,
)
from wheelmill._build.compile.backend import Answers, Backend, Compiled, Engine, Run, work_folder
from wheelmill._build.compile.cures import BackendError
from wheelmill._build.compile.journal import Journal, failed_calls
from wheelmill._build.compile.portion import Portion
from wheelmill._build.compile.rehearsals import (
    MEMBER,
    check_no_placeholder,
    note_members,
    remove_stray_placeholders,
)
from wheelmill._build.compile.sccache import CacheCounts
from wheelmill._build.engines.linux import HostRunner
from wheelmill._build.finish.repair import check_made_here, repair, why_no_torch_pin
from wheelmill._build.finish.repair_windows import repair_for_windows
from wheelmill._build.sources import edits
from wheelmill._build.sources.sdist import lay_out
from wheelmill._gate.judge import apply_waivers
from wheelmill._payloads.compiler_shim import replay
from wheelmill._payloads.compiler_shim.running import HELD
from wheelmill._payloads.compiler_shim.shared import (
    ASKED,
    ASKS_FOR_A_GPU,
    MISSING,
    NOT_UNDERSTOOD,
    RAN,
)
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._project.snapshot import Snapshot
from wheelmill._targets.gpus import Target, format_targets
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.pack import member_hashes, read_metadata, with_members
from wheelmill._wheel.read import read_facts

# The keys of [tool.wheelmill] that only act on a wheel that is compiled and repaired already.
_APPLIED_LATER = {"test", "triton", "waivers", "slice", "links_driver", "memory_per_job"}
_REPAIRS_WITH = ("auditwheel", "patchelf", "delvewheel")
# A folder in a compile's entry, with the backend's own wheel and what else repair needs.
_UNREPAIRED, _INPUTS = "unrepaired", "inputs.json"


@dataclass(frozen=True)
class Repaired:
    wheel: Path
    journal: Journal
    files: Snapshot  # what it was built from
    targets: tuple[Target, ...]
    counts: CacheCounts | None = None  # None: nothing was compiled, or sccache was off

    @cached_property
    def facts(self) -> Facts:
        return read_facts(self.wheel)


class AsksForGpu(Postponed):
    """The build script asked torch about a GPU, so the build is rehearsed first."""


class Runs:
    """Those of one cell. What one finds out about the backend holds for the rest."""

    def __init__(
        self, pins: tuple[Pin, ...], toolbox: Toolbox, is_clean: bool, portion: Portion
    ) -> None:
        self._pins, self._toolbox, self._is_clean = pins, toolbox, is_clean
        self._portion = portion
        self._answers: Answers = {}
        self._unprepared: StepError | None = None

    def kept(
        self, variant: Variant, engine: Engine, files: Snapshot, make: Callable[[Path], object]
    ) -> Repaired:
        """The cache's wheel. Where none holds, `make` must compile one into a folder."""
        name = f"{variant.name}-{self._key(variant, engine)}"
        carry_over = partial(self._repair_again, variant, engine, files)
        # A failure may have had a passing cause, such as a compiler that ran out of memory.
        is_spoilt = partial(self._has_failure, variant, files=files)
        folder = self._entry(variant, name, files, make, carry_over, is_spoilt)
        journal = _journal_in(folder, variant, self._toolbox.reporter)
        return Repaired(next(folder.glob("*.whl")), journal, files, variant.targets)

    def compile(
        self, variant: Variant, engine: Engine, files: Snapshot, run: Run, folder: Path
    ) -> tuple[Journal, CacheCounts | None]:
        title = f"Compile {variant.wheel}"
        with self.running(variant, engine, files, title, run, folder) as (backend, compiled):
            backend.progress("repairing")
            if isinstance(variant, CompiledVariant):
                check_no_placeholder(compiled.wheel, backend.journal)
            if edits.can_serve(folder):
                _keep_unrepaired(compiled, backend, folder / _UNREPAIRED)
            shutil.move(_repaired(compiled, variant, backend), folder)
            backend.journal.lines[HELD].clear()  # it says nothing of a wheel that is used again
            backend.journal.write(folder)
        return backend.journal, compiled.counts

    def _repair_again(
        self,
        variant: Variant,
        engine: Engine,
        files: Snapshot,
        earlier: Path,
        edited: edits.Edits,
        folder: Path,
    ) -> None:
        """Repair reads the Python files too, to learn what is imported before a library."""
        title = f"Put the edited Python files into {variant.wheel}"
        with self._backend(variant, engine, files, title, Run(), "-edited") as backend:
            compiled = _unrepaired(earlier / _UNREPAIRED, backend)
            wheel = backend.work / "out" / compiled.wheel.name
            with_members(compiled.wheel, wheel, {m: files.folder / n for m, n in edited.items()})
            backend.journal.read(earlier)
            adjustments, old = backend.journal.adjustments, next(earlier.glob("*.whl"))
            repaired = _repaired(replace(compiled, wheel=wheel), variant, backend)
            # It may have used something in the build's folder, which is gone.
            members = member_hashes(old) | {m: files.contents[n][1] for m, n in edited.items()}
            made = (member_hashes(repaired), read_metadata(repaired), backend.journal.adjustments)
            if made != (members, read_metadata(old), adjustments):
                raise StepError("Repair went another way.")
            shutil.move(repaired, folder)
            backend.journal.write(folder)

    @contextmanager
    def running(
        self,
        variant: Variant,
        engine: Engine,
        files: Snapshot,
        title: str,
        run: Run,
        entry: Path | None = None,
    ) -> Iterator[tuple[Backend, Compiled]]:
        """If a header is missing, the error names all that are."""
        try:
            with self._backend(variant, engine, files, title, run) as backend:
                yield backend, _watched(engine, backend, files, entry)
        except BackendError as error:
            if not (error.failure.lacks_header and variant.platform.is_linux):
                raise
            title = f"List the headers that {variant.name} lacks"
            with self._backend(variant, engine, files, title, Run("headers")) as backend:
                with suppress(StepError):  # it may get no further than the last compile
                    engine.compile(backend)
                error.failure.journal.lines[MISSING] |= backend.journal.lines[MISSING]
            raise BackendError(error.said, error.failure) from None

    @contextmanager
    def ended(
        self, variant: Variant, engine: Engine, files: Snapshot, title: str, run: Run
    ) -> Iterator[tuple[Backend, BackendError | None]]:
        """The work folder as a run left it, whether that failed or not."""
        with self._backend(variant, engine, files, title, run) as backend:
            failure = None
            try:
                _run(engine, backend)
            except BackendError as error:
                failure = error
            yield backend, failure

    def rehearse(self, variant: Variant, engine: Engine, files: Snapshot, run: Run) -> Journal:
        """The journal of a run whose wheel is not wanted."""
        name = f"{variant.name}-rehearsal-{digest(self._key(variant, engine), run)}"

        def fill(folder: Path) -> None:
            device = f", with {run.first_gpu} as device 0" if run.first_gpu else ""
            title = f"Rehearse {variant.name} for {format_targets(variant.targets)}{device}"
            with self._backend(variant, engine, files, title, run) as backend:
                note_members(_watched(engine, backend, files, folder).wheel, backend.journal)
                is_spoilt = self._has_failure(variant, backend.journal, files)
                if run.rehearsal and (is_spoilt or backend.journal.lines[RAN]):
                    raise StepError(f"The rehearsal went astray.\nFull log: {backend.log}")
                backend.journal.write(folder)

        def carry_over(earlier: Path, edited: edits.Edits, folder: Path) -> None:
            journal = _journal_in(earlier, variant, Reporter())
            hashes = {member: files.contents[name][1] for member, name in edited.items()}
            old = journal.lines[MEMBER]
            old -= {line for line in old if line.partition("\t")[0] in hashes}
            old |= {f"{member}\t{sha256}" for member, sha256 in hashes.items()}
            journal.write(folder)

        entry = self._entry(variant, name, files, fill, carry_over)
        return _journal_in(entry, variant, Reporter())

    def _has_failure(self, variant: Variant, journal: Journal, files: Snapshot) -> bool:
        failed = list(failed_calls(journal, files.project_names))
        standing, _ = apply_waivers(failed, (), variant.package.declared.waivers, "")
        return any(finding.severity == "error" for finding in standing)

    def _key(self, variant: Variant, engine: Engine) -> str:
        """For all but the project's files."""
        cell = (engine.name, self._pins, variant.cell)
        declared = variant.package.declared
        settings = [(key, value) for key, value in declared if key not in _APPLIED_LATER]
        tools = [each.version for name in _REPAIRS_WITH for each in distributions(name=name)]
        return digest(cell, variant.targets, settings, declared.passed_env(), tools, code_digest())

    def _entry(
        self,
        variant: Variant,
        name: str,
        files: Snapshot,
        fill: Callable[[Path], object],
        carry_over: edits.CarryOver,
        is_spoilt: Callable[[Journal], bool] = lambda _: False,
    ) -> Path:
        def is_current(folder: Path) -> bool:
            if variant.platform.is_windows:  # MSVC does not say what it read beyond the project
                return self._toolbox.cache.is_new(folder)
            journal = _journal_in(folder, variant, Reporter())
            return not (self._is_clean or is_spoilt(journal) or self._has_outside_change(journal))

        return edits.entry(self._toolbox.cache, "wheels", name, files, fill, carry_over, is_current)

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
        self,
        variant: Variant,
        engine: Engine,
        files: Snapshot,
        title: str,
        run: Run,
        purpose: str = "",
    ) -> Iterator[Backend]:
        toolbox = self._toolbox
        self._portion.check_time()
        self._prepare(engine)
        with work_folder(toolbox, variant.name) as work, toolbox.reporter.step(title) as progress:
            purpose = "-trial" if run.trial else "-rehearsal" if run.rehearsal else purpose
            purpose = "-shard" if run.share else purpose
            log = toolbox.cache.new_log(variant.wheel.removesuffix(".whl") + purpose)
            journal = Journal(variant.name, toolbox.reporter)
            backend = Backend(toolbox, variant, work, log, progress, journal, self._answers)
            backend.is_clean, backend.run = self._is_clean, run
            backend.portion = self._portion
            backend.tally.times = self._portion.times.get(variant.name, {})
            backend.tally.gpus = len({target.arch for target in variant.targets})
            if run.share and run.share["own"]:
                backend.tally.expect(*run.share["own"], *run.share["needed"])
            lay_out(files, backend)
            try:
                yield backend
            except KeyboardInterrupt:
                toolbox.reporter.note(f"The log so far: {log}")
                raise
            except OutOfTime:
                raise OutOfTime(_where_it_stopped(backend)) from None
            finally:
                if run.rehearsal:
                    remove_stray_placeholders(journal, backend.project, work)
                    remove_folder(work / replay.FOLDER, ignore_errors=True)

    def _prepare(self, engine: Engine) -> None:
        if self._unprepared:
            raise self._unprepared
        try:
            engine.prepare()
        except StepError as error:
            self._unprepared = error
            raise


def _where_it_stopped(backend: Backend) -> str:
    said = f"{backend.how_far() or 'No file was done'}."
    if not any(each.is_kept and each.seconds is not None for each in backend.journal.finished):
        said += " This run kept no new file, so the next may need a longer limit."
    return said


def _watched(engine: Engine, backend: Backend, files: Snapshot, entry: Path | None) -> Compiled:
    """Run it, and note in its entry which edits would have made no difference to it."""
    # A container builds from a copy of its own.
    if not (entry and engine.name.startswith(HostRunner.name)):
        return _run(engine, backend)
    with edits.Watch(files, backend) as watch:
        compiled = _run(engine, backend)
    if watch.is_of_use:
        watch.save(entry, member_hashes(compiled.wheel))
    return compiled


def _keep_unrepaired(compiled: Compiled, backend: Backend, folder: Path) -> None:
    copy_file(compiled.wheel, folder / compiled.wheel.name)
    inputs = [compiled.library_folders, compiled.torch, backend.answers["wheel"]]
    write_text(folder / _INPUTS, json.dumps(inputs, default=str))


def _unrepaired(folder: Path, backend: Backend) -> Compiled:
    libraries, torch, requirements = json.loads((folder / _INPUTS).read_bytes())
    backend.answers.setdefault("wheel", requirements)
    wheel = next(folder.glob("*.whl"))
    return Compiled(wheel, None, tuple(map(Path, libraries)), torch and Path(torch))


def _run(engine: Engine, backend: Backend) -> Compiled:
    """A script may swallow the end that wheelmill put to a step, so the journal counts too."""
    lines, failure = backend.journal.lines, None
    try:
        compiled = engine.compile(backend)
    except StepError as error:
        failure = error
    if not backend.run.may_ask and (lines[ASKED] or ASKS_FOR_A_GPU in backend.read_log()):
        raise AsksForGpu
    if lines[NOT_UNDERSTOOD]:
        failure = StepError(f"{min(lines[NOT_UNDERSTOOD])}\nFull log: {backend.log}")
    if failure:
        raise backend.explained(failure)
    return compiled


def _journal_in(folder: Path, variant: Variant, reporter: Reporter) -> Journal:
    journal = Journal(variant.name, reporter)
    journal.read(folder)
    return journal


def _repaired(compiled: Compiled, variant: Variant, backend: Backend) -> Path:
    facts, declared = read_facts(compiled.wheel), variant.package.declared
    # A wheel with nothing compiled has nothing to repair. The gate says what that means.
    if not isinstance(variant, CompiledVariant) or not facts.libraries:
        return compiled.wheel
    is_guessed = variant.pinned_torch and not declared.torch_abi and declared.adjusts("torch-pin")
    reason = is_guessed and why_no_torch_pin(facts, backend.project, backend.journal.project_files)
    if reason:
        text = f"Pinned no torch, since {reason}. The project's own requirement stands."
        backend.journal.adjusted("torch-pin", text)
    if variant.platform.is_macos:
        return compiled.wheel
    if declared.adjusts("own-libraries"):
        check_made_here(compiled.wheel, facts, backend.journal.fingerprints)
    if reason or not variant.pinned_torch:
        compiled = replace(compiled, torch=None)
    mend = repair_for_windows if variant.platform.is_windows else repair
    return mend(compiled, facts, variant, backend)
