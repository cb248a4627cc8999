"""What doctor makes of the gate's findings."""

import pytest

from helpers.machines import HOPPER
from helpers.wheelcraft import LIBRARY
from wheelmill._advice.machine import Remark
from wheelmill._doctor.by_files import remark_on
from wheelmill._doctor.described import describe_machine
from wheelmill._gate.terms import Finding


def imported(library):
    return {"demo/__init__.py": "from . import _C", "demo/_C.so": library}


def test_an_executable_stack_fails_only_where_glibc_refuses_it(doctor, wheel, compiler):
    path = wheel(imported(compiler.calling(flags=("-Wl,-z,execstack",))))
    assert [doctor(path, glibc=glibc)[0] for glibc in ("2.40", "2.41")] == [0, 1]


def test_a_link_to_the_driver_fails_only_an_import_with_no_driver(doctor, wheel, compiler):
    library = compiler.calling(needs=["libcuda.so.1"])
    no_driver = {"gpus": "none", "driver": ""}
    assert doctor(wheel(imported(library)))[0] == 0
    assert (
        doctor(wheel({"demo/_C.so": library, "demo/gpu.py": "from . import _C"}), **no_driver)[0]
        == 0
    )
    assert doctor(wheel(imported(library)), **no_driver)[0] == 1


@pytest.mark.parametrize(
    ("code", "marks", "machine", "status"),
    [
        ("loading/undefined", {"stops_import": True}, {}, "fails"),
        ("loading/undefined", {"is_on_import_path": True}, {}, "warning"),
        ("exec-stack/needed", {"is_on_import_path": True}, {"glibc": "2.41"}, "fails"),
        ("exec-stack/needed", {"is_on_import_path": True}, {"glibc": "2.40"}, "warning"),
        ("exec-stack/needed", {}, {"glibc": "2.41"}, "warning"),
        (
            "driver-link/needed",
            {"is_on_import_path": True},
            {"gpus": "none", "driver": None},
            "fails",
        ),
        ("driver-link/needed", {"is_on_import_path": True}, {"driver": None}, "warning"),
        ("driver-link/needed", {}, {"gpus": "none", "driver": None}, "warning"),
    ],
)
def test_a_finding_fails_where_it_stops_the_import(code, marks, machine, status):
    finding = Finding(code, "error", "a.so", "a.so is bad. If on purpose, add:\n[table]", **marks)
    remark = remark_on(finding, describe_machine(**HOPPER | machine))
    assert remark == Remark(finding.check, status, "a.so is bad.", code)


def test_the_warnings_of_the_gate_are_shown(doctor, wheel, compiler):
    scale = compiler.cuda("scale", "8.0;9.0")
    assert "warning" not in doctor(wheel(compiler.library(scale)))[1]
    code, text = doctor(wheel(compiler.library(scale, compiler.cuda("shift", "8.0"))), gpus="A100")
    assert (code, f"warning  {LIBRARY}, in 1 of 2 source files" in text) == (0, True)


def test_an_import_that_nothing_provides(doctor, wheel):
    assert doctor(wheel({"demo/__init__.py": "import einops"}))[0] == 1
    assert doctor(wheel({"demo/__init__.py": "import einops"}, requires=["einops"]))[0] == 0
    leaves_torch_to_users = wheel({"demo/__init__.py": "import torch"})
    assert "unknown  It imports torch" in doctor(leaves_torch_to_users, torch="none")[1]
    assert "unknown" not in doctor(leaves_torch_to_users, torch="2.10.0")[1]


def test_a_module_for_one_python_fails_in_the_others(doctor, wheel, compiler):
    files = {"demo/__init__.py": "from . import _C"}
    files["demo/_C.cpython-312-x86_64-linux-gnu.so"] = compiler.calling()
    path = wheel(files, tag="cp310-abi3-manylinux_2_28_x86_64")
    assert [doctor(path, python=python)[0] for python in ("3.11", "3.12")] == [1, 0]


def test_a_plugin_sets_no_floor_under_glibc(doctor, wheel, compiler):
    late, tag = compiler.calling("statx"), "py3-none-manylinux_2_17_x86_64"
    assert doctor(wheel(imported(late), tag=tag), glibc="2.17")[0] == 1
    plugin = compiler.library(code='extern "C" void statx(); void use() { statx(); }')
    files = {**imported(compiler.calling()), "demo/libplugin.so": plugin}
    assert doctor(wheel(files, tag=tag), glibc="2.17")[0] == 0


def test_kernels_in_python_are_compiled_at_run_time(doctor, wheel):
    assert "unknown" not in doctor(wheel({"demo/ops.py": "def scale(): ..."}))[1]
    assert "unknown" in doctor(wheel({"demo/ops.py": "@triton.jit\ndef scale(): ..."}))[1]
