"""A fault is softened only where the code shows that the package lives without the library."""

import pytest

from helpers.importing import (
    HERE,
    LOAD,
    OPS,
    assert_fails,
    assert_imports,
    defining,
    import_error,
    loading,
)
from helpers.verdicts import assert_sound, findings, only

NOT_FOUND = "cannot open shared object file"
SOUND = "ctypes.CDLL(HERE + '/libsound.so')\n"
GUARDED = f"try:\n ops = {LOAD}except OSError:\n ops = None\n"


@pytest.fixture
def package(wheel, compiler):
    """One library always loads. What `code` does with the other decides the verdict."""

    def make(code, *, is_broken=True, more=()):
        library = compiler.calling("scale_rows") if is_broken else compiler.calling()
        files = {"demo/__init__.py": HERE + SOUND + code, "demo/libsound.so": compiler.library()}
        return wheel({**files, OPS: library, **dict(more)})

    return make


@pytest.mark.parametrize(
    "code",
    [
        "def start():\n" + " # a comment\n" * 500 + f" {LOAD}start()",
        "def start():\n" + " x = 1\n" * 500 + f" {LOAD}start()",
        f"class Ops:\n def __init__(self):\n  {LOAD}Ops()",
        f"class Base:\n def __init__(self):\n  {LOAD}class Ops(Base): pass\nOps()",
        f"class Ops:\n library = {LOAD}",
        f"class Ops:\n def start(self):\n  {LOAD}Ops().start()",
        "for name in ('libsound.so', '_ops.so'):\n ctypes.CDLL(os.path.join(HERE, name))",
        f"{GUARDED}if ops is None:\n raise ImportError('undefined symbol')",
        f"{GUARDED}assert ops, 'undefined symbol'",
        f"def start():\n try:\n  return {LOAD} except OSError:\n  return None\n"
        "if not start():\n raise ImportError('undefined symbol')",
    ],
    ids=range(10),
)
def test_a_load_that_no_import_avoids(package, code):
    assert_fails(package(code), "undefined symbol")
    assert_imports(package(code, is_broken=False))


@pytest.mark.parametrize(
    "code",
    [
        GUARDED,
        f"{GUARDED}def run():\n if ops is None:\n  raise RuntimeError",
        f"import contextlib\nwith contextlib.suppress(OSError):\n {LOAD}",
        "",
    ],
    ids=range(4),
)
def test_a_library_that_the_package_lives_without(package, code):
    assert import_error(path := package(code)) is None
    assert {finding.severity for finding in findings(path)} == {"warning"}


@pytest.mark.parametrize(
    "code",
    [
        f"if os.getenv('X') is None:\n {LOAD}",
        f"def start():\n {LOAD}[start][0]()",
        f"def start():\n {LOAD}import functools\nfunctools.partial(start)()",
        "list(map(ctypes.CDLL, [HERE + '/_ops.so']))",
        "ctypes.CDLL(HERE + '/' + 'os.spo_'[::-1])",
        "getattr(ctypes, 'CDLL')(HERE + '/_ops.so')",
    ],
    ids=range(6),
)
def test_what_cannot_be_followed_is_not_known_and_the_test_settles_it(cli, package, code):
    broken, sound = package(code), package(code, is_broken=False)
    assert "wheelmill test" in only("unknown", "loading/undefined", broken)
    assert "NOT KNOWN: " in cli("verify", broken)[1]
    assert cli("verify", broken, "--json")[1]["wheels"][0]["checks"]["loading"] == "unknown"
    assert "will run" not in cli("doctor", broken, "--gpus", "H100", "--driver", "580")[1]
    status, text = cli("test", broken, "--current-torch")
    assert (status, "undefined symbol" in text) == (1, True)
    assert_imports(sound)
    assert cli("test", sound, "--current-torch")[0] == 0


def test_a_loop_of_loads_excuses_no_other_library(wheel, compiler):
    loop = "import glob\nfor path in glob.glob(HERE + '/first/*.so'):\n ctypes.CDLL(path)\n"
    library = compiler.library(needs=["libsolver.so"], rpath="$ORIGIN")
    files = loading(library, {"demo/first/libsound.so": compiler.library()}, before=loop)
    assert NOT_FOUND in only("error", "platform-tag/library", wheel(files))
    assert_imports(wheel({**files, "demo/libsolver.so": defining(compiler, "libsolver.so")}))


@pytest.mark.parametrize("requires", [[], ["stranger"]])
def test_a_missing_library_beside_other_modules_and_dependencies(wheel, compiler, requires):
    module = compiler.calling(needs=["libsolver.so"], rpath="$ORIGIN")
    files = {"demo/__init__.py": "from . import _C", "demo/_C.so": module, "demo/b/_C.so": module}
    only("error", "platform-tag/library", wheel(files, requires=requires))
    solvers = {f"demo/{at}libsolver.so": defining(compiler, "libsolver.so") for at in ("", "b/")}
    assert_sound(wheel(files | solvers, requires=requires))


def test_a_library_for_ctypes_that_is_left_out(wheel, compiler):
    assert_fails(wheel({"demo/__init__.py": HERE + LOAD}), NOT_FOUND)
    assert_imports(wheel(loading(compiler.library())))


@pytest.mark.parametrize("code", ["from . import core", "from .core import *", "import demo.core"])
def test_a_module_of_its_own_that_is_left_out(wheel, code):
    broken = wheel({"demo/__init__.py": code})
    assert import_error(broken)
    only("error", "python-source/module", broken)
    assert_imports(wheel({"demo/__init__.py": code, "demo/core.py": ""}))


def test_a_command_whose_module_is_left_out(wheel):
    scripts = "[console_scripts]\ndemo = demo.cli:main [color]\n"
    files = {"demo-1.0.dist-info/entry_points.txt": scripts, "demo/cli.py": "import demo.ui.menu"}
    assert "demo.ui" in only("error", "python-source/module", wheel(files))
    assert "demo.cli" in only("error", "python-source/module", wheel(dict(list(files.items())[:1])))
    assert_sound(wheel({**files, "demo/ui/menu.py": ""}))


def test_a_side_module_may_be_for_another_program(wheel):
    only("warning", "python-source/dependency", wheel({"demo_plugin.py": "import host"}))
    only("error", "python-source/dependency", wheel({"demo/__init__.py": "import host"}))


def test_a_module_that_the_import_leaves_alone_lacks_another(wheel):
    files = {"demo/sql.py": "import os\nfrom .generated.parser import parse"}
    assert "sql.py:2 imports demo.generated" in only(
        "warning", "python-source/module", wheel(files)
    )
    assert_sound(wheel({**files, "demo/generated/parser.py": ""}))
    assert_sound(wheel({"demo/sql.py": '"""\nfrom demo.example import x\n"""'}))


def test_a_function_that_no_code_calls_is_not_run_by_the_import(wheel, compiler):
    def package(call):
        code = f"{HERE}{SOUND}def start():\n {LOAD}{call}"
        files = {"demo/__init__.py": code, "demo/libsound.so": compiler.library()}
        return wheel({**files, OPS: compiler.library(needs=["libcuda.so.1"])})

    only("warning", "driver-link/needed", package(""))
    only("unknown", "driver-link/needed", package("[start][0]()"))


def test_a_part_of_a_namespace_that_only_an_extra_brings(wheel):
    def package(requirement):
        files = {"acme/core/__init__.py": "from acme import bindings"}
        return wheel(files, name="acme_core", requires=["acme-tools", requirement])

    only("unknown", "python-source/dependency", package('acme-bindings; extra == "cu13"'))
    assert_sound(package("acme-bindings"))


def test_a_package_that_it_carries_inside_itself(wheel):
    adding = f"{HERE}import sys\nsys.path.insert(0, HERE + '/others')\n"
    files = {"demo/others/shade/__init__.py": ""}
    assert_imports(wheel({**files, "demo/__init__.py": f"{adding}import shade"}))
    only("error", "python-source/dependency", wheel({**files, "demo/__init__.py": "import shade"}))


@pytest.mark.parametrize(
    ("load", "wrong", "right"),
    [
        ("from . import _C", "ModuleNotFoundError", "ImportError"),
        ("from . import _C", "OSError", "(OSError, ImportError)"),
        ("ctypes.CDLL(HERE + '/_C.so')", "ImportError", "OSError"),
    ],
)
def test_a_handler_for_another_error_is_no_guard(wheel, compiler, load, wrong, right):
    def package(error):
        code = f"{HERE}try:\n {load}\nexcept {error}:\n pass"
        return wheel({"demo/__init__.py": code, "demo/_C.so": compiler.calling("scale_rows")})

    assert_fails(package(wrong), "undefined symbol")
    assert import_error(package(right)) is None
    only("warning", "loading/undefined", package(right))


def test_a_fallback_to_a_module_that_is_nowhere(wheel, compiler):
    code = "try:\n from . import _C\nexcept ImportError:\n import _C"
    files = {"demo/__init__.py": code, "demo/_C.so": compiler.calling("scale_rows")}
    only("error", "loading/undefined", wheel(files))
    assert_sound(wheel({**files, "demo/_C.so": compiler.calling()}))


@pytest.mark.parametrize(
    "files",
    [
        {"demo/__init__.py": "from ._C import *", "demo/_C.pyi": "", "demo/_C.pyx": ""},
        {"demo/__init__.py": "from .wrapper import *", "demo/wrapper.py": "from . import _C"},
        {"demo/__init__.py": "import importlib\nimportlib.import_module('demo._C')"},
    ],
)
def test_a_compiled_module_that_is_left_out(wheel, compiler, files):
    assert import_error(wheel(files))
    only("error", "python-source/module", wheel(files))
    assert_sound(wheel({**files, "demo/_C.so": compiler.calling()}))


def test_a_preload_of_what_is_nowhere_excuses_nothing(wheel, compiler):
    before = "try:\n ctypes.CDLL('libsolver.so')\nexcept OSError:\n pass\n"
    files = loading(compiler.library(needs=["libsolver.so"], rpath="$ORIGIN"), before=before)
    only("unknown", "platform-tag/library", wheel(files))
    assert_imports(wheel({**files, "demo/libsolver.so": defining(compiler, "libsolver.so")}))


@pytest.mark.parametrize(
    ("path", "member"),
    [
        ("HERE + '/libops.so'", "lib/libops.so"),
        ("HERE + '/libops.so'", "libops.so.1"),
        ("'libops.so'", "libops.so"),
    ],
)
def test_a_path_that_misses_its_file(wheel, compiler, path, member):
    def package(path):
        return wheel(
            {"demo/__init__.py": f"{HERE}ctypes.CDLL({path})", f"demo/{member}": compiler.library()}
        )

    assert NOT_FOUND in import_error(package(path))
    only("unknown", "loading/missing-library", package(path))
    assert_imports(package(f"HERE + '/{member}'"))
    assert_imports(package(f"HERE + '/{member.replace('ops', '{}')}'.format('ops')"))


def test_a_package_under_a_namespace_is_really_imported(cli, wheel):
    def status(code):
        path = wheel({"acme/core/__init__.py": code}, name="acme_core", tag="py3-none-any")
        return cli("test", path, "--current-torch")[0]

    assert (status(""), status("raise ImportError")) == (0, 1)
