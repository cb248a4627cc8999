// Asynchronous whole-tile products by one warpgroup: 64 rows, 16 to each warp.
#pragma once

#include "common/shared_tile.cuh"
#include "hopper/barrier.cuh"
#include "hopper/wgmma_ptx.cuh"

namespace tile_attn::hopper {

// A shared tile as one factor of a product that sums over `kDepth` of its columns or, if flipped,
// of its rows.
template <int kDepth, int kPanelBytes, bool kFlipped>
struct Factor {
  uint32_t address;

  // The `kRows` terms from row `row` on.
  template <int kRows>
  TILE_DEVICE Factor<kRows, kPanelBytes, true> rows_from(int row) const {
    static_assert(kFlipped);
    return {address + row * kPanelRowBytes};
  }

  // The first half of the terms, or the second.
  TILE_DEVICE Factor<kDepth / 2, kPanelBytes, false> half(int index) const {
    static_assert(!kFlipped);
    return {address + index * (kDepth / 2 / kPanelColumns) * kPanelBytes};
  }

  // The low word of the descriptor of the 16 terms from `depth` on.
  TILE_DEVICE uint32_t descriptor(int depth) const {
    const int offset = kFlipped ? depth * kPanelRowBytes
                                : depth / kPanelColumns * kPanelBytes + depth % kPanelColumns * 2;
    return address / 16 + (offset / 16 + (kPanelBytes / 16 << 16));
  }
};

// A left factor that is stored as [columns / 8][64 rows][8 columns].
struct Unswizzled {
  static constexpr int kChunkBytes = kWarpgroupRows * 16;
  static constexpr uint32_t kLayout =
      128 / 16;  // No swizzle, and 128 bytes between groups of 8 rows.

  uint32_t address;

  TILE_DEVICE uint32_t descriptor(int depth) const {
    return address / 16 + (depth / 8 * kChunkBytes / 16 + (kChunkBytes / 16 << 16));
  }
};

// Sums over the tile's columns, for its rows from `row` on.
template <int kRows, int kColumns>
TILE_DEVICE auto over_columns(SharedTile<kRows, kColumns> tile, int row = 0) {
  return Factor<kColumns, kRows * kPanelRowBytes, false>{tile.address + row * kPanelRowBytes};
}

// Sums over the tile's rows, for its columns from panel `panel` on. A product that stays within
// that panel may start at a later `column` of it.
template <int kRows, int kColumns>
TILE_DEVICE auto over_rows(SharedTile<kRows, kColumns> tile, int panel = 0, int column = 0) {
  return Factor<kRows, kRows * kPanelRowBytes, true>{tile.address + panel * tile.kPanelBytes +
                                                     2 * column};
}

// Keeps the compiler from moving uses of registers across the start or the end of a product.
template <int kColumns>
TILE_DEVICE void pin(Accumulator<kColumns>& tile) {
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i) asm volatile("" : "+f"(tile.values[i])::"memory");
}

template <int kColumns>
TILE_DEVICE void pin(Operand<kColumns>& tile) {
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i) asm volatile("" : "+r"(tile.pairs[i])::"memory");
}

TILE_DEVICE void open_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TILE_DEVICE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the latest `kPending` products are running, after which `sum` may be read.
template <int kPending, int kColumns>
TILE_DEVICE void await_product(Accumulator<kColumns>& sum) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(sum);
}

// Writes a warp's 16 rows where wgmma can read them, once a barrier has followed.
template <int kRows, int kColumns, int kWidth>
TILE_DEVICE void share_rows(SharedTile<kRows, kColumns> tile, int row, const Operand<kWidth>& rows,
                            int column = 0) {
  const uint32_t origin = tile.operand_origin(row);
#pragma unroll
  for (int k = 0; k < kWidth / 16; ++k) {
    const uint32_t* pairs = rows.pairs + 4 * k;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(tile.step(origin, 0, column / 8 + 2 * k)), "r"(pairs[0]), "r"(pairs[1]),
                   "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
  fence_async_proxy();
  __syncwarp();
}

enum class Into { kOverwrite, kAdd };

// Starts a * b, with both factors in shared memory.
template <class Element, Into kInto, int kColumns, int kDepth, int kPanelA, bool kFlipA,
          int kPanelB, bool kFlipB>
TILE_DEVICE void start_product(Accumulator<kColumns>& sum, Factor<kDepth, kPanelA, kFlipA> a,
                               Factor<kDepth, kPanelB, kFlipB> b) {
  if constexpr (kInto == Into::kAdd) pin(sum);
  open_product();
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    Wgmma<kColumns>::template issue<Element, kFlipA, kFlipB>(
        sum.values, a.descriptor(depth), b.descriptor(depth), kInto == Into::kAdd || depth > 0);
  }
  commit_product();
}

// Starts a * b, with `a` in registers, which must not change until the product is done.
template <class Element, Into kInto, int kColumns, int kDepth, int kPanelB, bool kFlipB>
TILE_DEVICE void start_product(Accumulator<kColumns>& sum, Operand<kDepth>& a,
                               Factor<kDepth, kPanelB, kFlipB> b) {
  if constexpr (kInto == Into::kAdd) pin(sum);
  pin(a);
  open_product();
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    Wgmma<kColumns>::template issue<Element, kFlipB>(
        sum.values, a.pairs + depth / 4, b.descriptor(depth), kInto == Into::kAdd || depth > 0);
  }
  commit_product();
}

// A product that is summed in two halves, as wide scores are. This holds the second.
template <int kColumns>
class HalvedProduct {
 public:
  template <class Element, class Left, class Right>
  TILE_DEVICE void start(Accumulator<kColumns>& sum, Left a, Right b) {
    start_product<Element, Into::kOverwrite>(sum, a.half(0), b.half(0));
    start_product<Element, Into::kOverwrite>(second_, a.half(1), b.half(1));
  }

  // Once both halves have been awaited.
  TILE_DEVICE void finish(Accumulator<kColumns>& sum) {
    pin(second_);
#pragma unroll
    for (int i = 0; i < sum.kSize; ++i) sum.values[i] += second_.values[i];
  }

 private:
  Accumulator<kColumns> second_;
};

}  // namespace tile_attn::hopper
