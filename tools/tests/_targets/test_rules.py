import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import GPU_MODELS, TEGRA, Target, best_code, parse_targets, runs_on
from wheelmill._targets.toolkits import (
    BUILD_TOOLKITS,
    KNOWN_GPUS,
    driver_for_cubins,
    driver_for_gpu,
    driver_for_ptx,
    gpus_named,
    toolkit_of_ptx,
)

seeded = settings(derandomize=True, database=None, deadline=None)
gpus = st.sampled_from(sorted(KNOWN_GPUS))
arches = st.sampled_from(
    sorted(frozenset().union(*(toolkit.arches for toolkit in BUILD_TOOLKITS.values())))
)
codes = st.builds(Target, arches, st.sampled_from(["cubin", "ptx"]))


@pytest.mark.parametrize(
    ("code", "runs", "fails"),
    [
        ("8.0", "8.0 8.6 8.9", "7.5 8.7 9.0"),
        ("8.6", "8.6 8.9", "8.0 8.7"),
        ("8.7", "8.7", "8.6 8.9"),
        ("9.0a", "9.0", "8.9 10.0"),
        ("10.0", "10.0 10.3", "10.1 11.0 12.0"),
        ("10.0a", "10.0", "10.3"),
        ("10.0f", "10.0 10.3 10.7", "10.1 11.0 12.0"),
        ("12.0f", "12.0 12.1", "10.3"),
        ("80-virtual", "8.0 8.7 9.0 12.1", "7.5"),
        ("90a-virtual", "9.0", "10.0"),
        ("100f-virtual", "10.0 10.3", "12.0"),
    ],
)
def test_nvidias_compatibility_rules(code, runs, fails):
    (target,) = parse_targets(code)
    assert all(runs_on(target, gpu.arch) for gpu in parse_targets(runs))
    assert not any(runs_on(target, gpu.arch) for gpu in parse_targets(fails))


@seeded
@given(codes, gpus)
def test_code_runs_on_its_own_gpu_and_on_no_earlier_one(code, gpu):
    assert runs_on(code, code.arch.plain)
    assert gpu >= code.arch.plain or not runs_on(code, gpu)


@seeded
@given(codes, gpus)
def test_a_cubin_or_a_suffix_never_widens_the_reach(code, gpu):
    if runs_on(code, gpu):
        assert runs_on(Target(code.arch.plain, code.kind), gpu)
        assert runs_on(Target(code.arch, "ptx"), gpu)


@seeded
@given(arches, gpus)
def test_a_cubin_crosses_neither_a_major_nor_the_line_to_tegra(arch, gpu):
    if runs_on(Target(arch), gpu) and arch.plain != gpu:
        assert arch.major == gpu.major
        assert TEGRA.isdisjoint({arch.plain, gpu})


@seeded
@given(st.sets(codes, max_size=6), gpus)
def test_the_best_code_runs_and_is_a_cubin_where_one_does(choices, gpu):
    usable = {code for code in choices if runs_on(code, gpu)}
    best = best_code(choices, gpu)
    assert best in usable if usable else best is None
    if any(code.kind == "cubin" for code in usable):
        assert best.kind == "cubin"


@seeded
@given(st.sets(codes, max_size=6))
def test_building_a_list_keeps_its_promise(targets):
    assert all(best_code(targets, gpu) for gpu in gpus_named(targets))


@seeded
@given(st.lists(st.builds(Cuda, st.integers(8, 15), st.integers(0, 9)), min_size=2, max_size=2))
def test_a_later_toolkit_never_needs_an_earlier_driver(toolkits):
    old, new = sorted(toolkits)
    assert driver_for_cubins(old) <= driver_for_cubins(new) <= driver_for_ptx(new)
    assert driver_for_ptx(old) <= driver_for_ptx(new)


def test_driver_floors():
    toolkits = [Cuda(11, 8), Cuda(12, 6), Cuda(12, 8), Cuda(12, 9), Cuda(13, 0)]
    assert list(map(driver_for_cubins, toolkits)) == [450, 525, 525, 525, 580]
    assert list(map(driver_for_ptx, toolkits)) == [520, 560, 570, 575, 580]
    assert [toolkit_of_ptx(*isa) for isa in [(7, 8), (8, 5), (8, 7), (8, 8), (9, 0)]] == toolkits


def test_a_gpu_needs_the_driver_of_its_first_toolkit():
    floors = [driver_for_gpu(gpu.arch) for gpu in parse_targets("5.2;9.0a;10.1;10.7")]
    assert floors[:3] == [0, 520, 570]
    assert floors[3] > 580


def test_every_real_gpu_is_a_target_of_some_toolkit():
    assert {gpu.arch for gpu in GPU_MODELS} <= KNOWN_GPUS
