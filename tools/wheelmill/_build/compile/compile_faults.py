"""The check `compile`: what a build lost on the way, though its backend reported success."""

import json
import zipfile
from collections.abc import Iterator, Set
from pathlib import Path
from urllib.parse import unquote

from elftools.elf.elffile import ELFFile

from wheelmill._base.errors import listing
from wheelmill._build.compile.journal import Journal
from wheelmill._gate.finding import Finding, error_if
from wheelmill._payloads.compiler_shim.arguments import is_linkable
from wheelmill._payloads.compiler_shim.shared import (
    FAILED,
    LEFT_OUT,
    LONE_CODE,
    MADE,
    PLANNED,
    WIDENED,
)
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.gpus import Target, best_code, runs_on
from wheelmill._targets.spelling import format_targets, parse_targets
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Facts, Library
from wheelmill._wheel.record import COMPILE_CHECK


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
            f'--set \'waivers={{check = "{COMPILE_CHECK}", path = "{path}", reason = "..."}}\''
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
        section = ELFFile(file).get_section_by_name(".rodata")
        return b"\0" + (section.data() if section else b"")
