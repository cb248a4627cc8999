"""Run every check."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from wheelmill._base.errors import listing
from wheelmill._gate.checks import (
    cuda_label,
    driver_floor,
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
from wheelmill._gate.harm import weighed
from wheelmill._gate.promise import Promise
from wheelmill._gate.repeats import folded
from wheelmill._gate.waivers import Waived, apply_waivers
from wheelmill._loader.entries import Reach
from wheelmill._loader.walk import Walk, walk
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.record import CHECK_NAMES

_ON_EVERY_LIBRARY = {"driver-link", "vendored-library", "rpath", "exec-stack", "platform-tag"}
_ON_EVERY_LIBRARY |= {"python-abi", "torch-abi", "loading"}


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
    found = [weighed(f, walked.reach, promise) for f in outcomes if isinstance(f, Finding)]
    skipped = tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped))
    standing, waived = apply_waivers(
        [*promise.compile_findings, *found], skipped, promise.waivers, facts.name
    )
    findings = sorted(folded(standing), key=lambda finding: finding.severity != "error")
    plugins = frozenset(path for path, reach in walked.reach.items() if reach == Reach.NEVER)
    return Verdict(tuple(findings), skipped, tuple(waived), plugins)


def _checks(walked: Walk) -> dict[str, Callable[[Facts, Promise], Outcomes]]:
    return {
        "gpu-coverage": gpu_coverage.check,
        "driver-floor": driver_floor.check,
        "driver-link": linking.check_driver_link,
        "vendored-library": linking.check_vendored_library,
        "rpath": linking.check_rpath,
        "exec-stack": linking.check_exec_stack,
        "platform-tag": platform_tag.check,
        "loading": partial(loading.check, walked),
        "cuda-label": cuda_label.check,
        "python-abi": python_abi.check,
        "torch-abi": torch_abi.check,
        "metadata": packaging.check_metadata,
        "record": packaging.check_manifest,
        "python-source": python_source.check,
        "size": packaging.check_size,
        "hygiene": hygiene.check,
        "variant": wheel_variant.check,
    }
