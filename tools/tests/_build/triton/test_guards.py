"""Real Triton compiles; only the driver is a fake. A near miss must never be launched."""

import importlib
import random
import shutil
import struct
import sys

import pytest

from helpers.precompiling import import_afresh, precompile, write_package
from helpers.projects import replace_in

torch = pytest.importorskip("torch")
tl = pytest.importorskip("triton.language")
# Triton imports this late, and fails if TRITON_INTERPRET has changed since its own import.
pytest.importorskip("triton.experimental.gluon")
pytestmark = pytest.mark.toolchain

KERNELS = """
from collections import namedtuple
from probe import helpers

View = namedtuple("View", "tensor stride")
Swapped = namedtuple("Swapped", "stride tensor")
SHIFT = tl.constexpr(3)

@triton.jit
def double(x):
    return x * 2

@triton.jit
def halve(x):
    return x / 2

@triton.jit(do_not_specialize=["free"])
def probe(out, view, extra, count, free, wide: tl.int64, factor, flag, boxed,
          STEP: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, MODE: tl.constexpr = "add"):
    places = tl.arange(0, BLOCK)
    x = tl.load(view.tensor + places * view.stride, mask=places < count).to(KIND)
    if flag:
        x = helpers.negate(x)
    tl.store(out + places, STEP(x) * factor + free + wide + boxed + SHIFT)

FAST = tl.constexpr(os.environ.get("PROBE_FAST") == "1")

@triton.jit
def moody(out):
    tl.store(out, FAST + 1)

@triton.jit
def plain(out, count):
    tl.store(out + tl.arange(0, 16), helpers.negate(count) + SHIFT)
"""
HELPERS = "@triton.jit\ndef negate(x):\n    return -x\n"
ARGUMENTS = """
from probe import kernels

def usual(**changes):
    x = torch.empty(64)
    given = dict(out=x, view=kernels.View(x, 1), extra=None, count=32, free=16, wide=5, factor=0.5)
    given |= dict(flag=True, boxed=tl.constexpr(4), STEP=kernels.double, KIND=tl.float32, BLOCK=64)
    return given | dict(num_warps=2) | changes
"""
SCRIPT = """
from probe.arguments import usual
precompiled("probe.kernels:probe")[(1,)](**usual())
precompiled("probe.kernels:moody")[(1,)](torch.empty(1))
for count in (16, 17):
    precompiled("probe.kernels:plain")[(1,)](torch.empty(16), count)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    modules = {"kernels": KERNELS, "helpers": HELPERS, "arguments": ARGUMENTS, "script": SCRIPT}
    package = write_package(tmp_path_factory.mktemp("site"), "probe", **modules)
    precompile(package)
    return package


@pytest.fixture
def package(built, tmp_path):
    return shutil.copytree(built, tmp_path / "probe")


def open_probe(package, monkeypatch):
    precompiled, launches = import_afresh(package, monkeypatch)
    arguments = importlib.import_module("probe.arguments")
    return precompiled("probe.kernels:probe"), arguments.usual, arguments.kernels, launches


def test_a_match_passes_what_the_cubin_takes(package, monkeypatch):
    probe, usual, _, launches = open_probe(package, monkeypatch)
    given = usual(count=-48, free=1, wide=-7, factor=1.5, flag=False)
    assert probe.try_launch(lambda meta: (meta["BLOCK"], 2), **given) is None
    address, (launch,) = given["out"].data_ptr(), launches
    assert launch.grid == (64, 2, 1)
    assert launch.parameters == struct.pack("QQiiqf?QQ", address, address, -48, 1, -7, 1.5, 0, 0, 0)
    assert probe.last_launch == "precompiled"


NEAR_MISSES = {
    "out is a tensor of torch.float16": lambda k: {"out": torch.empty(64).half()},
    "out is not aligned to 16": lambda k: {"out": torch.empty(64)[2:]},
    "out is not on the current GPU": lambda k: {"out": Elsewhere(torch.empty(64))},
    "out is an int32": lambda k: {"out": 16},
    "view[0] is not aligned": lambda k: {"view": k.View(torch.empty(64)[1:], 1)},
    "view[1] is 2, not 1": lambda k: {"view": k.View(torch.empty(64), 2)},
    "view[1] is a bool": lambda k: {"view": k.View(torch.empty(64), True)},
    "view is a tuple of stride/tensor": lambda k: {"view": k.Swapped(torch.empty(64), 1)},
    "view is a tuple of 2": lambda k: {"view": (torch.empty(64), 1)},
    "extra is a tensor": lambda k: {"extra": torch.empty(1)},
    "count is no multiple of 16": lambda k: {"count": 40},
    "count is an int64": lambda k: {"count": 2**31},
    "count is a float": lambda k: {"count": 32.0},
    "free is an int64": lambda k: {"free": -(2**31) - 1},
    "wide is too large": lambda k: {"wide": 2**64},
    "factor is an int32": lambda k: {"factor": 2},
    "flag is an int32": lambda k: {"flag": 1},
    "boxed is 5, not 4": lambda k: {"boxed": tl.constexpr(5)},
    "boxed is an int32": lambda k: {"boxed": 4},
    "STEP is probe.kernels.halve": lambda k: {"STEP": k.halve},
    "KIND is tl.fp16": lambda k: {"KIND": tl.float16},
    "BLOCK is 32": lambda k: {"BLOCK": 32},
    "BLOCK is 64.0": lambda k: {"BLOCK": 64.0},
    "MODE is 'sub'": lambda k: {"MODE": "sub"},
    "num_warps is 4": lambda k: {"num_warps": 4},
    "num_stages is given": lambda k: {"num_stages": 5},
}


class Elsewhere(torch.Tensor):
    def get_device(self):
        return 1


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_refused_even_after_a_match(built, monkeypatch, reason):
    probe, usual, kernels, launches = open_probe(built, monkeypatch)
    assert probe.try_launch((1,), **usual()) is None
    assert reason in probe.try_launch((1,), **usual(**NEAR_MISSES[reason](kernels)))
    assert len(launches) == 1


def prepared_probe(package, monkeypatch):
    probe, usual, kernels, launches = open_probe(package, monkeypatch)
    blank = importlib.import_module("probe._precompiled").Blank
    rest = {name: value for name, value in usual().items() if name not in ("out", "view")}
    launch = probe.prepare((3,), blank("out"), kernels.View(blank("x"), 1), **rest)
    monkeypatch.setenv("PRECOMPILED_TRITON", "only")
    same = torch.empty(64)
    launch({"out": same, "x": same})
    return probe, launch, kernels, launches


def test_a_prepared_launch_passes_new_tensors_and_reads_nothing_else_again(built, monkeypatch):
    probe, launch, _, launches = prepared_probe(built, monkeypatch)
    monkeypatch.setattr(probe, "try_launch", None)
    out, x = torch.empty(64), torch.empty(64)
    launch({"x": x, "out": out, "unused": out})
    first, second = launches
    assert second.grid == first.grid == (3, 1, 1)
    addresses = struct.pack("QQ", out.data_ptr(), x.data_ptr())
    assert second.parameters == addresses + first.parameters[len(addresses) :]


@pytest.mark.parametrize(
    "reason", [reason for reason in NEAR_MISSES if reason.startswith("out")][:3]
)
def test_a_prepared_launch_refuses_another_kind_of_tensor(built, monkeypatch, reason):
    _, launch, kernels, launches = prepared_probe(built, monkeypatch)
    with pytest.raises(RuntimeError, match=reason):
        launch({"x": torch.empty(64), **NEAR_MISSES[reason](kernels)})
    assert len(launches) == 1


def test_a_prepared_launch_goes_to_the_jit_as_others_do(built, monkeypatch):
    probe, launch, kernels, launches = prepared_probe(built, monkeypatch)
    by_jit, tensors = [], {"out": torch.empty(64), "x": torch.empty(64)}
    monkeypatch.setattr(kernels.probe, "run", lambda out, view, **rest: by_jit.append(view.tensor))
    monkeypatch.setenv("PRECOMPILED_TRITON", "off")
    launch(tensors)
    monkeypatch.delenv("PRECOMPILED_TRITON")
    kernels.SHIFT = tl.constexpr(4)
    launch(tensors)
    assert "SHIFT is 4" in probe.last_launch
    assert [tensor is tensors["x"] for tensor in by_jit] == [True, True]
    assert len(launches) == 1


def test_whatever_matches_triton_would_have_specialised_at_least_as_far(built, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    probe, usual, kernels, _ = open_probe(built, monkeypatch)
    backend = make_backend(GPUTarget("cuda", 80, 32))
    bind = create_function_from_signature(probe.jit.signature, probe.jit.params, backend)
    chance, x, matches = random.Random(0), torch.empty(64), 0
    values = [0, 1, 2, 16, -16, 17, 2**31 - 16, 2**31, 2**63, 1.0, True, None, x, x[1:], x[4:]]
    values += [x.int(), kernels.View(x, 1), kernels.View(x, 16), kernels.View(x[1:], 1)]
    for _ in range(1000):
        name = chance.choice(["out", "view", "extra", "count", "free", "factor", "flag", "boxed"])
        given = usual(**{name: chance.choice(values)})
        is_same = bind(**given)[1] == bind(**usual())[1]
        assert (probe.try_launch((1,), **given) is None) == is_same, (name, given[name])
        matches += is_same
    assert 100 < matches < 900


def test_the_cubin_that_assumes_most_is_taken_and_triton_is_not_needed(built, monkeypatch):
    precompiled, launches = import_afresh(built, monkeypatch)
    plain = precompiled("probe.kernels:plain")
    for count in (32, 33, 1, 48):
        plain[(1,)](torch.empty(16), count)
    aligned, general, one, again = (launch.parameters for launch in launches)
    assert [struct.unpack_from("Qi", p)[1] for p in (aligned, general, one, again)] == [
        32,
        33,
        1,
        48,
    ]
    assert "probe.kernels" not in sys.modules
    plain[(0,)](torch.empty(16), 1)
    assert len(launches) == 4


def why_plain_is_refused(package, monkeypatch, *arguments, grid=(1,), **driver):
    precompiled, _ = import_afresh(package, monkeypatch, **driver)
    return precompiled("probe.kernels:plain").try_launch(grid, torch.empty(16), 16, *arguments)


def test_the_gpu_the_grid_and_the_parameters_are_guarded(built, monkeypatch):
    assert why_plain_is_refused(built, monkeypatch, gpu=(8, 9)) is None
    for gpu in ((7, 5), (8, 7), (9, 0)):
        assert "no precompiled kernels for a GPU" in why_plain_is_refused(
            built, monkeypatch, gpu=gpu
        )
    assert "shared memory" in why_plain_is_refused(built, monkeypatch, shared_memory=-1)
    assert "no GPU takes" in why_plain_is_refused(built, monkeypatch, grid=(2**32 + 1,))
    assert "do not fit" in why_plain_is_refused(built, monkeypatch, 3)


@pytest.mark.parametrize("module", ["kernels", "helpers"])
def test_a_changed_source_is_noticed(package, monkeypatch, module):
    replace_in(package / f"{module}.py", "import os", "import os ")
    assert f"source of probe.{module} has changed" in why_plain_is_refused(package, monkeypatch)


def test_a_damaged_cubin_is_not_loaded(package, monkeypatch):
    for cubin in package.glob("*/*/plain-*.cubin"):
        cubin.write_bytes(cubin.read_bytes()[:-1])
    assert "is damaged" in why_plain_is_refused(package, monkeypatch)


def test_tritons_variables_are_guarded(built, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert "TRITON_F32_DEFAULT is ieee" in why_plain_is_refused(built, monkeypatch)


def test_globals_are_guarded(built, monkeypatch):
    probe, usual, kernels, _ = open_probe(built, monkeypatch)
    assert probe.try_launch((1,), **usual()) is None
    kernels.SHIFT = tl.constexpr(4)
    assert "probe.kernels:SHIFT is 4, not 3" in probe.try_launch((1,), **usual())

    probe, usual, kernels, _ = open_probe(built, monkeypatch)
    kernels.helpers.negate = kernels.halve
    assert "probe.helpers:negate is probe.kernels.halve" in probe.try_launch((1,), **usual())


def test_a_global_that_the_machine_decides_is_looked_up(built, monkeypatch):
    for value, reason in (("0", None), ("1", "probe.kernels:FAST is True, not False")):
        monkeypatch.setenv("PROBE_FAST", value)
        precompiled, _ = import_afresh(built, monkeypatch)
        assert precompiled("probe.kernels:moody").try_launch((1,), torch.empty(1)) == reason


def test_the_jit_stands_in_and_the_user_can_ask_why(built, monkeypatch, capsys):
    probe, usual, kernels, _ = open_probe(built, monkeypatch)
    by_jit = []
    monkeypatch.setattr(kernels.probe, "run", lambda **given: by_jit.append(given["count"]))
    monkeypatch.setenv("PRECOMPILED_TRITON", "log")
    for count in (16, 32, 7, 9):
        probe[(1,)](**usual(count=count))
    missed = (
        "JIT, since no precompiled launch matches (for the nearest, count is no multiple of 16)"
    )
    assert (by_jit, probe.last_launch) == ([7, 9], missed)
    assert capsys.readouterr().err == f"{probe.name}: precompiled\n{probe.name}: {missed}\n"
    monkeypatch.setenv("PRECOMPILED_TRITON", "off")
    probe[(1,)](**usual())
    assert by_jit[-1] == 32
    monkeypatch.setenv("PRECOMPILED_TRITON", "only")
    with pytest.raises(RuntimeError, match="count is no multiple"):
        probe[(1,)](**usual(count=7))


def test_without_the_builds_files_the_jit_is_used(package, monkeypatch):
    probe, usual, kernels, _ = open_probe(package, monkeypatch)
    shutil.rmtree(package / "_precompiled_kernels")
    del sys.modules["probe._precompiled_kernels"]
    importlib.invalidate_caches()
    monkeypatch.setattr(kernels.probe, "run", lambda **given: None)
    probe[(1,)](**usual())
    assert probe.last_launch == "JIT, since this installation holds no precompiled kernels"
