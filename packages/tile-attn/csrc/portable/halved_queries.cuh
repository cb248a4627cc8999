// How the mma.sync kernels hold queries whose head dim is too wide for one warp.
#pragma once

#include "portable/tiles.cuh"

namespace tile_attn::portable {

// A slab of 16 queries, with the columns halved between the registers of two warps, which add up
// their scores. The first half of the block's warps has the first half of the columns.
template <class Shape>
class HalvedQueries {
 public:
  static constexpr int kSharedBytes = Shape::kWarps * 16 * Shape::kKeys * sizeof(float);

  // The r-th query is at `pointer_of(r)`, or is zeros if r is not below `rows`.
  template <class PointerOf>
  TILE_DEVICE HalvedQueries(uint8_t* room, int warp, int rows, int dim, PointerOf pointer_of)
      : exchange_(reinterpret_cast<float*>(room) + lane_index()), warp_(warp) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of_half(half);
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(pointer_of(row) + first_column() + lane_column());
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        const bool real = row < rows && first_column() + column < dim;
        queries_[0].pairs[column / 4 + half] = real ? __ldg(pairs + column / 2) : 0;
      }
    }
  }

  template <class Element>
  TILE_DEVICE void score(Accumulator<Shape::kKeys> (&scores)[1],
                         typename Shape::KeyTile keys) const {
    multiply_keys<Element>(scores, queries_, keys, first_column());
  }

  // The whole block calls this, with a barrier between two calls.
  TILE_DEVICE void complete(Accumulator<Shape::kKeys> (&scores)[1]) const {
    constexpr int kSize = Accumulator<Shape::kKeys>::kSize;
#pragma unroll
    for (int i = 0; i < kSize; ++i) exchange_[(warp_ * kSize + i) * 32] = scores[0].values[i];
    __syncthreads();
    const int partner = (warp_ + kPairs) % Shape::kWarps;
#pragma unroll
    for (int i = 0; i < kSize; ++i) scores[0].values[i] += exchange_[(partner * kSize + i) * 32];
  }

 private:
  static constexpr int kColumns = Shape::kDim / 2, kPairs = Shape::kWarps / 2;

  TILE_DEVICE int first_column() const { return warp_ / kPairs * kColumns; }

  float* const exchange_;
  const int warp_;
  Operand<kColumns> queries_[1];
};

}  // namespace tile_attn::portable
