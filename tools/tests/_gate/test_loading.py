"""loading: libraries and symbols. Where it can, each verdict is held against a real import."""

import shutil

import pytest

from helpers.importing import (
    HERE,
    LOAD,
    OPS,
    assert_fails,
    assert_imports,
    defining,
    import_error,
    install,
    loading,
)
from helpers.verdicts import assert_sound, only

NOT_FOUND = "cannot open shared object file"
HELPER = "libhelp-1a2b3c4d.so.1"
CU13 = "$ORIGIN/../nvidia/cu13/lib"
TORCH = {"torch/__init__.py": b"import ctypes\nctypes.CDLL(__path__[0] + '/lib/libc10.so')"}


@pytest.fixture
def bundling(wheel, compiler):
    def make(rpath=None, **options):
        library = compiler.library(needs=[HELPER], rpath=rpath)
        helper = {f"demo.libs/{HELPER}": defining(compiler, HELPER)}
        return wheel(loading(library, helper, **options))

    return make


def test_a_bundled_library_off_the_search_path(bundling):
    assert_imports(bundling("$ORIGIN/../demo.libs"))
    assert_imports(bundling("${ORIGIN}/../demo.libs/"))
    finding = assert_fails(bundling("$ORIGIN/.libs"), NOT_FOUND)
    assert "Add $ORIGIN/../demo.libs to its RPATH" in finding.message
    assert finding.stops_import


@pytest.mark.parametrize(
    "preload",
    [
        f"ctypes.CDLL(HERE + '/../demo.libs/{HELPER}')",
        "import glob\nfor path in glob.glob(HERE + '/../demo.libs/*'): ctypes.CDLL(path)",
        f"def first(name):\n ctypes.cdll.LoadLibrary(HERE + '/../demo.libs/' + name)\n"
        f"first('{HELPER}')",
        f"from ctypes import CDLL as open_it\nopen_it(HERE + '/../demo.libs/{HELPER}')",
    ],
)
def test_what_python_loads_first_is_found(bundling, preload):
    assert_imports(bundling(before=f"{preload}\n"))


def test_a_preload_that_comes_too_late(wheel, compiler):
    preload = f"ctypes.CDLL(HERE + '/../demo.libs/{HELPER}')\n"
    files = loading(compiler.library(needs=[HELPER]))
    files |= {"demo/__init__.py": HERE + LOAD + preload}
    assert_fails(wheel({**files, f"demo.libs/{HELPER}": defining(compiler, HELPER)}), NOT_FOUND)


def test_a_library_that_is_opened_by_name(wheel, compiler):
    code = '#include <dlfcn.h>\nvoid* start() { return dlopen("libextra.so.1", RTLD_NOW); }'
    extra = {"demo/libextra.so.1": defining(compiler, "libextra.so.1")}
    assert_sound(wheel(loading(compiler.library(code=code, rpath="$ORIGIN"), extra)))
    unreached = wheel(loading(compiler.library(code=code), extra))
    assert "may open libextra.so.1" in only("warning", "loading/search-path", unreached)


@pytest.mark.parametrize(
    ("requirement", "name", "right", "wrong"),
    [
        ("nvidia-curand>=10.4", "libcurand.so.10", "cu13", "curand"),
        ("nvidia-curand-cu12", "libcurand.so.10", "curand", "cu13"),
        ("cuda-toolkit[nvjitlink]==13.*", "libnvJitLink.so.13", "cu13", "nvjitlink"),
    ],
)
def test_nvidias_folders(wheel, compiler, requirement, name, right, wrong):
    def package(folder):
        library = compiler.library(needs=[name], rpath=f"$ORIGIN/../nvidia/{folder}/lib")
        return wheel(loading(library), requires=[requirement])

    beside = {f"nvidia/{right}/lib/{name}": defining(compiler, name)}
    assert_imports(package(right), beside)
    assert f"lies in nvidia/{right}/lib" in assert_fails(package(wrong), NOT_FOUND, beside).message


def test_torch_must_be_imported_first_or_be_on_the_path(wheel, compiler):
    def package(rpath=None, **options):
        library = compiler.library(needs=["libc10.so"], rpath=rpath)
        return wheel(loading(library, **options), requires=["torch"])

    beside = {**TORCH, "torch/lib/libc10.so": defining(compiler, "libc10.so")}
    assert_imports(package(before="import torch\n"), beside)
    assert_imports(package("$ORIGIN/../torch/lib"), beside)
    assert "import torch first" in assert_fails(package(), NOT_FOUND, beside).message


@pytest.mark.parametrize(
    "symbol",
    ["_ZN4demo6launchIfEEvPT_", "_Z7run_mhaPf", "scale_rows", "__cudaRegisterLinkedBinary_k"],
)
def test_a_symbol_that_nothing_defines(wheel, compiler, symbol):
    assert_fails(wheel(loading(compiler.calling(symbol))), "undefined symbol")
    source = defining(compiler, HELPER, symbol)
    linked = compiler.calling(symbol, flags=(source,), rpath="$ORIGIN")
    assert_imports(wheel(loading(linked, {f"demo/{HELPER}": source})))
    unlinked = wheel(loading(compiler.calling(symbol), {f"demo/{HELPER}": source}))
    assert_fails(unlinked, "undefined symbol")


def test_symbols_that_may_come_from_elsewhere(wheel, compiler):
    library = compiler.calling("_ZN10tensorflow6StatusC1Ev")
    assert_sound(wheel(loading(library, before="import tensorflow\n"), requires=["tensorflow"]))
    lazily = "import sys\nsys.setdlopenflags(os.RTLD_LAZY)\n"
    assert_fails(wheel(loading(library, before=lazily)), "undefined symbol")  # that is for modules
    lazy = wheel(
        {"demo/__init__.py": f"{HERE}ctypes.CDLL(HERE + '/_ops.so', os.RTLD_LAZY)", OPS: library}
    )
    only("unknown", "loading/undefined", lazy)
    assert_sound(wheel(loading(compiler.calling("inflate", needs=["libz.so.1"]))))
    assert_imports(
        wheel(loading(compiler.calling("PyErr_Clear")), tag="cp311-cp311-manylinux_2_28_x86_64")
    )


def test_a_symbol_version_that_the_bundled_library_lacks(wheel, compiler, tmp_path):
    def versioned(version):
        (tmp_path / version).write_text(f"{version} {{ global: help; }};")
        flags = (f"-Wl,--version-script={tmp_path / version}",)
        return defining(compiler, HELPER, "help", flags=flags)

    library = compiler.calling("help", flags=(versioned("HELP_2"),), rpath="$ORIGIN")
    assert_imports(wheel(loading(library, {f"demo/{HELPER}": versioned("HELP_2")})))
    older = wheel(loading(library, {f"demo/{HELPER}": versioned("HELP_1")}))
    assert "HELP_2" in assert_fails(older, "not found").message


@pytest.mark.parametrize(
    ("name", "symbol", "old", "new"),
    [
        ("libnvJitLink.so.13", "__nvJitLinkCreate_13_1", "nvidia-nvjitlink>=13", ">=13.1"),
        (
            "libcudart.so.12",
            "cudaGetDriverEntryPointByVersion",
            "nvidia-cuda-runtime-cu12",
            ">=12.6",
        ),
    ],
)
def test_a_symbol_is_newer_than_the_oldest_library_allowed(wheel, compiler, name, symbol, old, new):
    rpath = f"{CU13}:$ORIGIN/../nvidia/cuda_runtime/lib"
    files = loading(compiler.calling(symbol, needs=[name], rpath=rpath))
    assert symbol in only("error", "loading/too-new", wheel(files, requires=[old]))
    assert_sound(wheel(files, requires=[old.partition(">")[0] + new]))


def test_a_symbol_is_newer_than_what_the_oldest_torch_brings(wheel, compiler):
    library = compiler.calling("cudaGetDriverEntryPointByVersion", needs=["libcudart.so.12"])
    files = loading(library, before="import torch\n")
    assert "through torch" in only(
        "warning", "loading/too-new", wheel(files, requires=["torch>=2.4"])
    )
    assert_sound(wheel(files, requires=["torch>=2.8"]))


def test_an_installation_is_held_to_the_libraries_that_are_there(cli, wheel, compiler, tmp_path):
    symbol = "_ZN3c104ListC1Ev"
    library = compiler.calling(symbol, needs=["libc10.so"])
    path = wheel(loading(library, before="import torch\n"), requires=["torch==2.10.0"])
    installed = install(path, site := tmp_path / "site")

    def doctor(*flags):
        return cli("doctor", installed, "--gpus", "H100", "--driver", "580", *flags)

    assert doctor()[0] == 1
    assert "libc10.so, which is nowhere" in doctor()[1]
    (site / "torch/lib").mkdir(parents=True)
    (site / "torch-2.10.0.dist-info").mkdir()
    (site / "torch-2.10.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.10.0\n")
    (site / "torch-2.10.0.dist-info/RECORD").write_text("torch/lib/libc10.so,,\n")
    shutil.copy(defining(compiler, "libc10.so", "other"), site / "torch/lib/libc10.so")
    assert doctor()[0] == 1
    assert "c10::List::List" in doctor()[1]
    shutil.copy(defining(compiler, "libc10.so", symbol), site / "torch/lib/libc10.so")
    assert doctor()[0] == 0
    assert "and this is 2.9.0" in doctor("--torch", "2.9.0")[1]


@pytest.mark.parametrize(
    "before",
    [
        "ctypes.CDLL(None)",
        "import sys\nsys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)",
        "import sys\nif sys.platform == 'win32':\n for name in os.listdir(): ctypes.WinDLL(name)",
    ],
)
def test_an_unrelated_load_excuses_nothing(bundling, before):
    assert_fails(bundling(before=f"{before}\n"), NOT_FOUND)


def test_a_preload_counts_only_where_it_is_seen(bundling):
    unseen = bundling(before=f"list(map(ctypes.CDLL, [HERE + '/../demo.libs/{HELPER}']))\n")
    assert import_error(unseen) is None
    only("unknown", "loading/search-path", unseen)
    listed = "for name in os.listdir(HERE + '/../demo.libs'):\n"
    assert_imports(bundling(before=f"{listed} ctypes.CDLL(f'{{HERE}}/../demo.libs/{{name}}')\n"))


def test_a_bundled_library_under_another_name(wheel, compiler):
    library = compiler.library(needs=["libdep.so.1"], rpath="$ORIGIN")
    helper = defining(compiler, "libdep.so.1")
    assert_imports(wheel(loading(library, {"demo/libdep.so.1": helper})))
    misnamed = wheel(loading(library, {"demo/libdep.so.1.2.3": helper}))
    assert "only as demo/libdep.so.1.2.3" in assert_fails(misnamed, NOT_FOUND).message


def test_only_a_global_load_shares_its_symbols(wheel, compiler):
    def package(mode):
        helper = {f"demo/{HELPER}": defining(compiler, HELPER, "strided_copy")}
        before = f"ctypes.CDLL(HERE + '/{HELPER}', ctypes.{mode})\n"
        return wheel(loading(compiler.calling("strided_copy"), helper, before=before))

    assert_imports(package("RTLD_GLOBAL"))
    assert_fails(package("RTLD_LOCAL"), "undefined symbol")


def test_an_undefined_symbol_after_an_unfamiliar_import_is_not_known(wheel, compiler):
    files = loading(compiler.calling("scale_rows"), before="import stranger\n")
    assert "scale_rows" in only("unknown", "loading/undefined", wheel(files, requires=["stranger"]))


def test_a_package_that_is_its_submodules(wheel, compiler):
    broken, sound = compiler.calling("scale_rows"), compiler.calling()
    files = {"demo/ops.py": "from . import _C", "demo/_C.so": broken}
    only("error", "loading/undefined", wheel(files))
    only(
        "unknown",
        "loading/undefined",
        wheel({**files, "demo/a/_C.so": sound, "demo/b/_C.so": sound}),
    )


def test_the_cuda_13_package_does_not_ship_cuda_12s_library(wheel, compiler):
    files = loading(compiler.library(needs=["libcudart.so.12"], rpath=CU13))
    wrong = wheel(files, requires=["nvidia-cuda-runtime>=13"])
    assert "libcudart.so.12" in only("unknown", "platform-tag/library", wrong)


def test_a_library_that_a_dependencys_dependency_ships(wheel, compiler):
    files = loading(compiler.library(needs=["libnvJitLink.so.13"], rpath=CU13))
    assert_sound(wheel(files, requires=["nvidia-cusolver"]))
    only("unknown", "platform-tag/library", wheel(files, requires=["nvidia-curand"]))


def test_what_a_dependency_loads_with_its_own_library(wheel, compiler):
    library = compiler.library(needs=["libpool.so", "liblogger.so"])

    def package(before):
        return wheel(
            loading(library, before=f"import libpool\n{before}"), requires=["libpool-cu12"]
        )

    assert_sound(package("libpool.load_library()\n"))
    assert "liblogger.so" in only("unknown", "platform-tag/library", package(""))


def test_doctor_does_not_rule_out_a_library_that_systems_have(cli, wheel, compiler, monkeypatch):
    monkeypatch.setattr("wheelmill._doctor.by_files.find_library", {"common": "libcommon.so.1"}.get)
    for name, verdict in (("libcommon.so.1", "not known"), ("libsolver.so.1", "will not run")):
        assert verdict in cli("doctor", wheel(loading(compiler.library(needs=[name]))))[1]
