#include "common/runtime.cuh"
#include "kernels.h"

namespace tile_attn {
namespace {

// Every file of this folder is built for the same targets, so one kernel can answer for them all.
__global__ void probe_kernel() {}

}  // namespace

int usable_capability(int device) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel), "load its kernels");
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, device) +
         device_attribute(cudaDevAttrComputeCapabilityMinor, device);
}

}  // namespace tile_attn
