"""What one build was given unasked, what its compilers made, and what it lost on the way."""

import glob
import json
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from elftools.elf.elffile import ELFFile

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import listing
from wheelmill._gate.terms import Finding, error_if
from wheelmill._payloads.compiler_shim.arguments import is_linkable
from wheelmill._payloads.compiler_shim.running import HELD
from wheelmill._payloads.compiler_shim.shared import (
    FAILED,
    JOURNAL_FILE,
    KEPT,
    LEFT_OUT,
    LINKED,
    LONE_CODE,
    MADE,
    OUTSIDE,
    PLANNED,
    READ,
    TIMED,
    WIDENED,
)
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._project.pyproject import ADJUSTMENTS, Adjustment
from wheelmill._targets.gpus import Target, best_code, format_targets, parse_targets, runs_on
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Facts, Library
from wheelmill._wheel.record import GpuException

_KEPT_REASON = "the project compiles this file for such GPUs alone"


class Finished(NamedTuple):
    """One compile of a source."""

    source: str
    output: str
    seconds: float | None  # of one core. None: its object came from the cache
    gpus: int
    is_kept: bool  # the cache has its object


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
        elif kind == HELD:  # never in the record, since it depends on the machine
            message = (
                f"{self.package}: It starts more compilers than the job budget of {text}, so some "
                "wait. To turn that off: no-adjust jobs."
            )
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
    def finished(self) -> list[Finished]:
        return [Finished(*json.loads(text)) for text in sorted(self.lines[TIMED])]

    @property
    def times(self) -> dict[str, float]:
        """Of the sources that were really compiled, as a project's compile times give them."""
        fresh = ((f.source, f.seconds / max(1, f.gpus)) for f in self.finished if f.seconds)
        return {source: round(seconds, 2) for source, seconds in sorted(fresh)}  # the longest last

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


def failed_calls(journal: Journal, project_files: Set[str]) -> Iterator[Finding]:
    """Compiles of the project's sources, and links of their objects, that were not made good."""
    made, failed = (list(map(json.loads, journal.lines[kind])) for kind in (MADE, FAILED))
    # By its stem, fast.c is known to come from fast.pyx, and k.cu from k.cu.in.
    planned, sources = set(map(_stem, journal.lines[PLANNED])), set(map(_stem, project_files))
    objects = {call["output"] for call in made}
    found = dict.fromkeys(journal.lines[LEFT_OUT], ("build", True))
    for call in failed:
        later = (each for each in made if each["time"] > call["time"])
        inputs = [name for name in call["inputs"] if not is_linkable(name)]
        if any(
            each["output"] == call["output"] and {*inputs} <= {*each["inputs"]} for each in later
        ):
            continue
        is_probe = call["looks_like"] == "probe"
        if own := [name for name in inputs if _stem(name) in planned]:
            found.setdefault(own[0], ("compile", True))
        elif own := [n for n in inputs if _stem(n) in sources or call["looks_like"] == "part"]:
            found.setdefault(own[0], ("compile", not is_probe))
        elif inputs and not is_probe:
            found.setdefault(inputs[0], ("compile", False))
        elif not inputs and not objects.isdisjoint(call["inputs"]):
            found.setdefault(call["output"], ("link", not is_probe))
    for path, (deed, is_certain) in sorted(found.items()):
        message = (
            f"{path} failed to {deed}, and the build went on without it. The log has the error. "
            + ("" if is_certain else "It may be a probe of the compiler. ")
            + "If the package is whole without it, say so: "
            f'--set \'waivers={{code = "compile/failed-call", path = "{path}", reason = "WHY"}}\''
        )
        yield Finding("compile/failed-call", error_if(is_certain), path, message)


def _stem(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}"


def lone_code_gaps(journal: Journal, targets: tuple[Target, ...]) -> Iterator[Finding]:
    """A cubin or PTX file may be embedded as plain data, where the gate cannot find it."""
    lines = (line.split() for line in journal.lines[LONE_CODE])
    made = [(unquote(source), code) for source, text in lines for code in parse_targets(text)]
    # Code with a suffix is for what only such GPUs can do.
    sources = sorted({source for source, code in made if not code.arch.suffix})
    unserved = [gpu for gpu in gpus_named(targets) if not any(runs_on(c, gpu) for _, c in made)]
    if sources and unserved:
        message = (
            f"{listing(sources)} is compiled with -cubin or -ptx for "
            f"{format_targets({code for _, code in made})}, which does not run on "
            f"{listing(unserved)}. Give the project that GPU in its own way, or declare a GPU "
            "exception with that source."
        )
        yield Finding("compile/lone-code", "error", sources[0], message)


def missing_kernels(
    wheel: Path, facts: Facts, journal: Journal, targets: tuple[Target, ...]
) -> Iterator[Finding]:
    """Kernels that the code for one GPU has, and that for another lacks."""
    gpus, widened = gpus_named(targets), set(map(unquote, journal.lines[WIDENED]))
    for library in facts.libraries:
        host = b""
        for fatbin in library.fatbins:
            loaded = {best_code(fatbin.targets, gpu) for gpu in gpus} if fatbin.source else set()
            for image in fatbin.images:
                names = sorted(fatbin.kernels - image.kernels)
                if not names or image.target not in loaded or image.target.kind != "cubin":
                    continue
                # nvcc registers the kernels of its last GPU, so a GPU that we add can lose one
                # for all. Where the project asked for these GPUs, its own build is the same.
                is_ours = fatbin.source in widened
                if not is_ours or image.is_debug:
                    host = host or _constants_of(wheel, library)
                    names = [name for name in names if f"\0{name}\0".encode() in host]
                if names:
                    message = (
                        f"{fatbin.source} has {listing(short_name(demangle(n)) for n in names)} "
                        f"for some GPUs, and not for {image.arch_name}, so a launch can fail with "
                        "'invalid device function'. Instantiate the kernel for every GPU, or "
                        "declare a GPU exception with that source."
                    )
                    yield Finding("compile/lost-kernel", error_if(is_ours), library.path, message)


def _constants_of(wheel: Path, library: Library) -> bytes:
    """They hold the name of each registered kernel."""
    with zipfile.ZipFile(wheel) as archive, archive.open(library.path) as file:
        if library.format == "pe":
            from wheelmill._wheel.readers import pe

            return b"\0" + pe.constants_of(file.read())
        section = ELFFile(file).get_section_by_name(".rodata")
        return b"\0" + (section.data() if section else b"")
