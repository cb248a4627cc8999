"""Where a file's fatbins lie."""

from typing import IO, NamedTuple

from elftools.elf.elffile import ELFFile

from wheelmill._wheel.facts import Library, LooseCode
from wheelmill._wheel.readers.bounded import size_of
from wheelmill._wheel.readers.fatbin import FATBIN_MAGIC, FatbinPlace, locate_fatbins


class UnsliceableError(Exception):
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
