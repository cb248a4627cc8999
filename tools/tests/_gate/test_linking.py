"""driver-link, vendored-library, rpath, exec-stack and platform-tag."""

import struct

import pytest

from helpers.verdicts import assert_sound, findings, only
from helpers.wheelcraft import LIBRARY


def test_import_needs_the_driver(wheel, compiler):
    assert_sound(wheel(compiler.calling("cudaGetDriverEntryPoint")))
    linked = wheel(compiler.library(needs=["libcuda.so.1"]))
    assert "libcuda.so.1 is not found" in only("error", "driver-link/needed", linked)
    unresolved = wheel(compiler.calling("cuTensorMapEncodeTiled"))
    assert "cuTensorMapEncodeTiled" in only("error", "driver-link/needed", unresolved)


@pytest.mark.parametrize(
    "name",
    [
        "libcuda.so.1",
        "libcuda-1a2b3c4d.so.570.86.10",
        "libnvidia-ml.so.1",
        "libtorch_cpu.so",
        "libc10-1a2b3c4d.so",
        "libc10_cuda.1a2b3c4d.so",
    ],
)
def test_the_driver_or_torch_was_copied_in(wheel, compiler, name):
    assert name in only(
        "error", "vendored-library/copy", wheel({f"demo.libs/{name}": compiler.library()})
    )


def test_a_renamed_copy_is_known_by_its_soname(wheel, compiler):
    renamed = compiler.library(flags=("-Wl,-soname,libcuda.so.1",))
    only("error", "vendored-library/copy", wheel(renamed))


@pytest.mark.parametrize("name", ["libcudart-1a2b3c4d.so.12", "libtorchaudio.so", "libcuda_ops.so"])
def test_other_bundled_libraries_are_fine(wheel, compiler, name):
    assert_sound(wheel({f"demo.libs/{name}": compiler.library()}))


@pytest.mark.parametrize(
    ("rpath", "shown"),
    [("/home/ci/build", "/home/ci/build"), ("$ORIGIN:lib", "lib"), ("$ORIGIN:", "working folder")],
)
@pytest.mark.parametrize("kind", ["--enable-new-dtags", "--disable-new-dtags"])
def test_a_build_path_stayed_in_rpath(wheel, compiler, rpath, shown, kind):
    flags = (f"-Wl,{kind}",)
    assert_sound(wheel(compiler.library(rpath="$ORIGIN/../torch/lib:${ORIGIN}", flags=flags)))
    path = wheel(compiler.library(rpath=rpath, flags=flags))
    assert shown in only("warning" if rpath.startswith("/") else "error", "rpath/outside", path)
    only("error", "rpath/outside", path, is_build=True)


def test_an_executable_stack(wheel, compiler):
    sound = compiler.library(flags=("-Wl,-z,noexecstack",))
    assert_sound(wheel(sound))
    path = wheel(compiler.library(flags=("-Wl,-z,execstack",)))
    assert "glibc 2.41" in only("error", "exec-stack/needed", path)
    unmarked = sound.read_bytes().replace(struct.pack("<II", 0x6474E551, 6), bytes(8), 1)
    assert "no GNU_STACK" in only("error", "exec-stack/needed", wheel(unmarked))


@pytest.mark.parametrize("platform", ["manylinux2014_x86_64", "manylinux_2_25_x86_64"])
def test_glibc_is_newer_than_the_tag(wheel, compiler, platform):
    library = compiler.calling("statx")
    assert_sound(wheel(library))
    for tag in (platform, f"{platform}.manylinux_2_28_x86_64"):
        assert "GLIBC_2.28" in only(
            "error", "platform-tag/symbols", wheel(library, tag=f"py3-none-{tag}")
        )


def test_libstdcxx_is_newer_than_the_tag(wheel, compiler):
    code = '#include <iostream>\nvoid greet() { std::cout << "hi"; }'
    assert_sound(
        wheel(compiler.library(code=code, flags=("-static-libstdc++", "-Wl,--exclude-libs,ALL")))
    )
    assert "GLIBCXX_3.4.32" in only(
        "error", "platform-tag/symbols", wheel(compiler.library(code=code))
    )


@pytest.mark.parametrize("platform", ["manylinux_2_28_aarch64", "win_amd64", "any"])
def test_the_library_is_for_another_platform(wheel, compiler, platform):
    path = wheel(compiler.library(), tag=f"py3-none-{platform}")
    assert "is for Linux on x86_64" in only("error", "platform-tag/system", path)


def test_a_windows_wheel(wheel, compiler):
    files = {"demo/a.dll": compiler.dll(compiler.library(compiler.cuda("scale", "8.0")))}
    assert_sound(wheel(files, tag="py3-none-win_amd64"), "8.0")
    assert "is for Windows" in only("error", "platform-tag/system", wheel(files))


def test_glibc_code_under_a_musl_tag(wheel, compiler):
    path = wheel(
        compiler.calling("statx", flags=("-nostdlib", "-lc")), tag="py3-none-musllinux_1_2_x86_64"
    )
    assert "libc.so.6" in only("error", "platform-tag/library", path)


def test_a_bare_linux_tag_fails_only_a_build(wheel, compiler):
    path = wheel(compiler.library(), tag="py3-none-linux_x86_64")
    only("warning", "platform-tag/bare", path)
    only("error", "platform-tag/bare", path, is_build=True)


def test_needed_libraries_must_come_from_somewhere(wheel, compiler):
    from_torch = compiler.library(needs=["libcudart.so.12", "libc10_cuda.so", "libgomp.so.1"])
    assert_sound(wheel(from_torch, requires=["torch"]), is_build=True)
    rpath = "$ORIGIN/../nvidia/cuda_runtime/lib:$ORIGIN/../nvidia/cublas/lib"
    from_nvidia = compiler.library(needs=["libcudart.so.12", "libcublasLt.so.12"], rpath=rpath)
    assert_sound(wheel(from_nvidia, requires=["nvidia-cuda-runtime-cu12", "nvidia-cublas-cu12"]))
    assert {(f.severity, f.code) for f in findings(wheel(from_nvidia))} == {
        ("unknown", "platform-tag/library")
    }
    other = compiler.library(needs=["libfoo.so.1"], rpath="$ORIGIN")
    assert_sound(wheel({LIBRARY: other, "demo/libfoo.so.1": compiler.library()}))
    assert_sound(wheel(other, requires=["libfoo"]))
    only("unknown", "platform-tag/library", wheel(other, requires=["unfamiliar"]))
    assert "libfoo.so.1" in only("error", "platform-tag/library", wheel(other, requires=["torch"]))
