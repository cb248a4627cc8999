// The gradient of q. Every tile of keys adds to it, so it is summed in float32 in global memory:
// one kernel prepares the sums before the backward kernel runs, and another rounds them afterwards.
#pragma once

#include "common/epilogue.cuh"
#include "common/shared_tile.cuh"

namespace tile_attn {

// One warp's share of a block of the gradient: 16 queries by one panel.
using Piece = Accumulator<kPanelColumns>;

enum class Family { kPortable, kHopper };

// How a block of `kQueries` queries is cut into pieces. Up to four are stacked, as in a warpgroup.
// Each family is compiled for other GPUs, and so needs this file's kernels under names of its own.
template <int kQueries_, int kDim, Family kFamily>
struct SumLayout {
  static constexpr int kQueries = kQueries_;
  // The lanes that prepare a row must be a power of two.
  static constexpr int kPanels = kDim > 256 ? 8 : kDim > 128 ? 4 : ceil_div(kDim, kPanelColumns);
  static constexpr int kStack = kQueries < 64 ? kQueries / 16 : 4;
  static constexpr int kPieces = kQueries / 16 * kPanels;
  static constexpr int kThreads = 32 * kPieces;

  static TILE_DEVICE int panel_of(int piece) { return piece / kStack % kPanels; }
  static TILE_DEVICE int columns_of(int piece, int dim) {
    return dim - panel_of(piece) * kPanelColumns;
  }
  static TILE_DEVICE int row_of(int piece) {
    return 16 * (piece / kStack / kPanels * kStack + piece % kStack);
  }
};

// Sums are kept in register order, so that each access by a warp is contiguous. Only the first
// `columns` of them, a multiple of 8, are real.
struct PieceSums {
  // The floats that one atomic adds. Vector atomics came with compute capability 9.0.
#if __CUDA_ARCH__ >= 900
  static constexpr int kWidth = 4;
#else
  static constexpr int kWidth = 1;
#endif
  struct alignas(4 * kWidth) Vector {
    float values[kWidth];
  };
  Vector vectors[Piece::kSize / kWidth][32];

  // Adds to the columns from `column` on, of which `columns` are real.
  template <int kColumns>
  TILE_DEVICE void add(const Accumulator<kColumns>& piece, int column, int columns) {
    const Vector* first = &vectors[column / 2 / kWidth][lane_index()];
#pragma unroll
    for (int i = 0; i < piece.kSize; i += kWidth) {
      if (i / 4 * 8 >= columns) continue;
      const Vector* target = first + i / kWidth * 32;
      const float* terms = piece.values + i;
      if constexpr (kWidth == 4) {
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                     :
                     : "l"(target), "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
                     : "memory");
      } else {
        asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(target), "f"(terms[0])
                     : "memory");
      }
    }
  }

  TILE_DEVICE void write(const Piece& piece) {
#pragma unroll
    for (int i = 0; i < Piece::kSize; i += kWidth) {
      Vector vector;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) vector.values[j] = piece.values[i + j];
      vectors[i / kWidth][lane_index()] = vector;
    }
  }

  TILE_DEVICE void clear(int columns) {
#pragma unroll
    for (int i = 0; i < Piece::kSize / 4; ++i) {
      if (8 * i < columns) reinterpret_cast<float4*>(vectors)[32 * i + lane_index()] = {};
    }
  }

  TILE_DEVICE Piece read(int columns) const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < Piece::kSize; i += kWidth) {
      const Vector vector = i / 4 * 8 < columns ? vectors[i / kWidth][lane_index()] : Vector{};
#pragma unroll
      for (int j = 0; j < kWidth; ++j) piece.values[i + j] = vector.values[j];
    }
    return piece;
  }
};

template <int kQueries>
struct alignas(128) BlockStatistics {
  float shift[kQueries];  // A weight is exp2(score * scale_log2 - shift). Infinite for no weights.
  // Delta is the weighted mean of the gradients of the row's weights, without dropout's gain.
  float minus_delta[kQueries];
  float peak[kQueries];
  bool subtracts_peaks;  // From the scores, first. The shifts then leave them out.
};

// What the backward pass keeps for each block of queries of each head.
template <class Layout>
struct QueryBlock {
  BlockStatistics<Layout::kQueries> statistics;
  alignas(128) PieceSums sums[Layout::kPieces];
};

// The index of the first QueryBlock of a tile's sequence and head.
template <class Layout>
TILE_DEVICE int first_query_block(const Problem& problem, const Tile& tile) {
  return (tile.batch * problem.heads + tile.head) *
             slot_count<Layout::kQueries>(problem, problem.q_len) +
         first_slot<Layout::kQueries>(tile.queries.start, tile.segment);
}

// Finds this thread block's queries. Unlike the forward pass's tiles, they start at row 0.
template <class Layout>
TILE_DEVICE QueryBlock<Layout>* locate_query_block(const Problem& problem,
                                                   const TileOrder<Layout::kQueries>& order,
                                                   QueryBlock<Layout>* blocks, Tile& tile) {
  if (!order.locate(problem, blockIdx.x, tile)) return nullptr;
  const int block = ceil_div(tile.row, Layout::kQueries);
  tile.row = block * Layout::kQueries;
  return blocks + first_query_block<Layout>(problem, tile) + block;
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

template <class Element, class Layout>
__global__ void __launch_bounds__(Layout::kThreads)
    prepare_kernel(const BackwardParams params, const TileOrder<Layout::kQueries> order,
                   QueryBlock<Layout>* blocks, bool summed) {
  const Problem& problem = params.problem;
  Tile tile;
  QueryBlock<Layout>* block = locate_query_block(problem, order, blocks, tile);
  if (!block) return;

  // Each thread takes four chunks of 16 bytes from its row.
  constexpr int kLanes = 2 * Layout::kPanels;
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
    if (present && 8 * chunk < problem.v_dim) {
      a[i] = __ldg(out + chunk);
      b[i] = __ldg(out_grad + chunk);
    }
  }
  const int64_t index = int64_t{tile.batch * problem.heads + tile.head} * problem.q_len + row;
  const RowStatistic statistic =
      present ? params.statistics[index] : RowStatistic{minus_infinity(), 0.f};
  const float lse_grad = present && params.lse_grad ? params.lse_grad[index] : 0.f;
  const int piece = threadIdx.x / 32;
  if (summed) block->sums[piece].clear(Layout::columns_of(piece, problem.dim));

  float delta = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) delta += dot<Element>(a[i], b[i]);
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) delta += __shfl_xor_sync(kWholeWarp, delta, bit);

  const float scale_log2 = problem.scale_log2;
  const bool blind = statistic.peak == minus_infinity();
  const float peak = finite_peak(statistic.peak);
  const bool subtracts_peaks = __syncthreads_or(too_large_to_fuse(peak, scale_log2));
  if (lane != 0) return;
  const float shift = fmaf(subtracts_peaks ? 0.f : peak, scale_log2, statistic.log2_sum);
  block->statistics.shift[own_row] = blind ? -minus_infinity() : shift;
  block->statistics.minus_delta[own_row] = blind ? 0.f : (lse_grad - delta) / problem.dropout.gain;
  block->statistics.peak[own_row] = peak;
  if (own_row == 0) block->statistics.subtracts_peaks = subtracts_peaks;
  if (present && params.row_dots) params.row_dots[index] = delta;
}

// Scales and stores the finished columns from `column` on of the 16 queries from `row` on.
template <class Element, int kColumns>
TILE_DEVICE void store_query_gradient(const BackwardParams& params, const Tile& tile, int head,
                                      int row, int column, Accumulator<kColumns>& piece) {
  const float factor = params.problem.dropout.gain * params.problem.scale;
  piece.scale_rows({{factor, factor}});
  store_rows(narrow<Element>(piece),
             row_pointer(params.q_grad, tile.batch, tile.queries.start, head) + column,
             params.q_grad.row_stride, row, tile.queries.length, params.problem.dim - column);
}

template <class Element, class Layout>
__global__ void __launch_bounds__(Layout::kThreads)
    round_kernel(const BackwardParams params, const TileOrder<Layout::kQueries> order,
                 QueryBlock<Layout>* blocks) {
  const Problem& problem = params.problem;
  Tile tile;
  const QueryBlock<Layout>* block = locate_query_block(problem, order, blocks, tile);
  if (!block) return;

  const int piece = threadIdx.x / 32;
  Piece sums = block->sums[piece].read(Layout::columns_of(piece, problem.dim));
  store_query_gradient<Element>(params, tile, tile.head, tile.row + Layout::row_of(piece),
                                Layout::panel_of(piece) * kPanelColumns, sums);
}

// The host's side. Making it launches the kernel that prepares the blocks.
template <class Element, class Layout>
class QueryGradient {
 public:
  QueryGradient(const BackwardParams& params, Queue& queue, bool summed = true)
      : params_(params),
        order_(params.problem, queue.device),
        blocks_(scratch<QueryBlock<Layout>>(queue, order_.count())) {
    launch<prepare_kernel<Element, Layout>>(grid(), queue, params_, order_, blocks_, summed);
  }

  QueryBlock<Layout>* blocks() const { return blocks_; }

  void round(Queue& queue) const {
    launch<round_kernel<Element, Layout>>(grid(), queue, params_, order_, blocks_);
  }

 private:
  Grid grid() const { return {order_.count(), Layout::kThreads}; }

  const BackwardParams& params_;
  const TileOrder<Layout::kQueries> order_;
  QueryBlock<Layout>* const blocks_;
};

}  // namespace tile_attn
