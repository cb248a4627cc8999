"""Slice anyone's finished wheel, give it a new label, and put it through the gate."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelmill._base.calls import Redacting, Reporter, Words, as_text, public
from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import AnyPath, copy_file, sha256_file
from wheelmill._build.finish.delivery import check_replaceable
from wheelmill._build.finish.stamp import SBOM_FILE, renamed_sbom
from wheelmill._build.slicing.rewrite import UnsliceableError, left_whole, slice_members
from wheelmill._gate.checks import packaging
from wheelmill._gate.declare import selectors_for
from wheelmill._gate.judge import Verdict, Verification, gathered, judge
from wheelmill._gate.terms import Finding, Promise, Skipped
from wheelmill._profile.coverage import Coverage
from wheelmill._profile.gpu_support import Unit, declared_units, kept_in_slice, own_units
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target, describe_gpu, format_targets, parse_targets
from wheelmill._targets.label import CUSTOM, Label, group_parts
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.evidence import Evidence, Outcome, save_evidence
from wheelmill._wheel.facts import Distribution, Facts
from wheelmill._wheel.pack import read_info_file, read_metadata, repack, with_fields
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import RECORD_FILE, BuildRecord, GpuException, Upstream

_FOR_OTHER_GPUS = "the wheel that this was sliced from has this code for such GPUs alone"
_GPU_PART = re.compile(r"(sm|ptx)\d+[af]?")


@dataclass(frozen=True)
class Sliced(Verification):
    wheel: str  # the new wheel's name
    gpus: str
    path: Path | None  # none if the gate refused it, and so with the next two
    sha256: str | None
    size: int | None


@public
def slice(
    wheel: AnyPath,
    gpus: Words,
    *,
    output: AnyPath = "dist",
    config: AnyPath | None = None,
    reporter: Reporter | None = None,
) -> Sliced:
    """Cut a wheel for fewer GPUs out of anyone's wheel, and write it if the gate passes it."""
    wheel, output, reporter = Path(wheel), Path(output), Redacting(reporter)
    targets, declared = parse_targets(as_text(gpus)), Promise.in_file(config)
    facts = read_facts(wheel)
    if facts.kind != "wheel" or not (distribution := facts.distribution):
        raise InputError("wrong-file", f"{wheel} is not a wheel. Name a .whl file.")
    _check_unharmed(wheel, facts)
    units = declared_units(facts, declared.gpu_exceptions)
    _check_has_code(facts, units, targets)
    needed, for_others = _part_by_need(units, targets)
    record = _record(wheel, facts, units, targets, declared)
    exceptions = (*record.gpu_exceptions, *_exceptions(for_others, units, targets))
    record = replace(record, gpu_exceptions=tuple(dict.fromkeys(exceptions)))
    version = _version(distribution, record.spelled_label or record.label)
    stem = f"{wheel.name.split('-')[0]}-{version}"
    name = "-".join([stem, *wheel.name.split("-")[2:]])
    if (output / name).resolve() == wheel.resolve():
        message = f"The slice would replace {wheel} itself. Give another --output."
        raise InputError("would-overwrite", message)
    check_replaceable(output / name, targets)

    with tempfile.TemporaryDirectory() as folder:
        candidate = Path(folder, name)
        try:
            replaced = slice_members(wheel, facts, targets, needed, Path(folder))
        except UnsliceableError as error:
            raise StepError(f"Cannot slice {wheel.name}: {error}. Use it whole.") from None
        info_files = {
            "METADATA": with_fields(read_metadata(wheel), Version=[version]),
            RECORD_FILE: record.to_json().encode(),
        }
        if sbom := read_info_file(wheel, SBOM_FILE):
            info_files[SBOM_FILE] = renamed_sbom(sbom, distribution.name, version, name).encode()
        repack(wheel, candidate, stem, info_files, replaced)
        strict = judge(read_facts(candidate, ahead=True), declared)
        verdict = strict if strict.ok else _sparing_inherited(strict, judge(facts, declared))
        if verdict.ok:
            copy_file(candidate, output / name)
            outcome: Outcome = "passed" if strict.ok else "failed"
            detail = "\n".join(error.message for error in strict.errors)
            result = Evidence(name, sha256_file(candidate), "inspected", outcome, detail=detail)
            save_evidence(output, result)
    for note in left_whole(facts):
        reporter.note(note)
    if for_others:
        reporter.note(
            f"{len(for_others)} of {len(units)} source files had no code for some of these GPUs "
            "in the original either, and seem to be for other GPUs on purpose."
        )
    path, verified = output / name if verdict.ok else None, gathered({name: (verdict, None)})
    sha256, size = (sha256_file(path), path.stat().st_size) if path else (None, None)
    gpus = format_targets(targets)
    return Sliced(**vars(verified), wheel=name, gpus=gpus, path=path, sha256=sha256, size=size)


def _sparing_inherited(verdict: Verdict, of_original: Verdict) -> Verdict:
    """Whoever slices another's wheel cannot mend it. But its GPUs must work, and it must import."""
    inherited = {(error.check, error.path) for error in of_original.errors}

    def weighed(finding: Finding) -> Finding:
        is_fatal = finding.stops_import or finding.check in ("gpu-coverage", "driver-floor")
        is_inherited = finding.severity == "error" and (finding.check, finding.path) in inherited
        if is_fatal or not is_inherited:
            return finding
        message = f"An error that the original has too, and `verify` will report: {finding.message}"
        return replace(finding, severity="warning", message=message)

    spared = (Skipped(e.check, "the original fails it.") for e in verdict.errors if weighed(e) != e)
    skipped = tuple(dict.fromkeys((*verdict.skipped, *spared)))
    return replace(verdict, findings=tuple(map(weighed, verdict.findings)), skipped=skipped)


def _check_has_code(facts: Facts, units: Sequence[Unit], targets: Sequence[Target]) -> None:
    own = [unit for unit in own_units(facts, units) if not unit.is_nvidias]
    if not own:
        message = f"{facts.name} has no kernels of its own, so there is nothing to slice."
        raise InputError("nothing-to-slice", message)
    if any(unit.fatbin.unknown_entries for unit in own):
        return
    if lacking := [gpu for gpu in gpus_named(targets) if not any(u.serves(gpu) for u in own)]:
        held = format_targets({code for unit in own for code in unit.fatbin.targets})
        raise InputError(
            "nothing-to-slice",
            f"{facts.name} has no code that runs on {listing(map(describe_gpu, lacking))}, and "
            f"slicing only takes code away. Choose among what it holds: {held}.",
        )


def _check_unharmed(wheel: Path, facts: Facts) -> None:
    """A new RECORD would vouch for a member that was changed behind the old one."""
    findings = packaging.check_manifest(facts, Promise())
    if errors := [f for f in findings if isinstance(f, Finding) and f.severity == "error"]:
        raise StepError(f"Cannot slice {wheel.name}: {errors[0].message}")


def _part_by_need(
    units: Sequence[Unit], targets: Sequence[Target]
) -> tuple[list[Unit], list[Unit]]:
    """The code that all promised GPUs should run, and what only its bytes show to be for others."""
    coverage, gpus = Coverage(units), gpus_named(targets)
    gaps = {id(unit) for gpu in gpus for unit in coverage.gaps(gpu)}
    for_others = [
        unit
        for unit in units
        if id(unit) not in gaps
        and any(unit.is_meant_for(gpu) and not unit.serves(gpu) for gpu in gpus)
    ]
    return [unit for unit in units if id(unit) in gaps], for_others


def _exceptions(
    for_others: Sequence[Unit], units: Sequence[Unit], targets: Sequence[Target]
) -> Iterator[GpuException]:
    """For the files that stay in the slice, and serve only some of its GPUs."""
    alike: dict[tuple[str, frozenset[Target]], list[Unit]] = defaultdict(list)
    for unit in for_others:
        if unit.is_loose or unit.is_nvidias or kept_in_slice(unit.fatbin.targets, targets):
            alike[unit.library.path, unit.fatbin.targets].append(unit)
    for (path, held), group in alike.items():
        beside = [unit for unit in units if unit.library.path == path]
        for selectors in selectors_for(group, beside):
            yield GpuException(tuple(sorted(held)), _FOR_OTHER_GPUS, **selectors, cuda=None)


def _record(
    wheel: Path, facts: Facts, units: Sequence[Unit], targets: tuple[Target, ...], declared: Promise
) -> BuildRecord:
    held = {code for unit in units if not unit.is_nvidias for code in unit.fatbin.targets}
    old = facts.record or BuildRecord(
        label=facts.label,
        cuda=facts.named_cuda or _only_toolkit(units),
        targets=tuple(sorted(held)),
        upstream=Upstream(wheel.name, sha256_file(wheel)),
    )
    return replace(
        old,
        label=_label(old, targets),
        spelled_label=_spelled(old, targets),
        targets=targets,
        sliced_from=old.sliced_from or old.targets,
        gpu_exceptions=(*old.gpu_exceptions, *declared.gpu_exceptions),
        waivers=tuple(dict.fromkeys((*old.waivers, *declared.waivers))),
        driver_waiver=declared.driver_waiver or old.driver_waiver,
    )


def _only_toolkit(units: Sequence[Unit]) -> Cuda | None:
    images = (image for unit in units if not unit.is_bundled for image in unit.fatbin.images)
    toolkits = {image.toolkit for image in images if image.target.kind == "cubin"}
    return toolkits.pop() if len(toolkits) == 1 else None


def _label(old: BuildRecord, targets: Sequence[Target]) -> Label:
    """The old one, with these GPUs in place of any that it names."""
    gpus = group_parts(CUSTOM, targets)[1:]
    text = old.label.text or (old.cuda.label if old.cuda else "")
    parts = [part for part in text.split(".") if part and not _GPU_PART.fullmatch(part)]
    if not parts or not re.fullmatch(r"cu\d+", parts[0]):
        return Label(".".join([*parts, *gpus]))
    cuda, *rest = parts
    if old.toolchain:  # wheelmill built it, so a word after the CUDA version is a group's name
        rest = [part for part in rest if part != old.label.group]
    return Label(".".join([cuda, *([] if old.publishable else [CUSTOM]), *gpus, *rest]))


def _spelled(old: BuildRecord, targets: Sequence[Target]) -> Label | None:
    """A matrix's own label, in which the group stands last."""
    if old.spelled_label is None:
        return None
    parts = [part for part in old.spelled_label.text.split(".") if not _GPU_PART.fullmatch(part)]
    kept = [part for part in parts if part and part != old.label.group]
    return Label(".".join([*kept, *group_parts(CUSTOM, targets)[1 if old.publishable else 0 :]]))


def _version(distribution: Distribution, label: Label) -> str:
    """A nightly's commit stays at the end."""
    commit = (distribution.version.local or "").removeprefix(distribution.label.text)
    return f"{distribution.release}+{label}{commit}"
