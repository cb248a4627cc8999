"""The cap and ALiBi on the CUDA kernels."""

import pytest
import torch

DIMS = [64, 128, 256, 512]


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("softcap", [0.7, 50.0, 2000.0])
def test_softcap(kernel, dim, dtype, softcap):
    q, k, v = kernel.inputs(333, 400, dim=dim, dtype=dtype)
    kernel.check(3 * q, k, v, softcap=softcap, window=(250, 0))


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("queries", "keys"), [(333, 333), (70, 401), (401, 70), (4, 700)])
@pytest.mark.parametrize("options", [{}, {"window": (150, 0)}], ids=["full", "window"])
def test_alibi(kernel, dim, queries, keys, options):
    slopes = torch.rand(2, 4, device="cuda") / 4
    kernel.check(*kernel.inputs(queries, keys, dim=dim), alibi_slopes=slopes, **options)


@pytest.mark.parametrize("dim", [40, 96, 192])
@pytest.mark.parametrize("queries", [6, 500])
def test_all_together(kernel, dim, queries):
    kernel.check(
        *kernel.inputs(queries, 600, heads=32, dim=dim),
        causal=True,
        scale=0.3,
        softcap=5.0,
        alibi_slopes=torch.rand(32, device="cuda") / 8,
        sinks=kernel.randn(32),
        mask=torch.rand(queries, 600, device="cuda") < 0.7,
    )


def test_slopes_that_need_a_gradient_are_refused(kernel):
    slopes = torch.rand(4, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient for alibi_slopes"):
        kernel.attention(*kernel.inputs(5, 5), alibi_slopes=slopes)
