#include "hopper/decode.cuh"
#include "kernels.h"

namespace tile_attn {

void hopper_decode_fp16(const ForwardParams& params, Queue& queue) {
  hopper::decode<Fp16>(params, queue);
}

}  // namespace tile_attn
