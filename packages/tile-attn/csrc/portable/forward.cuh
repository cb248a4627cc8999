// The forward kernel for every GPU from compute capability 8.0 on. One block works on one tile of
// queries. Values load while scores are computed, and the next keys while values are summed.
#pragma once

#include "common/faults.cuh"
#include "common/transform.cuh"
#include "portable/halved_queries.cuh"
#include "portable/tile_sizes.cuh"
#include "portable/tiles.cuh"

namespace tile_attn::portable {

// Before the keys and values lie the queries or, if those are wide, the room to add up scores.
template <class Shape>
constexpr int kQueryBytes =
    Shape::kWide ? HalvedQueries<Shape>::kSharedBytes : Shape::QueryTile::kBytes;

// Starts loading the queries from `row` on. Returns what adds a warp's products with some keys to
// its scores, which the whole block calls.
template <class Element, class Shape>
TILE_DEVICE auto load_queries(uint8_t* room, const Matrix& q, int row, int warp, int warp_row) {
  if constexpr (Shape::kWide) {
    const int first = row + warp_row;
    const HalvedQueries<Shape> queries(room, warp, q.rows - first, q.columns, [&](int own) {
      return q.origin + (first + own) * q.row_stride;
    });
    return [=](auto& scores, auto keys) {
      queries.template score<Element>(scores, keys);
      queries.complete(scores);
    };
  } else {
    const typename Shape::QueryTile queries{shared_address(room)};
    load_tile<Shape::kThreads>(queries, q, row);
    return
        [=](auto& scores, auto keys) { multiply_keys<Element>(scores, queries, warp_row, keys); };
  }
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kFewestBlocks)
    forward_kernel(const ForwardParams params, const TileOrder<Shape::kRows> order,
                   const MaskTable mask) {
  constexpr bool kGeneral = Shape::kGeneral;
  constexpr int kSlabs = Shape::kSlabs, kKeys = Shape::kKeys, kThreads = Shape::kThreads;
  using Transform = ScoreTransform<kKeys, Axis::kQueries, kGeneral>;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const typename Shape::KeyTile k_tile{shared_address(shared) + kQueryBytes<Shape>},
      v_tile = k_tile[1];

  const Problem& problem = params.problem;
  Tile tile;
  if (!order.locate(problem, blockIdx.x, tile)) return;
  const Matrix q = Matrix::of(params.q, tile.batch, tile.queries, tile.head, problem.dim);
  const Matrix k = Matrix::of(params.k, tile.batch, tile.keys, tile.kv_head, problem.dim);
  const Matrix v = Matrix::of(params.v, tile.batch, tile.keys, tile.kv_head, problem.v_dim);
  const Band band = Band::of<Axis::kQueries>(problem, tile.queries.length, tile.keys.length);
  const Route route = mask.route<Shape::kRows, kKeys, Axis::kQueries, kGeneral>(problem, tile);
  const int warp = warp_uniform(threadIdx.x / 32);
  const int warp_row = (Shape::kWide ? warp % 4 : warp) * 16 * kSlabs;
  const int first_column = Shape::kWide ? warp / 4 * Shape::kOwnDim : 0;
  const float scale_log2 = problem.scale_log2;

  const auto score = load_queries<Element, Shape>(shared, q, tile.row, warp, warp_row);
  load_tile<kThreads>(k_tile, k, route.at<kGeneral>(route.steps.end - 1).index * kKeys);

  const float sink = raw_sink(params, tile);
  OnlineSoftmax softmax[kSlabs];
  Accumulator<Shape::kOwnDim> out[kSlabs];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    softmax[slab] = OnlineSoftmax({{sink, sink}});
    out[slab].clear();
  }

#pragma unroll 1
  for (int step = route.steps.end - 1; step >= route.steps.first; --step) {
    const Block block = route.at<kGeneral>(step);
    await_copies();
    load_tile<kThreads>(v_tile, v, block.index * kKeys);
    Transform transforms[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      transforms[slab] = Transform(problem, mask, tile, tile.head, tile.row + warp_row + 16 * slab,
                                   block.index * kKeys, block.partial);
    }
    Accumulator<kKeys> scores[kSlabs] = {};
    score(scores, k_tile);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) transforms[slab].apply(scores[slab], problem, band);

    await_copies();
    if (step > route.steps.first) {
      load_tile<kThreads>(k_tile, k, route.at<kGeneral>(step - 1).index * kKeys);
    }
    Operand<kKeys> weights[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      out[slab].scale_rows(
          softmax[slab].absorb<Subtraction::kAfterCorrection>(scores[slab], scale_log2));
      transforms[slab].drop(scores[slab], problem);
      weights[slab] = narrow<Element>(scores[slab]);
    }
    multiply_values<Element>(out, weights, v_tile.from(0, first_column / kPanelColumns));
  }

#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    store_output<Element, kGeneral>(params, tile, tile.row + warp_row + 16 * slab, out[slab],
                                    softmax[slab].finish(scale_log2), first_column);
  }
}

// Inside the forward kernel, this check would cost its main loop a register, and 3% of its speed.
template <int kThreads>
__global__ void offsets_kernel(const __grid_constant__ ForwardParams params) {
  check_offsets(params, int64_t{blockIdx.x} * kThreads + threadIdx.x,
                int64_t{gridDim.x} * kThreads);
}

template <class Element, class Shape>
void launch_forward(const ForwardParams& params, Queue& queue) {
  constexpr int kSharedBytes = kQueryBytes<Shape> + 2 * Shape::KeyTile::kBytes;
  static_assert(kSharedBytes <= kSharedLimit);
  if (params.problem.q_offsets) {
    const int blocks = params.problem.sequences / Shape::kThreads + 1;
    launch<offsets_kernel<Shape::kThreads>>({blocks, Shape::kThreads, 0}, queue, params);
  }
  const TileOrder<Shape::kRows> order(params.problem, queue.device);
  const MaskTable mask =
      tabulate_mask(params.problem, {Axis::kQueries, Shape::kRows, Shape::kKeys}, queue);
  launch<forward_kernel<Element, Shape>>({order.count(), Shape::kThreads, kSharedBytes}, queue,
                                         params, order, mask);
}

template <class Element>
void forward(const ForwardParams& params, Queue& queue) {
  with_forward_shape(params.problem,
                     [&](auto shape) { launch_forward<Element, decltype(shape)>(params, queue); });
}

}  // namespace tile_attn::portable
