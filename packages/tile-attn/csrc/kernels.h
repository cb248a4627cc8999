// The entry points of the .cu files. Each calls fail() when CUDA reports a failure.
#pragma once

#include "params.h"

namespace tile_attn {

// Compute capability as 10 * major + minor. Throws if the library holds no code for the device.
int usable_capability(int device);

void portable_forward_fp16(const ForwardParams& params, Queue& queue);
void portable_forward_bf16(const ForwardParams& params, Queue& queue);
void portable_backward_fp16(const BackwardParams& params, Queue& queue);
void portable_backward_bf16(const BackwardParams& params, Queue& queue);
void portable_decode_fp16(const ForwardParams& params, Queue& queue);
void portable_decode_bf16(const ForwardParams& params, Queue& queue);

// Lists each row of up to `decode_tokens` as a decode, and cuts the others up as prefills.
MixedBatch cut_into_portions(const ForwardParams& params, int decode_tokens, int prefill_tokens,
                             Queue& queue);

// Only builds that target compute capability 9.0 have these. In the others they fail.
bool has_hopper_kernels();
void hopper_forward_fp16(const ForwardParams& params, Queue& queue);
void hopper_forward_bf16(const ForwardParams& params, Queue& queue);
void hopper_backward_fp16(const BackwardParams& params, Queue& queue);
void hopper_backward_bf16(const BackwardParams& params, Queue& queue);
void hopper_decode_fp16(const ForwardParams& params, Queue& queue);
void hopper_decode_bf16(const ForwardParams& params, Queue& queue);

}  // namespace tile_attn
