#include "kernels.h"
#include "portable/decode.cuh"

namespace tile_attn {

void portable_decode_bf16(const ForwardParams& params, Queue& queue) {
  portable::decode<Bf16>(params, queue);
}

}  // namespace tile_attn
