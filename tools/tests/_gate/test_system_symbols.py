"""loading: what Python and the C library do not give, and what they keep little room for."""

import sysconfig

import pytest

from helpers.importing import assert_fails, assert_imports, defining, loading
from helpers.verdicts import assert_sound, only

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


@pytest.mark.parametrize(
    ("symbol", "lacking", "having"),
    [
        ("PyLong_FromInt64", "cp313-cp313-manylinux_2_28", "cp314-cp314-manylinux_2_28"),
        ("PyUnicode_AsUnicode", "cp312-cp312-manylinux_2_28", "cp311-cp311-manylinux_2_28"),
        ("_Py_MergeZeroLocalRefcount", "cp313-cp313-manylinux_2_28", "cp313-cp313t-manylinux_2_28"),
        ("shm_open", "py3-none-manylinux_2_28", "py3-none-manylinux_2_34"),
        ("__isoc23_strtol", "py3-none-manylinux_2_28", "py3-none-manylinux_2_39"),
    ],
)
def test_a_symbol_of_another_python_or_libc(wheel, compiler, symbol, lacking, having):
    files = loading(compiler.calling(symbol, flags=("-nostdlib",)))
    assert symbol in only("error", "loading/undefined", wheel(files, tag=f"{lacking}_x86_64"))
    assert_sound(wheel(files, tag=f"{having}_x86_64"))


def test_a_symbol_of_glibc_under_musl(wheel, compiler):
    def package(symbol):
        library = compiler.calling(symbol, flags=("-nostdlib", "-fno-builtin"))
        return wheel(loading(library), tag="py3-none-musllinux_1_2_x86_64")

    assert "musl" in only("error", "loading/undefined", package("__printf_chk"))
    assert_sound(package("getpid"))


@pytest.mark.parametrize("symbol", ["__my_helper", "PyDemo_Check", "shm_mine", "CPU_ZERO_S"])
def test_no_prefix_excuses_a_symbol(wheel, compiler, symbol):
    tag = "cp311-cp311-manylinux_2_28_x86_64"
    assert_fails(wheel(loading(compiler.calling(symbol)), tag=tag), "undefined symbol")


def test_a_dependency_that_lacks_a_symbol_itself(wheel, compiler):
    def package(*calls):
        helper = compiler.calling(*calls, flags=("-Wl,-soname,libhelp.so",))
        library = compiler.library(needs=["libhelp.so"], rpath="$ORIGIN")
        return wheel(loading(library, {"demo/libhelp.so": helper}))

    assert_fails(package("scale_rows"), "undefined symbol")
    assert_imports(package())


def test_a_loaded_library_is_not_known_by_its_file_name(wheel, compiler):
    def package(helper):
        before = "ctypes.CDLL(HERE + '/libhelp.so')\n"
        library = compiler.library(needs=["libhelp.so"])
        return wheel(loading(library, {"demo/libhelp.so": helper}, before=before))

    assert_fails(package(compiler.library()), "cannot open shared object file")
    assert_imports(package(defining(compiler, "libhelp.so")))


def test_a_module_without_its_init_function(wheel, compiler):
    def package(name):
        return wheel(
            {"demo/__init__.py": f"from . import {name}", f"demo/{name}.so": compiler.calling()}
        )

    assert_fails(package("_core"), "does not define module export function")
    assert_sound(package("_C"))


def test_static_thread_local_data(wheel, compiler):
    def package(size, model):
        code = f"static __thread char pool[{size}]; char* mine() {{ return pool; }}"
        return wheel(loading(compiler.library(code=code, flags=(f"-ftls-model={model}",))))

    assert_fails(package(8192, "initial-exec"), "cannot allocate memory in static TLS block")
    only("warning", "loading/static-tls", package(800, "initial-exec"))
    assert_imports(package(64, "initial-exec"))
    assert_imports(package(8192, "global-dynamic"))


def test_avx_throughout(wheel, compiler):
    def package(*flags, chosen=""):
        code = f"{chosen} void twice(float* x) {{ for (int i = 0; i < 4096; i++) x[i] *= 2; }}"
        return wheel(loading(compiler.library(code=code, flags=("-O3", *flags))))

    only("warning", "hygiene/avx", package("-mavx2"))
    only(
        "warning",
        "hygiene/avx512",
        package("-march=x86-64-v4", "-mprefer-vector-width=512", "-funroll-loops"),
    )
    assert_sound(package("-mavx2"), cpu_baseline="x86-64-v3")
    assert_sound(package(chosen='__attribute__((target_clones("avx2", "default")))'))
