#include "kernels.h"
#include "portable/forward.cuh"

namespace tile_attn {

void portable_forward_fp16(const ForwardParams& params, Queue& queue) {
  portable::forward<Fp16>(params, queue);
}

}  // namespace tile_attn
