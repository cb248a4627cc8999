"""verify and slice, and the gate's verdict as text and for GitHub Actions."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import wheelmill
from wheelmill import InputError, format_size
from wheelmill._cli.flags import SUBJECT_HELP, add_config_flag, given
from wheelmill._cli.output import TerminalReporter

_WIDEST_TEXT = 100
# GitHub drops a step's summary past 1 MiB.
_MAX_FINDINGS_IN_SUMMARY = 50
_NOT_PASSED = {"failed": "<b>failed</b>", "unknown": "<b>not known</b>"}
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


def verify(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("wheels", nargs="+", metavar="WHEEL", help=f"{SUBJECT_HELP}; or a folder of wheels")
    add("--gpus", metavar="LIST", help='the promised GPUs, such as "8.0;9.0;12.0+PTX"')
    add("--cuda", metavar="X.Y", help="the promised CUDA version")
    add("--driver", metavar="BRANCH", help="the oldest driver that must work, such as 535")
    add("--max-size", metavar="SIZE", help='the size budget, such as "25 MB"')
    add("--matrix", metavar="FILE", help="take each wheel's promise from this matrix")
    add("--source", metavar="DIR", help="scan this project, and read its pyproject.toml")
    add_config_flag(parser)
    about = "also write annotations and a job summary for GitHub Actions"
    add("--github", action="store_true", help=about)
    parser.set_defaults(run=_verify)


def _verify(args: argparse.Namespace) -> wheelmill.Result:
    if args.json and args.github:
        message = "--json and --github both write to standard output. Choose one."
        raise InputError("bad-usage", message)
    options = given(args, "gpus cuda driver max_size matrix source config")
    result = wheelmill.verify(*args.wheels, **options, reporter=TerminalReporter())
    for wheel in result.wheels:
        _print_verdict(wheel, result)
        if args.github:
            _tell_github(wheel, result)
    return result


def slice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("wheel", type=Path, metavar="WHEEL", help="anyone's wheel with CUDA kernels")
    add("--gpus", required=True, metavar="LIST", help='the GPUs to keep, such as "8.0;8.6"')
    add("--output", metavar="DIR", help="where the new wheel goes (default: dist)")
    add_config_flag(parser)
    parser.set_defaults(run=_slice)


def _slice(args: argparse.Namespace) -> wheelmill.Result:
    made = wheelmill.slice(**given(args, "wheel gpus output config"), reporter=TerminalReporter())
    _print_verdict(made.wheels[0], made)
    if made.size:
        old = format_size(args.wheel.stat().st_size)
        print(f"Wrote {made.path}: {format_size(made.size)}, from {old}.")
    else:
        print(
            "The gate refused the slice, so it was not written. If you accept what it found, "
            "pass a waiver or a GPU exception with --config."
        )
    return made


def _print_verdict(wheel: wheelmill.VerifiedWheel, result: wheelmill.Verification) -> None:
    print(wheel.name)
    findings = [finding for finding in result.findings if finding.wheel == wheel.name]
    for finding in findings:
        prose, *declaration = finding.message.split("\n")
        print(f"\n{finding.worded_severity}: {finding.code}\n{_wrapped(prose)}")
        for line in declaration:
            print(f"    {line}")
    if findings:
        print()
    for each in (each for each in result.waived if each.wheel == wheel.name):
        paths = ", ".join((each.path, *each.other_paths))
        print(f"waived: {each.code}: {paths}: {each.reason}")
    skips = [skip for skip in result.skipped if skip.wheel == wheel.name]
    for skip in skips:
        print(f"skipped: {skip.check}: {skip.reason}")
    counts = Counter(finding.severity for finding in findings)
    found = ", ".join(f"{counts[s]} {s}{'s' * (counts[s] != 1)}" for s in ("error", "warning"))
    found += f", {counts['unknown']} not known" * bool(counts["unknown"])
    outcome = "FAILED" if not wheel.ok else "NOT KNOWN" if counts["unknown"] else "ok"
    passed, skipped = list(wheel.checks.values()).count("passed"), len({s.check for s in skips})
    print(f"{outcome}: {found}. Checks passed: {passed}. Skipped wholly or in part: {skipped}.\n")


def _wrapped(text: str) -> str:
    """A log keeps each message on one line, so that it can be searched."""
    if not sys.stdout.isatty():
        return f"  {text}"
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT) - 2
    lines = textwrap.wrap(text, max(width, 20), break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n".join(lines), "  ")


def _tell_github(wheel: wheelmill.VerifiedWheel, result: wheelmill.Verification) -> None:
    findings = [finding for finding in result.findings if finding.wheel == wheel.name]
    for finding in findings:
        print(_annotation(finding, wheel.source))
    if not (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        print("No job summary was written, as GITHUB_STEP_SUMMARY is not set.")
        return
    try:
        with Path(summary).open("a", encoding="utf-8") as file:
            file.writelines(f"{block}\n\n" for block in _summary(wheel, findings, result))
    except OSError as error:
        message = f"Cannot write GITHUB_STEP_SUMMARY, {summary}: {error.strerror}."
        raise InputError("cannot-write", message) from None


def _annotation(finding: wheelmill.Finding, source: Path | None) -> str:
    properties = {"title": f"{finding.code} in {finding.wheel}"}
    if source and finding.source_line:
        file = (source / finding.path).resolve()
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
        if file.is_relative_to(workspace):
            properties["file"] = file.relative_to(workspace).as_posix()
            properties["line"] = str(finding.source_line)
    pairs = (f"{key}={value.translate(_PROPERTY_ESCAPES)}" for key, value in properties.items())
    level = "error" if finding.severity == "error" else "warning"
    return f"::{level} {','.join(pairs)}::{finding.message.translate(_DATA_ESCAPES)}"


def _summary(
    wheel: wheelmill.VerifiedWheel,
    findings: list[wheelmill.Finding],
    result: wheelmill.Verification,
) -> Iterator[str]:
    """HTML blocks, inside which Markdown has no meaning, so a wheel's names stay text."""
    verdict = "not known" if "unknown" in wheel.checks.values() else "ok"
    yield f"<h3>{escape(wheel.name)}: {verdict if wheel.ok else 'failed'}</h3>"
    excused: list[Any] = [*result.waived, *result.skipped]
    reasons = {each.check: each.reason for each in reversed(excused) if each.wheel == wheel.name}
    rows = ""
    for check, outcome in wheel.checks.items():
        if outcome in ("waived", "skipped"):
            outcome += f": {escape(reasons[check])}"
        elif any(finding.check == check for finding in findings):
            outcome = _NOT_PASSED.get(outcome, "passed, with warnings")
        rows += f"<tr><td>{check}</td><td>{outcome}</td></tr>"
    yield f"<table><tr><th>Check</th><th>Result</th></tr>{rows}</table>"
    for finding in findings[:_MAX_FINDINGS_IN_SUMMARY]:
        prose, _, declaration = finding.message.partition("\n")
        yield f"<p><b>{finding.worded_severity}: {finding.code}</b><br>{escape(prose)}</p>"
        if declaration:
            yield f"<pre>{escape(declaration)}</pre>"
    if more := len(findings[_MAX_FINDINGS_IN_SUMMARY:]):
        yield f"<p>The log has {more} more.</p>"
