"""Take variants through the stages. A failed step ends the wheels that need it, and no others."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from wheelmill._base.calls import Result
from wheelmill._base.environment import redacted
from wheelmill._base.errors import InputError, OutOfTime, StepError
from wheelmill._base.files import copy_file, sha256_file
from wheelmill._build.cell import Cell
from wheelmill._build.compile.backend import Engine
from wheelmill._build.compile.cures import DRIVER_CURE, DRIVER_WARNING, CurableError, Cure
from wheelmill._build.compile.portion import Portion, Shard
from wheelmill._build.compile.runs import Repaired
from wheelmill._build.compile.shares import forget_unfinished
from wheelmill._build.engines.choose import choose_engine
from wheelmill._build.engines.linux import LinuxEngine
from wheelmill._build.finish import delivery
from wheelmill._build.finish.finishing import Finisher
from wheelmill._build.sources.sdist import Sdist
from wheelmill._gate.terms import Finding
from wheelmill._plan.plan import Plan, compiled_for, leading_variant, sdist_maker
from wheelmill._plan.variant import PureVariant, Variant
from wheelmill._project.matrix import MATRIX_FILE
from wheelmill._project.pyproject import python_tag_for
from wheelmill._targets.gpus import format_targets
from wheelmill._targets.label import WheelName
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.evidence import Evidence, save_evidence


class BuiltWheel(NamedTuple):
    wheel: str  # the file's name
    title: str  # what to call it if there is no file
    gpus: str
    status: str  # built, up to date, tried, shared, unfinished or failed
    sliced: bool = False  # it was cut from a wider wheel's compile
    path: Path | None = None
    sha256: str | None = None
    size: int | None = None
    seconds: float = 0
    cache_hits: int | None = None  # sccache's, if this wheel's build compiled with it
    cache_misses: int | None = None
    findings: tuple[Finding, ...] = ()  # the gate's warnings
    error: str | None = None
    tried: str | None = None  # the file that a trial compiled
    # What a trial knows to fail later, what a shard leaves undone, or where the time ran out.
    problems: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()  # the files that a shard compiled


@dataclass(frozen=True)
class Build(Result):
    ok: bool  # no wheel failed, and none is unfinished
    wheels: tuple[BuiltWheel, ...]
    sdists: tuple[Path, ...]
    cures: tuple[Cure, ...] = ()  # what a build with no matrix was given unasked
    matrix: str | None = None  # the text of one that repeats such a build
    out_of_time: bool = False  # only the time limit stopped it, and the same call goes on


_Stages = Callable[[Variant, tuple[Pin, ...]], BuiltWheel]


def _listed(variant: Variant, status: str) -> BuiltWheel:
    python = f", Python {variant.own_python}" if variant.own_python else ""
    title = f"{variant.name} {variant.full_version}, {variant.platform}{python}"
    return BuiltWheel(variant.wheel, title, format_targets(variant.targets), status)


@dataclass(frozen=True)
class Pipeline:
    plan: Plan
    toolbox: Toolbox
    engine: str  # the name of the user's choice
    dist: Path
    # With no matrix to keep to, a wheel is named for the Pythons and torches that it serves.
    is_adhoc: bool = False
    is_clean: bool = False  # nothing that an earlier run made is used
    cures: tuple[Cure, ...] = ()  # those that the plan has been given
    # The end of a message about a failure that has cures.
    advise: Callable[[CurableError], str] = lambda _: ""
    portion: Portion = field(default_factory=Portion)
    wanted: list[Cure] = field(default_factory=list)  # cures for what failed
    learnt: list[Cure] = field(default_factory=list)  # what a matrix would have to say besides
    _engines: dict[str, Engine] = field(default_factory=dict)
    _cells: dict[object, Cell] = field(default_factory=dict)
    _sdists: dict[str, Sdist] = field(default_factory=dict)  # by their makers' wheels

    def build(self, variants: Sequence[Variant]) -> list[BuiltWheel]:
        """The results, in the order of `variants`."""
        inputs = {variant.wheel: self._engine_for(variant).inputs() for variant in variants}
        self._make_dist()
        self._note_overruled_torch(variants)
        for variant in variants:
            self._check_replaceable(variant)
        # Old wheels go first, so that a killed build leaves none that passes for new.
        for variant in filter(self._may_be_outdated, variants):
            delivery.set_aside(self.dist / variant.wheel)
        names = list(dict.fromkeys(variant.name for variant in variants))
        results = {}
        for variant in sorted(variants, key=lambda v: (names.index(v.name), _build_order(v))):
            result = self._result(variant, self._build, inputs[variant.wheel])
            results[variant.wheel] = result if result.path else self._without_wheel(variant, result)
        if all(result.path for result in results.values()):
            forget_unfinished(self.portion, variants)
        return [results[variant.wheel] for variant in variants]

    def _without_wheel(self, variant: Variant, result: BuiltWheel) -> BuiltWheel:
        delivery.set_aside(self.dist / variant.wheel)
        if not (earlier := delivery.earlier_copy(self.dist / variant.wheel)):
            return result
        moved = f"The wheel of an earlier build was moved to {earlier}"
        if result.error:
            return result._replace(error=f"{result.error}\n{moved}")
        return result._replace(problems=(*result.problems, moved))

    def trial(self, variants: Sequence[Variant]) -> list[BuiltWheel]:
        """One for each compile that the variants would take. It leaves dist/ alone."""
        if not (fit := self._compiles_for_linux(variants)):
            message = "A trial is for wheels that are compiled for Linux. Drop --trial."
            raise InputError("conflict", message)
        return [self._result(each, self._try, self._engine_for(each).inputs()) for each in fit]

    def share(self, variants: Sequence[Variant], shard: Shard) -> list[BuiltWheel]:
        """One for each compile that the variants would take. It leaves dist's wheels alone."""

        def share(whole: Variant, pins: tuple[Pin, ...]) -> BuiltWheel:
            parts = [variant for variant in variants if variant.cell == whole.cell]
            done = self._cell(whole, pins).share(whole, parts, shard)
            return _listed(whole, "shared")._replace(shared=done.sources, problems=done.problems)

        # A release may lack no wheel, and then has nothing to share.
        if not (fit := self._compiles_for_linux(variants)) and variants:
            message = "Shards are for wheels that are compiled for Linux. Drop --shard."
            raise InputError("conflict", message)
        self._make_dist()
        return [self._result(each, share, self._engine_for(each).inputs()) for each in fit]

    def _compiles_for_linux(self, variants: Sequence[Variant]) -> list[Variant]:
        wholes = {(whole := compiled_for(each, self.plan)).cell: whole for each in variants}
        fit = [each for each in wholes.values() if isinstance(self._engine_for(each), LinuxEngine)]
        self._note_overruled_torch(fit)
        return fit

    def _make_dist(self) -> None:
        try:
            self.dist.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"Cannot write to {self.dist}: {error.strerror}. Give another --output."
            raise InputError("cannot-write", message) from None

    def deliver_sdist(self, variant: Variant) -> Path:
        destination, commit = self.dist / variant.sdist, variant.package.commit()
        delivery.set_aside(destination)
        sdist = self._sdist(leading_variant(variant, self.plan))
        packed = sdist.packed(variant.sdist, self.toolbox)
        if sdist.why_unfit:
            self.toolbox.reporter.note(f"{packed.name} is unfit to publish: {sdist.why_unfit}.")
        origin = {"commit": commit.sha, "dirty": str(commit.dirty).lower()} if commit else {}
        copy_file(packed, destination)
        save_evidence(
            self.dist, Evidence(packed.name, sha256_file(packed), "built", "passed", origin)
        )
        delivery.discard_earlier(destination)
        return destination

    def _engine_for(self, variant: Variant) -> Engine:
        if variant.wheel not in self._engines:
            self._engines[variant.wheel] = choose_engine(self.engine, variant, self.toolbox)
        return self._engines[variant.wheel]

    def _note_overruled_torch(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            for wanted in variant.package.build_requirements.torch:
                if variant.torch and variant.torch not in wanted.specifier:
                    self.toolbox.reporter.note_once(
                        (variant.name, variant.torch),
                        f"{variant.name} asks to be built with {wanted}, and gets torch "
                        f"{variant.torch}. If it does not compile, choose a torch that it allows.",
                    )

    def _check_replaceable(self, variant: Variant) -> None:
        """A wheel that is built with no matrix has the name of a matrix's all-GPU wheel."""
        places = (Path.cwd(), self.dist.resolve().parent)
        if self.is_adhoc and any((place / MATRIX_FILE).exists() for place in places):
            delivery.check_replaceable(self.dist / variant.wheel, variant.targets)

    def _may_be_outdated(self, variant: Variant) -> bool:
        old, commit = delivery.record_in(self.dist / variant.wheel), variant.package.commit()
        return not (old and commit and old.commit == commit.sha) or old.dirty or commit.dirty

    def _result(self, variant: Variant, make: _Stages, pins: tuple[Pin, ...]) -> BuiltWheel:
        started = time.monotonic()
        try:
            self.portion.check_time()
            built = make(variant, pins)
        except OutOfTime as stop:
            built = _listed(variant, "unfinished")._replace(problems=stop.args)
        except StepError as error:
            built = _listed(variant, "failed")._replace(error=self._described(error, variant))
        return built._replace(seconds=round(time.monotonic() - started, 2))

    def _described(self, error: StepError, variant: Variant) -> str:
        message = str(error)
        if isinstance(error, CurableError):
            self.wanted.extend(error.cures)
            message += self.advise(error)
        return variant.package.tree.in_users_words(redacted(message))

    def _sdist(self, variant: Variant) -> Sdist:
        maker = sdist_maker(variant, self.plan)
        is_published = maker is sdist_maker(leading_variant(variant, self.plan), self.plan)
        sdist = Sdist(maker, self.toolbox, self.is_clean, is_published)
        return self._sdists.setdefault(maker.wheel, sdist)

    def _cell(self, variant: Variant, pins: tuple[Pin, ...]) -> Cell:
        cell = Cell(self._sdist(variant), pins, self._engine_for, self.portion)
        return self._cells.setdefault(variant.cell, cell)

    def _build(self, variant: Variant, pins: tuple[Pin, ...]) -> BuiltWheel:
        repaired = self._cell(variant, pins).wheel_for(variant, compiled_for(variant, self.plan))
        return self._finish(variant, repaired, pins)

    def _try(self, variant: Variant, pins: tuple[Pin, ...]) -> BuiltWheel:
        tried = self._cell(variant, pins).trial(variant)
        problems, cures = list(tried.problems), list(tried.cures)
        if self.is_adhoc and DRIVER_CURE in cures:  # it changes no compile, and so needs no trial
            cures.remove(DRIVER_CURE)
            self.learnt.append(DRIVER_CURE)
            problems.remove(DRIVER_WARNING)
        try:
            if tried.wheel:
                self._with_tag_of(tried.wheel, variant)
        except StepError as error:
            problems.append(str(error))
        if advice := self._described(CurableError("", variant.package, cures), variant):
            problems.append(advice.strip())
        if not tried.wheel and not problems:
            self.toolbox.reporter.note(f"{variant.name}: The rest of it could not be rehearsed.")
        return _listed(variant, "tried")._replace(tried=tried.source, problems=tuple(problems))

    def _finish(self, variant: Variant, repaired: Repaired, pins: tuple[Pin, ...]) -> BuiltWheel:
        if "torch-pin" in repaired.journal.adjustments and self.is_adhoc:
            package = replace(variant.package, torch_abi="none")
            variant = replace(variant, package=package, torch=None)
        variant = self._with_tag_of(repaired.wheel.name, variant)
        self._check_replaceable(variant)
        finisher = Finisher(variant, repaired, pins, self.toolbox, self.dist, self.cures)
        is_kept, path, counts = finisher.keep_earlier(), finisher.destination, repaired.counts
        findings = () if is_kept else finisher.finish()
        return _listed(variant, "up to date" if is_kept else "built")._replace(
            sliced=finisher.is_slice,
            path=path,
            sha256=sha256_file(path),
            size=path.stat().st_size,
            cache_hits=counts.hits if counts else None,
            cache_misses=counts.misses if counts else None,
            findings=tuple(replace(finding, wheel=variant.wheel) for finding in findings),
        )

    def _with_tag_of(self, wheel: str, variant: Variant) -> Variant:
        made = {f"{tag.interpreter}-{tag.abi}" for tag in WheelName.parse(wheel).tags}
        is_compiled = not wheel.endswith("-any.whl")
        if is_compiled and isinstance(variant, PureVariant):
            is_pure = variant.package.declared.pure
            advice = "Drop `pure`." if is_pure else "Make pure-env turn compiling off."
            raise StepError(f"The pure build made {wheel}. {advice}")
        # A CUDA variant with nothing compiled is left to the gate, which explains it.
        if not is_compiled or variant.tag.rsplit("-", 1)[0] in made:
            return variant
        if self.is_adhoc:
            if tag := python_tag_for(made):
                self.learnt.append(Cure(f"its wheel is tagged {min(made)}", {"python-tag": tag}))
            return replace(variant, package=replace(variant.package, python_tag=min(made)))
        advice = "Set the backend to tag it for one Python, for abi3, or as py3-none."
        if tag := python_tag_for(made):
            advice = f"Add `python-tag: {tag}` to the package's entry in the matrix."
        raise StepError(f"The plan has {variant.wheel}, but the backend made {wheel}. {advice}")


def _build_order(variant: Variant) -> tuple[object, ...]:
    """Cell by cell, with the widest wheel first: the rest are made from its compile."""
    return (variant.platform != Platform.host(), variant.cell, -len(variant.targets))
