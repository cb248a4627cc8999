// Use of the CUDA runtime: errors, device facts and launches.
#pragma once

#include <cuda_runtime.h>

#include "common/numeric.cuh"
#include "params.h"

namespace tile_attn {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report this failure again.
  fail(action, cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "query the GPU");
  return value;
}

inline cudaStream_t stream_of(const Queue& queue) {
  return static_cast<cudaStream_t>(queue.stream);
}

template <class T>
T* scratch(Queue& queue, int64_t count) {
  return static_cast<T*>(queue.scratch(count * sizeof(T)));
}

inline int* zeroed_counters(Queue& queue, int64_t count) {
  int* counters = scratch<int>(queue, count);
  check_cuda(cudaMemsetAsync(counters, 0, count * sizeof(int), stream_of(queue)), "clear memory");
  return counters;
}

struct Grid {
  int blocks;
  int threads;
  int shared_bytes = 0;
  bool starts_early = false;  // Before the previous kernel ends; see await_previous_kernel().
};

// From compute capability 9.0 on, a kernel may be launched while the previous one still runs, which
// hides the gap between them. It must wait before it touches what that one writes.
TILE_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TILE_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For the prefills of a mixed batch. The decodes may start as soon as both are listed.
TILE_DEVICE void await_portions() {
  await_previous_kernel();
  allow_next_kernel();
}

template <auto kKernel, class... Args>
void launch(const Grid& grid, const Queue& queue, const Args&... args) {
  // Setting a kernel up is slow, so each thread repeats it only when it changes device.
  static thread_local struct {
    int device = -1;
    bool can_start_early = false;
  } setup;
  if (setup.device != queue.device) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kKernel), "load a kernel");
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    grid.shared_bytes),
               "reserve shared memory");
    setup = {queue.device, attributes.ptxVersion >= 90};
  }

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream_of(queue);
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = grid.starts_early && setup.can_start_early;
  check_cuda(cudaLaunchKernelEx(&config, kKernel, args...), "launch a kernel");
}

}  // namespace tile_attn
