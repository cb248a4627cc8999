"""hygiene: each warning beside its sound twin."""

from helpers.verdicts import assert_sound, only


def warning(kind, path):
    return only("warning", f"hygiene/{kind}", path)


def test_debug_device_code(wheel, compiler):
    assert_sound(wheel(compiler.library(compiler.cuda("scale", "8.0", "-lineinfo"))))
    assert "-G" in warning(
        "debug-code", wheel(compiler.library(compiler.cuda("scale", "8.0", "-G")))
    )


def test_avx512(wheel, compiler):
    def package(*flags):
        code = "void twice(float* x) { for (int i = 0; i < 4096; i++) x[i] *= 2; }"
        flags = ("-O3", "-Wa,-mx86-used-note=yes", "-nostdlib", *flags)
        return wheel(compiler.library(code=code, flags=flags))

    assert_sound(package("-mavx2"), cpu_baseline="x86-64-v3")
    warning("avx512", package("-mavx512f", "-mprefer-vector-width=512"))
    assert_sound(package("-mavx512f", "-mprefer-vector-width=512"), cpu_baseline="x86-64-v4")


def test_an_exported_libstdcxx(wheel, compiler):
    def package(*flags):
        code = '#include <stdexcept>\nvoid fail() { throw std::logic_error("no"); }'
        return wheel(compiler.library(code=code, flags=("-static-libstdc++", *flags)))

    assert_sound(package("-Wl,--exclude-libs,ALL"))
    warning("cxx-runtime", package())


def test_links_that_became_copies(wheel, compiler):
    names = [f"demo/{name}.so{end}" for name in ("liba", "libb") for end in ("", ".1")]
    assert_sound(wheel(dict.fromkeys(names[1::2], compiler.library())))
    message = warning("copies", wheel(dict.fromkeys(names, compiler.library())))
    assert "liba.so.1" in message
    assert "The same goes for demo/libb.so" in message


def test_a_top_level_tests_folder(wheel):
    assert_sound(wheel({"demo/tests/test_it.py": ""}))
    warning("common-folder", wheel({"tests/test_it.py": ""}))


def test_a_source_for_run_time_was_left_out(wheel):
    files = {"demo/jit.py": "import pathlib\nSOURCE = pathlib.Path(__file__).parent / 'csrc/k.cu'"}
    assert "names k.cu" in warning("missing-source", wheel(files))
    files["demo/csrc/k.cu"] = '#include "tile.cuh"\n#include "cub/cub.cuh"'
    assert "names tile.cuh" in warning("missing-source", wheel(files))
    assert_sound(wheel({**files, "demo/csrc/tile.cuh": ""}))
    assert_sound(wheel({"demo/jit.py": "open(__file__ + 'made.cu', 'w')"}))
