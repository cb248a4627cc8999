// The forward kernel for every GPU from compute capability 8.0 on. One block works on one tile of
// queries. Values load while scores are computed, and the next keys while values are summed.
#pragma once

#include "common/mask.cuh"
#include "portable/tile_sizes.cuh"
#include "portable/tiles.cuh"

namespace tile_attn::portable {

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    forward_kernel(const ForwardParams params, const TileOrder<Shape::kRows> order) {
  constexpr int kSlabs = Shape::kSlabs, kKeys = Shape::kKeys, kThreads = Shape::kThreads;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const typename Shape::QueryTile q_tile{shared_address(shared)};
  const typename Shape::KeyTile k_tile{q_tile[1].address}, v_tile = k_tile[1];

  const Problem& problem = params.problem;
  Tile tile;
  if (!order.locate(problem, blockIdx.x, tile)) return;
  const auto matrix = [&](const View& view, Span span, int head) {
    return Matrix{row_pointer(view, tile.batch, span.start, head), view.row_stride, span.length,
                  problem.dim};
  };
  const Matrix k = matrix(params.k, tile.keys, tile.kv_head);
  const Matrix v = matrix(params.v, tile.keys, tile.kv_head);
  const Band band = Band::keys_of_queries(problem, tile.queries.length, tile.keys.length);
  const BlockRange blocks = band.blocks<kKeys>(tile.row, Shape::kRows);
  const int warp_row = warp_uniform(threadIdx.x / 32) * 16 * kSlabs;
  const float scale_log2 = problem.scale * kLog2E;

  load_tile<kThreads>(q_tile, matrix(params.q, tile.queries, tile.head), tile.row);
  load_tile<kThreads>(k_tile, k, (blocks.end - 1) * kKeys);

  const float sink = raw_sink(params, tile);
  OnlineSoftmax softmax[kSlabs];
  Accumulator<Shape::kDim> out[kSlabs];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    softmax[slab] = OnlineSoftmax({{sink, sink}});
    out[slab].clear();
  }

#pragma unroll 1
  for (int block = blocks.end - 1; block >= blocks.first; --block) {
    await_copies();
    load_tile<kThreads>(v_tile, v, block * kKeys);
    Accumulator<kKeys> scores[kSlabs];
    multiply_keys<Element>(scores, q_tile, warp_row, k_tile);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      band.apply(scores[slab], tile.row + warp_row + 16 * slab, block * kKeys);
    }

    await_copies();
    if (block > blocks.first) load_tile<kThreads>(k_tile, k, (block - 1) * kKeys);
    Operand<kKeys> weights[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      out[slab].scale_rows(
          softmax[slab].absorb<Subtraction::kAfterCorrection>(scores[slab], scale_log2));
      weights[slab] = narrow<Element>(scores[slab]);
    }
    multiply_values<Element>(out, weights, v_tile);
  }

#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    store_output<Element>(params, tile, tile.row + warp_row + 16 * slab, out[slab],
                          softmax[slab].finish(scale_log2));
  }
}

template <class Element, class Shape>
void launch_forward(const ForwardParams& params, Queue& queue) {
  const TileOrder<Shape::kRows> order(params.problem, queue.device);
  launch<forward_kernel<Element, Shape>>({order.count(), Shape::kThreads, Shape::kSharedBytes},
                                         queue, params, order);
}

template <class Element>
void forward(const ForwardParams& params, Queue& queue) {
  with_forward_shape(params.problem.dim,
                     [&](auto shape) { launch_forward<Element, decltype(shape)>(params, queue); });
}

}  // namespace tile_attn::portable
