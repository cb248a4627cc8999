"""The gate's verdict on one wheel, as text."""

import shutil
import sys
import textwrap
from collections import Counter

from wheelmill._base.errors import listing
from wheelmill._gate.judge import Verdict

_WIDEST_TEXT = 100
_INDENT = "  "


def print_verdict(name: str, verdict: Verdict) -> None:
    print(name)
    for finding in verdict.findings:
        prose, *declaration = finding.message.split("\n")
        print(f"\n{finding.severity}: {finding.check}\n{_wrapped(prose)}")
        for line in declaration:
            print(f"{_INDENT * 2}{line}")
    if verdict.findings:
        print()
    for row in verdict.waived:
        paths = listing([row.finding.path, *row.finding.other_paths])
        print(f"waived: {row.finding.check}: {paths}: {row.reason}")
    for skip in verdict.skipped:
        print(f"skipped: {skip.check}: {skip.reason}")
    counts = Counter(finding.severity for finding in verdict.findings)
    found = ", ".join(f"{counts[s]} {s}{'s' * (counts[s] != 1)}" for s in ("error", "warning"))
    skipped = len({skip.check for skip in verdict.skipped})
    print(
        f"{'ok' if verdict.ok else 'FAILED'}: {found}. "
        f"Checks passed: {len(verdict.passed)}. Skipped wholly or in part: {skipped}.\n"
    )


def _wrapped(text: str) -> str:
    """A log keeps each message on one line, so that it can be searched."""
    if not sys.stdout.isatty():
        return _INDENT + text
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT) - len(_INDENT)
    lines = textwrap.wrap(text, max(width, 20), break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n".join(lines), _INDENT)
