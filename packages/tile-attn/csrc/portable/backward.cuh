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
  float4 partials[Shape::kWide ? Shape::kWarps * Shape::kStep / 8 * 32 : 1];  // Of wide products.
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
  using Scores = Accumulator<kStep>;
  using Gradient = ScoreGradient<kStep, kQueries, kGeneral>;

  TILE_DEVICE const Problem& problem() const { return args_.params.problem; }

  // Where this warp's scores lie, and where its share of the keys' gradients does.
  TILE_DEVICE int score_row() const { return warp_ * 16 * kSlabs % Shape::kKeys; }
  TILE_DEVICE int first_query() const {
    return Shape::kOwnQueries < kQueries ? warp_ * 16 * kSlabs / Shape::kKeys * Shape::kOwnQueries
                                         : 0;
  }
  TILE_DEVICE int first_depth() const { return Shape::kWide ? part() % 2 * Shape::kOwnDepth : 0; }
  TILE_DEVICE bool has_only_scores() const { return Shape::kWide && part() < 2; }
  TILE_DEVICE int part() const { return warp_ / Shape::kStacks; }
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
      for (int slab = 0; slab < kSlabs; ++slab) {
        held_[slab] =
            (has_only_scores() ? shared_.k() : shared_.v())
                .template load_rows<Shape::kOwnDepth>(score_row() + 16 * slab, first_depth());
      }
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

  // Adds the products of the queries from `query` on to their scores, and to their gradient.
  // Returns false if the warp has only helped another with that.
  TILE_DEVICE bool multiply(int query, Scores (&scores)[kSlabs], Scores (&gradient)[kSlabs]) {
    if constexpr (Shape::kWide) {
      return multiply_in_parts(scores, gradient[0]);
    } else {
      multiply_keys<Element>(scores, shared_.k(), score_row(), shared_.q().from(query));
      if constexpr (Shape::kValuesInRegisters) {
        multiply_keys<Element>(gradient, held_, shared_.out_grad().from(query));
      } else {
        multiply_keys<Element>(gradient, shared_.v(), score_row(), shared_.out_grad().from(query));
      }
      return true;
    }
  }

  TILE_DEVICE bool multiply_in_parts(Scores (&scores)[1], Scores& gradient) {
    static_assert(kStep == kQueries && Shape::kWarps == 4 * Shape::kStacks);
    const auto right = has_only_scores() ? shared_.q() : shared_.out_grad();
    multiply_keys<Element>(scores, held_, right.from(0, first_depth() / kPanelColumns));
    const auto partial = [&](int later_parts, int i) -> float4& {
      const int warp = warp_ + later_parts * Shape::kStacks;
      return shared_.partials[(warp * Scores::kSize + i) / 4 * 32 + lane_index()];
    };
    float* own = scores[0].values;
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      partial(0, i) = {own[i], own[i + 1], own[i + 2], own[i + 3]};
    }
    __syncthreads();
    if (part() > 0) return false;
#pragma unroll
    for (int other = 1; other < 4; ++other) {
      float* sums = other == 1 ? own : gradient.values;
#pragma unroll
      for (int i = 0; i < Scores::kSize; i += 4) {
        const float4 terms = partial(other, i);
        sums[i] += terms.x, sums[i + 1] += terms.y, sums[i + 2] += terms.z, sums[i + 3] += terms.w;
      }
    }
    return true;
  }

  // The weights of the `kStep` queries from `query` on, and the gradient of their scores. Returns
  // false if another warp has them.
  TILE_DEVICE bool differentiate(int head, Block block, int query,
                                 Operand<kStep> (&weights)[kSlabs],
                                 Operand<kStep> (&score_grad)[kSlabs]) {
    Scores scores[kSlabs] = {}, gradient[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      Gradient::start(gradient[slab], shared_.statistics, query);
    if (!multiply(query, scores, gradient)) return false;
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
    return true;
  }

  TILE_DEVICE void add_key_gradients(int head, Block block) {
#pragma unroll 1
    for (int own = 0; own < Shape::kOwnQueries; own += kStep) {
      const int query = first_query() + own;
      Operand<kStep> weights[kSlabs], score_grad[kSlabs];
      if (!differentiate(head, block, query, weights, score_grad)) break;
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
  // Where none are stacked, it computes a whole one.
  TILE_DEVICE void add_query_gradient(int head, int block) {
    static_assert(Sums::kThreads == Shape::kThreads);
    constexpr int kPieces = Sums::kStack > 1 ? 2 : 1, kSide = kPanelColumns / kPieces;
    const int piece = warp_ / kPieces * kPieces, half = warp_ % kPieces * kSide;
    const int query = Sums::row_of(piece), panel = Sums::panel_of(piece);
    if (half >= Sums::columns_of(piece, problem().dim)) return;
    const uint32_t origin = shared_.scores().transposed_origin(query);
    Accumulator<kSide> sums[kPieces] = {};
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
      Operand<16> score_grad[kPieces];
#pragma unroll
      for (int slab = 0; slab < kPieces; ++slab) {
        load_matrices_transposed(score_grad[slab].pairs,
                                 shared_.scores().step(origin, key, 2 * slab));
      }
      multiply_values<Element>(sums, score_grad, shared_.k().from(key, panel), half);
    }
#pragma unroll
    for (int slab = 0; slab < kPieces; ++slab) {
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
  Operand<Shape::kOwnDepth> held_[kSlabs];  // Values, or keys if the warp has only scores.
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
