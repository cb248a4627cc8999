"""Drop entries from a file's fatbins, in place, and prove that the right ones are left.

The kept entries close ranks, the fatbin's header gets their size, and the rest becomes zeros.
No fatbin moves, so whatever points at one stays true.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import IO, NamedTuple

from elftools.elf.elffile import ELFFile

from wheelmill._base.errors import StepError
from wheelmill._targets.gpus import Arch, Target, best_code
from wheelmill._targets.slices import kept_in_slice
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Library, LooseCode
from wheelmill._wheel.readers.bounded import read_exactly, size_of
from wheelmill._wheel.readers.fatbin import FATBIN_MAGIC, EntryPlace, FatbinPlace, locate_fatbins

_CHUNK = 2**20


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
    if facts.format == "pe":
        return Layout(_in_pe(file, facts.path), [])
    return Layout(_in_elf(file, ".nv_fatbin"), _in_elf(file, "__nv_relfatbin"))


def _in_elf(file: IO[bytes], name: str) -> list[FatbinPlace]:
    sections = [s for s in ELFFile(file).iter_sections("SHT_PROGBITS") if s.name == name]
    return [place for s in sections for place in locate_fatbins(file, s["sh_offset"], s["sh_size"])]


def _in_pe(file: IO[bytes], path: str) -> list[FatbinPlace]:
    from wheelmill._wheel.readers.pe import fatbin_spans, is_signed

    if is_signed(file):
        raise UnsliceableError(f"{path} is signed, and a change would break its signature")
    return [place for span in fatbin_spans(file) for place in locate_fatbins(file, *span)]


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
