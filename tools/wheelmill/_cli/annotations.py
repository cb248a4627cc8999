"""A verdict as GitHub Actions annotations and a job summary."""

import os
from collections.abc import Iterator
from html import escape
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._gate.finding import Finding
from wheelmill._gate.judge import Verdict
from wheelmill._wheel.record import CHECK_NAMES

# GitHub drops a step's summary past 1 MiB.
_MAX_FINDINGS_IN_SUMMARY = 50
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


def report_verdict(name: str, verdict: Verdict, source: Path | None) -> None:
    for finding in verdict.findings:
        print(_annotation(name, finding, source))
    if not (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        print("No job summary was written, as GITHUB_STEP_SUMMARY is not set.")
        return
    try:
        with Path(summary).open("a", encoding="utf-8") as file:
            file.writelines(f"{block}\n\n" for block in _summary(name, verdict))
    except OSError as error:
        raise InputError(
            f"Cannot write GITHUB_STEP_SUMMARY, {summary}: {error.strerror}."
        ) from None


def _annotation(name: str, finding: Finding, source: Path | None) -> str:
    properties = {"title": f"{finding.check} in {name}"}
    if source and finding.source_line:
        file = (source / finding.path).resolve()
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
        if file.is_relative_to(workspace):
            properties["file"] = file.relative_to(workspace).as_posix()
            properties["line"] = str(finding.source_line)
    pairs = (f"{key}={value.translate(_PROPERTY_ESCAPES)}" for key, value in properties.items())
    return f"::{finding.severity} {','.join(pairs)}::{finding.message.translate(_DATA_ESCAPES)}"


def _summary(name: str, verdict: Verdict) -> Iterator[str]:
    """HTML blocks, inside which Markdown has no meaning, so a wheel's names stay text."""
    yield f"<h3>{escape(name)}: {'ok' if verdict.ok else 'failed'}</h3>"
    rows = (
        f"<tr><td>{check}</td><td>{_outcome(check, verdict)}</td></tr>" for check in CHECK_NAMES
    )
    yield f"<table><tr><th>Check</th><th>Result</th></tr>{''.join(rows)}</table>"
    for finding in verdict.findings[:_MAX_FINDINGS_IN_SUMMARY]:
        prose, _, declaration = finding.message.partition("\n")
        yield f"<p><b>{finding.severity}: {finding.check}</b><br>{escape(prose)}</p>"
        if declaration:
            yield f"<pre>{escape(declaration)}</pre>"
    if more := len(verdict.findings[_MAX_FINDINGS_IN_SUMMARY:]):
        yield f"<p>The log has {more} more.</p>"


def _outcome(check: str, verdict: Verdict) -> str:
    severities = {finding.severity for finding in verdict.findings if finding.check == check}
    reasons = [skip.reason for skip in verdict.skipped if skip.check == check]
    if "error" in severities:
        return "<b>failed</b>"
    if waived := [row.reason for row in verdict.waived if row.finding.check == check]:
        return f"waived: {escape(waived[0])}"
    if reasons:
        return f"skipped: {escape(reasons[0])}"
    return "passed, with warnings" if severities else "passed"
