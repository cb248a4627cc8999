import triton
import triton.language as tl

from sprout._precompiled import precompiled

CONFIGS = [
    triton.Config({"BLOCK": 32}, num_stages=2),
    triton.Config({"BLOCK": 64}, num_stages=2),
    triton.Config({"BLOCK": 128}, num_stages=4),
]


@precompiled
@triton.autotune(CONFIGS, key=["side"], restore_value=["out"])
@triton.heuristics({"STEP": lambda arguments: arguments["BLOCK"] // 2})
@triton.jit
def matmul_kernel(a, b, out, side, BLOCK: tl.constexpr, STEP: tl.constexpr):
    rows = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    sums = tl.load(out + rows * side + columns)
    for start in range(0, side, STEP):
        inner = start + tl.arange(0, STEP)
        left = tl.load(a + rows * side + inner[None, :])
        sums += tl.dot(left, tl.load(b + inner[:, None] * side + columns))
    tl.store(out + rows * side + columns, sums)
