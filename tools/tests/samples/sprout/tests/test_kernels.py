from concurrent.futures import ThreadPoolExecutor

import pytest
import sprout
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _no_jit(monkeypatch):
    monkeypatch.setenv("PRECOMPILED_TRITON", "only")


@pytest.fixture
def jit(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("PRECOMPILED_TRITON")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("length", [0, 1, 17, 4096, 100_001])
def test_any_length(dtype, length):
    x, y = torch.randn(2, 100_016, device="cuda", dtype=dtype)[:, :length]
    torch.testing.assert_close(sprout.scale_add(x, 2.0), x * 2)
    torch.testing.assert_close(sprout.scale_add(x, 0.5, y), x * 0.5 + y)
    assert sprout.scale_add_kernel.last_launch == "precompiled"


def test_in_a_graph_on_a_stream_and_from_a_thread():
    x, graph = torch.zeros(333, device="cuda", dtype=torch.float16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sprout.scale_add(x, 3.0, x)
    x.fill_(1)
    graph.replay()
    assert (out == 4).all()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out = sprout.scale_add(x.fill_(2), 3.0)
    stream.synchronize()
    assert (out == 6).all()
    with ThreadPoolExecutor() as pool:
        assert (pool.submit(sprout.scale_add, x, 4.0).result() == 8).all()


def test_tuning_leaves_the_result_right():
    pytest.importorskip("triton")
    a, b = torch.randn(2, 2048, 2048, device="cuda", dtype=torch.float16)
    out = torch.ones(2048, 2048, device="cuda")
    sprout.add_product(a, b, out)
    torch.testing.assert_close(out, a.float() @ b.float() + 1, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(
    ("part", "reason"), [(slice(1, None), "not aligned"), (slice(None, None, 2), "is 2, not 1")]
)
def test_a_near_miss_goes_to_the_jit(jit, part, reason):
    x = torch.randn(1024, device="cuda")[part]
    torch.testing.assert_close(sprout.scale_add(x, 2.0), x * 2)
    assert reason in sprout.scale_add_kernel.last_launch


def test_under_torch_compile(jit):
    x = torch.randn(1024, device="cuda")
    compiled = torch.compile(lambda x: sprout.scale_add(x + 1, 2.0), fullgraph=True)
    torch.testing.assert_close(compiled(x), (x + 1) * 2)
