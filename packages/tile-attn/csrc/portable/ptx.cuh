// The asynchronous copies and tensor-core products of compute capability 8.0 and later.
#pragma once

#include "common/numeric.cuh"

namespace tile_attn::portable {

// Copies 16 bytes to shared memory, or writes zeros without reading if `present` is false.
TILE_DEVICE void copy_async(uint32_t target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(target), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

// Waits until the copies of every thread in the block have landed.
TILE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

TILE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the latest `kPending` commits of this thread have landed.
template <int kPending>
TILE_DEVICE void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

template <int kWarps>
TILE_DEVICE void sync_block() {
  if constexpr (kWarps == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

#define TILE_MMA(TYPE)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sum[16x8] += a[16x16] * b[16x8]
template <class Element>
TILE_DEVICE void mma(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (kIsBf16<Element>) {
    TILE_MMA("bf16");
  } else {
    TILE_MMA("f16");
  }
}

#undef TILE_MMA

}  // namespace tile_attn::portable
