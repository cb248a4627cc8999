"""Drop entries from a file's fatbins, in place, and prove that the right ones are left.

The kept entries close ranks, the fatbin's header gets their size, and the rest becomes zeros.
No fatbin moves, so whatever points at one stays true.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import IO

from wheelmill._base.errors import StepError
from wheelmill._build.slicing.sections import read_layout
from wheelmill._targets.gpus import Arch, Target, best_code
from wheelmill._targets.slices import kept_in_slice
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Library, LooseCode
from wheelmill._wheel.readers.bounded import read_exactly, size_of
from wheelmill._wheel.readers.fatbin import EntryPlace, FatbinPlace

_CHUNK = 2**20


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
