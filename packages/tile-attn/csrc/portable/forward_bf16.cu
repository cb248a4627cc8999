#include "kernels.h"
#include "portable/forward.cuh"

namespace tile_attn {

void portable_forward_bf16(const ForwardParams& params, Queue& queue) {
  portable::forward<Bf16>(params, queue);
}

}  // namespace tile_attn
