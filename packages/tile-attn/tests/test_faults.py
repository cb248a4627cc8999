"""Wrong offsets, lengths and pages are reported, and entries that nothing uses are not."""

import subprocess
import sys

import pytest
import torch

import tile_attn
from tile_attn import _backends, _checks
from tile_attn._call import Options

# New tokens and heads that take each kernel: one warp, a warpgroup, and the forward kernel.
DECODES = [(1, 2), (5, 16), (64, 32)]


def assert_reports(word, call):
    """Once, and with no harm to later calls."""
    with pytest.raises(ValueError, match=word):
        call()
        tile_attn.synchronize()
    tile_attn.synchronize()


def integers(target, values):
    return torch.tensor(values, device=target.device)


def decoding(target, tokens=1, heads=2, **options):
    """A decode from four pages of 32 keys."""
    if target.backend != "cuda" and tokens > 1:
        pytest.skip("only the CUDA back end has a kernel for this shape")
    q, (_, k, v) = target.randn(2, tokens, heads, 64), target.inputs(1, 32, batch=4)

    def attend(lengths, table):
        lengths, table = (torch.as_tensor(each, device=q.device) for each in (lengths, table))
        return tile_attn.decode(
            q, k, v, lengths, page_table=table, backend=target.backend, **options
        )

    return attend


@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize("wrong", [[-1, 9, 40], [0, 9, 41], [0, 30, 9], [0, 9, 2**32 + 9]])
def test_wrong_offsets(every, side, wrong):
    inputs = [t[0] for t in every.inputs(40, 40, batch=1, heads=1, kv_heads=1)]
    offsets = {"q_offsets": integers(every, [0, 9, 40]), "k_offsets": integers(every, [0, 9, 40])}
    offsets[f"{side}_offsets"] = integers(every, wrong)
    assert_reports(
        "offsets", lambda: tile_attn.attention_varlen(*inputs, **offsets, backend=every.backend)
    )


def test_one_wrong_offset_among_many(kernel):
    inputs = [t[0] for t in kernel.inputs(9000, 9000, batch=1)]
    offsets = torch.arange(9001, device="cuda")
    offsets[8765] -= 2
    assert_reports("offsets", lambda: tile_attn.attention_varlen(*inputs, offsets, backend="cuda"))


@pytest.mark.parametrize(("tokens", "heads"), DECODES)
@pytest.mark.parametrize("wrong", [-1, 65, 2**32 + 1])
def test_wrong_lengths(every, tokens, heads, wrong):
    attend = decoding(every, tokens, heads)
    assert_reports("lengths", lambda: attend([64, wrong], [[0, 1], [2, 3]]))


def test_a_row_that_starts_before_its_cache(every):
    lengths = integers(every, [5, 5])
    call = _checks.cache_call(*every.inputs(1, 8), lengths, None, Options())
    call = call._replace(starts=integers(every, [0, -1]).int())
    assert_reports("lengths", lambda: _backends.run(call, every.backend))


@pytest.mark.parametrize(("tokens", "heads"), DECODES)
@pytest.mark.parametrize("wrong", [-1, 4, 2**32 + 1])
def test_wrong_pages(every, tokens, heads, wrong):
    attend = decoding(every, tokens, heads)
    assert_reports("page", lambda: attend([64, 33], [[0, 1], [2, wrong]]))


@pytest.mark.parametrize(("tokens", "heads"), DECODES)
def test_pages_past_a_rows_length_hold_anything(every, tokens, heads):
    attend = decoding(every, tokens, heads)
    assert torch.equal(attend([32, 0], [[3, -1], [99, -1]]), attend([32, 0], [[3, 0], [1, 2]]))


def test_pages_before_the_window_hold_anything(every):
    attend = decoding(every, window=(7, 0))
    assert torch.equal(attend([40, 64], [[-1, 1], [99, 3]]), attend([40, 64], [[0, 1], [2, 3]]))


def test_more_rows_than_pages(every):
    q, (_, k, v) = every.randn(5, 1, 2, 64), every.inputs(1, 16, batch=1)
    table = integers(every, [[0]] * 5)
    tile_attn.decode(q, k, v, integers(every, [3] * 5), page_table=table, backend=every.backend)
    tile_attn.synchronize()


def test_a_compiled_call_reports_too(every):
    torch.compiler.reset()
    attend = torch.compile(decoding(every), fullgraph=True, backend="aot_eager")
    table = integers(every, [[0, 1], [2, 3]])
    attend(integers(every, [64, 1]), table)
    assert_reports("lengths", lambda: attend(integers(every, [65, 1]), table))


@pytest.fixture(params=["mma", "wgmma", "triton", "torch-gpu"])
def on_gpu(request, gpu, any_target):
    return any_target(request.param)


def test_a_later_call_raises_and_nothing_waits(on_gpu):
    attend, inputs = decoding(on_gpu), on_gpu.inputs(8, 8)
    good, wrong, table = (integers(on_gpu, each) for each in ([9, 9], [9, 65], [[0, 1], [2, 3]]))
    expected = attend(good, table)
    torch.cuda._sleep(2_000_000_000)
    attend(wrong, table)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="an earlier call"):
        on_gpu.attention(*inputs)
    assert torch.equal(attend(good, table), expected)


def test_a_graph_reports_on_each_replay(on_gpu):
    attend = decoding(on_gpu)
    lengths, table = integers(on_gpu, [40, 9]), integers(on_gpu, [[0, 1], [2, -1]])
    expected = attend(lengths, table)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(lengths, table)
    for _ in range(2):
        lengths[1] = 33
        assert_reports("page", graph.replay)
        lengths[1] = 9
        graph.replay()
        tile_attn.synchronize()
        assert torch.equal(out, expected)


ONLY_A_GRAPH = """
import sys, torch, tile_attn
q = torch.ones(1, 1, 1, 64, device="cuda", dtype=torch.half)
lengths, graph = torch.tensor([2], device="cuda"), torch.cuda.CUDAGraph()
q @ q.mT, q.float() @ q.float().mT  # cuBLAS cannot start inside a capture.
with torch.cuda.graph(graph):
    tile_attn.decode(q, q, q, lengths, backend=sys.argv[1])
graph.replay()
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("name", ["mma", "torch-gpu"])
def test_a_fault_that_no_call_raised_is_told_at_exit(any_target, name):
    command = [sys.executable, "-c", ONLY_A_GRAPH, any_target(name).backend]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "error: an earlier call of tile_attn gave wrong results: lengths" in process.stderr
