"""Set aside the findings that a maintainer accepts, and report waivers that match none."""

from collections.abc import Sequence
from dataclasses import dataclass

from wheelmill._gate.finding import Finding, Skipped
from wheelmill._gate.repeats import folded
from wheelmill._profile.gpu_support import path_matches
from wheelmill._wheel.readers.bounded import printable
from wheelmill._wheel.record import COMPILE_CHECK, Waiver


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
        waived += [Waived(finding, printable(waiver.reason)) for finding in folded(covered)]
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
