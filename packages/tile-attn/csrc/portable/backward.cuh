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

// Where the queries of a tile's first head start.
template <class Sums>
struct alignas(16) QueryOrigins {
  const uint16_t* q;
  const uint16_t* out_grad;
  QueryBlock<Sums>* blocks;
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
  float4 partials[Shape::kParts > 1 ? Shape::kWarps* Shape::kStep / 8 * 32 : 1];  // Of scores.
  BlockStatistics<Shape::kQueries> statistics;
  Progress<Shape::kKeys> progress;  // One thread's. Registers would be taken from all.
  // These would take registers too, which are dearer than the reads.
  QueryOrigins<typename Shape::Sums> origins;
  Tile tile;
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
    if (threadIdx.x == 0) {
      shared_.origins = origins();
      shared_.tile = tile_;
    }
    load_keys();
    __syncthreads();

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
        Factors late;
        if constexpr (Shape::kLateQueries > 0) late = load_factors(kQueries - Shape::kLateQueries);
        if (orders) progress.await_turn();
        __syncthreads();

        const int done_head = place.head, done_block = block.index;
        place = walk.after(place);
        block = route.at<kGeneral>(place.step);
        if (place.head < args_.group) load_queries(place.head, block.index);
        commit_copies();  // Any later, this would queue behind the atomics.
        if constexpr (Shape::kLateQueries > 0) add_product(late);
        add_query_gradient(done_head, done_block);
        await_copies_but<0>();
        __syncthreads();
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
  using Gradient = ScoreGradient<kStep, kQueries, kGeneral, /*kOneBranch=*/true>;

  // What 16 queries add to a warp's share of one gradient.
  struct Factors {
    Operand<16> left[kGradientSlabs];
    Operand<Shape::kOwnDim> right;
  };

  TILE_DEVICE const Problem& problem() const { return args_.params.problem; }

  // Where this warp's scores lie, and where its share of the keys' gradients does.
  TILE_DEVICE int score_row() const { return warp_ * 16 * kSlabs % Shape::kKeys; }
  TILE_DEVICE int part() const { return Shape::kParts > 1 ? warp_ / Shape::kStacks : 0; }
  TILE_DEVICE int first_query() const { return Shape::kWide ? 0 : part() * Shape::kOwnQueries; }
  TILE_DEVICE int first_depth() const { return Shape::kWide ? part() % 2 * Shape::kOwnDepth : 0; }
  TILE_DEVICE bool has_only_scores() const { return part() < Shape::kParts / 2; }
  TILE_DEVICE bool has_v_grad() const { return warp_ >= Shape::kWarps / 2; }
  TILE_DEVICE int gradient_row() const { return warp_ * 16 * kGradientSlabs % Shape::kKeys; }
  TILE_DEVICE int gradient_column() const {
    return warp_ * 16 * kGradientSlabs / Shape::kKeys * Shape::kOwnDim % Shape::kDim;
  }

  TILE_DEVICE QueryOrigins<Sums> origins() const {
    const auto origin = [&](const View& view) {
      return row_pointer(view, tile_.batch, tile_.queries.start, tile_.head);
    };
    return {origin(args_.params.q), origin(args_.params.out_grad),
            args_.blocks + first_query_block<Sums>(problem(), tile_)};
  }

  TILE_DEVICE QueryBlock<Sums>& query_block(int head, int block) const {
    return shared_.origins.blocks[head * args_.slots + block];
  }

  TILE_DEVICE void load_keys() {
    const BackwardParams& params = args_.params;
    const int head = tile_.kv_head / args_.copies;
    load_tile<Shape::kThreads>(
        shared_.k(), Matrix::of(params.k, tile_.batch, tile_.keys, head, problem().dim), tile_.row);
    load_tile<Shape::kThreads>(shared_.v(),
                               Matrix::of(params.v, tile_.batch, tile_.keys, head, problem().v_dim),
                               tile_.row);
    if constexpr (Shape::kValuesInRegisters) {
      await_copies();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        held_[slab] =
            (has_only_scores() ? shared_.k() : shared_.v())
                .template load_rows<Shape::kOwnDepth>(score_row() + 16 * slab, first_depth());
      }
    }
  }

  TILE_DEVICE void load_queries(int head, int block) {
    const QueryOrigins<Sums> from = shared_.origins;
    const int row = block * kQueries, left = tile_.queries.length - row;
    const auto load = [&](int rows, int dim, int v_dim) {
      const auto matrix = [&](const uint16_t* origin, const View& view, int columns) {
        return Matrix{origin + head * view.head_stride + row * view.row_stride, view.row_stride,
                      rows, columns};
      };
      load_tile<Shape::kThreads>(shared_.q(), matrix(from.q, args_.params.q, dim), 0);
      load_tile<Shape::kThreads>(shared_.out_grad(),
                                 matrix(from.out_grad, args_.params.out_grad, v_dim), 0);
    };
    // With constant sizes, a whole block takes half of the instructions.
    if (left >= kQueries && min(problem().dim, problem().v_dim) == Shape::kDim) {
      load(kQueries, Shape::kDim, Shape::kDim);
    } else {
      load(left, problem().dim, problem().v_dim);
    }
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
    } else if constexpr (Shape::kParts == 2) {
      multiply_in_pairs(scores[0], gradient[0]);
      return true;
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

  // Four of a warp's values, from the `i`-th on, on their way to another warp of its stack.
  TILE_DEVICE float4& partial(int part, int i) {
    const int warp = part * Shape::kStacks + warp_ % Shape::kStacks;
    return shared_.partials[(warp * Scores::kSize + i) / 4 * 32 + lane_index()];
  }

  // One warp computes the scores of the whole block, and the other their gradient. They swap
  // halves, which leaves the first with both for the early queries, and the second for the late.
  TILE_DEVICE void multiply_in_pairs(Scores& scores, Scores& gradient) {
    static_assert(2 * kStep == kQueries && kSlabs == 1);
    const bool first = has_only_scores();
    Accumulator<kQueries> product[1] = {};
    multiply_keys<Element>(product, held_, first ? shared_.q() : shared_.out_grad());
    const float *early = product[0].values, *late = early + Scores::kSize;
    const auto spare = [&](int i) { return first ? late[i] : early[i]; };
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      partial(part(), i) = {spare(i), spare(i + 1), spare(i + 2), spare(i + 3)};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      const float4 four = partial(1 - part(), i);
      const float given[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        scores.values[i + j] = first ? early[i + j] : given[j];
        gradient.values[i + j] += first ? given[j] : late[i + j];
      }
    }
  }

  TILE_DEVICE bool multiply_in_parts(Scores (&scores)[1], Scores& gradient) {
    static_assert(kStep == kQueries && Shape::kParts == 4);
    const auto right = has_only_scores() ? shared_.q() : shared_.out_grad();
    multiply_keys<Element>(scores, held_, right.from(0, first_depth() / kPanelColumns));
    float* own = scores[0].values;
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      partial(part(), i) = {own[i], own[i + 1], own[i + 2], own[i + 3]};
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
        multiply_values<Element>(gradients_[1], weights, shared_.out_grad().from(query));
        multiply_values<Element>(gradients_[0], score_grad, shared_.q().from(query));
      }
    }
    if constexpr (Shape::kSplitsDim) {
      __syncthreads();
#pragma unroll
      for (int query = 0; query < kQueries - Shape::kLateQueries; query += 16) {
        add_product(load_factors(query));
      }
    }
  }

  TILE_DEVICE Factors load_factors(int query) const {
    const int first = (has_v_grad() ? kQueries : 0) + query;
    Factors factors;
#pragma unroll
    for (int slab = 0; slab < kGradientSlabs; ++slab) {
      factors.left[slab] =
          shared_.scores().template load_rows<16>(gradient_row() + 16 * slab, first);
    }
    const auto right = (has_v_grad() ? shared_.out_grad() : shared_.q())
                           .from(query, gradient_column() / kPanelColumns);
#pragma unroll
    for (int column = 0; column < Shape::kOwnDim; column += 16) {
      load_matrices_transposed(factors.right.pairs + column / 4,
                               right.step(right.operand_origin(0), 0, column / 8));
    }
    return factors;
  }

  TILE_DEVICE void add_product(const Factors& factors) {
#pragma unroll
    for (int column = 0; column < Shape::kOwnDim; column += 8) {
#pragma unroll
      for (int slab = 0; slab < kGradientSlabs; ++slab) {
        mma<Element>(gradients_[0][slab].values + column / 2, factors.left[slab].pairs,
                     factors.right.pairs + column / 4);
      }
    }
  }

  // Each warp computes a square, which takes the fewest reads: half of each of two stacked pieces.
  // Where none are stacked, it computes a whole one.
  TILE_DEVICE void add_query_gradient(int head, int block) {
    static_assert(Sums::kThreads == Shape::kThreads);
    constexpr int kPieces = Sums::kStack > 1 ? 2 : 1, kSide = kPanelColumns / kPieces;
    // With scalar atomics, unrolled runs would spill.
    constexpr bool kUnrolls = Shape::kUnrollsRuns && PieceSums::kWidth > 1;
    constexpr int kRun = kSide / Shape::kRuns, kUnrolled = kUnrolls ? Shape::kRuns : 1;
    const int piece = warp_ / kPieces * kPieces, half = warp_ % kPieces * kSide;
    const int query = Sums::row_of(piece), panel = Sums::panel_of(piece);
    // A branch would keep unrolled runs from starting under the late product.
    if (!kUnrolls && half >= Sums::columns_of(piece, problem().dim)) return;
    const auto origin = shared_.scores().transposed_origin(query);
#pragma unroll kUnrolled
    for (int run = 0; run < kSide; run += kRun) {
      Accumulator<kRun> sums[kPieces] = {};
#pragma unroll
      for (int key = 0; key < Shape::kKeys; key += 16) {
        Operand<16> score_grad[kPieces];
#pragma unroll
        for (int slab = 0; slab < kPieces; ++slab) {
          load_matrices_transposed(score_grad[slab].pairs,
                                   shared_.scores().step(origin, key, 2 * slab));
        }
        multiply_values<Element>(sums, score_grad, shared_.k().from(key, panel), half + run);
      }
#pragma unroll
      for (int slab = 0; slab < kPieces; ++slab) {
        if constexpr (Shape::kShort) {
          store_query_gradient<Element>(args_.params, tile_, tile_.head + head,
                                        block * kQueries + query + 16 * slab, half, sums[slab]);
        } else {
          query_block(head, block).sums[piece + slab].add(sums[slab], half + run, kRun);
        }
      }
    }
  }

  TILE_DEVICE void store() {
#pragma unroll
    for (int slab = 0; slab < kGradientSlabs; ++slab) {
      const int row = gradient_row() + 16 * slab;
      if constexpr (Shape::kSplitsDim) {
        store_key_gradient<Element, kGeneral>(args_.params, shared_.tile, has_v_grad(), row,
                                              gradient_column(), gradients_[0][slab]);
      } else {
        store_key_gradients<Element, kGeneral>(args_.params, shared_.tile, row, gradients_[0][slab],
                                               gradients_[1][slab]);
      }
    }
  }

  const BackwardArguments<Shape>& args_;
  BackwardStorage<Shape>& shared_;
  const Tile& tile_;
  const int warp_;
  Operand<Shape::kOwnDepth> held_[kSlabs];  // Values, or keys if the warp has only scores.
  // Of the keys and of the values, or of one of the two.
  Accumulator<Shape::kOwnDim> gradients_[Shape::kOwnGradients][kGradientSlabs] = {};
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
