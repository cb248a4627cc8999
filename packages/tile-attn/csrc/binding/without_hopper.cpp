// Takes the place of csrc/hopper in builds for other GPUs. A macro in the binding would do too, but
// would make a compile cache compile that slow file twice.

#include "kernels.h"

namespace tile_attn {
namespace {

[[noreturn]] void absent() { fail("run a Hopper kernel", "this build has none"); }

}  // namespace

bool has_hopper_kernels() { return false; }
void hopper_forward_fp16(const ForwardParams&, Queue&) { absent(); }
void hopper_forward_bf16(const ForwardParams&, Queue&) { absent(); }
void hopper_backward_fp16(const BackwardParams&, Queue&) { absent(); }
void hopper_backward_bf16(const BackwardParams&, Queue&) { absent(); }
void hopper_decode_fp16(const ForwardParams&, Queue&) { absent(); }
void hopper_decode_bf16(const ForwardParams&, Queue&) { absent(); }

}  // namespace tile_attn
