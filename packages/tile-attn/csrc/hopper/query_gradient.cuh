// The gradient of q. Every tile of keys adds to it, so it is summed in float32 in global memory:
// one kernel prepares the sums before the backward kernel runs, and another rounds them afterwards.
#pragma once

#include "common/epilogue.cuh"
#include "hopper/barrier.cuh"

namespace tile_attn::hopper {

using Piece = Accumulator<64>;

// Sums are kept in register order, so that each access by a warp is 512 contiguous bytes.
struct WarpSums {
  float4 values[Piece::kSize / 4][32];

  TILE_DEVICE void add(const Piece& piece) {
#pragma unroll
    for (int i = 0; i < Piece::kSize; i += 4) {
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(&values[i / 4][lane_index()]), "f"(piece.values[i]),
                     "f"(piece.values[i + 1]), "f"(piece.values[i + 2]), "f"(piece.values[i + 3])
                   : "memory");
    }
  }

  TILE_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < Piece::kSize / 4; ++i) values[i][lane_index()] = {};
  }

  TILE_DEVICE Piece read() const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < Piece::kSize; i += 4) {
      const float4 four = values[i / 4][lane_index()];
      piece.values[i] = four.x;
      piece.values[i + 1] = four.y;
      piece.values[i + 2] = four.z;
      piece.values[i + 3] = four.w;
    }
    return piece;
  }
};

template <int kQueries>
struct alignas(128) BlockStatistics {
  float shift[kQueries];  // A weight is exp2(score * scale_log2 - shift). Infinite for no weights.
  float delta[kQueries];  // The weighted mean of the gradients of the row's weights.
  float peak[kQueries];
  bool subtracts_peaks;  // From the scores, first. The shifts then leave them out.
};

// What the backward pass keeps for each block of queries of each head.
template <class Shape>
struct QueryBlock {
  BlockStatistics<Shape::kQueries> statistics;
  alignas(128) WarpSums sums[Shape::kPieces][4];
};

// The index of the first QueryBlock of a tile's sequence and head.
template <class Shape>
TILE_DEVICE int first_query_block(const Problem& problem, const Tile& tile) {
  return (tile.batch * problem.heads + tile.head) *
             slot_count<Shape::kQueries>(problem, problem.q_len) +
         first_slot<Shape::kQueries>(tile.queries.start, tile.segment);
}

// Finds this thread block's queries. Unlike the forward pass's tiles, they start at row 0.
template <class Shape>
TILE_DEVICE QueryBlock<Shape>* locate_query_block(const Problem& problem,
                                                  const TileOrder<Shape::kQueries>& order,
                                                  QueryBlock<Shape>* blocks, Tile& tile) {
  if (!order.locate(problem, blockIdx.x, tile)) return nullptr;
  const int block = ceil_div(tile.row, Shape::kQueries);
  tile.row = block * Shape::kQueries;
  return blocks + first_query_block<Shape>(problem, tile) + block;
}

template <class Element>
TILE_DEVICE float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = Element::unpack(left[i]), y = Element::unpack(right[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kPieces* kWarpgroupThreads)
    prepare_kernel(const BackwardParams params, const TileOrder<Shape::kQueries> order,
                   QueryBlock<Shape>* blocks) {
  const Problem& problem = params.problem;
  Tile tile;
  QueryBlock<Shape>* block = locate_query_block(problem, order, blocks, tile);
  if (!block) return;

  // Each thread takes four chunks of 16 bytes from its row.
  constexpr int kLanes = 2 * Shape::kPanels;
  const int own_row = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int row = tile.queries.start + tile.row + own_row;
  const bool present = tile.row + own_row < tile.queries.length;
  const auto* out =
      reinterpret_cast<const uint4*>(row_pointer(params.out, tile.batch, row, tile.head));
  const auto* out_grad =
      reinterpret_cast<const uint4*>(row_pointer(params.out_grad, tile.batch, row, tile.head));
  uint4 a[4] = {}, b[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int chunk = lane + i * kLanes;
    if (present && 8 * chunk < problem.dim) {
      a[i] = __ldg(out + chunk);
      b[i] = __ldg(out_grad + chunk);
    }
  }
  const int64_t index = int64_t{tile.batch * problem.heads + tile.head} * problem.q_len + row;
  const RowStatistic statistic =
      present ? params.statistics[index] : RowStatistic{minus_infinity(), 0.f};
  const float lse_grad = present && params.lse_grad ? params.lse_grad[index] : 0.f;
  block->sums[threadIdx.x / kWarpgroupThreads][threadIdx.x / 32 % 4].clear();

  float delta = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) delta += dot<Element>(a[i], b[i]);
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) delta += __shfl_xor_sync(kWholeWarp, delta, bit);

  const float scale_log2 = problem.scale * kLog2E;
  const bool blind = statistic.peak == minus_infinity();
  const float peak = finite_peak(statistic.peak);
  const bool subtracts_peaks = __syncthreads_or(too_large_to_fuse(peak, scale_log2));
  if (lane != 0) return;
  const float shift = fmaf(subtracts_peaks ? 0.f : peak, scale_log2, statistic.log2_sum);
  block->statistics.shift[own_row] = blind ? -minus_infinity() : shift;
  block->statistics.delta[own_row] = blind ? 0.f : delta - lse_grad;
  block->statistics.peak[own_row] = peak;
  if (own_row == 0) block->statistics.subtracts_peaks = subtracts_peaks;
  if (present && params.row_dots) params.row_dots[index] = delta;
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kPieces* kWarpgroupThreads)
    round_kernel(const BackwardParams params, const TileOrder<Shape::kQueries> order,
                 QueryBlock<Shape>* blocks) {
  const Problem& problem = params.problem;
  Tile tile;
  const QueryBlock<Shape>* block = locate_query_block(problem, order, blocks, tile);
  if (!block) return;

  const int piece = threadIdx.x / kWarpgroupThreads, warp = threadIdx.x / 32 % 4;
  const int row = tile.row + piece / Shape::kPanels * kWarpgroupRows + 16 * warp;
  const int column = piece % Shape::kPanels * 64;
  Piece sums = block->sums[piece][warp].read();
  sums.scale_rows({{problem.scale, problem.scale}});
  store_rows(narrow<Element>(sums),
             row_pointer(params.q_grad, tile.batch, tile.queries.start, tile.head) + column,
             params.q_grad.row_stride, row, tile.queries.length, problem.dim - column);
}

// Makes the order of the additions, and so their rounding, the same on every run: a tile of keys
// adds to a block only after the previous tile has passed that block. That tile was claimed
// earlier, so it is running or about to, and the wait ends.
class Progress {
 public:
  // `counter` is this tile's, and follows that of the previous tile of its sequence.
  TILE_DEVICE Progress(int* counter, bool first_tile)
      : counter_(counter), previous_(first_tile ? INT_MAX : 0) {}

  TILE_DEVICE void await_previous(int position) {
    while (previous_ < position) {
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];"
                   : "=r"(previous_)
                   : "l"(counter_ - 1)
                   : "memory");
    }
  }

  TILE_DEVICE void pass(int position) const {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter_), "r"(position) : "memory");
  }

 private:
  int* counter_;
  int previous_;
};

}  // namespace tile_attn::hopper
