import pytest

from helpers.wheelcraft import LIBRARY
from wheelmill._diff import diff_wheels
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import Label
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import BuildRecord, GpuException


@pytest.fixture
def release(wheel, compiler):
    def make(gpus="8.0;9.0", flags=(), files=(), needs=(), **options):
        library = compiler.library(compiler.cuda("scale", gpus, *flags), needs=needs)
        return wheel({LIBRARY: library, **dict(files)}, **options)

    return make


def breaks(old, new):
    changes = diff_wheels(read_facts(old), read_facts(new))
    return "\n".join(change.message for change in changes if change.breaking)


def test_a_wheel_does_not_differ_from_itself(release):
    assert diff_wheels(read_facts(release()), read_facts(release())) == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({}, {"gpus": "8.0"}, "Lost 9.0 (H100)"),
        ({"gpus": "8.0+PTX;9.0a"}, {}, "future GPUs"),
        (
            {"gpus": "8.0+PTX;9.0a"},
            {"gpus": "8.0+PTX;9.0a", "flags": ("-Xfatbin=-compress-all", "--compress-mode=size")},
            "from 525 to 550",
        ),
        ({}, {"needs": ["libcuda.so.1"]}, "now links the driver"),
        ({}, {"tag": "py3-none-manylinux_2_34_x86_64"}, "glibc went from 2.28 to 2.34"),
        ({}, {"python": ">=3.12"}, "Lost Python 3.10 and 3.11"),
        ({}, {"tag": "cp310-cp310-manylinux_2_28_x86_64"}, "Lost Python 3.11 onward"),
        ({"requires": ["torch>=2.9"]}, {"requires": ["torch>=2.10"]}, "now requires torch>=2.10"),
        ({"files": {"demo/ops.py": ""}}, {}, "Lost the modules demo.ops"),
    ],
)
def test_a_loss_breaks_and_the_matching_gain_does_not(release, old, new, words):
    assert words in breaks(release(**old), release(**new))
    assert breaks(release(**new), release(**old)) == ""


def test_another_platform_or_cuda_major_breaks(release):
    arm = release(tag="py3-none-manylinux_2_28_aarch64")
    assert "Lost the platform linux-x86_64" in breaks(release(), arm)
    old, new = (release(needs=[f"libcudart.so.{major}"]) for major in (12, 13))
    assert "links went from 12 to 13" in breaks(old, new)


def test_libraries_and_private_modules(release, compiler):
    library = compiler.library()
    old = release(files={"demo/extra.so": library})
    assert "Lost the libraries demo/extra.so" in breaks(old, release())
    assert breaks(old, release(files={"demo/renamed.so": library})) == ""
    bundled = release(files={"demo.libs/libz-1a2b3c4d.so.1": library, "demo/_private.py": ""})
    assert breaks(bundled, release()) == ""


def test_a_new_exception_does_not_hide_lost_kernels(wheel, compiler):
    scale = compiler.cuda("scale", "8.0;9.0")
    old = wheel(compiler.library(scale, compiler.cuda("shift", "8.0;9.0")))
    exception = GpuException(parse_targets("8.0"), "dropped", kernel="*shift*")
    record = BuildRecord(Label("cu128"), Cuda(12, 8), parse_targets("8.0;9.0"), (exception,))
    new = wheel(compiler.library(scale, compiler.cuda("shift", "8.0")), record=record)
    assert breaks(old, new) == "Lost kernels on 9.0 (H100): shift_rows."


def test_the_command(cli, release):
    code, text = cli("diff", release(), release("8.0"))
    assert code == 1
    assert "breaks  Lost 9.0 (H100)" in text
    code, output = cli("diff", release("8.0"), release(), "--json")
    assert (code, output["ok"]) == (0, True)
    assert [change["kind"] for change in output["changes"]] == ["gpu", "size"]
