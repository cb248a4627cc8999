"""python-abi and torch-abi."""

import subprocess
import sys

import pytest

from helpers.verdicts import assert_sound, findings, only
from wheelmill._targets.label import Label
from wheelmill._wheel.record import BuildRecord

PLATFORM = "manylinux_2_28_x86_64"
ABI3 = f"cp310-abi3-{PLATFORM}"
UNSTABLE = """
#include <string>
namespace c10::detail {
void torchCheckFail(const char*, const char*, unsigned, const std::string&);
}
void fail(const std::string& text) { c10::detail::torchCheckFail("", "", 0, text); }
"""
FROM_2_9, FROM_2_10 = "aoti_torch_get_data_ptr", "torch_call_dispatcher"


@pytest.fixture
def unstable(compiler):
    def make(cxx11_abi=1):
        flags = (f"-D_GLIBCXX_USE_CXX11_ABI={cxx11_abi}",)
        return compiler.library(code=UNSTABLE, flags=flags, needs=["libc10.so"])

    return make


@pytest.mark.parametrize("tag", ["cp310-abi3", "py3-none", "cp311-cp311", "cp312-cp312t"])
def test_a_library_for_one_python_under_another_tag(wheel, compiler, tag):
    files = {"demo/_C.cpython-312-x86_64-linux-gnu.so": compiler.calling("PyLong_FromLong")}
    assert_sound(wheel(files, tag=f"cp312-cp312-{PLATFORM}"))
    path = wheel(files, tag=f"{tag}-{PLATFORM}")
    assert "CPython 3.12 alone" in only("error", "python-abi/one-version", path)


@pytest.mark.parametrize(
    ("symbol", "words"),
    [("PyCode_Addr2Line", "outside the stable ABI"), ("PyType_GetName", "since Python 3.11")],
)
def test_symbols_outside_the_tagged_stable_abi(wheel, compiler, symbol, words):
    sound = wheel({"demo/_C.abi3.so": compiler.calling("PyLong_FromLong")}, tag=ABI3)
    broken = wheel({"demo/_C.abi3.so": compiler.calling(symbol)}, tag=ABI3)
    assert_sound(sound)
    assert words in only("error", "python-abi/symbols", broken)
    assert_sound(wheel(compiler.calling(symbol), tag=f"cp311-cp311-{PLATFORM}"))


@pytest.mark.integration
@pytest.mark.parametrize("symbol", ["PyLong_FromLong", "PyCode_Addr2Line", "PyType_GetName"])
def test_agrees_with_abi3audit(wheel, compiler, symbol):
    path = wheel({"demo/_C.abi3.so": compiler.calling(symbol)}, tag=ABI3)
    audit = subprocess.run([sys.executable, "-m", "abi3audit", path], capture_output=True)
    assert bool(audit.returncode) == bool(findings(path))


def test_a_none_tag_allows_no_cpython_api(wheel, compiler):
    assert_sound(wheel(compiler.library()))
    assert "calls CPython" in only(
        "error", "python-abi/symbols", wheel(compiler.calling("PyLong_FromLong"))
    )


@pytest.mark.parametrize(
    "requires",
    [
        ["torch==2.10.0"],
        ["torch (==2.10.0+cu128)"],
        ["Torch==2.10.0.dev20251001"],
        ["torch>=2.9", "torch==2.10.0"],
        ['torch==2.10.0; sys_platform == "linux"', 'torch; sys_platform == "darwin"'],
        ['torch==2.10.0; extra == "torch"'],
    ],
)
def test_unstable_symbols_are_fine_under_an_exact_pin(wheel, unstable, requires):
    assert_sound(wheel(unstable(), requires=requires))


@pytest.mark.parametrize("requires", [[], ["torch"], ["torch>=2.9"], ["torch>=2.9,<2.11"]])
def test_unstable_symbols_with_an_open_range(wheel, unstable, requires):
    message = only("error", "torch-abi/unstable", wheel(unstable(), requires=requires))
    assert "c10::detail::torchCheckFail" in message


def test_a_range_of_patch_releases_is_a_warning(wheel, unstable):
    only("warning", "torch-abi/unstable", wheel(unstable(), requires=["torch==2.10.*"]))


def test_a_package_declared_stable_gets_no_leave_from_a_pin(wheel, unstable):
    only(
        "error",
        "torch-abi/unstable",
        wheel(unstable(), requires=["torch==2.10.0"]),
        stable_abi=True,
    )


def test_symbols_that_the_wheel_defines_are_its_own(wheel, compiler):
    own = compiler.library(code="namespace torch { void helper() {} }")
    user = compiler.library(code="namespace torch { void helper(); } void f() { torch::helper(); }")
    assert_sound(wheel({"demo/a.so": own, "demo/b.so": user}, requires=["torch"]))


@pytest.mark.parametrize(("built", "right", "wrong"), [(1, "true", "false"), (0, "false", "true")])
def test_the_cxx_abi_label_is_wrong(wheel, unstable, built, right, wrong):
    def labelled(word):
        version = f"1.0+torch2.6cxx11abi{word}"
        return wheel(unstable(built), version=version, requires=["torch==2.6.0"])

    assert_sound(labelled(right))
    assert f"CXX11_ABI={built}" in only("error", "torch-abi/cxx11", labelled(wrong))


def test_a_record_does_not_hide_a_wrong_cxx_abi_label(wheel, unstable):
    spelled = Label("cputorch2.6cxx11abitrue")
    record = BuildRecord(Label("cpu.torch2.6"), None, (), spelled_label=spelled)
    facts = wheel(unstable(0), version=f"1.0+{spelled}", requires=["torch==2.6.0"], record=record)
    only("error", "torch-abi/cxx11", facts)


def test_the_old_cxx_abi_with_a_new_torch(wheel, unstable):
    only("error", "torch-abi/cxx11", wheel(unstable(0), requires=["torch==2.10.0"]))


def test_the_torch_label_disagrees_with_the_pin(wheel, unstable):
    assert_sound(wheel(unstable(), version="1.0+torch2.10", requires=["torch==2.10.0"]))
    only(
        "error",
        "torch-abi/label",
        wheel(unstable(), version="1.0+torch2.9", requires=["torch==2.10.0"]),
    )


@pytest.mark.parametrize(
    ("symbol", "enough", "too_old"), [(FROM_2_10, "2.10", "2.9"), (FROM_2_9, "2.9", "2.6")]
)
def test_stable_symbols_are_newer_than_the_declared_torch(wheel, compiler, symbol, enough, too_old):
    library = compiler.calling(symbol, needs=["libtorch_cpu.so"])
    assert_sound(wheel(library, requires=[f"torch>={enough}"]), stable_abi=True)
    message = only("error", "torch-abi/too-new", wheel(library, requires=[f"torch>={too_old}"]))
    assert f"{symbol}, stable since torch {enough}" in message


def test_a_stable_symbol_of_unknown_age_is_a_warning(wheel, compiler):
    library = compiler.calling(FROM_2_9, "aoti_torch_from_the_future")
    assert "from_the_future" in only(
        "warning", "torch-abi/unknown", wheel(library, requires=["torch>=2.9"])
    )


def test_source_lines_that_leave_the_stable_abi_are_named(wheel, compiler, tmp_path):
    path = wheel(compiler.calling(FROM_2_9), requires=["torch>=2.9"])
    source = tmp_path / "project"
    (source / "tests").mkdir(parents=True)
    (source / "tests/reference.cpp").write_text("#include <ATen/ATen.h>\n")
    sound = (
        "#include <torch/csrc/stable/tensor.h>\r\n#include <torch/headeronly/util/Half.h>\n"
        '// at::Tensor\n/* #include <c10/a.h>\n */ auto s = "c10::x"; mat::eye(); my::at::x();\n'
    )
    (source / "op.cu").write_text(sound)
    assert_sound(path, source=source, stable_abi=True)
    (source / "op.cu").write_text(sound + "#  include <torch/extension.h>\n::at::Tensor f();\n")
    message = only("error", "torch-abi/source", path, source=source, stable_abi=True)
    assert "op.cu:6 includes torch/extension.h and op.cu:7 uses at::Tensor" in message
    only("warning", "torch-abi/source", path, source=source)
    assert_sound(path, source=source, stable_abi=False)
