"""What the build makes of a script's launches, with real Triton and no GPU or C compiler."""

import importlib
import json

import pytest

from helpers.precompiling import answer_of, import_afresh, precompile, write_package
from wheelmill._base.errors import StepError
from wheelmill._build.triton import Shipment
from wheelmill._targets.gpus import Arch

torch = pytest.importorskip("torch")
pytest.importorskip("triton")
pytestmark = pytest.mark.toolchain

TUNED = """
configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64, 128)]

def prune(configs, arguments, **rest):
    return [config for config in configs if config.kwargs["BLOCK"] <= len(arguments["out"])]

@precompiled
@triton.autotune(configs, key=["count"], prune_configs_by={"early_config_prune": prune})
@triton.heuristics({"IS_EVEN": lambda arguments: arguments["count"] % arguments["BLOCK"] == 0})
@triton.jit
def fill(out, count, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    tl.static_assert(BLOCK != 128)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, 1, mask=None if IS_EVEN else places < count)

@triton.jit
def unmarked(out):
    tl.store(out, 1)
"""
TUNED_SCRIPT = """
from tuned.kernels import fill, unmarked
with torch.cuda.device(0):
    fill[(1,)](torch.empty(128), 128)
if torch.cuda.get_device_capability() == (8, 9):
    fill[(1,)](torch.empty(128).half(), 128)
unmarked[(1,)](torch.empty(1))
"""
NAMED = {"tuned.kernels:fill": [{"BLOCK": 16}, {"BLOCK": 64}, {"BLOCK": 128}]}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    package = write_package(site, "tuned", kernels=TUNED, script=TUNED_SCRIPT)
    return package, precompile(package, gpus=(80, 89), configs=NAMED)


def test_named_configurations_ship_and_a_later_gpu_gets_only_what_is_new(tuned):
    package, shipment = tuned
    shipped = set()
    for path in package.glob("*/sm_*/*.json"):
        for cubin in json.loads(path.read_text())["kernels"]["tuned.kernels:fill"]["cubins"]:
            guards = cubin["guards"]
            shipped.add((path.parent.name, guards["out"]["kind"][-7:], guards["BLOCK"]["constant"]))
    kinds = (("sm_80", "float32"), ("sm_89", "float16"))
    assert shipped == {(*kind, block) for kind in kinds for block in ("16", "64")}
    notes = " ".join(shipment.notes)
    assert "Left out some configurations of tuned.kernels:fill for 8.0" in notes
    assert "`precompiled` is not on it: tuned.kernels:unmarked" in notes


def test_tuning_chooses_among_those_that_ship_and_keeps_to_the_pruning(tuned, monkeypatch):
    _, launches = import_afresh(tuned[0], monkeypatch, gpu=(8, 9))
    wrappers = importlib.import_module("tuned._precompiled_kernels.wrappers")

    def fewest_programs(launch):
        try:
            launch()
        except wrappers.MissError:
            return float("inf")
        return launches[-1].grid[0]

    def grid(meta):
        return (meta["count"] // meta["BLOCK"],)

    wrappers.time_on_gpu = fewest_programs
    fill = importlib.import_module("tuned.kernels").fill
    for out, programs in (
        (torch.empty(128), 2),
        (torch.empty(32), 2),
        (torch.empty(256).half(), 4),
    ):
        assert fill.try_launch(grid, out, len(out)) is None
        assert launches[-1].grid == (programs, 1, 1)
    assert "IS_EVEN is False" in fill.try_launch(grid, torch.empty(128), 120)


@pytest.mark.integration
def test_compiles_are_kept_and_a_damaged_one_is_made_again(tuned):
    package, _ = tuned
    first = answer_of(package, 80, configs=NAMED)
    assert first["said"].count("fill") == 1  # the one that fails
    for path in package.parent.glob("store/*"):
        path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    again = answer_of(package, 80, configs=NAMED)
    assert (again["said"].count("fill"), again["compiled"]) == (3, first["compiled"])


@pytest.mark.parametrize(
    ("configs", "complaint"),
    [
        ({"tuned.kernels:fil": [{"BLOCK": 16}]}, "mean 'tuned.kernels:fill'"),
        ({"tuned.kernels:fill": [{"BLOCK": 16}, {"BLOCK": 17}]}, "no configuration with"),
    ],
)
def test_a_config_that_names_nothing_is_an_error(tuned, configs, complaint):
    shipment = Shipment("script.py", configs)
    known = {"tuned.kernels:fill": [{"BLOCK": 16}]}
    shipment.add(Arch(8, 0), answer_of(tuned[0], 80, configs=known))
    with pytest.raises(StepError, match=complaint):
        list(shipment.files())


UNFIT = """
@triton.jit
def store(out, VALUE: tl.constexpr = 1):
    tl.store(out, 1)

@triton.jit
def broken(out):
    tl.store(out + tl.arange(0, 3), 1)

@triton.jit
def described(out):
    descriptor = tl.make_tensor_descriptor(out, [64, 64], [64, 1], [16, 16])
    descriptor.store([0, 0], tl.zeros([16, 16], tl.float32))

@triton.jit
def greedy(out, count):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros([64, 64], tl.float32)
    for step in range(count):
        sums += tl.dot(tl.load(out + places + step * 4096), tl.load(out + places - step * 4096))
    tl.store(out + places, sums)
"""
UNFIT_SCRIPT = """
from unfit import kernels
x = torch.empty(4096)
precompiled(kernels.store)[(1,)](x, num_ctas=2)
precompiled(kernels.store)[(1,)](x, launch_cooperative_grid=True)
precompiled(kernels.store)[(1,)](x, VALUE=range(3))
precompiled(kernels.store)[(1,)](x, num_warps=64)
precompiled(kernels.broken)[(1,)](x)
precompiled(kernels.described)[(1,)](x)
precompiled(kernels.greedy)[(1,)](x.half(), 8, num_stages=16)
"""


def test_what_cannot_be_precompiled_fails_with_the_reason_and_the_line(tmp_path):
    answer = answer_of(write_package(tmp_path, "unfit", kernels=UNFIT, script=UNFIT_SCRIPT), 90)
    reasons = ("in clusters", "cooperative grid", "VALUE is a range", "limit on threads")
    reasons += ("(?s)compile it.*power of 2", "scratch memory", "limit on shared memory")
    for line, (call, reason) in enumerate(zip(answer["calls"], reasons, strict=True), start=9):
        with pytest.raises(StepError, match=reason) as raised:
            Shipment("script.py", {}).add(Arch(9, 0), answer | {"calls": [call]})
        assert f"as line {line} of script.py launches it" in str(raised.value)


WIDE = """
@precompiled
@triton.autotune([triton.Config({"SIDE": side}, num_warps=8) for side in (64, 256)], key=[])
@triton.jit
def product(a, b, out, count, SIDE: tl.constexpr):
    rows, inner, columns = tl.arange(0, 256), tl.arange(0, 16), tl.arange(0, SIDE)
    first, second = tl.zeros([256, SIDE], tl.float32), tl.zeros([256, SIDE], tl.float32)
    for step in range(count):
        left = tl.load(a + rows[:, None] * 16 + inner + step * 16)
        first = tl.dot(left, tl.load(b + inner[:, None] * SIDE + columns), first)
        second = tl.dot(left, tl.load(a + inner[:, None] * SIDE + columns), second)
    tl.store(out + rows[:, None] * SIDE + columns, (first * second).to(tl.float16))
"""
WIDE_SCRIPT = """
from wide.kernels import product
product[(1,)](*torch.empty(3, 16).half(), 8)
"""


@pytest.mark.integration
def test_a_configuration_that_overflows_tensor_memory_is_left_out(tmp_path):
    package = write_package(tmp_path, "wide", kernels=WIDE, script=WIDE_SCRIPT)
    (note,) = precompile(package, gpus=(100,)).notes
    assert "limit on tensor memory (it needs 1024, and may have 512)" in note
    (manifest,) = package.glob("*/sm_100a/*.json")
    cubins = json.loads(manifest.read_text())["kernels"]["wide.kernels:product"]["cubins"]
    assert [cubin["guards"]["SIDE"]["constant"] for cubin in cubins] == ["64"]
    assert "product" not in answer_of(package, 100)["said"]  # neither is compiled again


def test_a_kernel_that_is_made_at_run_time_is_refused(tmp_path):
    kernels = "def make():\n    @triton.jit\n    def inner(out):\n        pass\n    return inner\n"
    script = "from made.kernels import make\nprecompiled(make())[(1,)](torch.empty(1))\n"
    with pytest.raises(StepError, match="not defined at the top of one of the package's modules"):
        precompile(write_package(tmp_path, "made", kernels=kernels, script=script))
