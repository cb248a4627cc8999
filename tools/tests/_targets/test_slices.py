"""A slice keeps exactly what the GPU rules would load."""

from hypothesis import given, settings
from hypothesis import strategies as st

from wheelmill._profile.gpu_support import kept_in_slice
from wheelmill._targets.gpus import (
    FUTURE_GPU,
    Arch,
    Target,
    best_code,
    format_targets,
    parse_targets,
    runs_on,
)
from wheelmill._targets.toolkits import KNOWN_GPUS, gpus_named

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=500)
CODES = "75 80 86 87 89 90 90a 100 100a 100f 103 103a 103f 110 120 120a 120f 121"
ARCHES = st.sampled_from([target.arch for target in parse_targets(CODES)])
TARGETS = st.builds(Target, ARCHES, st.sampled_from(["cubin", "ptx"]))
HELD = st.sets(TARGETS, max_size=10)


def kept(held, promised):
    return format_targets(kept_in_slice(parse_targets(held), parse_targets(promised)))


@seeded
@given(HELD, st.sets(TARGETS, min_size=1, max_size=4))
def test_each_promised_gpu_loads_what_it_did(held, promised):
    left = kept_in_slice(held, promised)
    assert left <= held
    for gpu in gpus_named(promised):
        assert best_code(left, gpu) == best_code(held, gpu)
    assert kept_in_slice(left, promised) == left


@seeded
@given(HELD, st.sets(st.builds(Target, ARCHES), min_size=1, max_size=4))
def test_nothing_else_is_kept(held, promised):
    for code in kept_in_slice(held, promised):
        # It is the driver's choice, or differs from that in its suffix alone.
        choices = (best_code(held, gpu) for gpu in gpus_named(promised) if runs_on(code, gpu))
        assert (code.kind, code.arch.plain) in {(best.kind, best.arch.plain) for best in choices}


@seeded
@given(HELD, st.sampled_from([Arch(8, 0), Arch(9, 0), Arch(12, 0)]))
def test_with_ptx_promised_later_gpus_run_whatever_they_ran(held, arch):
    left = kept_in_slice(held, [Target(arch, "ptx")])
    for gpu in (gpu for gpu in KNOWN_GPUS if gpu >= arch):
        assert bool(best_code(left, gpu)) == bool(best_code(held, gpu))
    if any(code.kind == "ptx" and not code.arch.suffix and code.arch <= arch for code in held):
        assert best_code(left, FUTURE_GPU)


def test_examples():
    assert kept("7.5;8.0;9.0+PTX", "8.6") == "8.0"
    assert kept("7.5;8.0;9.0+PTX", "12.0") == "90-virtual"
    assert kept("8.0+PTX;9.0+PTX", "9.0+PTX") == "9.0+PTX"
    assert kept("9.0;9.0a;10.0", "9.0") == "9.0;9.0a"
    assert kept("10.0f;10.0a;10.3", "10.3") == "10.3"
    assert kept("9.0a", "8.0") == ""
    assert kept("9.0a", "8.0+PTX") == "9.0a"
