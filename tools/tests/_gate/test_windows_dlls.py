"""What a Windows wheel's DLLs import. The test writes them, as we have no linker for them."""

import struct

import pytest

from helpers.compiling import run
from helpers.importing import HERE
from helpers.verdicts import assert_sound, only, refused
from wheelmill._wheel.read import read_facts

TAG = "py3-none-win_amd64"
SECTION_ADDRESS, SECTION_OFFSET, SECTION_SIZE = 0x1000, 0x200, 0x600
EXPORTS = 0x500


def dll(*imported, export="start"):
    """One section: a directory of imports, for each DLL its thunks and names, and the export."""
    section = bytearray(SECTION_SIZE)
    for number, name in enumerate(imported):
        start = 0x100 + number * 0x80
        thunks, function, dll_name = (SECTION_ADDRESS + start + at for at in (0, 0x10, 0x20))
        struct.pack_into("<I8xII", section, number * 20, thunks, dll_name, thunks)
        struct.pack_into("<Q10x14s64s", section, start, function, b"start", name.encode())
    at = SECTION_ADDRESS + EXPORTS
    struct.pack_into("<12x7I", section, EXPORTS, at + 52, 1, 1, 1, at + 40, at + 44, at + 48)
    struct.pack_into("<2I4x32s", section, EXPORTS + 40, SECTION_ADDRESS, at + 52, export.encode())
    head = bytearray(SECTION_OFFSET)
    struct.pack_into("<2s58xI4sHH12xHH", head, 0, b"MZ", 64, b"PE", 0x8664, 1, 240, 0x2022)
    struct.pack_into("<H22xQII16xII", head, 88, 0x20B, 1 << 32, 0x1000, 0x200, 0x2000, 0x200)
    struct.pack_into("<5I", head, 196, 16, at, 84, SECTION_ADDRESS, 20 * (len(imported) + 1))
    place = (SECTION_SIZE, SECTION_ADDRESS, SECTION_SIZE, SECTION_OFFSET)
    struct.pack_into("<8s4I", head, 328, b".idata", *place)
    return bytes(head + section)


def package(*imported, before=""):
    return {
        "demo/__init__.py": f"{HERE}{before}from . import ops",
        "demo/ops.pyd": dll(*imported, export="PyInit_ops"),
    }


def test_a_dll_that_is_missing(wheel):
    usual = ("KERNEL32.dll", "VCRUNTIME140.dll", "api-ms-win-crt-heap-l1-1-0.dll", "python3.dll")
    assert_sound(wheel(package(*usual), tag=TAG))
    files = package(*usual, "Helper.dll")
    assert "helper.dll" in only("error", "loading/missing-dll", wheel(files, tag=TAG))
    assert_sound(wheel({**files, "demo/HELPER.dll": dll()}, tag=TAG))


def test_a_dll_in_a_folder_that_nothing_adds(wheel):
    def bundling(before):
        return wheel(
            {**package("helper.dll", before=before), "demo.libs/helper.dll": dll()}, tag=TAG
        )

    assert "os.add_dll_directory" in only("error", "loading/search-path", bundling(""))
    only("error", "loading/search-path", bundling("os.add_dll_directory(HERE)\n"))
    assert_sound(bundling("os.add_dll_directory(os.path.join(HERE, '..', 'demo.libs'))\n"))


@pytest.mark.parametrize(
    "load",
    ["ctypes.CDLL(path, winmode=0)", "how = {}\nhow['winmode'] = 0\nctypes.CDLL(path, **how)"],
)
def test_winmode_searches_path_and_not_the_added_folders(wheel, load):
    def bundling(before, load):
        start = f"{HERE}import ctypes\nlibs = os.path.join(HERE, '..', 'demo.libs')\n{before}\n"
        code = f"{start}path = os.path.join(HERE, 'core.dll')\n{load}\n"
        files = {"demo/core.dll": dll("helper.dll"), "demo.libs/helper.dll": dll()}
        return wheel({"demo/__init__.py": code, **files}, tag=TAG)

    added, on_path = "os.add_dll_directory(libs)", "os.environ['PATH'] += os.pathsep + libs"
    assert "PATH" in only("unknown", "loading/search-path", bundling(added, load))
    assert_sound(bundling(on_path, load))
    assert_sound(bundling(added, "ctypes.CDLL(path)"))
    only("error", "loading/search-path", bundling(on_path, "ctypes.CDLL(path)"))


def test_a_dll_that_lacks_a_function(wheel):
    def bundling(export):
        return wheel({**package("helper.dll"), "demo/helper.dll": dll(export=export)}, tag=TAG)

    assert "start" in only("error", "loading/undefined", bundling("stop"))
    assert_sound(bundling("start"))


def test_names_that_delvewheel_wrote_after_the_device_code(wheel, compiler, tmp_path):
    library, section = compiler.library(compiler.cuda("scale", "9.0")), tmp_path / "section"
    objcopy = compiler.toolchain.tool("objcopy")
    run(objcopy, "-O", "binary", "-j", ".nv_fatbin", library, section)
    code = section.read_bytes()

    def ending_in(padding):
        section.write_bytes(code + padding)
        output = tmp_path / f"{len(padding)}.so"
        run(
            objcopy,
            f"--add-section=.nv_fatbin={section}",
            "--set-section-flags=.nv_fatbin=alloc,load,data",
            compiler.library(),
            output,
        )
        return wheel({"demo/ops.dll": compiler.dll(output)}, tag=TAG)

    assert_sound(ending_in(b"\0\0msvcp140-0123456789abcdef.dll\0"), "9.0")
    with refused("damaged-file"):
        read_facts(ending_in(b"neither a fatbin nor the name of a library"))


def test_a_common_dll_under_its_plain_name(wheel):
    assert_sound(wheel({"demo.libs/vcomp140-0123456789abcdef.dll": dll()}, tag=TAG))
    only("warning", "hygiene/plain-dll", wheel({"demo/vcomp140.dll": dll()}, tag=TAG))
