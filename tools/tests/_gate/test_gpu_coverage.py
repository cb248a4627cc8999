import tomllib

import pytest

from helpers.verdicts import assert_sound, findings, only
from helpers.wheelcraft import LIBRARY
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import Label
from wheelmill._wheel.record import BuildRecord, GpuException

HOPPER_ONLY = GpuException(parse_targets("9.0a"), "uses wgmma", source="csrc/shift*.cu")


@pytest.fixture
def built_for(wheel, compiler):
    def make(gpus, **options):
        return wheel(compiler.library(compiler.cuda("scale", gpus)), **options)

    return make


@pytest.fixture
def with_hopper_file(wheel, compiler):
    def make(gpus="8.0;9.0", named=True, **options):
        hopper = compiler.cuda("shift", "9.0a", named=named)
        return wheel(compiler.library(compiler.cuda("scale", gpus), hopper), **options)

    return make


def printed_exceptions(message):
    tables = tomllib.loads(message.partition("\n")[2])["tool"]["wheelmill"]["gpu-exceptions"]
    return tuple(map(GpuException.from_table, tables))


def test_a_promised_gpu_is_absent(built_for):
    assert_sound(built_for("8.0;9.0"), "8.0;9.0")
    message = only("error", "gpu-coverage/gap", built_for("8.0"), "8.0;9.0")
    assert f"{LIBRARY} has no code for 9.0 (H100)" in message
    assert "no kernel image" in message


def test_a_cubin_keeps_the_promise_of_later_gpus_of_its_major(built_for):
    assert_sound(built_for("8.0"), "8.6;8.9")


def test_one_source_file_lacks_a_gpu(wheel, compiler):
    scale = compiler.cuda("scale", "8.0;9.0")
    assert_sound(wheel(compiler.library(scale, compiler.cuda("shift", "8.0;9.0"))), "8.0;9.0")
    uneven = wheel(compiler.library(scale, compiler.cuda("shift", "8.0")))
    assert "1 of 2 source files (the file with shift_rows)" in only(
        "error", "gpu-coverage/gap", uneven, "8.0;9.0"
    )
    assert "no code for 9.0" in only("warning", "gpu-coverage/gap", uneven)


def test_a_file_with_no_kernels_needs_no_gpu(wheel, compiler):
    objects = (compiler.cuda("scale", "8.0;9.0"), compiler.cuda("no_kernels", "8.0"))
    assert_sound(wheel(compiler.library(*objects)), "8.0;9.0", is_build=True)


def test_sm_100a_does_not_cover_10_3(built_for):
    assert_sound(built_for("10.0"), "10.0;10.3")
    assert_sound(built_for("10.0a"), "10.0")
    assert "runs on 10.0 alone" in only(
        "error", "gpu-coverage/gap", built_for("10.0a"), "10.0;10.3"
    )
    assert "10.3" in only("error", "gpu-coverage/gap", built_for("10.0a"), "10.0f")


def test_sm_80_does_not_cover_tegra(built_for):
    assert_sound(built_for("8.0;8.7"), "8.0;8.7")
    assert "Tegra" in only("error", "gpu-coverage/gap", built_for("8.0"), "8.0;8.7")


def test_a_build_ignored_the_list(built_for):
    assert_sound(built_for("8.0"), "8.0", is_build=True)
    assert "sm_90" in only("warning", "gpu-coverage/extra-code", built_for("8.0;9.0"), "8.0")
    assert "ignored the GPU list" in only(
        "error", "gpu-coverage/extra-code", built_for("8.0;9.0"), "8.0", is_build=True
    )
    gap, extra = findings(built_for("8.0"), "9.0", is_build=True)
    assert (gap.severity, extra.severity) == ("error", "error")
    assert "ignored the GPU list" in gap.message


def test_a_cuda_wheel_has_no_device_code(wheel, compiler, built_for):
    cpu_only = compiler.library()
    assert_sound(built_for("8.0", version="1.0+cu128"))
    assert_sound(wheel(cpu_only))
    assert_sound(
        wheel(tag="py3-none-any", record=BuildRecord(Label("pure"), None, ())), is_build=True
    )
    assert "CPU only" in only("error", "gpu-coverage/no-kernels", wheel(cpu_only), "9.0")
    only("error", "gpu-coverage/no-kernels", wheel(cpu_only, version="1.0+cu128"))
    only(
        "warning",
        "gpu-coverage/no-kernels",
        wheel({LIBRARY: cpu_only, "demo/jit.cu": ""}, version="1.0+cu128"),
    )


def test_kernels_are_empty_on_one_target(wheel, compiler):
    path = wheel(compiler.library(compiler.cuda("guarded", "8.0;9.0", named=True)))
    assert "empty for sm_80: guarded_rows (1 in all)" in only(
        "warning", "gpu-coverage/empty-kernel", path, "8.0;9.0"
    )
    declared = GpuException(parse_targets("9.0"), "needs Hopper", kernel="*guarded*")
    objects = compiler.cuda("guarded", "8.0;9.0", named=True), compiler.cuda("scale", "8.0;9.0")
    assert_sound(wheel(compiler.library(*objects)), "8.0;9.0", gpu_exceptions=(declared,))


def test_promised_ptx_must_be_there_and_plain(built_for):
    assert_sound(built_for("8.0+PTX;9.0a"), "8.0+PTX;9.0", is_build=True)
    only("error", "gpu-coverage/no-ptx", built_for("8.0"), "8.0+PTX")
    only("error", "gpu-coverage/no-ptx", built_for("9.0a+PTX"), "9.0+PTX")


def test_ptx_in_place_of_a_cubin_fails_only_a_build(built_for):
    path = built_for("80-virtual")
    assert {finding.severity for finding in findings(path, "8.0")} == {"warning"}
    assert "only by PTX" in findings(path, "8.0", is_build=True)[0].message


def test_the_promise_comes_from_the_name_or_the_record(built_for):
    assert_sound(built_for("8.0;8.7", version="1.0+cu128.sm80"))
    only("error", "gpu-coverage/gap", built_for("8.0", version="1.0+cu128.sm90"))
    only(
        "error",
        "gpu-coverage/gap",
        built_for("8.0", record=BuildRecord(Label("cu128"), Cuda(12, 8), parse_targets("8.0;9.0"))),
    )


@pytest.mark.parametrize(("named", "selector"), [(True, "source"), (False, "kernel")])
def test_the_printed_exception_makes_a_hopper_only_file_pass(with_hopper_file, named, selector):
    path = with_hopper_file(named=named)
    (exception,) = printed_exceptions(only("error", "gpu-coverage/gap", path, "8.0;9.0"))
    assert "shift" in getattr(exception, selector)
    assert_sound(path, "8.0;9.0", gpu_exceptions=(exception,), is_build=True)


def test_the_printed_exception_makes_a_whole_library_pass(wheel, compiler):
    common, hopper = compiler.cuda("scale", "8.0;9.0"), compiler.cuda("shift", "9.0a", named=False)
    path = wheel({LIBRARY: compiler.library(common), "demo/h[1].so": compiler.library(hopper)})
    exceptions = printed_exceptions(only("error", "gpu-coverage/gap", path, "8.0;9.0"))
    assert_sound(path, "8.0;9.0", gpu_exceptions=exceptions)


def test_one_declaration_serves_every_variant(with_hopper_file, built_for):
    for gpus, make in (
        ("8.0;9.0", with_hopper_file),
        ("9.0", with_hopper_file),
        ("8.0", built_for),
    ):
        record = BuildRecord(Label("cu128"), Cuda(12, 8), parse_targets(gpus), (HOPPER_ONLY,))
        assert_sound(make(gpus, record=record), is_build=True)


def test_an_exception_excuses_no_more_than_it_names(with_hopper_file, built_for):
    wider = GpuException(parse_targets("8.0;9.0a"), "wrong", source="csrc/*.cu")
    only("error", "gpu-coverage/gap", with_hopper_file(), "8.0;9.0", gpu_exceptions=(wider,))
    everything = GpuException(parse_targets("8.0"), "too wide", library="*")
    message = only(
        "error",
        "gpu-coverage/all-excused",
        built_for("8.0"),
        "8.0;9.0",
        gpu_exceptions=(everything,),
    )
    assert "no device code at all for 9.0" in message


def test_stale_exceptions_are_reported(wheel, compiler, built_for):
    declared = {"gpu_exceptions": (HOPPER_ONLY,)}
    assert "matches no device code" in only(
        "warning", "gpu-coverage/stale-exception", built_for("9.0"), "9.0", **declared
    )
    ported = wheel(compiler.library(compiler.cuda("shift", "8.0;9.0", named=True)))
    assert "is not needed" in only(
        "warning", "gpu-coverage/stale-exception", ported, "8.0;9.0", **declared
    )


def test_an_unknown_entry_never_passes(wheel, compiler):
    data = bytearray(compiler.library(compiler.cuda("scale", "8.0;9.0")).read_bytes())
    data[data.index(b"\x50\xed\x55\xba") + 16] = 0x40
    path = wheel(bytes(data))
    assert "kind 0x40" in only("error", "gpu-coverage/unreadable", path, "9.0")
    assert "kind 0x40" in only("warning", "gpu-coverage/unreadable", path)


def test_nvidias_libraries_are_judged_as_a_whole(wheel, compiler):
    split = compiler.library(compiler.cuda("scale", "9.0"), compiler.cuda("shift", "8.0"))
    path = wheel({"demo.libs/libcublas-1a2b3c4d.so.12": split})
    assert_sound(path, "8.0;9.0")
    only("error", "gpu-coverage/gap", path, "7.5")


def test_nvidias_kernels_do_not_stand_in_for_a_builds_own(wheel, compiler):
    kernels = compiler.library(compiler.cuda("scale", "8.0;9.0"))
    bundled = {"demo.libs/libcublas-1a2b3c4d.so.12": kernels}
    assert_sound(wheel({LIBRARY: kernels, **bundled}), "8.0;9.0", is_build=True)
    cpu_only = wheel({LIBRARY: compiler.library(), **bundled})
    assert "other than NVIDIA's demo.libs/libcublas" in only(
        "error", "gpu-coverage/no-kernels", cpu_only, "8.0;9.0"
    )
    assert_sound(cpu_only, "8.0;9.0", has_kernels=False, is_build=True)
    only("error", "gpu-coverage/no-kernels", wheel(bundled), "8.0;9.0", is_build=True)


def test_a_file_for_other_gpus_only_is_a_gap_in_a_promise_alone(with_hopper_file):
    assert_sound(with_hopper_file())
    only("error", "gpu-coverage/gap", with_hopper_file(), "8.0;9.0")


def test_an_entry_holds_code_for_another_gpu_than_its_header_names(cli, wheel, compiler):
    data = bytearray(compiler.library(compiler.cuda("scale", "8.0")).read_bytes())
    assert_sound(wheel(bytes(data)))
    data[data.index(b"\x50\xed\x55\xba") + 16 + 28] = 90
    path = wheel(bytes(data))
    for gpus in (None, "9.0"):
        assert "sm_80 under a header for sm_90" in only(
            "error", "gpu-coverage/wrong-header", path, gpus
        )
    assert cli("doctor", path, "--gpus", "H100")[0] == 1


def test_the_label_is_held_to_whatever_else_was_promised(built_for):
    def labelled(code, recorded):
        record = BuildRecord(Label("cu128.sm90"), Cuda(12, 8), parse_targets(recorded))
        return built_for(code, version="1.0+cu128.sm90", record=record)

    assert_sound(labelled("9.0", "9.0"), is_build=True)
    assert "names 9.0 (H100), but it has no code" in only(
        "error", "gpu-coverage/label", labelled("8.0", "8.0")
    )
    assert "its record says 8.0" in only("error", "gpu-coverage/label", labelled("8.0;9.0", "8.0"))
    only("error", "gpu-coverage/label", built_for("8.0", version="1.0+cu128.sm90"), "8.0")


def test_ptx_that_lies_in_relocatable_code(wheel, compiler):
    assert_sound(wheel(compiler.relocatable("scale", "8.0+PTX")), "8.0+PTX")
    only("error", "gpu-coverage/no-ptx", wheel(compiler.relocatable("scale", "8.0")), "8.0+PTX")


def test_a_kernel_that_is_empty_everywhere_has_a_prologue_on_8_7(wheel, compiler):
    assert_sound(wheel(compiler.library(compiler.cuda("with_empty", "8.0;8.7"))), "8.0;8.7")
    guarded = wheel(compiler.library(compiler.cuda("guarded", "8.7;9.0")))
    assert "guarded_rows (1 in all)" in only(
        "warning", "gpu-coverage/empty-kernel", guarded, "8.7;9.0"
    )
