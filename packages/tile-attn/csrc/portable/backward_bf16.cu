#include "kernels.h"
#include "portable/backward.cuh"

namespace tile_attn {

void portable_backward_bf16(const BackwardParams& params, Queue& queue) {
  portable::backward<Bf16>(params, queue);
}

}  // namespace tile_attn
