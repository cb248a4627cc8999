"""DTensors that are sharded by batch or by heads."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from attention_reference import assert_near, leaves

from tile_attn import compat

if not torch.distributed.is_available():
    pytest.skip("this torch has no torch.distributed", allow_module_level=True)

from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.fixture
def second_of_two_ranks():
    """A group whose collectives deliver nothing, so that a test passes only if it needs none."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield
    torch.distributed.destroy_process_group()


def sharded(tensors, axis):
    mesh = init_device_mesh(tensors[0].device.type, (2,))
    return [DTensor.from_local(t, mesh, [Shard(axis)]) for t in tensors]


@pytest.mark.parametrize(
    ("axis", "compiled"), [(0, False), (2, False), (2, True)], ids=["batch", "heads", "compiled"]
)
def test_a_rank_works_on_its_own_shard(second_of_two_ranks, every, axis, compiled):
    inputs = [t.requires_grad_(every.gradients) for t in every.inputs(20, 30, batch=1, dim=16)]
    sinks = every.randn(8 if axis == 2 else 4)

    def attend(q, k, v):
        return every.attention(q, k, v, causal=True, sinks=sinks)

    torch.compiler.reset()
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    out = attend(*sharded(inputs, axis))
    assert out.placements == (Shard(axis),)
    expected = every.attention(*inputs, causal=True, sinks=sinks[-4:])
    assert_near([out.to_local()], [expected])
    if every.gradients:
        ours, theirs = (
            torch.autograd.grad(t, inputs, expected) for t in (out.to_local(), expected)
        )
        assert_near(ours, theirs)


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
def test_through_the_adapter_for_sdpa(second_of_two_ranks, axis):
    inputs = leaves(torch.randn(2, 4, 9, 8) for _ in range(3))
    out = compat.scaled_dot_product_attention(*sharded(inputs, axis), is_causal=True)
    assert out.placements == (Shard(axis),)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    torch.testing.assert_close(out.to_local(), expected)


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
def test_four_ranks_agree_with_one(tmp_path):
    script = Path(__file__).with_name("dtensor_ranks.py")
    run = subprocess.run(
        [sys.executable, script, tmp_path / "store"], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("agrees") == 4
