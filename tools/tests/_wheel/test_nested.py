"""The limit on a wheel's unpacked size counts the device code that is compressed inside it."""

import struct

import pytest
import zstandard

from helpers.verdicts import refused
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.readers import fatbin, members

PTX = b".version 8.0\n.target sm_90\n.entry kernel(){}\n"
LARGE = 300 << 20


def packed_fatbin(size, entries=1):
    packed = zstandard.compress(PTX.ljust(size), 1)
    fields = (1, 64, len(packed), len(packed), 0, 8, 90, 0, 0, 0x8011, size)
    body = (struct.pack("<H2xIQI4xHHIIIQ8xQ", *fields) + packed) * entries
    return struct.pack("<4sHHQ", fatbin.FATBIN_MAGIC, 1, 16, len(body)) + body


@pytest.mark.parametrize(("files", "entries"), [(1, 120), (120, 1)])
def test_a_wheel_past_the_limit_is_refused_before_any_is_unpacked(
    wheel, monkeypatch, files, entries
):
    content = packed_fatbin(LARGE, entries)
    path = wheel({f"demo/{number}.fatbin": content for number in range(files)})
    monkeypatch.setattr(fatbin, "_unpack", lambda *_: pytest.fail("an entry was unpacked"))
    with refused("too-large", "past the limit of 32 GiB"):
        read_facts(path)


def test_a_wheel_that_only_packs_well_is_read_whole(wheel):
    files = {"demo/a.fatbin": packed_fatbin(LARGE), "demo/b.fatbin": packed_fatbin(100, 2)}
    code = read_facts(wheel(files)).loose_code
    assert [len(file.fatbins[0].images) for file in code] == [1, 2]


def test_the_code_in_a_library_counts(compiler, monkeypatch):
    library = compiler.library(compiler.cuda("scale", "9.0", "-Xfatbin=-compress-all"))
    assert read_facts(library).libraries[0].images
    monkeypatch.setattr(members, "MAX_UNPACKED_SIZE", library.stat().st_size)
    with refused("too-large"):
        read_facts(library)
