// From registers straight to global memory, which needs neither shared memory nor a barrier.
#pragma once

#include "common/scheduler.cuh"
#include "common/softmax.cuh"
#include "common/transform.cuh"

namespace tile_attn {

TILE_DEVICE uint16_t* row_pointer(const View& view, int batch, int row, int head) {
  return view.data + batch * view.batch_stride + row * view.row_stride + head * view.head_stride;
}

TILE_DEVICE bool within(int index, int length) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(length);
}

// Swaps `high` of the lane whose `bit` is clear with `low` of the lane whose `bit` is set.
TILE_DEVICE void exchange(uint32_t& low, uint32_t& high, int bit) {
  const bool upper = lane_index() & bit;
  const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
  low = upper ? received : low;
  high = upper ? high : received;
}

// The lane's 8 of the 32 columns from `column` on, in one of its two rows. Transposing within the
// quad makes them contiguous. The whole warp calls this.
template <int kColumns>
TILE_DEVICE uint4 chunk_of(const Operand<kColumns>& tile, int half, int column) {
  const uint32_t* pairs = tile.pairs + column / 4 + half;
  uint4 chunk{pairs[0], pairs[2], pairs[4], pairs[6]};
  exchange(chunk.x, chunk.y, 1);
  exchange(chunk.z, chunk.w, 1);
  exchange(chunk.x, chunk.z, 2);
  exchange(chunk.y, chunk.w, 2);
  return chunk;
}

// Stores the part of a warp's tile that lies in rows [0, rows) and columns [0, columns) of the
// matrix at `origin`. The tile starts at `row`. Results are the first to leave L2, before inputs
// that other blocks still need.
template <int kColumns>
TILE_DEVICE void store_rows(const Operand<kColumns>& tile, uint16_t* origin, int64_t row_stride,
                            int row, int rows, int columns) {
  static_assert(kColumns % 32 == 0);
  const int lane_start = lane_index() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own_row = row + row_of_half(half);
    uint16_t* target = origin + own_row * row_stride + lane_start;
    const int end = within(own_row, rows) ? columns - lane_start : 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      const uint4 chunk = chunk_of(tile, half, column);
      if (column < end) __stcs(reinterpret_cast<uint4*>(target + column), chunk);
    }
  }
}

// Stores the log-sum-exp of a warp's 16 rows, from `row` on, and what the backward pass needs.
TILE_DEVICE void store_statistics(const ForwardParams& params, const Tile& tile, int row,
                                  const SoftmaxResult& softmax) {
  const int half = lane_index() % 4;
  const int own_row = row + row_of_half(half);
  if (params.lse && half < 2 && within(own_row, tile.queries.length)) {
    const int64_t head = tile.batch * params.problem.heads + tile.head;
    const int64_t index = head * params.problem.q_len + tile.queries.start + own_row;
    const RowResult first = softmax.of[0], second = softmax.of[1];
    params.lse[index] = half == 0 ? first.lse : second.lse;
    if (params.statistics) {
      params.statistics[index] = {half == 0 ? first.statistic.peak : second.statistic.peak,
                                  half == 0 ? first.statistic.log2_sum : second.statistic.log2_sum};
    }
  }
}

// Normalises and stores a warp's 16 output rows, from (row, column) on, and their statistics.
template <class Element, bool kGeneral, int kDim>
TILE_DEVICE void store_output(const ForwardParams& params, const Tile& tile, int row,
                              Accumulator<kDim>& out, const SoftmaxResult& softmax,
                              int column = 0) {
  out.scale_rows(softmax.normaliser(dropout_gain<kGeneral>(params.problem)));
  store_rows(narrow<Element>(out),
             row_pointer(params.out, tile.batch, tile.queries.start, tile.head) + column,
             params.out.row_stride, row, tile.queries.length, params.problem.v_dim - column);
  if (column == 0) store_statistics(params, tile, row, softmax);
}

// Scales and stores a gradient of a warp's 16 keys, from (row, column) of the tile on.
template <class Element, int kColumns>
TILE_DEVICE void store_key_rows(const View& view, const Tile& tile, int row, int column, int dim,
                                Accumulator<kColumns>& gradient, float factor) {
  gradient.scale_rows({{factor, factor}});
  store_rows(narrow<Element>(gradient),
             row_pointer(view, tile.batch, tile.keys.start, tile.kv_head) + column, view.row_stride,
             tile.row + row, tile.keys.length, dim - column);
}

// For a warp that has the gradients of both k and v.
template <class Element, bool kGeneral, int kDim, int kValueDim>
TILE_DEVICE void store_key_gradients(const BackwardParams& params, const Tile& tile, int row,
                                     Accumulator<kDim>& k_grad, Accumulator<kValueDim>& v_grad) {
  const Problem& problem = params.problem;
  const float gain = dropout_gain<kGeneral>(problem);
  store_key_rows<Element>(params.k_grad, tile, row, 0, problem.dim, k_grad, gain * problem.scale);
  store_key_rows<Element>(params.v_grad, tile, row, 0, problem.v_dim, v_grad, gain);
}

// For one that has only one of the two.
template <class Element, bool kGeneral, int kColumns>
TILE_DEVICE void store_key_gradient(const BackwardParams& params, const Tile& tile, bool of_values,
                                    int row, int column, Accumulator<kColumns>& gradient) {
  const Problem& problem = params.problem;
  const float gain = dropout_gain<kGeneral>(problem);
  store_key_rows<Element>(of_values ? params.v_grad : params.k_grad, tile, row, column,
                          of_values ? problem.v_dim : problem.dim, gradient,
                          of_values ? gain : gain * problem.scale);
}

}  // namespace tile_attn
