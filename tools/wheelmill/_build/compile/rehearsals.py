"""Learn from rehearsals whether what a build makes depends on the GPUs that it is told of."""

import json
import zipfile
from collections.abc import Callable, Set
from pathlib import Path

from wheelmill._base.errors import StepError, listing
from wheelmill._base.files import digest
from wheelmill._build.compile.backend import Run
from wheelmill._build.compile.journal import Journal
from wheelmill._payloads.compiler_shim.rehearsal import NAMED_AFTER_GPUS, PLACEHOLDER, marks_in
from wheelmill._payloads.compiler_shim.shared import (
    CALLED,
    FAILED,
    GENERATED,
    MADE,
    NAMES_GPUS,
    REHEARSED,
    Depth,
)
from wheelmill._plan.variant import Variant
from wheelmill._project.build_files import BuildFiles
from wheelmill._targets.gpus import format_targets
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.pack import member_hashes, read_info_file

MEMBER = "member"
Rehearse = Callable[[Run], Journal]


class OneGpuError(StepError):
    """The project builds for one GPU, and the wheel is for several."""


def note_members(wheel: Path, journal: Journal) -> None:
    metadata = digest(read_info_file(wheel, "METADATA"))
    for name, sha256 in {**member_hashes(wheel), "METADATA": metadata}.items():
        journal.add(MEMBER, f"{name}\t{sha256}")


def remove_stray_placeholders(journal: Journal, project: Path, work: Path) -> None:
    """A script may build outside its work folder, where the next build would find them."""
    for text in journal.lines[MADE]:
        path = (project / json.loads(text)["output"]).resolve()
        if not path.is_relative_to(work.resolve()) and path.is_file() and marks_in(str(path)):
            path.unlink()


def check_no_placeholder(wheel: Path, journal: Journal) -> None:
    """The script itself may have put one by. From an archive, a link may take nothing at all."""
    found = [path for path in journal.outside_files if Path(path).is_file() and marks_in(path)]
    with zipfile.ZipFile(wheel) as archive:
        found += [name for name in archive.namelist() if PLACEHOLDER.search(archive.read(name))]
    if found:
        raise StepError(
            f"{found[0]} holds a placeholder, which a trial, a rehearsal or a shard made for an "
            "object. The build keeps files outside its own folder. Delete those, and have it "
            "build inside the project."
        )


def difference(whole: Journal, part: Journal) -> str | None:
    """What `part` makes in another way than `whole`, which may have code for more GPUs."""
    # A call that only `whole` has shows in the link that takes its object.
    calls = part.lines[REHEARSED] - whole.lines[REHEARSED]
    sources = {_name(line) for line in part.lines[CALLED] ^ whole.lines[CALLED]}
    changed = set(_names(calls)).intersection(_names(part.lines[CALLED]))
    members = whole.lines[MEMBER] ^ part.lines[MEMBER]
    if not (calls or members):
        return None
    return listing(sorted(sources or changed) or _names(calls) or _names(members), 3)


def check_any_gpu_serves(variant: Variant, rehearse: Rehearse, depth: Depth | None) -> Journal:
    """For a script that asks torch about a GPU: it must make the same whichever is the first."""
    first, *others = gpus_named(variant.targets)
    usual = rehearse(Run(depth, first))
    for gpu in others:
        other = rehearse(Run(depth, gpu))
        if what := difference(usual, other) or difference(other, usual):
            raise OneGpuError(
                f"{variant.name} asks which GPU is in the machine, and builds {what} "
                f"in one way for {first} and in another for {gpu}. So no such build serves "
                f"all of {format_targets(variant.targets)}.\n{_advice(variant)}"
            )
    return usual


def rehearse_each_first_gpu(variant: Variant, rehearse: Rehearse) -> Journal | None:
    """The quick rehearsal comes first. None if the build cannot be rehearsed."""
    try:
        check_any_gpu_serves(variant, rehearse, "arguments")
        return check_any_gpu_serves(variant, rehearse, "text")
    except OneGpuError:
        raise
    except StepError:
        return None


def _advice(variant: Variant) -> str:
    names = BuildFiles(variant.package.folder).gpu_variables()
    each = "build a wheel for each GPU, with --gpus or a group of its own."
    if not names:
        return f"hint: Its build files show no variable for its GPUs. Look in its README, or {each}"
    flags = " or ".join(f"--env '{name}={{gpus}}'" for name in names[:3])
    return (
        f"hint: Name the GPUs in its own variable: {flags}\n"
        f"hint: If it spells them like 80;90, write {{gpus.numbers}}. Or {each}"
    )


def why_unlike_rehearsal(compiled: Journal, rehearsed: Journal) -> str | None:
    """A rehearsal proves nothing if the script went another way in it, as after a probe."""
    missed = {
        line
        for kind in (CALLED, GENERATED)
        for line in compiled.lines[kind] - rehearsed.lines[kind]
    }
    if names := _names(missed) or sorted(_failures(compiled) ^ _failures(rehearsed)):
        return f"{listing(names, 3)} is not the same in a rehearsal as in the build"
    return None


def _failures(journal: Journal) -> set[str]:
    return {", ".join(json.loads(line)["inputs"]) for line in journal.lines[FAILED]}


def why_not_sliceable(compiled: Journal, facts: Facts) -> str | None:
    """What only the real compile shows."""
    if sources := compiled.lines[NAMES_GPUS]:
        return f"Thrust or CUB names symbols of {listing(sorted(sources), 3)} after the GPU list"
    for library in facts.libraries:
        for fatbin in library.fatbins:
            if NAMED_AFTER_GPUS.search(" ".join(fatbin.kernels).encode()):
                return f"Thrust or CUB names kernels of {library.path} after the GPU list"
            # The host registers the kernels of one GPU's pass, which a group may not have.
            cubins = {image.kernels for image in fatbin.images if image.target.kind == "cubin"}
            if fatbin.source and len(cubins) > 1:
                return f"the kernels of {fatbin.source} differ from GPU to GPU"
    return None


def _names(lines: Set[str]) -> list[str]:
    return sorted(set(map(_name, lines)))


def _name(line: str) -> str:
    return line.partition("\t")[0]
