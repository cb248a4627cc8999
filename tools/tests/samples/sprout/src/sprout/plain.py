import triton
import triton.language as tl


@triton.jit
def scale_add_kernel(x, stride, y, out, factor, length, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    result = tl.load(x + places * stride, mask=places < length) * factor
    if y is not None:
        result += tl.load(y + places, mask=places < length)
    tl.store(out + places, result, mask=places < length)
