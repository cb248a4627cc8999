"""Drop entries from a file's fatbins, in place, and prove that the right ones are left.

The kept entries close ranks, the fatbin's header gets their size, and the rest becomes zeros.
No fatbin moves, so whatever points at one stays true.
"""

import hashlib
import shutil
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from wheelmill._base.errors import StepError, listing
from wheelmill._profile.gpu_support import Unit, is_nvidias_library, kept_in_slice
from wheelmill._targets.gpus import Arch, Target, best_code, runs_on
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import LOADED_CODE, RELOCATABLE_CODE, Facts, Library, LooseCode
from wheelmill._wheel.readers import elf
from wheelmill._wheel.readers.fatbin import FATBIN_MAGIC, EntryPlace, FatbinPlace, locate_fatbins
from wheelmill._wheel.readers.members import CorruptError, printable, read_exactly, size_of

_CHUNK = 2**20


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
        "loose files with the code of one GPU, or with several fatbins": [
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
    """Of several fatbins in a file, none can shrink: gaps are refused, and offsets may be kept."""
    return len(file.fatbins) == 1 and len(file.fatbins[0].targets) > 1


class UnsliceableError(StepError):
    """Its text says what in the wheel stands in the way."""


class Layout(NamedTuple):
    loaded: list[FatbinPlace]  # one for each of the file's `fatbins`, in their order
    relocatable: list[FatbinPlace]  # what -rdc leaves: the device linker's input


def read_layout(file: IO[bytes], facts: Library | LooseCode) -> Layout:
    file.seek(0)
    if isinstance(facts, LooseCode):
        is_fatbin = file.read(len(FATBIN_MAGIC)) == FATBIN_MAGIC
        return Layout(list(locate_fatbins(file, 0, size_of(file))) if is_fatbin else [], [])
    find = elf.fatbin_spans
    if facts.format == "pe":
        from wheelmill._wheel.readers import pe

        if pe.is_signed(file):
            message = f"{facts.path} is signed, and a change would break its signature"
            raise UnsliceableError(message)
        find = pe.fatbin_spans
    loaded, relocatable = (
        [place for span in find(file, name) for place in locate_fatbins(file, *span)]
        for name in (LOADED_CODE, RELOCATABLE_CODE)
    )
    return Layout(loaded, relocatable)


def slice_file(
    file: IO[bytes],
    facts: Library | LooseCode,
    targets: Collection[Target],
    needed: Collection[int],
) -> bool:
    """Whether anything was dropped.

    `needed` numbers the fatbins that the promised GPUs should be able to run. One that has no code
    for them stays whole, so that slicing never hides a gap from the gate.
    """
    layout = read_layout(file, facts)
    places = [*layout.loaded, *layout.relocatable]
    cuts = []
    for number, place in enumerate(places):
        held = {entry.target for entry in place.entries}
        kept = kept_in_slice(held, targets)
        if kept != held and not place.unknown_entries and (kept or number not in needed):
            cuts.append((place, kept))
    if not cuts:
        return False
    gpus = gpus_named(targets)
    before = (_hash_around(file, places), _code_for(file, places, gpus))
    for place, kept in cuts:
        _keep_only(file, place, kept)
    sliced = [place for part in read_layout(file, facts) for place in part]
    if (_hash_around(file, places), _code_for(file, sliced, gpus)) != before:
        raise StepError(
            f"Slicing changed what a promised GPU loads from {facts.path}, so no wheel was "
            "written. That is a fault in wheelmill. To compile each group by itself, set "
            "slice = false under [tool.wheelmill]."
        )
    if isinstance(facts, LooseCode):
        file.truncate(sliced[-1].end)  # NVIDIA's tools take the zeros for a damaged second fatbin
    return True


def _keep_only(file: IO[bytes], place: FatbinPlace, kept: Collection[Target]) -> None:
    end = place.entries_start
    for entry in place.entries:
        if entry.target in kept:
            content = _bytes_of(file, entry)
            file.seek(end)
            end += file.write(content)
    file.seek(end)
    for offset in range(end, place.end, _CHUNK):
        file.write(bytes(min(_CHUNK, place.end - offset)))
    file.seek(place.offset)
    file.write(place.header_for(end - place.entries_start))


def _code_for(
    file: IO[bytes], places: Sequence[FatbinPlace], gpus: Sequence[Arch]
) -> list[tuple[int, Arch, bytes]]:
    """A hash of what each GPU loads from each fatbin, by the fatbin's offset."""
    code = []
    for place in places:
        held = [entry.target for entry in place.entries]
        for gpu in gpus:
            best = best_code(held, gpu)
            loaded = b"".join(_bytes_of(file, e) for e in place.entries if e.target == best)
            code.append((place.offset, gpu, hashlib.sha256(loaded).digest()))
    return code


def _hash_around(file: IO[bytes], places: Sequence[FatbinPlace]) -> bytes:
    """Of all the bytes that lie in no fatbin."""
    checksum, size = hashlib.sha256(), size_of(file)
    spans = sorted((place.offset, place.end) for place in places)
    start = 0
    for stop, next_start in [*spans, (size, size)]:
        for offset in range(start, stop, _CHUNK):
            checksum.update(read_exactly(file, offset, min(_CHUNK, stop - offset), "it"))
        start = next_start
    return checksum.digest()


def _bytes_of(file: IO[bytes], entry: EntryPlace) -> bytes:
    return read_exactly(file, entry.offset, entry.size, "a fatbin entry")
