"""What a Windows wheel's DLLs import. The test writes them, as we have no linker for them."""

import struct

from helpers.verdicts import assert_sound, only

TAG = "py3-none-win_amd64"
SECTION_ADDRESS, SECTION_OFFSET, SECTION_SIZE = 0x1000, 0x200, 0x600


def dll(*imported):
    """One section: a directory of imports, then for each DLL its thunks and names."""
    section = bytearray(SECTION_SIZE)
    for number, name in enumerate(imported):
        start = 0x100 + number * 0x80
        thunks, function, dll_name = (SECTION_ADDRESS + start + at for at in (0, 0x10, 0x20))
        struct.pack_into("<I8xII", section, number * 20, thunks, dll_name, thunks)
        struct.pack_into("<Q10x14s64s", section, start, function, b"start", name.encode())
    head = bytearray(SECTION_OFFSET)
    struct.pack_into("<2s58xI4sHH12xHH", head, 0, b"MZ", 64, b"PE", 0x8664, 1, 240, 0x2022)
    struct.pack_into("<H22xQII16xII", head, 88, 0x20B, 1 << 32, 0x1000, 0x200, 0x2000, 0x200)
    struct.pack_into("<I8xII", head, 196, 16, SECTION_ADDRESS, 20 * (len(imported) + 1))
    place = (SECTION_SIZE, SECTION_ADDRESS, SECTION_SIZE, SECTION_OFFSET)
    struct.pack_into("<8s4I", head, 328, b".idata", *place)
    return bytes(head + section)


def test_a_dll_that_is_missing(wheel):
    usual = ("KERNEL32.dll", "VCRUNTIME140.dll", "api-ms-win-crt-heap-l1-1-0.dll", "python3.dll")
    assert_sound(wheel({"demo/ops.dll": dll(*usual)}, tag=TAG))
    files = {"demo/ops.dll": dll(*usual, "Helper.dll")}
    assert "helper.dll" in only("warning", "loading/missing-dll", wheel(files, tag=TAG))
    assert_sound(wheel({**files, "demo.libs/HELPER.dll": dll()}, tag=TAG))


def test_a_common_dll_under_its_plain_name(wheel):
    assert_sound(wheel({"demo.libs/vcomp140-0123456789abcdef.dll": dll()}, tag=TAG))
    only("warning", "hygiene/plain-dll", wheel({"demo/vcomp140.dll": dll()}, tag=TAG))
