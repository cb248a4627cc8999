"""Show the repeats of one cause once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Finding


def folded(findings: Iterable[Finding]) -> Iterator[Finding]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        # A table to paste, or a line of source, is for one file alone.
        is_particular = "\n" in finding.message or finding.source_line
        cause = finding.cause or finding.message.replace(finding.path, "")
        harm = (finding.severity, finding.stops_import, finding.is_on_import_path)
        key = (finding.check, harm, finding.needs_python, finding if is_particular else cause)
        groups.setdefault(key, []).append(finding)
    for first, *rest in groups.values():
        if others := tuple(dict.fromkeys(f.path for f in rest if f.path != first.path)):
            message = f"{first.message} The same goes for {listing(others, 3)}."
            first = replace(first, message=message, other_paths=others)
        yield first
