"""What one build was given unasked, and what its compilers made."""

import glob
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from wheelmill._base.calls import Reporter
from wheelmill._payloads.compiler_shim.shared import JOURNAL_FILE, KEPT, LINKED, OUTSIDE, READ
from wheelmill._project.pyproject import ADJUSTMENTS, Adjustment
from wheelmill._targets.spelling import parse_targets
from wheelmill._wheel.record import GpuException

_KEPT_REASON = "the project compiles this file for such GPUs alone"


@dataclass
class Journal:
    package: str
    reporter: Reporter
    lines: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def adjusted(self, adjustment: Adjustment, text: str) -> None:
        self.add(adjustment, text)

    def add(self, kind: str, text: str) -> None:
        self.lines[kind].add(text)
        if kind in ADJUSTMENTS:
            message = f"{self.package}: {text} To turn that off: no-adjust {kind}."
            self.reporter.note_once((self.package, kind), message)
        elif kind == KEPT:
            source, _ = text.split()
            self.adjusted("gpu-list", f"Kept {unquote(source)} alone, as it asked.")

    def add_line(self, line: str) -> None:
        self.add(*json.loads(line))

    def read(self, folder: Path) -> None:
        """Take in the folder's journal, which may still be growing."""
        if (folder / JOURNAL_FILE).exists():
            *whole_lines, _ = (folder / JOURNAL_FILE).read_text(encoding="utf-8").split("\n")
            for line in dict.fromkeys(whole_lines):
                self.add_line(line)

    def write(self, folder: Path) -> None:
        lines = sorted(json.dumps([kind, text]) for kind in self.lines for text in self.lines[kind])
        (folder / JOURNAL_FILE).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    @property
    def adjustments(self) -> dict[str, str]:
        return {
            name: " ".join(sorted(self.lines[name])) for name in ADJUSTMENTS if self.lines[name]
        }

    @property
    def gpu_exceptions(self) -> tuple[GpuException, ...]:
        kept = (text.split() for text in sorted(self.lines[KEPT]))
        return tuple(
            GpuException(parse_targets(codes), _KEPT_REASON, source=glob.escape(unquote(source)))
            for source, codes in kept
        )

    @property
    def fingerprints(self) -> set[str]:
        return self.lines[LINKED]

    @property
    def project_files(self) -> set[str]:
        """Those that a compiler or linker read, named from the project's folder."""
        return self.lines[READ]

    @property
    def outside_files(self) -> dict[str, str]:
        """The SHA-256 of each file that was read, and is not in the work folder or the cache.

        It is empty, and so matches no file, for one that changed during the build.
        """
        hashes: dict[str, str] = {}
        for text in sorted(self.lines[OUTSIDE]):
            sha256, _, path = text.partition(" ")
            hashes[path] = "" if path in hashes else sha256
        return hashes
