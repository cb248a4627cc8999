"""The wheels of a folder that may be listed."""

from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import sha256_file
from wheelmill._base.reporter import Reporter
from wheelmill._index.entry import Entry
from wheelmill._wheel.evidence import load_results
from wheelmill._wheel.read import read_facts


def collect_wheels(dist: Path, reporter: Reporter) -> list[Entry]:
    if not dist.is_dir():
        raise InputError(f"{dist} is not a folder. Name the one that holds the wheels.")
    entries = []
    for wheel in sorted(dist.glob("*.whl")):
        facts, sha256 = read_facts(wheel), sha256_file(wheel)
        results = load_results(dist, sha256)
        if facts.record and not facts.record.publishable:
            reporter.note(f"{facts.name} is left out: it was built for local use only.")
        elif any(result.outcome == "failed" for result in results):
            reporter.note(f"{facts.name} is left out: it failed a test.")
        else:
            entries.append(Entry.of(wheel, sha256, facts, results))
    if not entries:
        raise InputError(f"{dist} holds no wheel that can be indexed. Build some first.")
    return entries
