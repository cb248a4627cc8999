"""Run every check, then weigh, waive and fold what they find."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

from wheelmill._base.calls import Result
from wheelmill._base.errors import listing
from wheelmill._gate.checks import (
    cpu_only,
    cuda_versions,
    gpu_coverage,
    hygiene,
    linking,
    loading,
    packaging,
    platform_tag,
    python,
    torch_abi,
    wheel_variant,
)
from wheelmill._gate.terms import Finding, Outcomes, Promise, Severity, Skipped, softened
from wheelmill._loader.entries import Reach
from wheelmill._loader.walk import Walk
from wheelmill._profile.gpu_support import path_matches
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.readers.members import printable
from wheelmill._wheel.record import CHECK_NAMES, COMPILE_CHECK, Waiver

_ON_EVERY_LIBRARY = {"driver-link", "vendored-library", "rpath", "exec-stack", "platform-tag"}
_ON_EVERY_LIBRARY |= {"python-abi", "torch-abi", "loading"}
# How surely a library must be loaded for a check's error to stand.
_ERROR_FROM = {
    "driver-link": Reach.LIKELY,  # whoever asks for GPU code later has a driver
    "rpath": Reach.OPTIONAL,
    "exec-stack": Reach.ON_REQUEST,
    "platform-tag": Reach.ON_REQUEST,
    "python-abi": Reach.ON_REQUEST,
    "torch-abi": Reach.ON_REQUEST,
    "cuda-label": Reach.ON_REQUEST,
    "loading": Reach.ON_REQUEST,  # for what fails on some machines; it weighs the rest itself
}


def apply_waivers(
    findings: Sequence[Finding], skipped: Sequence[Skipped], waivers: Sequence[Waiver], wheel: str
) -> tuple[list[Finding], list[Finding]]:
    """The findings that stand, stale waivers among them, and those that do not."""
    standing, waived = list(findings), []
    for waiver in waivers:
        covered = [finding for finding in standing if _covers(waiver, finding)]
        standing = [finding for finding in standing if not _covers(waiver, finding)]
        waived += [replace(f, reason=printable(waiver.reason)) for f in _folded(covered)]
    # What a skipped check would have found is not known. Nor is what another wheel's compile did.
    unknown = {COMPILE_CHECK, *(skip.check for skip in skipped)}
    for waiver in waivers:
        is_used = any(_covers(waiver, finding) for finding in findings)
        if not is_used and waiver.check.partition("/")[0] not in unknown:
            standing.append(_stale(waiver, wheel))
    return standing, waived


def _covers(waiver: Waiver, finding: Finding) -> bool:
    return (
        waiver.check in (finding.check, finding.code)
        and (not waiver.path or path_matches(finding.path, waiver.path))
        and (not waiver.words or waiver.words in finding.message)
    )


def _stale(waiver: Waiver, wheel: str) -> Finding:
    selectors = " ".join(map(repr, filter(None, (waiver.check, waiver.path, waiver.words))))
    message = (
        f"The waiver for {selectors} matches no finding. A stale waiver can hide a new fault. "
        "Correct it or remove it."
    )
    return Finding("hygiene/stale-waiver", "warning", wheel, message)


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]  # errors first
    skipped: tuple[Skipped, ...]
    waived: tuple[Finding, ...]
    plugins: frozenset[str]  # libraries and programs that importing never loads

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors

    def outcome_of(self, check: str) -> str:
        """A check has passed if it ran in full and found no error."""
        ways = {
            "failed": [error.check for error in self.errors],
            "unknown": [each.check for each in self.findings if each.severity == "unknown"],
            "waived": [finding.check for finding in self.waived if finding.severity != "warning"],
            "skipped": [skip.check for skip in self.skipped],
        }
        return next((outcome for outcome in ways if check in ways[outcome]), "passed")


class VerifiedWheel(NamedTuple):
    name: str  # as `wheel` gives it in each finding
    ok: bool
    checks: Mapping[str, str]  # by each check's name: passed, failed, unknown, waived or skipped
    source: Path | None  # the folder that a finding with a `source_line` lies in


@dataclass(frozen=True)
class Verification(Result):
    ok: bool  # no finding is an error
    findings: tuple[Finding, ...]  # wheel by wheel, errors first
    skipped: tuple[Skipped, ...]
    waived: tuple[Finding, ...]
    wheels: tuple[VerifiedWheel, ...]


def gathered(verdicts: Mapping[str, tuple[Verdict, Path | None]]) -> Verification:
    """`verdicts` has each wheel's by its name, with the folder of its sources."""
    findings, skipped, waived, wheels = [], [], [], []
    for name, (verdict, source) in verdicts.items():
        findings += [replace(finding, wheel=name) for finding in verdict.findings]
        skipped += [replace(skip, wheel=name) for skip in verdict.skipped]
        waived += [replace(finding, wheel=name) for finding in verdict.waived]
        checks = {check: verdict.outcome_of(check) for check in CHECK_NAMES}
        wheels.append(VerifiedWheel(name, verdict.ok, checks, source))
    is_ok = all(wheel.ok for wheel in wheels)
    return Verification(is_ok, tuple(findings), tuple(skipped), tuple(waived), tuple(wheels))


def judge(facts: Facts, promise: Promise) -> Verdict:
    promise, walked = promise.completed_by(facts), Walk(facts)
    unread = facts.unread_libraries
    checks = _checks(walked)
    outcomes: list[Finding | Skipped] = list(_not_applicable(facts, promise))
    for name in CHECK_NAMES:
        if unread and name in _ON_EVERY_LIBRARY:
            outcomes.append(Skipped(name, f"not read: {listing(unread, 1)}."))
        outcomes += dict.fromkeys(checks[name](facts, promise))
    found = [_weighed(f, walked, promise) for f in outcomes if isinstance(f, Finding)]
    skipped = tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped))
    standing, waived = apply_waivers(
        [*promise.compile_findings, *found], skipped, promise.waivers, facts.name
    )
    findings = sorted(_folded(standing), key=lambda each: get_args(Severity).index(each.severity))
    return Verdict(tuple(map(_with_next_step, findings)), skipped, tuple(waived), walked.plugins)


def _with_next_step(finding: Finding) -> Finding:
    if finding.severity != "unknown":
        return finding
    return replace(finding, message=f"{finding.message} `wheelmill test` settles it, by an import.")


def _not_applicable(facts: Facts, promise: Promise) -> Iterator[Skipped]:
    """Of a wheel that is compiled for the CPU alone, for a Mac, or for another maker's GPUs."""
    is_compiled = facts.libraries or any(file.is_library for file in facts.unread)
    names = (name for library in facts.libraries for name in (library.name, *library.needed))
    has_code = facts.loose_code or facts.triton or any(lib.fatbins for lib in facts.libraries)
    is_promised = promise.targets or promise.cuda or (facts.named_cuda and not promise.is_for_cpu)
    if is_compiled and not (has_code or is_promised or any(map(cpu_only.is_of_cuda, names))):
        for check in ("gpu-coverage", "driver-floor", *["cuda-label"] * (not promise.is_for_cpu)):
            yield Skipped(check, "no CUDA code was found, and none is promised.")


def _checks(walked: Walk) -> dict[str, Callable[[Facts, Promise], Outcomes]]:
    return {
        "gpu-coverage": gpu_coverage.check,
        "driver-floor": cuda_versions.check_driver_floor,
        "driver-link": linking.check_driver_link,
        "vendored-library": linking.check_vendored_library,
        "rpath": linking.check_rpath,
        "exec-stack": linking.check_exec_stack,
        "platform-tag": platform_tag.check,
        "loading": partial(loading.check, walked),
        "cuda-label": cuda_versions.check_label,
        "python-abi": python.check_abi,
        "torch-abi": torch_abi.check,
        "metadata": packaging.check_metadata,
        "record": packaging.check_manifest,
        "python-source": python.check_source,
        "size": packaging.check_size,
        "hygiene": hygiene.check,
        "variant": wheel_variant.check,
    }


def _weighed(finding: Finding, walked: Walk, promise: Promise) -> Finding:
    """An error means that some user is hurt, and that depends on whether they load the file."""
    is_weighed = finding.severity == "error" and not finding.is_on_import_path
    if is_weighed and (reach := walked.reach_of(finding.path)) is not None:
        is_on_path = reach >= Reach.LIKELY
        stops_import = finding.stops_import and is_on_path
        finding = replace(finding, is_on_import_path=is_on_path, stops_import=stops_import)
        if reach < _ERROR_FROM.get(finding.check, Reach.NEVER) and not promise.is_build:
            finding = softened(finding, reach)
    return replace(finding, stops_import=finding.stops_import and finding.severity == "error")


def _folded(findings: Iterable[Finding]) -> Iterator[Finding]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        # A table to paste, or a line of source, is for one file alone.
        is_particular = "\n" in finding.message or finding.source_line
        cause = finding.cause or finding.message.replace(finding.path, "")
        effect = (finding.severity, finding.stops_import, finding.is_on_import_path)
        needs = (finding.needs_python, finding.needs_glibc)
        key = (finding.code, effect, needs, finding if is_particular else cause)
        groups.setdefault(key, []).append(finding)
    for first, *rest in groups.values():
        if others := tuple(dict.fromkeys(f.path for f in rest if f.path != first.path)):
            message = f"{first.message} The same goes for {listing(others, 3)}."
            first = replace(first, message=message, other_paths=others)
        yield first
