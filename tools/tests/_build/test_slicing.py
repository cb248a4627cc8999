"""`wheelmill slice`, on libraries that nvcc made."""

import io
import struct
import zipfile
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.verdicts import only
from helpers.wheelcraft import LIBRARY, LINUX
from wheelmill._base.errors import StepError
from wheelmill._build.slicing import rewrite
from wheelmill._build.slicing.rewrite import read_layout
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target, best_code, format_targets, parse_targets
from wheelmill._targets.label import Label
from wheelmill._targets.toolkits import KNOWN_GPUS
from wheelmill._wheel.pack import read_info_file
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import BuildRecord

MANY = "7.5;8.0;8.6;9.0+PTX"


@pytest.fixture(scope="module")
def library(compiler):
    compressed = compiler.cuda("shift", MANY, "-Xfatbin=-compress-all")
    return compiler.library(compiler.cuda("scale", MANY), compressed)


@pytest.fixture
def sliced(cli, tmp_path):
    def slice_wheel(wheel, gpus, *flags, expect=0):
        output = tmp_path / "out"
        code, said = cli("slice", wheel, "--gpus", gpus, "--output", output, *flags)
        assert code == expect, said
        made = list(output.glob("*.whl"))
        assert len(made) == (0 if expect else 1)
        return (made[0], said) if made else said

    return slice_wheel


def held(wheel, path=LIBRARY):
    facts = read_facts(wheel)
    (file,) = (file for file in (*facts.libraries, *facts.loose_code) if file.path == path)
    return [format_targets(fatbin.targets) for fatbin in file.fatbins]


def content(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(name)


def entries(data, facts):
    places = read_layout(io.BytesIO(data), facts).loaded
    return [{e.target: data[e.offset : e.offset + e.size] for e in p.entries} for p in places]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(gpus=st.sets(st.sampled_from(sorted(KNOWN_GPUS)), min_size=1, max_size=4))
def test_a_sliced_file_holds_just_the_bytes_that_the_driver_would_load(library, gpus):
    original, (facts,) = library.read_bytes(), read_facts(library).libraries
    file = io.BytesIO(original)
    rewrite.slice_file(file, facts, list(map(Target, gpus)), needed=())
    assert len(file.getvalue()) == len(original)
    for old, new in zip(entries(original, facts), entries(file.getvalue(), facts), strict=True):
        loaded = {best_code(old, gpu) for gpu in gpus} - {None}
        assert new == {code: old[code] for code in loaded}


@pytest.mark.parametrize("place", ["entry", "elsewhere"])
def test_the_proof_catches_a_faulty_cut(library, monkeypatch, place):
    cut = rewrite._keep_only

    def faulty(file, fatbin, kept):
        cut(file, fatbin, kept)
        file.seek(fatbin.entries_start + 300 if place == "entry" else 700)
        file.write(b"fault")

    monkeypatch.setattr(rewrite, "_keep_only", faulty)
    (facts,) = read_facts(library).libraries
    with pytest.raises(StepError, match="changed what a promised GPU loads"):
        rewrite.slice_file(io.BytesIO(library.read_bytes()), facts, parse_targets("8.0"), ())


def test_a_slice_has_a_new_label_and_passes_the_gate_and_cuobjdump(
    library, wheel, sliced, cli, compiler, tmp_path
):
    made, _ = sliced(wheel({LIBRARY: library, "demo-1.0.data/data/a.txt": "a"}), "A100, 8.9")
    assert made.name.startswith("demo-1.0+cu128.sm80.sm89-py3-none-")
    assert held(made) == ["8.0;8.6"] * 2
    assert b"Version: 1.0+cu128.sm80.sm89\n" in read_info_file(made, "METADATA")
    assert content(made, "demo-1.0+cu128.sm80.sm89.data/data/a.txt") == b"a"
    assert cli("verify", made)[0] == 0
    assert cli("verify", made, "--gpus", "9.0")[0] == 1
    (tmp_path / "lib.so").write_bytes(content(made, LIBRARY))
    assert compiler.cuobjdump(tmp_path / "lib.so") == Counter({"cubin sm_80": 2, "cubin sm_86": 2})


@pytest.mark.parametrize(
    ("version", "gpus", "new"),
    [
        ("1.0+cu128", "9.0+PTX", "1.0+cu128.sm90.ptx90"),
        ("1.0+cu128.sm80.torch2.9", "8.6", "1.0+cu128.sm86.torch2.9"),
        ("1.0+cu12torch2.9cxx11abitrue", "9.0", "1.0+cu12torch2.9cxx11abitrue.sm90"),
        ("1.0.dev1+cu128.gabcdef0", "9.0", "1.0.dev1+cu128.sm90.gabcdef0"),
    ],
)
def test_the_label_keeps_all_else_that_it_said(library, wheel, sliced, version, gpus, new):
    made, _ = sliced(wheel(library, version=version, requires=["torch==2.9.0"]), gpus)
    assert made.name.split("-")[1] == new


def test_a_matrixs_own_label_is_read_through_the_record(library, wheel, sliced):
    spelled, gpus = Label("gpu.ampere"), parse_targets(MANY)
    record = BuildRecord(Label("cu128.ampere"), Cuda(12, 8), gpus, spelled_label=spelled)
    record = replace(record, toolchain={"cuda-nvcc": "12.8"})
    made, _ = sliced(wheel(library, version=f"1.0+{spelled}", record=record), "8.6")
    assert made.name.split("-")[1] == "1.0+gpu.sm86"
    assert read_facts(made).label == Label("cu128.sm86")
    # Once the name says something else, it is held to that.
    only("error", "cuda-label/name", wheel(library, version="1.0+cu130", record=record))


def test_a_library_of_nvidias_is_never_altered(library, wheel, sliced):
    bundled = "demo.libs/libcublas-1a2b3c4d.so.12"
    made, said = sliced(wheel({LIBRARY: library, bundled: library}), "9.0")
    assert content(made, bundled) == library.read_bytes()
    assert "Left NVIDIA's own libraries as they are" in said


@pytest.mark.parametrize(("gpus", "left"), [("8.0", ["8.0", ""]), ("8.0;9.0", ["8.0;9.0", "9.0a"])])
def test_a_file_for_other_gpus_alone_is_no_gap(compiler, wheel, sliced, cli, gpus, left):
    library = compiler.library(compiler.cuda("scale", MANY), compiler.cuda("shift", "9.0a"))
    made, said = sliced(wheel(library), gpus)
    assert held(made) == left
    assert "1 of 2 source files had no code" in said
    assert cli("verify", made)[0] == 0


def test_slicing_hides_no_gap_from_the_gate(compiler, wheel, sliced, tmp_path):
    original = wheel(compiler.library(compiler.cuda("scale", MANY), compiler.cuda("shift", "8.0")))
    assert "has no code for 9.0" in sliced(original, "9.0", expect=1)
    config = tmp_path / "accepted.toml"
    config.write_text('[[tool.wheelmill.gpu-exceptions]]\nkernel="*shift*"\ngpus="8.0"\nreason="a"')
    assert held(sliced(original, "9.0", "--config", config)[0]) == ["9.0", ""]


@pytest.mark.parametrize("tag", [LINUX, "py3-none-win_amd64"])
def test_relocatable_code_is_sliced_too(compiler, wheel, sliced, tag):
    library, path = compiler.relocatable("scale", "8.0;9.0"), LIBRARY
    if tag != LINUX:
        library, path = compiler.dll(library), "demo/a.dll"
    made, _ = sliced(wheel({path: library}, tag=tag), "9.0")
    (facts,) = read_facts(library).libraries
    library.with_name("sliced").write_bytes(content(made, path))
    with library.with_name("sliced").open("rb") as file:
        (place,) = read_layout(file, facts).relocatable
    assert [entry.target for entry in place.entries] == list(parse_targets("9.0"))


def test_a_windows_library_and_a_loose_fatbin(compiler, library, wheel, sliced, tmp_path):
    (facts,), data = read_facts(library).libraries, library.read_bytes()
    first = read_layout(io.BytesIO(data), facts).loaded[0]
    files = {"demo/a.dll": compiler.dll(library), "demo/a.fatbin": data[first.offset : first.end]}
    made, _ = sliced(wheel(files, tag="py3-none-win_amd64"), "8.0")
    assert (held(made, "demo/a.dll"), held(made, "demo/a.fatbin")) == (["8.0"] * 2, ["8.0"])
    (tmp_path / "a.fatbin").write_bytes(content(made, "demo/a.fatbin"))
    assert compiler.cuobjdump(tmp_path / "a.fatbin") == Counter({"cubin sm_80": 1})


def test_what_the_reader_does_not_understand_is_refused(library, wheel, sliced):
    (facts,), data = read_facts(library).libraries, bytearray(library.read_bytes())
    struct.pack_into(
        "<H", data, read_layout(io.BytesIO(data), facts).loaded[0].entries_start, 0x100
    )
    assert "cannot read (concatenated cubins" in sliced(wheel(bytes(data)), "9.0", expect=1)


def test_a_new_record_does_not_vouch_for_a_changed_member(library, wheel, sliced):
    changed = wheel(library, edit=lambda members: members.update({"demo/__init__.py": b"x = 1"}))
    assert "wrong hash" in sliced(changed, "9.0", expect=1)


def test_a_fault_of_the_originals_is_a_warning_unless_it_stops_the_import(compiler, wheel, sliced):
    kernels, package = compiler.cuda("scale", MANY), {"demo/__init__.py": "from . import _C"}
    module = 'extern "C" void PyInit__C() {}'
    broken = compiler.library(kernels, code=f"{module}\nextern int gone; int *used = &gone;")
    tag = "cp310-abi3-manylinux_2_28_x86_64"
    assert "FAILED" in sliced(
        wheel(package | {"demo/_C.abi3.so": broken}, tag=tag), "9.0", expect=1
    )
    untidy = compiler.library(
        kernels,
        code=module,
        rpath="build/lib",
        flags=("-lcudart_static", "-ldl", "-lrt", "-lpthread"),
    )
    _, said = sliced(wheel(package | {"demo/_C.abi3.so": untidy}, tag=tag), "9.0")
    assert "An error that the original has too" in said


def test_bad_usage(library, wheel, sliced, cli):
    assert "no code that runs on 7.0 (V100)" in sliced(wheel(library), "7.0", expect=2)
    assert "nothing to slice" in sliced(wheel(), "9.0", expect=2)
    assert "is not a wheel" in sliced(library, "9.0", expect=2)
    made, _ = sliced(wheel(library), "9.0")
    code, said = cli("slice", made, "--gpus", "9.0", "--output", made.parent)
    assert (code, "would replace" in said) == (2, True)
