"""Severity follows what importing loads. Repeats are shown once, and waivers set findings aside."""

import pytest

from helpers.importing import HERE, LOAD, OPS, defining, loading
from helpers.verdicts import assert_sound, findings, only
from wheelmill._targets.label import Label
from wheelmill._wheel.record import BuildRecord, Waiver

PLUGIN = "demo/libplugin.so"
ABI3 = "cp38-abi3-manylinux_2_28_x86_64"
FAULTS = {
    "driver-link/needed": {"needs": ["libcuda.so.1"]},
    "rpath/outside": {"rpath": "build"},
    "exec-stack/needed": {"flags": ("-Wl,-z,execstack",)},
    "loading/cpu-level": {"flags": ("-Wl,-z,x86-64-v4",)},
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_in_a_plugin_is_an_error_only_in_a_build(wheel, compiler, code):
    faulty = compiler.library(**FAULTS[code])
    only("error", code, wheel(loading(faulty)))
    with_plugin = wheel(loading(compiler.library(), {PLUGIN: faulty}))
    assert "does not load it" in only("warning", code, with_plugin)
    only("error", code, with_plugin, is_build=True)
    needy = compiler.library(needs=["libplugin.so"], rpath="$ORIGIN")
    only("error", code, wheel(loading(needy, {PLUGIN: faulty})))


@pytest.mark.parametrize(
    ("severity", "files"),
    [
        ("error", {"demo/__init__.py": "from . import a", "demo/a.py": HERE + LOAD}),
        ("error", {"demo/__init__.py": f"{HERE}def load():\n {LOAD}load()"}),
        (
            "error",
            {
                "demo/__init__.py": "from .a import go\ngo()",
                "demo/a.py": f"{HERE}def go():\n {LOAD}",
            },
        ),
        ("error", {"demo/__init__.py": f"{HERE}try:\n {LOAD}except OSError:\n raise SystemExit"}),
        ("error", {"demo/__init__.py": f"{HERE}if os.name == 'posix':\n {LOAD}"}),
        (
            "error",
            {"demo/__init__.py": "import importlib\nimportlib.import_module('._ops', 'demo')"},
        ),
        ("warning", {"demo/__init__.py": f"{HERE}try:\n {LOAD}except OSError:\n pass"}),
        ("warning", {"demo/gpu.py": HERE + LOAD}),
        ("warning", {"demo_extras/__init__.py": "import demo._ops"}),
    ],
)
def test_whether_the_import_needs_the_driver(wheel, compiler, severity, files):
    only(
        severity,
        "driver-link/needed",
        wheel(
            {OPS: defining(compiler, "_ops.so", "PyInit__ops", needs=["libcuda.so.1"]), **files},
            tag=ABI3,
        ),
    )


def test_a_module_that_users_can_ask_for_is_no_plugin(wheel, compiler):
    module = compiler.calling(flags=("-Wl,-z,execstack",))
    only("error", "exec-stack/needed", wheel(loading(compiler.library(), {"demo/_C.so": module})))


def test_one_sound_choice_among_libraries_is_enough(wheel, compiler):
    chooses = f"{HERE}ctypes.CDLL(f'{{HERE}}/libops_{{os.environ[\"KIND\"]}}.so')"
    broken = compiler.calling("scale_rows")
    files = {"demo/__init__.py": chooses, "demo/libops_a.so": broken}
    only("unknown", "loading/undefined", wheel({**files, "demo/libops_b.so": compiler.library()}))
    only("error", "loading/undefined", wheel({**files, "demo/libops_b.so": broken}))


def test_repeats_are_shown_once(cli, wheel, compiler):
    files = {f"demo/lib{name}.so": compiler.library(rpath=f"/{name}") for name in "abc"}
    (finding,) = cli("verify", wheel(files), "--json")[1]["findings"]
    assert finding["other_paths"] == ["demo/libb.so", "demo/libc.so"]
    assert finding["message"].endswith("The same goes for demo/libb.so and demo/libc.so.")


def test_the_abi3_floor_may_come_from_requires_python(wheel, compiler):
    library = compiler.calling("PyObject_GetBuffer")
    assert_sound(wheel(library, tag=ABI3, python=">=3.11"))
    only("error", "python-abi/symbols", wheel(library, tag=ABI3, python=">=3.10"))


def test_torch_need_not_depend_on_torch(wheel, compiler):
    files = {"torch/lib/libtorch.so": compiler.calling("_ZN3c104ListC1Ev"), "torch/__init__.py": ""}
    assert not any(finding.check == "torch-abi" for finding in findings(wheel(files)))


def test_pynvml_comes_from_nvidia_ml_py(wheel):
    assert_sound(wheel({"demo/__init__.py": "import pynvml"}, requires=["nvidia-ml-py"]))


@pytest.fixture
def verify(cli, wheel, compiler, tmp_path):
    path = wheel({f"demo/lib{name}.so": compiler.library(rpath=f"x/{name}") for name in "ab"})

    def run(table, *flags):
        (tmp_path / "waivers.toml").write_text(f"[[tool.wheelmill.waivers]]\n{table}")
        return cli("verify", path, "--config", tmp_path / "waivers.toml", *flags)

    return run


def test_a_waiver_sets_aside_just_what_it_names(verify):
    code, text = verify('check = "RPATH"\nreason = "our image has it"')
    assert code == 0
    assert "waived: rpath/outside: demo/liba.so, demo/libb.so: our image has it" in text
    for selector in ('path = "liba.*"', 'words = "holds x/a."'):
        code, output = verify(f'check = "rpath"\n{selector}\nreason = "why"', "--json")
        assert (code, [finding["path"] for finding in output["findings"]]) == (1, ["demo/libb.so"])
        assert [(row["path"], row["reason"]) for row in output["waived"]] == [
            ("demo/liba.so", "why")
        ]


def test_a_stale_waiver_is_reported(verify):
    assert (
        "The waiver for 'exec-stack' matches no" in verify('check = "exec-stack"\nreason = "x"')[1]
    )


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('check = "rpath"', "[missing-key]"),
        ('check = "rpath"\nreason = " "', "must be text"),
        ('check = "rpaths"\nreason = "x"', "Did you mean 'rpath'"),
        ('check = "rpath"\nreason = "x"\npaths = "a"', "Did you mean 'path'"),
    ],
)
def test_a_bad_waiver_is_explained(verify, table, words):
    code, text = verify(table)
    assert (code, words in text) == (2, True), text


def test_a_wheel_carries_its_waivers(wheel, compiler):
    record = BuildRecord(Label(""), None, (), waivers=(Waiver("rpath", "our image has it"),))
    assert_sound(wheel(compiler.library(rpath="/opt/lib"), record=record))


@pytest.mark.parametrize(
    "way",
    [
        f"import sys\nif sys.platform.startswith('linux'):\n {LOAD}",
        f"if __package__ or '.' in __name__:\n {LOAD}",
        f"import warnings\nwith warnings.catch_warnings():\n {LOAD}",
        f"try:\n {LOAD}except KeyError:\n pass",
        f"import sys\ntry:\n {LOAD}except OSError:\n sys.exit('no')",
    ],
)
def test_loads_that_no_import_avoids(wheel, compiler, way):
    init = f"{HERE}ctypes.CDLL(HERE + '/libsound.so')\n{way}"
    files = {"demo/__init__.py": init, "demo/libsound.so": compiler.library()}
    only(
        "error",
        "driver-link/needed",
        wheel({**files, OPS: compiler.library(needs=["libcuda.so.1"])}),
    )


def test_a_library_that_a_submodule_loads_is_what_the_package_is_for(wheel, compiler):
    files = {"demo/api.py": HERE + LOAD, OPS: compiler.library(flags=("-Wl,-z,execstack",))}
    only("error", "exec-stack/needed", wheel(files))
    assert {finding.severity for finding in findings(wheel(files, tag="py3-none-any"))} == {
        "warning"
    }
