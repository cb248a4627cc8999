"""The one place that decides how often a backend runs for a wheel. It runs again when:

- a group cannot be sliced from the widest wheel, and so is compiled by itself;
- a script asks torch about a GPU, and must be shown to build the same for each;
- an sdist that will be published might not give the wheel that the tree gave;
- a script may have left out vector instructions, having seen SOURCE_DATE_EPOCH.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from wheelmill._base.errors import StepError, listing
from wheelmill._build.compile.backend import Engine, Run
from wheelmill._build.compile.cures import BackendError
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.portion import Portion, Shard
from wheelmill._build.compile.rehearsals import (
    OneGpuError,
    check_any_gpu_serves,
    difference,
    rehearse_each_first_gpu,
    why_not_sliceable,
    why_unlike_rehearsal,
)
from wheelmill._build.compile.runs import AsksForGpu, Repaired, Runs
from wheelmill._build.compile.sccache import CacheCounts
from wheelmill._build.compile.shards import Shared, compile_share
from wheelmill._build.compile.trial import Tried, try_build
from wheelmill._build.compile.vectors import lost_vectors
from wheelmill._build.slicing.rewrite import why_code_is_unreadable
from wheelmill._build.sources.sdist import Sdist, check_version, wheel_difference
from wheelmill._build.triton import with_triton_kernels
from wheelmill._payloads.compiler_shim.shared import CPU_ONLY
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._project.snapshot import Snapshot
from wheelmill._targets.gpus import Target, format_targets
from wheelmill._toolchain.lockfile import Pin

_Value = TypeVar("_Value")


class Cell:
    """Wheels that differ only in their GPUs."""

    def __init__(
        self,
        sdist: Sdist,
        pins: tuple[Pin, ...],
        engine_for: Callable[[Variant], Engine],
        portion: Portion,
    ) -> None:
        self._sdist, self._engine_for, self._toolbox = sdist, engine_for, sdist.toolbox
        self._runs = Runs(pins, sdist.toolbox, sdist.is_clean, portion)
        self._portion = portion
        self._outcomes: dict[object, Any] = {}
        self._counts: dict[tuple[Target, ...], CacheCounts | None] = {}

    def wheel_for(self, variant: Variant, whole: Variant) -> Repaired:
        """That of `whole`, where the variant can be sliced from it, and otherwise its own."""
        self._may_be_unfit(variant)  # a fault in the sdist shows before hours of compiling
        if whole is not variant and (reason := self._why_not_sliced(variant, whole)):
            gpus, whole = format_targets(variant.targets), variant
            message = f"{variant.name}: The wheel for {gpus} is compiled by itself, since {reason}."
            self._toolbox.reporter.note_once(message, message)
        # Only the first wheel that is made from a compile gets its counts.
        return replace(self._compiled(whole), counts=self._counts.pop(whole.targets, None))

    def trial(self, variant: Variant) -> Tried:
        files = self._files(variant)
        rehearse = partial(self._rehearsed, variant, files)
        return try_build(self._runs, variant, self._engine_for(variant), files, rehearse)

    def share(self, whole: Variant, parts: Sequence[Variant], shard: Shard) -> Shared:
        """Of the widest wheel's compile, and of each group's that will not be sliced from it."""

        def share_of(variant: Variant) -> Shared:
            engine, times = self._engine_for(variant), self._portion.times.get(variant.name, {})
            return compile_share(self._runs, variant, engine, self._files(variant), shard, times)

        groups = {part.targets: part for part in parts if part.targets != whole.targets}.values()
        alone = [part for part in groups if not self._has_same_calls(part, whole)]
        is_sliced_from = len(alone) < len(groups)
        is_wanted = any(part.targets == whole.targets for part in parts)
        shares = []
        try:
            shares += [share_of(whole)] if is_wanted or is_sliced_from else []
        except BackendError:
            if is_wanted:
                raise
            alone = list(groups)
        shares += map(share_of, alone)
        sources = tuple(source for each in shares for source in each.sources)
        return Shared(sources, tuple({text: 0 for each in shares for text in each.problems}))

    def _has_same_calls(self, part: Variant, whole: Variant) -> bool:
        """The quick half of `_why_not_sliced`. What it misses costs the last build only time."""
        try:
            rehearsed = [
                self._rehearsed(v, self._files(v), Run("arguments")) for v in (whole, part)
            ]
        except StepError:
            return False
        return not difference(*rehearsed)

    def _why_not_sliced(self, part: Variant, whole: Variant) -> str | None:
        """None if `part` gets from the compile of `whole` just what its own would make."""
        rehearsed = []
        for variant in (whole, part):
            try:
                rehearsed.append(self._rehearsed(variant, self._files(variant), Run("text")))
            except StepError:
                return f"its rehearsal for {format_targets(variant.targets)} failed"
        if what := difference(*rehearsed):
            return f"the GPU list decides how it builds {what}"
        try:
            repaired = self._compiled(whole)
        except (BackendError, OneGpuError):
            return f"it does not build for all of {format_targets(whole.targets)}"
        return (
            why_unlike_rehearsal(repaired.journal, rehearsed[0])
            or why_not_sliceable(repaired.journal, repaired.facts)
            or why_code_is_unreadable(repaired.facts)
        )

    def _files(self, variant: Variant) -> Snapshot:
        is_from_tree = variant.package.declared.adjusts("from-tree")
        return self._sdist.tree if is_from_tree else self._sdist.contents

    def _once(self, key: object, make: Callable[[], _Value]) -> _Value:
        """Nothing is tried twice, whether it worked or not."""
        if key not in self._outcomes:
            try:
                self._outcomes[key] = make()
            except StepError as error:
                self._outcomes[key] = error
        outcome: _Value | StepError = self._outcomes[key]
        if isinstance(outcome, StepError):
            raise outcome
        return outcome

    def _rehearsed(self, variant: Variant, files: Snapshot, run: Run) -> Journal:
        rehearse = partial(self._runs.rehearse, variant, self._engine_for(variant), files, run)
        return self._once((variant.targets, files.digest, run), rehearse)

    def _compiled(self, variant: Variant) -> Repaired:
        return self._once(variant.targets, partial(self._compile, variant))

    def _compile(self, variant: Variant) -> Repaired:
        sdist, files = self._sdist, self._files(variant)
        try:
            repaired = self._made_from(files, variant)
        except BackendError as error:
            if files is not sdist.tree and CPU_ONLY in error.failure.log:
                self._check_sdist_has_kernels(variant)
            if files is not sdist.tree and sdist.left_out:
                error.args = (
                    f"{error}\nhint: With from-tree off, it is built from the sdist, which lacks "
                    f"{listing(sdist.left_out, 8)}.",
                )
            raise
        if files is not sdist.tree and variant.targets and not repaired.facts.fatbin_hashes:
            self._check_sdist_has_kernels(variant)
        check_version(repaired.wheel, variant, files)
        self._note_lost_vectors(variant, repaired)
        if self._may_be_unfit(variant):
            self._judge_sdist(variant, repaired)
        if isinstance(variant, CompiledVariant) and variant.has_triton:
            wheel = with_triton_kernels(
                repaired.wheel, variant, sdist.tree, self._toolbox, sdist.is_clean, self._portion
            )
            return replace(repaired, wheel=wheel)
        return repaired

    def _may_be_unfit(self, variant: Variant) -> bool:
        """This makes the sdist of the user's own package."""
        sdist, is_own = self._sdist, variant.package.tree.is_own
        return self._files(variant) is sdist.tree and is_own and not sdist.is_whole

    def _check_sdist_has_kernels(self, variant: Variant) -> None:
        """A build with no CUDA source would be taken for one that is configured for the CPU."""
        lacking = [name for name in self._sdist.left_out if name.endswith(".cu")]
        if lacking and variant.package.declared.kernels:
            raise StepError(
                f"With from-tree off, {variant.name} is built from its sdist, which lacks "
                f"{listing(lacking, 3)}. So it has no kernels. Turn from-tree on again, or add "
                "those to MANIFEST.in."
            )

    def _note_lost_vectors(self, variant: Variant, repaired: Repaired) -> None:
        def rehearse(other: Variant) -> Journal:
            engine = self._engine_for(variant)
            return self._runs.rehearse(other, engine, repaired.files, Run("arguments"))

        if note := lost_vectors(variant, repaired.files, repaired.journal, rehearse):
            self._toolbox.reporter.note_once((variant.name, note), f"{variant.name}: {note}")

    def _made_from(self, files: Snapshot, variant: Variant) -> Repaired:
        make = partial(self._make, variant, files)
        return self._runs.kept(variant, self._engine_for(variant), files, make)

    def _make(self, variant: Variant, files: Snapshot, folder: Path) -> None:
        run = partial(self._runs.compile, variant, self._engine_for(variant), files)
        try:
            _, counts = run(Run(may_ask=False), folder)
        except AsksForGpu:
            rehearse = partial(self._rehearsed, variant, files)
            rehearsed = rehearse_each_first_gpu(variant, rehearse)
            journal, counts = run(Run(), folder)
            if not rehearsed or why_unlike_rehearsal(journal, rehearsed):
                # Real builds must show it. sccache has all that they have in common.
                check_any_gpu_serves(variant, rehearse, depth=None)
        if files is self._files(variant):
            self._counts[variant.targets] = counts

    def _judge_sdist(self, variant: Variant, repaired: Repaired) -> None:
        """Say so if the sdist would not give the wheel that the tree gave."""
        sdist, is_pure = self._sdist, not isinstance(variant, CompiledVariant)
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
            trial = self._made_from(sdist.contents, variant)
            dated = [each.path for each in repaired.facts.libraries if each.format == "pe"]
            reason, details = wheel_difference(repaired.wheel, trial.wheel, dated), ""
        except StepError as error:
            reason, details = "no wheel can be built from it", f"\n{error}"
        sdist.trials[is_pure] = reason
        if reason:
            reporter.note(f"{variant.name}: {_unfit(reason)}{details}")


def _unfit(reason: str) -> str:
    return (
        f"The sdist is unfit to publish: {reason}. "
        "Add what it lacks to MANIFEST.in, or to the backend's list of sdist files."
    )
