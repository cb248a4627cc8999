"""The fatbin reader, against cuobjdump and against damage."""

import io
import struct
from collections import Counter

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.readers.fatbin import read_fatbins
from wheelmill._wheel.readers.members import CorruptError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
LZ4 = ("-Xfatbin=-compress-all",)
ZSTD = ("-Xfatbin=-compress-all", "--compress-mode=size")
slow = pytest.mark.integration


def images(path):
    (library,) = read_facts(path).libraries
    return library.images


def counts(path):
    return Counter(f"{image.target.kind} {image.arch_name}" for image in images(path))


def parse(data):
    return list(read_fatbins(io.BytesIO(data), 0, len(data)))


@pytest.fixture(scope="module")
def sections(compiler):
    objects = [compiler.cuda("scale", "8.0+PTX;9.0a", *flags) for flags in ((), LZ4, ZSTD)]
    elves = (ELFFile(io.BytesIO(path.read_bytes())) for path in objects)
    return [elf.get_section_by_name(".nv_fatbin").data() for elf in elves]


@pytest.mark.parametrize(
    ("cuda", "gpus", "flags", "compression"),
    [
        ("12.8", "8.0+PTX;9.0a", (), None),
        ("12.8", "8.0+PTX;9.0a", LZ4, "lz4"),
        ("12.8", "8.0+PTX;9.0a", ZSTD, "zstd"),
        ("12.8", "10.0a", (), None),
        pytest.param("12.6", "5.2;8.0+PTX;9.0a+PTX", (), None, marks=slow),
        pytest.param("12.6", "5.2;8.0+PTX;9.0a+PTX", LZ4, "lz4", marks=slow),
        pytest.param("13.0", "7.5;9.0a;10.3a;11.0;12.1+PTX", (), None, marks=slow),
        pytest.param("13.0", "7.5;9.0a;10.3a;11.0;12.1+PTX", LZ4, "zstd", marks=slow),
    ],
)
def test_agrees_with_cuobjdump(compiler_for, cuda, gpus, flags, compression):
    compiler = compiler_for(cuda)
    library = compiler.library(compiler.cuda("scale", gpus, *flags), compiler.cuda("shift", "8.0"))
    assert counts(library) == compiler.cuobjdump(library) != Counter()
    assert {image.toolkit for image in images(library)} == {Cuda.parse(cuda)}
    cubins = [image for image in images(library) if image.target.kind == "cubin"]
    assert cubins[0].compression == compression
    assert not any(image.stated_target or image.is_debug for image in images(library))
    assert [cubins[0].kernels, cubins[-1].kernels] == [{"_Z10scale_rowsPf"}, {"_Z10shift_rowsPf"}]


@slow
def test_keeps_the_family_suffix_that_cuobjdump_drops(compiler_for):
    compiler = compiler_for("13.0")
    library = compiler.library(compiler.cuda("scale", "10.0f+PTX"))
    assert counts(library) == {"cubin sm_100f": 1, "ptx sm_100f": 1}


@pytest.mark.parametrize(
    "cuda", ["12.8", pytest.param("12.6", marks=slow), pytest.param("13.0", marks=slow)]
)
def test_source_names_and_empty_kernels_survive_stripping(compiler_for, cuda):
    compiler = compiler_for(cuda)
    library = compiler.library(compiler.cuda("guarded", "8.0;9.0", named=True))
    (fatbin,) = read_facts(library).libraries[0].fatbins
    assert fatbin.source == "csrc/guarded v1.cu"
    assert [len(image.empty_kernels) for image in fatbin.images] == [2, 1]


def test_reads_a_windows_library(compiler):
    library = compiler.library(compiler.cuda("scale", "8.0+PTX;9.0a"))
    (dll,) = read_facts(compiler.dll(library)).libraries
    assert (dll.format, dll.machine, dll.role) == ("pe", "x86_64", "shared")
    assert dll.images == images(library)


@slow
def test_reads_an_aarch64_library(compiler_for):
    compiler = compiler_for("13.0", "aarch64")
    host_headers = ("-target-dir", compiler.toolchain.cuda_target_dir.name)
    library = compiler.library(compiler.cuda("scale", "9.0a;12.1+PTX", *host_headers))
    assert read_facts(library).libraries[0].machine == "aarch64"
    assert counts(library) == {"cubin sm_90a": 1, "cubin sm_121": 1, "ptx sm_121": 1}


@pytest.mark.parametrize(("flag", "is_debug"), [("-G", True), ("-lineinfo", False)])
def test_debug_code_is_told_from_line_tables(compiler, flag, is_debug):
    found = images(compiler.library(compiler.cuda("scale", "8.0+PTX", flag)))
    assert [image.is_debug for image in found] == [is_debug] * 2


def test_code_that_belies_its_header_is_noted(sections):
    assert [image.stated_target for image in parse(sections[0])[0].images] == [None] * 3
    data = bytearray(sections[0])
    for start, _, _ in entry_spans(data):
        struct.pack_into("<I", data, start + 28, 90)
        data[start + 42] = 0  # the flag for the suffix
    stated = {image.stated_target for image in parse(data)[0].images}
    assert stated == set(parse_targets("8.0+PTX;9.0a"))


def test_ptx_alone_names_its_kernels(compiler):
    (image,) = images(compiler.library(compiler.cuda("scale", "80-virtual")))
    assert image.kernels == {"_Z10scale_rowsPf"}


@pytest.mark.parametrize(
    ("offset", "layout", "value", "words"),
    [
        (4, "<H", 7, "format version 7"),
        (16, "<H", 0x100, "concatenated cubins"),
        (16, "<H", 0x40, "kind 0x40"),
        (16 + 28, "<I", 0, "architecture 0"),
        (16 + 40, "<Q", 0x1011, "flags 0x1011"),
    ],
)
def test_an_entry_that_is_not_understood_is_reported(sections, offset, layout, value, words):
    data = bytearray(sections[0])
    struct.pack_into(layout, data, offset, value)
    (fatbin,) = parse(data)
    assert len(fatbin.unknown_entries) == 1
    assert words in fatbin.unknown_entries[0]
    assert len(fatbin.images) < 3


@seeded
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5000)), max_size=4))
def test_fatbins_read_the_same_in_any_order_and_padding(sections, layout):
    data = b"".join(sections[index] + bytes(padding) for index, padding in layout)
    assert parse(data) == [parse(sections[index])[0] for index, _ in layout]


@seeded
@given(st.data())
def test_a_fatbin_that_is_cut_short_is_corrupt(sections, data):
    section = data.draw(st.sampled_from(sections))
    size = data.draw(st.integers(1, len(section) - 1))
    with pytest.raises(CorruptError):
        parse(section[:size])
    # The file may go on, with bytes that are not the section's.
    with pytest.raises(CorruptError):
        list(read_fatbins(io.BytesIO(section), 0, size))


def entry_spans(section):
    """Where each entry's header and payload lie, worked out apart from the reader."""
    offset = 16
    while offset < len(section):
        header_size, payload_size = struct.unpack_from("<4xIQ", section, offset)
        yield offset, offset + header_size, offset + header_size + payload_size
        offset += header_size + payload_size


@seeded
@given(st.data())
def test_damage_to_one_entry_is_refused_or_leaves_the_others_as_they_were(sections, data):
    section = data.draw(st.sampled_from(sections))
    (sound,), spans = parse(section), list(entry_spans(section))
    number = data.draw(st.integers(0, len(spans) - 1))
    start, payload, end = spans[number]
    # The header's first 16 bytes say where the next entry is, and have a test of their own.
    index = data.draw(st.integers(start + 16, payload - 1) | st.integers(payload, end - 1))
    damaged = bytearray(section)
    damaged[index] ^= data.draw(st.integers(1, 255))
    try:
        (fatbin,) = parse(damaged)
    except CorruptError:
        return
    assert fatbin.checksum != sound.checksum
    others = list(fatbin.images)
    if not fatbin.unknown_entries:
        hit = others.pop(number)
        assert (hit.size, hit.target.kind) == (end - start, sound.images[number].target.kind)
        assert index < payload or hit.target == sound.images[number].target
    assert others == [image for n, image in enumerate(sound.images) if n != number]


@pytest.mark.parametrize("compression", range(3), ids=["plain", "lz4", "zstd"])
@pytest.mark.parametrize("change", [-8, 8, 2**20])
@pytest.mark.parametrize("field", [4, 8], ids=["header", "payload"])
def test_a_wrong_size_of_an_entry_is_refused(sections, compression, field, change):
    for start, _, _ in entry_spans(sections[compression]):
        damaged = bytearray(sections[compression])
        (size,) = struct.unpack_from("<I", damaged, start + field)
        struct.pack_into("<I", damaged, start + field, size + change)
        with pytest.raises(CorruptError):
            parse(damaged)


@pytest.mark.parametrize("compression", range(3), ids=["plain", "lz4", "zstd"])
def test_a_payload_that_is_not_what_its_header_says_is_refused(sections, compression):
    for _, payload, end in entry_spans(sections[compression]):
        damaged = bytearray(sections[compression])
        damaged[payload:end] = b"?" * (end - payload)
        with pytest.raises(CorruptError):
            parse(damaged)


@pytest.mark.parametrize("compression", [1, 2], ids=["lz4", "zstd"])
@pytest.mark.parametrize("change", [-1, 1])
def test_a_wrong_unpacked_size_is_refused(sections, compression, change):
    damaged, field = bytearray(sections[compression]), 16 + 56
    struct.pack_into("<Q", damaged, field, struct.unpack_from("<Q", damaged, field)[0] + change)
    with pytest.raises(CorruptError):
        parse(damaged)
