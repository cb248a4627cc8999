import torch

from sprout._precompiled import precompiled

# By name, so that Triton is imported only if its JIT is needed.
scale_add_kernel = precompiled("sprout.plain:scale_add_kernel")


def scale_add(x, factor, y=None):
    assert x.is_cuda
    out, length = torch.empty(x.shape, dtype=x.dtype, device=x.device), len(x)
    with torch.cuda.device(x.device):
        grid = ((length + 255) // 256,)
        scale_add_kernel[grid](x, x.stride(0), y, out, factor, length, BLOCK=256)
    return out


def add_product(a, b, out):
    """Add a @ b to `out`. All three are square, and their side is a multiple of 128."""
    from sprout.tuned import matmul_kernel

    side = len(a)
    matmul_kernel[lambda meta: (side // meta["BLOCK"],) * 2](a, b, out, side)
