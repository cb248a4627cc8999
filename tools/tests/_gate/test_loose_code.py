"""Cubins, PTX and fatbins in files of their own."""

import io
import struct
import tomllib

import pytest
from elftools.elf.elffile import ELFFile

from helpers.verdicts import assert_sound, only
from helpers.wheelcraft import LIBRARY
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import GpuException


def ptx(target="sm_80", version="8.0"):
    return f"// .target sm_52\n.version {version}\n.target {target}\n.visible .entry scale() {{}}\n"


@pytest.fixture
def fatbin(compiler):
    def cut(gpus):
        elf = ELFFile(io.BytesIO(compiler.cuda("scale", gpus).read_bytes()))
        return elf.get_section_by_name(".nv_fatbin").data()

    return cut


@pytest.fixture
def cubin(fatbin):
    def cut(gpu):
        data = fatbin(gpu)
        header_size, size = struct.unpack_from("<4xIQ", data, 16)
        return data[16 + header_size :][:size]

    return cut


@pytest.fixture
def shipping(wheel):
    def make(files, **options):
        members = {f"demo/{name}": content for name, content in files.items()}
        return wheel(members, tag="py3-none-any", **options)

    return make


def test_each_kind_is_read_whatever_its_name(cli, shipping, cubin, fatbin):
    files = {"a": cubin("8.0"), "b.cubin": cubin("10.0a"), "c.bin": fatbin("8.0;9.0")}
    path = shipping({**files, "d.ptx": ptx("sm_90a, debug")})
    listed = cli("inspect", path, "--json")[1]["loose_code"]
    assert [[f"{i['kind']} {i['arch']}" for i in file["images"]] for file in listed] == [
        ["cubin sm_80"],
        ["cubin sm_100a"],
        ["cubin sm_80", "cubin sm_90"],
        ["ptx sm_90a"],
    ]
    assert "demo/* (4 loose files" in cli("inspect", path)[1]


def test_damaged_and_templated_files_are_listed_as_unread(cli, shipping, cubin, fatbin):
    files = {"a.cubin": cubin("8.0")[:200], "b.fatbin": fatbin("8.0")[:200], "c.cubin": "a pointer"}
    path = shipping({**files, "d.ptx": ptx("sm_${ARCH}"), "e.ptx": ptx("sm_90{suffix}")})
    facts = read_facts(path)
    assert (facts.loose_code, len(facts.unread)) == ((), 5)
    assert cli("verify", path)[0] == 0


def test_files_for_each_gpu_stand_side_by_side(cli, shipping, cubin):
    both = shipping({"k/80.cubin": cubin("8.0"), "k/90.cubin": cubin("9.0")})
    assert_sound(both)
    assert_sound(both, "8.0;9.0", is_build=True)
    assert "demo/k/*.cubin has no code for 7.5" in only(
        "error", "gpu-coverage/gap", both, "7.5;9.0"
    )
    assert [cli("doctor", both, "--gpus", gpu)[0] for gpu in ("H100", "T4")] == [0, 1]


def test_the_printed_exception_selects_the_loose_files(wheel, compiler, cubin):
    loose = {f"demo/k[1]/{name}.cubin": cubin("8.0") for name in "ab"}
    path = wheel({LIBRARY: compiler.library(compiler.cuda("scale", "8.0;9.0")), **loose})
    assert "no code for 9.0" in only("warning", "gpu-coverage/gap", path)
    snippet = only("error", "gpu-coverage/gap", path, "8.0;9.0").partition("\n")[2]
    tables = tomllib.loads(snippet)["tool"]["wheelmill"]["gpu-exceptions"]
    assert_sound(path, "8.0;9.0", gpu_exceptions=tuple(map(GpuException.from_table, tables)))


def test_test_data_and_a_compiler_s_spares_do_not_stop_a_package(cli, shipping, cubin):
    jit = {"k.cu": "", "jit.py": "RawModule(source)"}
    for files in ({"tests/k.cubin": cubin("8.0")}, {"k.cubin": cubin("8.0"), **jit}):
        assert cli("doctor", shipping(files), "--gpus", "H100")[0] == 0


@pytest.mark.parametrize(("version", "driver"), [("9.2", 595), ("9.3", 610), ("9.4", 615)])
def test_ptx_needs_the_driver_of_its_toolkit(shipping, version, driver):
    path = shipping({"k.ptx": ptx(version=version)})
    assert_sound(path, driver=driver)
    assert f"needs driver {driver}" in only("error", "driver-floor/raised", path, driver=driver - 1)
