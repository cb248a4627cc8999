import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.verdicts import refused
from wheelmill._base.process import run
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import (
    Arch,
    Target,
    for_cmake,
    for_nvcc,
    for_torch,
    format_targets,
    parse_targets,
)
from wheelmill._targets.toolkits import BUILD_TOOLKITS, why_toolkit_cannot_target

ARCHES = sorted(frozenset().union(*(toolkit.arches for toolkit in BUILD_TOOLKITS.values())))
TARGETS = st.builds(Target, st.sampled_from(ARCHES), st.sampled_from(["cubin", "ptx"]))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("8.0", "8.0"),
        ("80", "8.0"),
        ("sm_80", "8.0"),
        ("SM80", "8.0"),
        ("9.0a", "9.0a"),
        ("100f", "10.0f"),
        ("12.0+PTX", "12.0+PTX"),
        ("12.0 + ptx", "12.0+PTX"),
        ("120-real", "12.0"),
        ("120-virtual", "120-virtual"),
        ("compute_90", "90-virtual"),
        ("120-real;120-virtual", "12.0+PTX"),
        ("H100", "9.0"),
        ("RTX 4090 a100,l40s", "8.0;8.9"),
        ("rtx5090 + PTX", "12.0+PTX"),
        ("NVIDIA A100-SXM4-80GB; NVIDIA GeForce RTX 3080 Ti", "8.0;8.6"),
        ("Jetson Orin", "8.7"),
        ("9.0, 8.6 8.0;;8.0", "8.0;8.6;9.0"),
    ],
)
def test_spellings(typed, meant):
    assert format_targets(parse_targets(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("8", "Did you mean '8.0'"),
        ("12", "Did you mean '12.0'"),
        ("H1000", "compute capability.*Did you mean 'H100'"),
        ("RTX 9999", "compute capability"),
        ("compute_90-real", "Write 9.0 for machine code"),
        ("9.0b", "compute capability"),
        ("8.10", "compute capability"),
        ("1.0", "compute capability"),
        (" ; ", "empty"),
    ],
)
def test_what_is_no_gpu_is_refused(typed, advice):
    with refused("bad-gpu", advice):
        parse_targets(typed)


def test_one_list_in_each_tools_spelling():
    targets = parse_targets("8.0 9.0a 12.0+PTX")
    assert for_torch(targets) == "8.0;9.0a;12.0+PTX"
    assert for_cmake(targets) == "80-real;90a-real;120-real;120-virtual"
    assert for_nvcc(targets) == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]


@settings(derandomize=True, database=None, max_examples=100)
@given(st.sets(TARGETS, min_size=1))
def test_written_lists_read_back_unchanged(targets):
    assert set(parse_targets(format_targets(targets))) == targets
    assert set(parse_targets(for_cmake(targets))) == targets


@pytest.mark.parametrize(
    ("cuda", "arch", "reason"),
    [
        ("12.8", Arch(12, 0), None),
        ("12.6", Arch(10, 0), "10.0 needs CUDA 12.8 or later"),
        ("12.8", Arch(10, 0, "f"), "10.0f needs CUDA 12.9 or later"),
        ("13.0", Arch(7, 0), "7.0 was dropped after CUDA 12.9"),
        ("13.0", Arch(10, 1), "CUDA 13 renamed 10.1 to 11.0"),
        ("12.8", Arch(8, 0, "a"), "no known toolkit targets 8.0a"),
    ],
)
def test_why_a_toolkit_cannot_target(cuda, arch, reason):
    assert why_toolkit_cannot_target(Cuda.parse(cuda), [Target(arch)]) == reason


@pytest.mark.parametrize(
    "cuda", ["12.8", *(pytest.param(v, marks=pytest.mark.integration) for v in ("12.6", "13.0"))]
)
def test_the_table_agrees_with_nvcc(cuda, toolchain_for):
    listed = run([toolchain_for(cuda).nvcc, "--list-gpu-code"], what="nvcc")
    assert {t.arch for t in parse_targets(listed)} == {
        a.plain for a in BUILD_TOOLKITS[Cuda.parse(cuda)].arches
    }
