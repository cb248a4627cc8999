"""Slice each member of a wheel that holds fatbins, other than NVIDIA's own libraries."""

import shutil
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

from wheelmill._base.errors import listing
from wheelmill._build.slicing.rewrite import UnsliceableError, slice_file
from wheelmill._profile.gpu_support import Unit, is_nvidias_library
from wheelmill._targets.gpus import Target, runs_on
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Facts, Library, LooseCode
from wheelmill._wheel.readers.bounded import CorruptError, printable


def slice_members(
    wheel: Path, facts: Facts, targets: Collection[Target], needed: Sequence[Unit], scratch: Path
) -> dict[str, Path | None]:
    """The new content of each member that changed, as a file in `scratch`, or None if it goes.

    `needed` is the device code that the promised GPUs should be able to run.
    """
    if reason := why_code_is_unreadable(facts):
        raise UnsliceableError(reason)
    needed_fatbins = {id(unit.fatbin) for unit in needed}
    replaced: dict[str, Path | None] = {}
    with zipfile.ZipFile(wheel) as archive:
        members = {printable(name): name for name in archive.namelist()}
        replaced |= dict.fromkeys(members[path] for path in _triton_for_others(facts, targets))
        for number, file in enumerate(_sliceable(facts)):
            # A package opens a loose file by its name, and might not cope with an empty one.
            whole = [
                index
                for index, fatbin in enumerate(file.fatbins)
                if isinstance(file, LooseCode) or id(fatbin) in needed_fatbins
            ]
            member, path = members[file.path], scratch / f"sliced-{number}"
            with archive.open(member) as content, path.open("w+b") as copy:
                shutil.copyfileobj(content, copy)
                try:
                    is_changed = slice_file(copy, file, targets, whole)
                except CorruptError as error:
                    raise UnsliceableError(f"{file.path} cannot be read: {error}") from None
            if is_changed:
                replaced[member] = path
    return replaced


def _triton_for_others(facts: Facts, targets: Collection[Target]) -> list[str]:
    """The launcher looks for the folders that its GPU can run, so the rest can simply go."""
    gpus = gpus_named(targets)
    idle = (f for f in facts.triton if not any(runs_on(f.target, gpu) for gpu in gpus))
    folders = tuple(f"{folder.path}/" for folder in idle)
    return [path for path in facts.files if path.startswith(folders)]


def why_code_is_unreadable(facts: Facts) -> str | None:
    for library in _own_libraries(facts):
        if unknown := [entry for fatbin in library.fatbins for entry in fatbin.unknown_entries]:
            entries = listing(dict.fromkeys(unknown))
            return f"{library.path} holds device code that wheelmill cannot read ({entries})"
        if any(image.stated_target for image in library.images):
            return f"{library.path} holds code under the header of another GPU"
    return None


def left_whole(facts: Facts) -> list[str]:
    """A sentence for each kind of file whose device code is not sliced."""
    libraries = [library for library in facts.libraries if library.fatbins]
    kinds = {
        "NVIDIA's own libraries": [lib.path for lib in libraries if is_nvidias_library(lib)],
        "object files": [library.path for library in libraries if library.role == "object"],
        "files with the code of one GPU, which the package opens by name": [
            file.path for file in facts.loose_code if not _has_choice(file)
        ],
        "files that were not read": [file.path for file in facts.unread],
    }
    return [f"Left {what} as they are: {listing(paths)}." for what, paths in kinds.items() if paths]


def _sliceable(facts: Facts) -> list[Library | LooseCode]:
    return [*_own_libraries(facts), *filter(_has_choice, facts.loose_code)]


def _own_libraries(facts: Facts) -> list[Library]:
    return [
        library
        for library in facts.libraries
        if library.fatbins and library.role != "object" and not is_nvidias_library(library)
    ]


def _has_choice(file: LooseCode) -> bool:
    return any(len(fatbin.targets) > 1 for fatbin in file.fatbins)
