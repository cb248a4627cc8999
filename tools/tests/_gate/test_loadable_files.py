"""loading: faults that lie in one file."""

import struct

import pytest

from helpers.compiling import run
from helpers.importing import HERE, assert_fails, assert_imports, install, loading
from helpers.verdicts import assert_sound, findings, only

ARM = "py3-none-manylinux_2_28_aarch64"
NUMPY_1 = ("_ARRAY_API is not PyCapsule object", "numpy.core._multiarray_umath")


def test_a_segment_off_its_page(wheel, compiler):
    data = bytearray(compiler.library().read_bytes())
    assert_imports(wheel(loading(bytes(data))))
    table, count = struct.unpack_from("<Q16xH", data, 32)
    last = max(
        at for at in range(table, table + 56 * count, 56) if data[at : at + 4] == b"\1\0\0\0"
    )
    struct.pack_into("<Q", data, last + 8, struct.unpack_from("<Q", data, last + 8)[0] + 8)
    assert_fails(wheel(loading(bytes(data))), "ELF load command address/offset not")


def test_small_pages_on_arm(wheel, compiler):
    def package(page):
        flags = ("-nostdlib", f"-Wl,-z,max-page-size={page}")
        data = compiler.library(code="int unused = 1;", flags=flags).read_bytes()
        return wheel(loading(data[:18] + struct.pack("<H", 183) + data[20:]), tag=ARM)

    assert_sound(package(65536))
    assert "pages of 4 KiB" in only("error", "loading/small-pages", package(4096))


def test_a_note_that_demands_a_newer_cpu(wheel, compiler):
    def package(level):
        return wheel(loading(compiler.library(flags=(f"-Wl,-z,x86-64-{level}",))))

    assert_sound(package("v2"))
    assert "AVX2" in only("warning", "loading/cpu-level", package("v3"))
    assert "AVX-512" in only("error", "loading/cpu-level", package("v4"))
    assert_sound(package("v4"), cpu_baseline="x86-64-v4")
    assert_sound(package("v3"), cpu_baseline="x86-64-v3 armv8.2-a")
    only("error", "loading/cpu-level", package("v3"), cpu_baseline="x86-64-v2")


@pytest.mark.parametrize(
    ("text", "symptom"),
    [
        (
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\n",
            "invalid ELF header",
        ),
        ("libops.so.1", "file too short"),
    ],
)
def test_text_in_a_librarys_place(wheel, compiler, text, symptom):
    assert_fails(wheel(loading(text)), symptom)
    only(
        "warning",
        "loading/placeholder",
        wheel(loading(compiler.library(), {"demo/libspare.so": text})),
    )
    needy = compiler.library(needs=["libspare.so"], rpath="$ORIGIN")
    assert_fails(wheel(loading(needy, {"demo/libspare.so": text})), symptom)


def test_a_linker_script_is_no_fault(wheel, compiler):
    assert_imports(wheel(loading(compiler.library(), {"demo/libtbb.so": "INPUT (libtbb.so.12)"})))


def test_a_program_without_its_exec_bit(wheel, compiler, tmp_path):
    (tmp_path / "tool.c").write_text("int main() { return 0; }")
    run(compiler.toolchain.cxx, tmp_path / "tool.c", "-o", tmp_path / "tool")
    run(compiler.patchelf, "--remove-rpath", tmp_path / "tool")
    runs = "import subprocess\nsubprocess.run([os.path.join(HERE, 'bin', 'tool'), '-v'])\n"
    files = {"demo/__init__.py": HERE + runs, "demo/bin/tool": tmp_path / "tool"}
    assert_imports(wheel(files, executable=["demo/bin/tool"]))
    assert_fails(wheel(files), "Permission denied")
    mends = {"demo/__init__.py": f"{HERE}os.chmod(HERE + '/bin/tool', 0o755)\n{runs}"}
    only("warning", "loading/exec-bit", wheel(files | mends))


def test_built_for_numpy_1(wheel, compiler, tmp_path):
    def package(strings, requirement):
        calls = "".join(f'PyImport_ImportModule("{text}");' for text in strings)
        code = f'extern "C" void PyImport_ImportModule(const char*); void start() {{ {calls} }}'
        files = loading(compiler.library(code=code))
        return wheel(files, requires=[requirement], tag="cp310-abi3-manylinux_2_28_x86_64")

    assert "NumPy 1" in only("error", "loading/numpy", package(NUMPY_1, "numpy>=1.21"))
    assert_sound(package(NUMPY_1, "numpy>=1.21,<2"))
    assert_sound(package((*NUMPY_1, "numpy._core._multiarray_umath"), "numpy>=1.21"))
    installed = install(package(NUMPY_1, "numpy"), tmp_path / "site")
    for version, stops in (("1.26.4", False), ("2.1.0", True)):
        (numpy := tmp_path / f"site/numpy-{version}.dist-info").mkdir()
        assert [finding.stops_import for finding in findings(installed)] == [stops]
        numpy.rmdir()


@pytest.mark.posix("it runs a shell script")
def test_a_script_without_its_exec_bit(wheel):
    runs = "import subprocess\nsubprocess.check_call([HERE + '/setup.sh'])"
    files = {"demo/__init__.py": HERE + runs, "demo/setup.sh": "#!/bin/sh\n"}
    assert_imports(wheel(files, executable=["demo/setup.sh"]))
    assert_fails(wheel(files), "Permission denied")


def test_a_segment_off_its_own_alignment(wheel, compiler):
    data = bytearray(compiler.library().read_bytes())
    table, count = struct.unpack_from("<Q16xH", data, 32)
    rows = [at for at in range(table, table + 56 * count, 56) if data[at : at + 4] == b"\1\0\0\0"]
    offset, address = struct.unpack_from("<QQ", data, rows[-1] + 8)
    assert 0 < address - offset < 1 << 21
    struct.pack_into("<Q", data, rows[-1] + 48, 1 << 21)
    files = loading(bytes(data))
    assert "Before glibc 2.35" in only("error", "loading/misaligned", wheel(files))
    assert_sound(wheel(files, tag="py3-none-manylinux_2_35_x86_64"))
