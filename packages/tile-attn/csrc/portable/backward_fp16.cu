#include "kernels.h"
#include "portable/backward.cuh"

namespace tile_attn {

void portable_backward_fp16(const BackwardParams& params, Queue& queue) {
  portable::backward<Fp16>(params, queue);
}

}  // namespace tile_attn
