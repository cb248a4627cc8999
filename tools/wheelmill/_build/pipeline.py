"""Take variants through the stages. A failure ends one wheel, and the others go on."""

import itertools
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import code_digest, copy_file, digest, sha256_file, write_text
from wheelmill._build.archives import pack_sdist
from wheelmill._build.compiling import Cell, Repaired
from wheelmill._build.engines.protocol import Engine
from wheelmill._build.hints import gate_hints
from wheelmill._build.journal import Journal
from wheelmill._build.libraries import bundling_notes
from wheelmill._build.sbom import SBOM_FILE, render_sbom
from wheelmill._build.sccache import CacheCounts
from wheelmill._build.sdist import Sdist, make_sdist
from wheelmill._build.stamp import stamp
from wheelmill._gate.finding import Finding
from wheelmill._gate.judge import judge
from wheelmill._gate.promise import Promise
from wheelmill._plan.variant import CudaVariant, PureVariant, Variant
from wheelmill._targets.label import WheelName
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.workshop import Workshop
from wheelmill._wheel.dist import DistFile
from wheelmill._wheel.evidence import Result, save_result
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import RECORD_FILE, BuildRecord

_RECORDED_TOOLS = re.compile("cuda-nvcc|gxx_linux|sysroot_linux|nvidia-|cmake|scikit-|setuptools")


@dataclass(frozen=True)
class Built:
    variant: Variant
    status: Literal["built", "up to date", "failed"]
    path: Path | None = None
    seconds: float = 0
    counts: CacheCounts | None = None
    findings: tuple[Finding, ...] = ()
    error: str | None = None


@dataclass(frozen=True)
class Pipeline:
    workshop: Workshop
    engine_for: Mapping[str, Engine]  # by planned file name
    dist: Path
    # With no matrix to keep to, a wheel is named for the Pythons and torches that it serves.
    is_adhoc: bool = False
    _cells: dict[object, Cell] = field(default_factory=dict)

    def build(self, variants: Sequence[Variant]) -> list[Built]:
        """The results, in the order of `variants`."""
        try:
            self.dist.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"Cannot write to {self.dist}: {error.strerror}. Give another --output."
            raise InputError(message) from None
        inputs = {v.wheel: self.engine_for[v.wheel].inputs() for v in variants}
        results: dict[str, Built] = {}
        for _, of_package in itertools.groupby(variants, lambda variant: variant.name):
            ordered = sorted(of_package, key=_build_order)
            self._note_overruled_torch(ordered)
            try:
                sdist = make_sdist(ordered[0], self.workshop, self.dist)
            except StepError as error:
                results |= {v.wheel: Built(v, "failed", error=str(error)) for v in ordered}
                continue
            for variant in ordered:
                started = time.monotonic()
                try:
                    built = self._build(variant, sdist, inputs[variant.wheel])
                except StepError as error:
                    built = Built(variant, "failed", error=str(error))
                results[variant.wheel] = replace(built, seconds=time.monotonic() - started)
        return [results[variant.wheel] for variant in variants]

    def deliver_sdist(self, variant: Variant) -> Path:
        sdist = make_sdist(variant, self.workshop, self.dist)
        packed, commit = sdist.entry / variant.sdist, variant.package.commit()
        if not packed.exists():
            with self.workshop.reporter.step(f"Pack {variant.sdist}"):
                pack_sdist(sdist.contents.project, packed)
        if sdist.why_unfit:
            self.workshop.reporter.note(f"{packed.name} is unfit to publish: {sdist.why_unfit}.")
        origin = {"commit": commit.sha, "dirty": str(commit.dirty).lower()} if commit else {}
        copy_file(packed, self.dist / packed.name)
        save_result(self.dist, Result(packed.name, sha256_file(packed), "built", "passed", origin))
        return self.dist / packed.name

    def _note_overruled_torch(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            for wanted in variant.package.build_requirements.torch:
                if variant.torch and variant.torch not in wanted.specifier:
                    self.workshop.reporter.note_once(
                        (variant.name, variant.torch),
                        f"{variant.name} asks to be built with {wanted}, and gets torch "
                        f"{variant.torch}. If it does not compile, choose a torch that it allows.",
                    )

    def _build(self, variant: Variant, sdist: Sdist, pins: tuple[Pin, ...]) -> Built:
        engine = self.engine_for[variant.wheel]
        key = (sdist.entry, engine.name, pins, variant.tag, variant.python, variant.torch)
        cell = self._cells.setdefault(key, Cell(sdist, pins, self.workshop))
        repaired = cell.compile(variant, engine)
        if "torch-pin" in repaired.journal.adjustments and self.is_adhoc:
            package = replace(variant.package, torch_abi="none")
            variant = replace(variant, package=package, torch=None)
        built = self._finish(self._with_tag_of(repaired.wheel, variant), repaired, pins)
        return replace(built, counts=repaired.counts)

    def _with_tag_of(self, wheel: Path, variant: Variant) -> Variant:
        made = {f"{tag.interpreter}-{tag.abi}" for tag in WheelName.parse(wheel.name).tags}
        is_compiled = not wheel.name.endswith("-any.whl")
        if is_compiled and isinstance(variant, PureVariant):
            raise StepError(f"The pure build made {wheel.name}. Make pure-env turn compiling off.")
        # A CUDA variant with nothing compiled is left to the gate, which explains it.
        if not is_compiled or variant.tag.rsplit("-", 1)[0] in made:
            return variant
        if self.is_adhoc:
            return replace(variant, package=replace(variant.package, python_tag=min(made)))
        raise StepError(
            f"The plan has {variant.wheel}, but the backend made {wheel.name}. "
            f'Set python-tag = "{min(made)}" under [tool.wheelmill], or drop a wrong one.'
        )

    def _finish(self, variant: Variant, repaired: Repaired, pins: tuple[Pin, ...]) -> Built:
        """Stamp the wheel and put it through the gate, unless dist/ has just that result."""
        destination, wheel, journal = self.dist / variant.wheel, repaired.wheel, repaired.journal
        record = _record(variant, pins, journal).to_json()
        extra_files = {RECORD_FILE: record, SBOM_FILE: render_sbom(variant, pins)}
        key = digest(variant.wheel, extra_files, variant.size_budget, code_digest(""))
        receipt = wheel.with_name(f"passed-{key}")
        old = DistFile.read(destination) if receipt.exists() and destination.exists() else None
        if old and old.outcome_at("inspected") == "passed" and old.sha256 == receipt.read_text():
            return Built(variant, "up to date", destination)
        promise = replace(Promise.of(variant), source=repaired.files.project, is_build=True)
        with (
            tempfile.TemporaryDirectory(dir=wheel.parent) as scratch,
            self.workshop.reporter.step(f"Verify {variant.wheel}"),
        ):
            candidate = Path(scratch, variant.wheel)
            torch = None if "torch-pin" in journal.adjustments else variant.pinned_torch
            stamp(wheel, variant, torch, extra_files, candidate)
            facts = read_facts(candidate)
            verdict = judge(facts, promise)
            if errors := verdict.errors:
                kept = self.workshop.cache.area("logs") / variant.wheel
                copy_file(candidate, kept)
                lines = "".join(f"  [{f.check}] {f.path}: {f.message}\n" for f in errors)
                hints = gate_hints(errors, facts, variant.package)
                raise StepError(f"The gate refused the wheel:\n{lines}It is kept at {kept}{hints}")
            for note in bundling_notes(facts):
                self.workshop.reporter.note_once(note, f"{variant.name}: {note}")
            sha256 = sha256_file(candidate)
            copy_file(candidate, destination)
        save_result(self.dist, Result(variant.wheel, sha256, "inspected", "passed"))
        write_text(receipt, sha256)
        return Built(variant, "built", destination, findings=verdict.findings)


def _build_order(variant: Variant) -> tuple[object, ...]:
    """Cell by cell, with the widest wheel first: the rest then find their code in the cache."""
    cell = (str(variant.label.cuda), variant.tag, str(variant.torch))
    return (variant.platform != Platform.host(), cell, -len(variant.targets))


def _record(variant: Variant, pins: tuple[Pin, ...], journal: Journal) -> BuildRecord:
    tree, declared = variant.package.tree, variant.package.declared
    # Upstream and recipe say it all. A farm's commit would change wheels that nothing else does.
    commit = None if tree.upstream else variant.package.commit()
    tools = {pin.name: pin.version for pin in pins if _RECORDED_TOOLS.match(pin.name)}
    is_cuda = isinstance(variant, CudaVariant)
    if is_cuda and variant.torch:
        tools["torch"] = variant.torch
    return BuildRecord(
        label=variant.label,
        cuda=variant.label.cuda,
        targets=variant.targets,
        gpu_exceptions=(*declared.gpu_exceptions, *journal.gpu_exceptions) if is_cuda else (),
        publishable=variant.label.is_publishable,
        commit=commit.sha if commit else None,
        dirty=bool(commit and commit.dirty),
        toolchain=tools,
        adjustments=journal.adjustments,
        upstream=tree.upstream,
        recipe=tree.recipe,
        driver_waiver=declared.links_driver,
        has_kernels=declared.kernels,
        waivers=declared.waivers,
    )
