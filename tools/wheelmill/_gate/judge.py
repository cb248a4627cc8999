"""Run every check."""

from collections.abc import Callable
from dataclasses import dataclass

from wheelmill._base.errors import listing
from wheelmill._gate.checks import (
    cuda_label,
    driver_floor,
    gpu_coverage,
    linking,
    packaging,
    platform_tag,
    python_abi,
    python_source,
    torch_abi,
)
from wheelmill._gate.finding import Finding, Outcomes, Skipped
from wheelmill._gate.promise import Promise
from wheelmill._wheel.facts import Facts

CHECKS: dict[str, Callable[[Facts, Promise], Outcomes]] = {
    "gpu-coverage": gpu_coverage.check,
    "driver-floor": driver_floor.check,
    "driver-link": linking.check_driver_link,
    "vendored-library": linking.check_vendored_library,
    "rpath": linking.check_rpath,
    "exec-stack": linking.check_exec_stack,
    "platform-tag": platform_tag.check,
    "cuda-label": cuda_label.check,
    "python-abi": python_abi.check,
    "torch-abi": torch_abi.check,
    "metadata": packaging.check_metadata,
    "record": packaging.check_manifest,
    "python-source": python_source.check,
    "size": packaging.check_size,
}
_ON_EVERY_LIBRARY = {"driver-link", "vendored-library", "rpath", "exec-stack", "platform-tag"}
_ON_EVERY_LIBRARY |= {"python-abi", "torch-abi"}


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]  # errors first
    skipped: tuple[Skipped, ...]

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
        return tuple(name for name in CHECKS if name not in unproved)


def judge(facts: Facts, promise: Promise) -> Verdict:
    promise = promise.completed_by(facts)
    unread = [f"{file.path} ({file.reason})" for file in facts.unread if file.is_library]
    outcomes: list[Finding | Skipped] = []
    for name, check in CHECKS.items():
        if unread and name in _ON_EVERY_LIBRARY:
            outcomes.append(Skipped(name, f"not read: {listing(unread, 1)}."))
        outcomes += dict.fromkeys(check(facts, promise))
    findings = (outcome for outcome in outcomes if isinstance(outcome, Finding))
    return Verdict(
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        skipped=tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped)),
    )
