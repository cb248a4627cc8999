// Hopper's synchronisation: mbarriers, rings of them, named barriers and registers.
#pragma once

#include "common/numeric.cuh"

namespace tile_attn::hopper {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;

struct Barrier {
  uint32_t address;

  TILE_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  TILE_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives once for a whole warp. A branch here would make ptxas doubt that the warp is converged.
  TILE_DEVICE void arrive_as_warp() const {
    asm volatile(
        "{ .reg .pred first; setp.eq.s32 first, %1, 0;\n"
        "@first mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address),
        "r"(lane_index())
        : "memory");
  }

  // Arrives, and keeps the phase open until copies have delivered `bytes`.
  TILE_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  TILE_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Hands `kStages` buffers round between a producer and its consumers. Both sides count the uses
// of the ring from zero, and pass that count.
template <int kStages>
struct Ring {
  static constexpr int kBytes = 2 * kStages * 8;

  uint32_t address;

  static TILE_DEVICE int stage(uint32_t use) { return use % kStages; }

  TILE_DEVICE Barrier full(uint32_t use) const { return {address + 8 * stage(use)}; }
  TILE_DEVICE Barrier empty(uint32_t use) const { return {address + 8 * (kStages + stage(use))}; }

  TILE_DEVICE void init(int producers, int consumers) const {
    for (int use = 0; use < kStages; ++use) {
      full(use).init(producers);
      empty(use).init(consumers);
    }
  }

  TILE_DEVICE void await_full(uint32_t use) const { full(use).wait(use / kStages % 2); }
  TILE_DEVICE void await_empty(uint32_t use) const { empty(use).wait(~(use / kStages) % 2); }

  // For a whole warp, whose other lanes may have read the buffer too.
  TILE_DEVICE void release(uint32_t use) const {
    __syncwarp();
    empty(use).arrive_as_warp();
  }
};

TILE_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

TILE_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Warpgroups take the tensor cores in rotation, so that one's softmax hides under another's
// products. Uses named barriers 1 to kGroups.
template <int kGroups>
class Turns {
 public:
  TILE_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  TILE_DEVICE void take() const { named_sync(1 + group_, 2 * kWarpgroupThreads); }

  TILE_DEVICE void pass() const {
    named_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroupThreads);
  }

 private:
  int group_;
};

// Makes freshly initialised barriers visible to the copy engine and to the whole block.
TILE_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// Orders this thread's accesses to shared memory before those of TMA and wgmma.
TILE_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of a converged warp.
TILE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kRegisters>
TILE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TILE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace tile_attn::hopper
