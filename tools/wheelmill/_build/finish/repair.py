"""Make a compiled wheel manylinux with auditwheel, and prove that its device code is untouched."""

import os
import posixpath
import re
import shutil
import sys
import sysconfig
import zipfile
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import StepError, listing
from wheelmill._base.files import EPOCH
from wheelmill._base.process import run
from wheelmill._base.units import format_size
from wheelmill._build.compile.backend import Backend, Compiled
from wheelmill._build.finish.dependencies import Source, new_requirements, outside_libraries
from wheelmill._gate.checks.torch_abi import find_unstable_torch_lines
from wheelmill._loader.walk import Walk
from wheelmill._payloads.compiler_shim.fingerprint import code_fingerprint
from wheelmill._plan.variant import CompiledVariant
from wheelmill._profile.symbols import TorchUse, torch_use
from wheelmill._targets.libraries import (
    NEVER_COPIED,
    is_part_of,
    is_relative_rpath,
    is_toolkit,
    is_torch,
    without_hash,
)
from wheelmill._targets.platform import Platform
from wheelmill._wheel.facts import Facts, Library, installed_path
from wheelmill._wheel.pack import with_fields, with_members
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.readers.distribution import read_headers


def repair(compiled: Compiled, before: Facts, variant: CompiledVariant, backend: Backend) -> Path:
    """`compiled.torch` is set only if the wheel will require just that torch."""
    output, site = backend.work / "repaired", backend.venv_for("wheel").site_packages
    outside = outside_libraries(before, variant, compiled.torch, site)
    command: list[str | Path] = [sys.executable, "-P", "-m", "auditwheel", "repair", "-w", output]
    # auditwheel takes --plat only for the CPU that it runs on. The gate checks the tag either way.
    if variant.platform == Platform.host():
        command += ["--only-plat", "--plat", variant.platform.wheel_tag(variant.glibc)]
    command += ["--ldpaths", os.pathsep.join(map(str, compiled.library_folders))]
    command += [f"--exclude={name}" for name in (*NEVER_COPIED, *sorted(outside))]
    # The final wheel is packed again, so compressing this one would be wasted.
    command += ["--zip-compression-level", "0", compiled.wheel]
    run(command, what="Repair", log=backend.log, env=_tool_env())
    (repaired,) = output.glob("*.whl")
    after = read_facts(repaired)
    if parts := parts_of_bundled(before, after, compiled.library_folders):
        repaired = with_more(repaired, parts)
        after = read_facts(repaired)
    if required := new_requirements(after, outside):
        text = f"Added {listing(required, len(required))} to its requirements."
        backend.journal.adjusted("nvidia-libraries", text)
    if (rpaths := _new_rpaths(after, outside, backend)) or required:
        repaired = _patched(repaired, rpaths, required, backend)
        after = read_facts(repaired)
    check_device_code_kept(before.fatbin_hashes, after.fatbin_hashes)
    return repaired


def parts_of_bundled(before: Facts, after: Facts, folders: Sequence[Path]) -> dict[str, Path]:
    """What each newly bundled library opens by name, by its place in the wheel beside that one."""
    parts: dict[str, Path] = {}
    files = [file for folder in folders for file in sorted(folder.glob("*"))]
    for library in (each for each in after.libraries if each.path not in before.files):
        for file in files:
            # On Linux, a library has several names, and the one that is opened can be read.
            is_named = file.suffix == ".dll" or file.name in library.opened_names
            path = posixpath.join(posixpath.dirname(library.path), file.name)
            if is_named and is_part_of(file.name, library.name) and path not in after.files:
                parts.setdefault(path, file)
    return parts


def with_more(wheel: Path, members: Mapping[str, Path]) -> Path:
    (folder := wheel.parent / "more").mkdir()
    with_members(wheel, folder / wheel.name, members)
    return folder / wheel.name


def check_device_code_kept(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    for path, hashes in before.items():
        if after.get(path) != hashes:
            raise StepError(
                f"Repair changed the device code in {path}, so its kernels may not load. "
                "Link that library's dependencies statically, so that it needs no patching."
            )


def _tool_env() -> dict[str, str]:
    env = inherited_env(without=".*LD_LIBRARY_PATH.*")
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return env | {"SOURCE_DATE_EPOCH": str(EPOCH)}


def _new_rpaths(facts: Facts, outside: Mapping[str, Source], backend: Backend) -> dict[str, str]:
    """By each library whose search path must change."""
    declared, journal, changed = backend.setup.package.declared, backend.journal, {}
    misses = (miss for load in Walk(facts).loads for miss in load.misses)
    before_torch = {miss.needer.path for miss in misses if is_torch(miss.name)}
    for library in facts.libraries:
        folders = list(library.rpaths)
        if declared.adjusts("rpath") and not all(map(is_relative_rpath, folders)):
            folders = list(filter(is_relative_rpath, folders))
            journal.adjusted("rpath", "Removed the build machine's folders from RPATH.")
        if declared.adjusts("rpath") and library.path in before_torch:
            folders.append(_from_library(library, "torch/lib"))
            journal.adjusted("rpath", "Added torch's folder to RPATH, as it is not imported first.")
        left_out = [name for name in library.needed if _is_left_out(name, outside)]
        if left_out and declared.adjusts("nvidia-libraries"):
            folders += (_from_library(library, outside[name].folder) for name in left_out)
            text = f"Left out {listing(left_out)}, to be loaded from a dependency."
            journal.adjusted("nvidia-libraries", text)
        if tuple(folders) != library.rpaths:
            changed[library.path] = ":".join(dict.fromkeys(folders))
    return changed


def _is_left_out(name: str, outside: Mapping[str, Source]) -> bool:
    """torch loads those in its own folder itself."""
    return name in outside and (is_toolkit(name) or outside[name].folder != "torch/lib")


def _from_library(library: Library, folder: str) -> str:
    own = posixpath.dirname(installed_path(library.path))
    return f"$ORIGIN/{posixpath.relpath(f'/{folder}', f'/{own}')}"


def _patched(wheel: Path, rpaths: Mapping[str, str], required: list[str], backend: Backend) -> Path:
    """Its RECORD is left stale, since stamping writes a new one."""
    output, scratch = backend.work / wheel.name, backend.work / "library"
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(output, "w") as packed:
        for member in source.infolist():
            with source.open(member) as content, scratch.open("wb") as file:
                shutil.copyfileobj(content, file)
            if required and re.fullmatch(r"[^/]+\.dist-info/METADATA", member.filename):
                own = read_headers(metadata := scratch.read_bytes()).get("requires-dist", [])
                scratch.write_bytes(with_fields(metadata, Requires_Dist=[*own, *required]))
            if (rpath := rpaths.get(member.filename)) is not None:
                changes = [["--remove-rpath"], ["--force-rpath", "--set-rpath", rpath]]
                for change in changes if rpath else changes[:1]:
                    command: list[str | Path] = ["patchelf", *change, scratch]
                    run(command, what="Setting RPATH", log=backend.log, env=_tool_env())
            with scratch.open("rb") as content, packed.open(member, "w") as file:
                shutil.copyfileobj(content, file)
    return output


def why_no_torch_pin(facts: Facts, sources: Path, read: Set[str] = frozenset()) -> str | None:
    """`read` has the sources that the compilers read, where that is known."""
    uses = [torch_use(facts, library) for library in facts.libraries]
    needed = (name for library in facts.libraries for name in library.needed)
    if all(use == TorchUse() for use in uses) and not any(map(is_torch, needed)):
        return "no library links it"
    is_unstable = any(use.unstable or use.unknown_stable for use in uses)
    # Unstable code that is inlined leaves no symbol.
    inlined = (line for line in find_unstable_torch_lines(sources) if not read or line.path in read)
    if is_unstable or any(inlined):
        return None
    return "it uses only the stable ABI"


def check_made_here(wheel: Path, facts: Facts, fingerprints: Set[str]) -> None:
    """A project may carry others' ready-made libraries. Its modules and kernels must be ours."""
    with zipfile.ZipFile(wheel) as archive:

        def is_foreign(library: Library) -> bool:
            with archive.open(library.path) as file:
                return code_fingerprint(file) not in fingerprints

        foreign = [lib.path for lib in facts.libraries if _is_own(lib) and is_foreign(lib)]
    if foreign:
        raise StepError(
            f"wheelmill's compilers did not make {listing(foreign)}, so nothing vouches for its "
            "GPUs, CUDA or torch. The project probably downloaded a ready wheel, or keeps old "
            "build output among its sources. Set its switch for building with --env, or remove "
            "the file. To ship it all the same: --no-adjust own-libraries."
        )


def _is_own(library: Library) -> bool:
    has_code = library.is_extension_module or bool(library.fatbins)
    return library.role == "shared" and has_code and not is_toolkit(library.name)


def bundling_notes(facts: Facts) -> Iterator[str]:
    cuda = facts.record.cuda if facts.record else None
    for library in facts.libraries:
        if cuda and is_toolkit(library.name):
            yield f"The wheel bundles {without_hash(library.name)} ({format_size(library.size)})."
