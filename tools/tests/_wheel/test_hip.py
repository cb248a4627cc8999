"""HIP's bundles, packed here as clang's manual describes them."""

import struct
import zlib

import pytest
import zstandard

from helpers.compiling import run


def bundle(*gpus):
    names = [b"host-x86_64-unknown-linux--", *(b"hipv4-amdgcn-amd-amdhsa--" + g for g in gpus)]
    entries = b"".join(struct.pack("<3Q", 4096, 16, len(name)) + name for name in names)
    head = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names))
    return (head + entries).ljust(8192, b"\0")


def compressed(data, method):
    packed = (zlib.compress, zstandard.compress)[method](data)
    header = b"CCOB" + struct.pack("<HH3Q", 3, method, 32 + len(packed), len(data), 0)
    return (header + packed).ljust(4096, b"\0")


@pytest.fixture
def inspect(cli, wheel, compiler, tmp_path):
    def with_section(data):
        (section := tmp_path / "section").write_bytes(data)
        objcopy, library = compiler.toolchain.tool("objcopy"), tmp_path / "lib.so"
        run(objcopy, f"--add-section=.hip_fatbin={section}", compiler.library(), library)
        return cli("inspect", wheel(library))

    return with_section


@pytest.mark.parametrize("method", [None, 0, 1])
def test_the_gpus_of_every_bundle_are_listed(inspect, method):
    bundles = [bundle(b"gfx90a:xnack-", b"gfx942"), bundle(b"gfx1100")]
    _, text = inspect(b"".join(b if method is None else compressed(b, method) for b in bundles))
    assert "gfx1100, gfx90a, gfx942" in text
    assert "No library holds device code" not in text


def test_a_damaged_bundle_is_named(inspect):
    status, text = inspect(compressed(bundle(b"gfx942"), 0)[:32] + bytes(range(200)))
    assert (status, "HIP code" in text) == (2, True)
