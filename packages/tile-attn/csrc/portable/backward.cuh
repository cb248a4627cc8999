// The backward kernel for every GPU from compute capability 8.0 on. One block keeps the gradients
// of one tile of keys in registers while blocks of queries stream past. Scores are computed
// transposed, as on Hopper. The next queries load while the gradient of these is computed.
#pragma once

#include "common/key_copies.cuh"
#include "common/score_gradient.cuh"
#include "common/walk.cuh"
#include "portable/tile_sizes.cuh"
#include "portable/tiles.cuh"

namespace tile_attn::portable {

template <class Shape>
struct BackwardArguments {
  BackwardParams params;
  TileOrder<Shape::kKeys, Axis::kKeys> order;
  MaskTable mask;
  QueryBlock<typename Shape::Sums>* blocks;
  int* claimed;   // Null, or numbers the tiles as their blocks start.
  int* progress;  // Null, or one counter for each tile, if the order of additions matters.
  int group;      // Query heads for each key head.
  int slots;      // QueryBlocks for each head.
  int copies;     // The problem's key heads for each one in k and v.
};

template <class Shape>
struct BackwardStorage {
  using QueryTile = typename Shape::QueryTile;
  using KeyTile = typename Shape::KeyTile;
  using ScoreTile = typename Shape::ScoreTile;

  uint8_t k_bytes[KeyTile::kBytes];
  uint8_t score_bytes[ScoreTile::kBytes];
  // Values that go to registers pass through the room of the queries.
  uint8_t q_bytes[2 * QueryTile::kBytes + (Shape::kValuesInRegisters ? 0 : KeyTile::kBytes)];
  BlockStatistics<Shape::kQueries> statistics;
  Progress<Shape::kKeys> progress;  // One thread's. Registers would be taken from all.
  int claimed;
  static_assert(sizeof(q_bytes) >= KeyTile::kBytes);

  TILE_DEVICE KeyTile k() { return {shared_address(k_bytes)}; }
  TILE_DEVICE KeyTile v() { return {q()[Shape::kValuesInRegisters ? 0 : 2].address}; }
  TILE_DEVICE QueryTile q() { return {shared_address(q_bytes)}; }
  TILE_DEVICE QueryTile out_grad() { return q()[1]; }
  TILE_DEVICE ScoreTile scores() { return {shared_address(score_bytes)}; }
};

template <class Element, class Shape>
class BackwardTile {
 public:
  TILE_DEVICE BackwardTile(const BackwardArguments<Shape>& args, BackwardStorage<Shape>& shared,
                           const Tile& tile)
      : args_(args), shared_(shared), tile_(tile), warp_(warp_uniform(threadIdx.x / 32)) {}

  TILE_DEVICE void run() {
    const Route route =
        args_.mask.template route<Shape::kKeys, kQueries, Axis::kKeys, kGeneral>(problem(), tile_);
    const bool orders = args_.progress && threadIdx.x == 0;
    auto& progress = shared_.progress;
    if (orders) {
      progress = {args_.progress, problem(), tile_, args_.order.stride(), kGeneral && route.list};
    }
    load_keys();

    if (route.steps.first < route.steps.end) {
      const Walk walk(route.steps, args_.order.stride());
      Place place = walk.first();
      Block block = route.at<kGeneral>(place.step);
      load_queries(0, block.index);
      if (orders) progress.move_to(0, block.index, args_.slots);
      await_copies();
#pragma unroll 1
      while (place.head < args_.group) {
        add_key_gradients(place.head, block);
        if (orders) progress.await_turn();
        __syncthreads();

        const int done_head = place.head, done_block = block.index;
        place = walk.after(place);
        block = route.at<kGeneral>(place.step);
        if (place.head < args_.group) load_queries(place.head, block.index);
        add_query_gradient(done_head, done_block);
        await_copies();
        if (orders) progress.move_to(place.head, block.index, args_.slots);
      }
    }
    if (orders) progress.finish();
    await_copies();
    store();
  }

 private:
  static constexpr bool kGeneral = Shape::kGeneral;
  static constexpr int kSlabs = Shape::kSlabs, kQueries = Shape::kQueries, kStep = Shape::kStep;
  static constexpr int kGradientSlabs = Shape::kGradientSlabs;
  using Sums = typename Shape::Sums;
  using Gradient = ScoreGradient<kStep, kQueries, kGeneral>;

  TILE_DEVICE const Problem& problem() const { return args_.params.problem; }

  // Where this warp's scores lie, and where its share of the keys' gradients does.
  TILE_DEVICE int score_row() const { return warp_ * 16 * kSlabs % Shape::kKeys; }
  TILE_DEVICE int first_query() const {
    return Shape::kOwnQueries < kQueries ? warp_ * 16 * kSlabs / Shape::kKeys * Shape::kOwnQueries
                                         : 0;
  }
  TILE_DEVICE int gradient_row() const { return warp_ * 16 * kGradientSlabs % Shape::kKeys; }
  TILE_DEVICE int gradient_panel() const {
    return Shape::kSplitsDim ? warp_ * 16 * kGradientSlabs / Shape::kKeys : 0;
  }

  TILE_DEVICE QueryBlock<Sums>& query_block(int head, int block) const {
    return args_.blocks[first_query_block<Sums>(problem(), tile_) + head * args_.slots + block];
  }

  TILE_DEVICE void load_keys() {
    const BackwardParams& params = args_.params;
    const int head = tile_.kv_head / args_.copies;
    load_tile<Shape::kThreads>(
        shared_.k(), Matrix::of(params.k, tile_.batch, tile_.keys, head, problem().dim), tile_.row);
    load_tile<Shape::kThreads>(shared_.v(),
                               Matrix::of(params.v, tile_.batch, tile_.keys, head, problem().v_dim),
                               tile_.row);
#pragma unroll
    for (int slab = 0; slab < kGradientSlabs; ++slab) {
      k_grad_[slab].clear();
      v_grad_[slab].clear();
    }
    if constexpr (Shape::kValuesInRegisters) {
      await_copies();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        values_[slab] = shared_.v().load_rows(score_row() + 16 * slab);
      __syncthreads();
    }
  }

  TILE_DEVICE void load_queries(int head, int block) {
    const auto load = [&](auto target, const View& view, int dim) {
      load_tile<Shape::kThreads>(
          target, Matrix::of(view, tile_.batch, tile_.queries, tile_.head + head, dim),
          block * kQueries);
    };
    load(shared_.q(), args_.params.q, problem().dim);
    load(shared_.out_grad(), args_.params.out_grad, problem().v_dim);
    if (16 * threadIdx.x < sizeof(shared_.statistics)) {
      copy_async(
          shared_address(&shared_.statistics) + 16 * threadIdx.x,
          reinterpret_cast<const uint4*>(&query_block(head, block).statistics) + threadIdx.x);
    }
  }

  // The weights of the `kStep` queries from `query` on, and the gradient of their scores.
  TILE_DEVICE void differentiate(int head, Block block, int query,
                                 Operand<kStep> (&weights)[kSlabs],
                                 Operand<kStep> (&score_grad)[kSlabs]) {
    Accumulator<kStep> scores[kSlabs] = {}, gradient[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      Gradient::start(gradient[slab], shared_.statistics, query);
    multiply_keys<Element>(scores, shared_.k(), score_row(), shared_.q().from(query));
    if constexpr (Shape::kValuesInRegisters) {
      multiply_keys<Element>(gradient, values_, shared_.out_grad().from(query));
    } else {
      multiply_keys<Element>(gradient, shared_.v(), score_row(), shared_.out_grad().from(query));
    }
    const Band band = Band::of<Axis::kKeys>(problem(), tile_.queries.length, tile_.keys.length);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Gradient softmax{
          problem(),
          {problem(), args_.mask, tile_, tile_.head + head, tile_.row + score_row() + 16 * slab,
           block.index * kQueries + query, block.partial},
          band,
          tile_.keys.length,
          shared_.statistics,
          query,
          shared_.statistics.subtracts_peaks};
      softmax.begin(scores[slab]);
      softmax.finish(scores[slab], gradient[slab]);
      weights[slab] = narrow<Element>(scores[slab]);
      score_grad[slab] = narrow<Element>(gradient[slab]);
      write_rows(shared_.scores(), score_row() + 16 * slab, query, score_grad[slab]);
    }
  }

  TILE_DEVICE void add_key_gradients(int head, Block block) {
#pragma unroll 1
    for (int own = 0; own < Shape::kOwnQueries; own += kStep) {
      const int query = first_query() + own;
      Operand<kStep> weights[kSlabs], score_grad[kSlabs];
      differentiate(head, block, query, weights, score_grad);
      if constexpr (Shape::kSplitsDim) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          write_rows(shared_.scores(), score_row() + 16 * slab, kQueries + query, weights[slab]);
        }
      } else {
        multiply_values<Element>(v_grad_, weights, shared_.out_grad().from(query));
        multiply_values<Element>(k_grad_, score_grad, shared_.q().from(query));
      }
    }
    if constexpr (Shape::kSplitsDim) {
      __syncthreads();
      add_shared(v_grad_, kQueries, shared_.out_grad());
      add_shared(k_grad_, 0, shared_.q());
    }
  }

  // Adds a product whose left factor lies in the score tile, from `column` on.
  template <class Gradients>
  TILE_DEVICE void add_shared(Gradients& sums, int column, typename Shape::QueryTile right) {
#pragma unroll
    for (int query = 0; query < kQueries; query += 16) {
      Operand<16> left[kGradientSlabs];
#pragma unroll
      for (int slab = 0; slab < kGradientSlabs; ++slab) {
        left[slab] =
            shared_.scores().template load_rows<16>(gradient_row() + 16 * slab, column + query);
      }
      multiply_values<Element>(sums, left, right.from(query, gradient_panel()));
    }
  }

  // Each warp computes a square, which takes the fewest reads: half of each of two stacked pieces.
  TILE_DEVICE void add_query_gradient(int head, int block) {
    static_assert(Sums::kThreads == Shape::kThreads);
    constexpr int kSide = kPanelColumns / 2;
    const int piece = warp_ / 2 * 2, half = warp_ % 2 * kSide;
    const int query = Sums::row_of(piece), panel = Sums::panel_of(piece);
    if (half >= Sums::columns_of(piece, problem().dim)) return;
    const uint32_t origin = shared_.scores().transposed_origin(query);
    Accumulator<kSide> sums[2] = {};
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
      Operand<16> score_grad[2];
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        load_matrices_transposed(score_grad[slab].pairs,
                                 shared_.scores().step(origin, key, 2 * slab));
      }
      multiply_values<Element>(sums, score_grad, shared_.k().from(key, panel), half);
    }
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      if constexpr (Shape::kShort) {
        store_query_gradient<Element>(args_.params, tile_, tile_.head + head,
                                      block * kQueries + query + 16 * slab, half, sums[slab]);
      } else {
        query_block(head, block).sums[piece + slab].add(sums[slab], half, kSide);
      }
    }
  }

  TILE_DEVICE void store() {
#pragma unroll
    for (int slab = 0; slab < kGradientSlabs; ++slab) {
      store_key_gradients<Element, kGeneral>(args_.params, tile_, gradient_row() + 16 * slab,
                                             k_grad_[slab], v_grad_[slab], gradient_panel());
    }
  }

  const BackwardArguments<Shape>& args_;
  BackwardStorage<Shape>& shared_;
  const Tile& tile_;
  const int warp_;
  Operand<Shape::kDim> values_[kSlabs];
  Accumulator<Shape::kOwnDim> k_grad_[kGradientSlabs], v_grad_[kGradientSlabs];
};

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kFewestBlocks)
    backward_kernel(const __grid_constant__ BackwardArguments<Shape> args) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<BackwardStorage<Shape>*>(shared_bytes);
  int index = blockIdx.x;
  if (args.claimed) {
    if (threadIdx.x == 0) shared.claimed = atomicAdd(args.claimed, 1);
    __syncthreads();
    index = shared.claimed;
  }
  Tile tile;
  if (!args.order.locate(args.params.problem, warp_uniform(index), tile)) return;
  BackwardTile<Element, Shape>(args, shared, tile).run();
}

template <class Element, class Shape>
void launch_backward(const BackwardParams& whole, Queue& queue) {
  constexpr int kSharedBytes = sizeof(BackwardStorage<Shape>);
  static_assert(kSharedBytes <= kSharedLimit);
  // Registers leave room for eight warps on a multiprocessor.
  const int resident =
      device_attribute(cudaDevAttrMultiProcessorCount, queue.device) * 256 / Shape::kThreads;
  const int copies = copies_to_fill(whole, Shape::kKeys, resident);
  const BackwardParams params = copies > 1 ? with_copies(whole, copies, queue) : whole;
  const Problem& problem = params.problem;
  TileOrder<Shape::kKeys, Axis::kKeys> order(problem, queue.device);
  if (params.deterministic) order.spread_out(problem, resident, Shape::kQueries, /*can_turn=*/true);
  const QueryGradient<Element, typename Shape::Sums> q_grad(whole, queue,
                                                            /*summed=*/!Shape::kShort);
  int* counters = params.deterministic ? zeroed_counters(queue, 1 + order.count()) : nullptr;

  const BackwardArguments<Shape> args{
      params,
      order,
      tabulate_mask(problem, {Axis::kKeys, Shape::kKeys, Shape::kQueries}, queue),
      q_grad.blocks(),
      counters,
      counters ? counters + 1 : nullptr,
      heads_of_key_head(problem),
      slot_count<Shape::kQueries>(problem, problem.q_len),
      copies};
  launch<backward_kernel<Element, Shape>>({order.count(), Shape::kThreads, kSharedBytes}, queue,
                                          args);
  if (!Shape::kShort) q_grad.round(queue);
  if (copies > 1) sum_copies<Element>(params, whole, queue);
}

template <class Element>
void backward(const BackwardParams& params, Queue& queue) {
  with_backward_shape(params.problem, [&](auto shape) {
    launch_backward<Element, decltype(shape)>(params, queue);
  });
}

}  // namespace tile_attn::portable
