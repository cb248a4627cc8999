#include "kernels.h"
#include "portable/decode.cuh"

namespace tile_attn {

void portable_decode_fp16(const ForwardParams& params, Queue& queue) {
  portable::decode<Fp16>(params, queue);
}

}  // namespace tile_attn
