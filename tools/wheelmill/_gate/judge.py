"""Run every check, then weigh, waive and fold what they find."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wheelmill._base.errors import listing
from wheelmill._gate.checks import (
    cuda_versions,
    gpu_coverage,
    hygiene,
    linking,
    loading,
    packaging,
    platform_tag,
    python_abi,
    python_source,
    torch_abi,
    wheel_variant,
)
from wheelmill._gate.finding import Finding, Outcomes, Skipped
from wheelmill._gate.promise import Promise
from wheelmill._loader.entries import Reach
from wheelmill._loader.walk import Walk, walk
from wheelmill._profile.gpu_support import path_matches
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.readers.bounded import printable
from wheelmill._wheel.record import CHECK_NAMES, COMPILE_CHECK, Waiver

_ON_EVERY_LIBRARY = {"driver-link", "vendored-library", "rpath", "exec-stack", "platform-tag"}
_ON_EVERY_LIBRARY |= {"python-abi", "torch-abi", "loading"}
# How surely a library must be loaded for a check's error to stand.
_ERROR_FROM = {
    "driver-link": Reach.LIKELY,  # whoever asks for GPU code later has a driver
    "rpath": Reach.POSSIBLE,
    "exec-stack": Reach.ON_REQUEST,
    "platform-tag": Reach.ON_REQUEST,
    "python-abi": Reach.ON_REQUEST,
    "torch-abi": Reach.ON_REQUEST,
    "cuda-label": Reach.ON_REQUEST,
    "loading": Reach.LIKELY,
}


@dataclass(frozen=True)
class Waived:
    finding: Finding
    reason: str

    def to_json(self) -> dict[str, object]:
        return {**self.finding.to_json(), "reason": self.reason}


def apply_waivers(
    findings: Sequence[Finding], skipped: Sequence[Skipped], waivers: Sequence[Waiver], wheel: str
) -> tuple[list[Finding], list[Waived]]:
    """The findings that stand, stale waivers among them, and those that do not."""
    standing, waived = list(findings), []
    for waiver in waivers:
        covered = [finding for finding in standing if _covers(waiver, finding)]
        standing = [finding for finding in standing if not _covers(waiver, finding)]
        waived += [Waived(finding, printable(waiver.reason)) for finding in _folded(covered)]
    # What a skipped check would have found is not known. Nor is what another wheel's compile did.
    unknown = {COMPILE_CHECK, *(skip.check for skip in skipped)}
    for waiver in waivers:
        if waiver.check not in unknown and not any(_covers(waiver, f) for f in findings):
            standing.append(_stale(waiver, wheel))
    return standing, waived


def _covers(waiver: Waiver, finding: Finding) -> bool:
    return (
        waiver.check == finding.check
        and (not waiver.path or path_matches(finding.path, waiver.path))
        and (not waiver.words or waiver.words in finding.message)
    )


def _stale(waiver: Waiver, wheel: str) -> Finding:
    selectors = " ".join(map(repr, filter(None, (waiver.check, waiver.path, waiver.words))))
    message = (
        f"The waiver for {selectors} matches no finding. A stale waiver can hide a new fault. "
        "Correct it or remove it."
    )
    return Finding("hygiene", "warning", wheel, message)


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]  # errors first
    skipped: tuple[Skipped, ...]
    waived: tuple[Waived, ...]
    plugins: frozenset[str]  # libraries and programs that importing never loads

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def passed(self) -> tuple[str, ...]:
        """The checks that ran in full and found no error."""
        unproved = {error.check for error in self.errors} | {skip.check for skip in self.skipped}
        unproved |= {row.finding.check for row in self.waived if row.finding.severity == "error"}
        return tuple(name for name in CHECK_NAMES if name not in unproved)


def judge(facts: Facts, promise: Promise) -> Verdict:
    promise, walked = promise.completed_by(facts), walk(facts)
    unread = [f"{file.path} ({file.reason})" for file in facts.unread if file.is_library]
    checks = _checks(walked)
    outcomes: list[Finding | Skipped] = []
    for name in CHECK_NAMES:
        if unread and name in _ON_EVERY_LIBRARY:
            outcomes.append(Skipped(name, f"not read: {listing(unread, 1)}."))
        outcomes += dict.fromkeys(checks[name](facts, promise))
    found = [_weighed(f, walked.reach, promise) for f in outcomes if isinstance(f, Finding)]
    skipped = tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped))
    standing, waived = apply_waivers(
        [*promise.compile_findings, *found], skipped, promise.waivers, facts.name
    )
    findings = sorted(_folded(standing), key=lambda finding: finding.severity != "error")
    plugins = frozenset(path for path, reach in walked.reach.items() if reach == Reach.NEVER)
    return Verdict(tuple(findings), skipped, tuple(waived), plugins)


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
        "python-abi": python_abi.check,
        "torch-abi": torch_abi.check,
        "metadata": packaging.check_metadata,
        "record": packaging.check_manifest,
        "python-source": python_source.check,
        "size": packaging.check_size,
        "hygiene": hygiene.check,
        "variant": wheel_variant.check,
    }


def _weighed(finding: Finding, reach_of: Mapping[str, Reach], promise: Promise) -> Finding:
    """An error means that some user is hurt, and that depends on whether they load the file."""
    if (reach := reach_of.get(finding.path)) is not None:
        if finding.is_on_import_path:
            reach = max(reach, Reach.LIKELY)
        is_on_path = reach >= Reach.LIKELY
        stops_import = finding.stops_import and is_on_path
        finding = replace(finding, is_on_import_path=is_on_path, stops_import=stops_import)
        is_spared = reach < _ERROR_FROM.get(finding.check, Reach.NEVER) and not promise.is_build
        if is_spared and finding.severity == "error":
            does = "can do without" if reach == Reach.POSSIBLE else "does not load"
            message = f"Only a warning, as importing the package {does} it: {finding.message}"
            finding = replace(finding, severity="warning", message=message)
    return replace(finding, stops_import=finding.stops_import and finding.severity == "error")


def _folded(findings: Iterable[Finding]) -> Iterator[Finding]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        # A table to paste, or a line of source, is for one file alone.
        is_particular = "\n" in finding.message or finding.source_line
        cause = finding.cause or finding.message.replace(finding.path, "")
        effect = (finding.severity, finding.stops_import, finding.is_on_import_path)
        key = (finding.check, effect, finding.needs_python, finding if is_particular else cause)
        groups.setdefault(key, []).append(finding)
    for first, *rest in groups.values():
        if others := tuple(dict.fromkeys(f.path for f in rest if f.path != first.path)):
            message = f"{first.message} The same goes for {listing(others, 3)}."
            first = replace(first, message=message, other_paths=others)
        yield first
