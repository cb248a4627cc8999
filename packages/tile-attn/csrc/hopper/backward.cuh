// The backward kernel for Hopper, with the same scheduler, loader and consumers as the forward one.
// A job is a tile of keys. Scores are computed transposed, keys by queries, so that the weights and
// their gradients are already in registers as the left factors of v's and k's gradients.
#pragma once

#include "hopper/jobs.cuh"
#include "hopper/key_copies.cuh"
#include "hopper/query_gradient.cuh"
#include "hopper/tile_sizes.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"

namespace tile_attn::hopper {

template <class Shape>
struct BackwardArguments {
  TensorMap q, k, v, out_grad;
  BackwardParams params;
  TileOrder<Shape::kKeys, Axis::kKeys> order;
  QueryBlock<Shape>* blocks;
  int* claimed;
  int* progress;  // One counter for each job, if the order of additions matters.
  int group;      // Query heads for each key head.
  int slots;      // QueryBlocks for each head.
  int copies;     // The problem's key heads for each one in k and v.
};

template <class Shape>
struct BackwardStorage {
  using QueryTile = typename Shape::QueryTile;
  using KeyTile = typename Shape::KeyTile;
  using ScoreTile = typename Shape::ScoreTile;
  using QueryRing = Ring<Shape::kStages>;
  using KeyRing = Ring<Shape::kKeyStages>;

  uint8_t k_bytes[Shape::kKeyStages][KeyTile::kBytes];
  uint8_t v_bytes[KeyTile::kBytes];
  uint8_t q_bytes[Shape::kStages][2][QueryTile::kBytes];
  uint8_t score_bytes[2][ScoreTile::kBytes];
  BlockStatistics<Shape::kQueries> statistics[Shape::kStages];
  uint8_t k_barriers[KeyRing::kBytes];
  uint8_t v_barriers[Ring<1>::kBytes];
  uint8_t q_barriers[QueryRing::kBytes];
  uint8_t score_barriers[Ring<2>::kBytes];
  uint8_t addition_barriers[Ring<1>::kBytes];
  JobQueue jobs;

  TILE_DEVICE KeyTile k(uint32_t job) {
    return KeyTile{shared_address(k_bytes)}[KeyRing::stage(job)];
  }
  TILE_DEVICE KeyTile v() { return {shared_address(v_bytes)}; }
  TILE_DEVICE QueryTile q(uint32_t use) {
    return QueryTile{shared_address(q_bytes)}[2 * QueryRing::stage(use)];
  }
  TILE_DEVICE QueryTile out_grad(uint32_t use) { return q(use)[1]; }
  TILE_DEVICE auto& rows(uint32_t use) { return statistics[QueryRing::stage(use)]; }
  TILE_DEVICE ScoreTile score_grad(uint32_t use) {
    return ScoreTile{shared_address(score_bytes)}[use % 2];
  }
  TILE_DEVICE KeyRing k_ring() { return {shared_address(k_barriers)}; }
  TILE_DEVICE Ring<1> v_ring() { return {shared_address(v_barriers)}; }
  TILE_DEVICE QueryRing q_ring() { return {shared_address(q_barriers)}; }
  TILE_DEVICE Ring<1> addition_ring() { return {shared_address(addition_barriers)}; }
  TILE_DEVICE Ring<2> score_ring() { return {shared_address(score_barriers)}; }
};

template <class Shape>
TILE_DEVICE Origin stored_keys(const BackwardArguments<Shape>& args, const Tile& tile) {
  Origin origin = key_origin(args.params.problem, tile);
  origin.head /= args.copies;
  return origin;
}

template <class Shape>
TILE_DEVICE void schedule(const BackwardArguments<Shape>& args, BackwardStorage<Shape>& shared) {
  const Problem& problem = args.params.problem;
  shared.jobs.serve(problem, args.order, args.claimed, [&](Job& job) {
    const Tile tile = job.tile;
    prefetch_tile<typename Shape::KeyTile>(args.k, stored_keys(args, tile), tile.row);
    prefetch_tile<typename Shape::KeyTile>(args.v, stored_keys(args, tile), tile.row);
    // Without queries there are no statistics to read, not even for a fully masked block.
    const Band band = Band::queries_of_keys(problem, tile.queries.length, tile.keys.length);
    job.blocks = tile.queries.length == 0 ? BlockRange{1, 1}
                                          : band.blocks<Shape::kQueries>(tile.row, Shape::kKeys);
  });
}

template <class Shape>
TILE_DEVICE void load(const BackwardArguments<Shape>& args, BackwardStorage<Shape>& shared) {
  const Problem& problem = args.params.problem;
  for (uint32_t jobs = 0, use = 0;; ++jobs) {
    const Job& job = shared.jobs.await(jobs);
    if (job.is_stop()) {
      shared.k_ring().await_empty(jobs);
      return shared.k_ring().full(jobs).arrive();
    }
    const Origin keys = stored_keys(args, job.tile);
    load_tile(shared.k(jobs), args.k, keys, job.tile.row, shared.k_ring(), jobs, Reuse::kNone);
    load_tile(shared.v(), args.v, keys, job.tile.row, shared.v_ring(), jobs, Reuse::kNone);

#pragma unroll 1
    for (int head = 0; head < args.group; ++head) {
      Origin queries = query_origin(problem, job.tile);
      queries.head += head;
      const int first = first_query_block<Shape>(problem, job.tile) + head * args.slots;
#pragma unroll 1
      for (int block = job.blocks.end - 1; block >= job.blocks.first; --block, ++use) {
        const Barrier full = shared.q_ring().full(use);
        shared.q_ring().await_empty(use);
        full.arrive_expecting(2 * Shape::QueryTile::kBytes + sizeof(shared.rows(use)));
        copy_tile(shared.q(use), args.q, queries, block * Shape::kQueries, full);
        copy_tile(shared.out_grad(use), args.out_grad, queries, block * Shape::kQueries, full);
        copy_bytes(&shared.rows(use), &args.blocks[first + block], sizeof(shared.rows(use)), full);
      }
    }
    shared.jobs.request_next();
  }
}

// Lets the consumers add to each block of q's gradient when it is this job's turn.
template <class Shape>
TILE_DEVICE void order_additions(const BackwardArguments<Shape>& args,
                                 BackwardStorage<Shape>& shared) {
  const Problem& problem = args.params.problem;
  for (uint32_t jobs = 0, use = 0;; ++jobs) {
    const Job& job = shared.jobs.await(jobs);
    const Tile tile = job.tile;
    const BlockRange blocks = job.blocks;
    if (blocks.end == 0) return;
    shared.jobs.request_next();
    const int slot = (tile.batch * problem.kv_heads + tile.kv_head) *
                         slot_count<Shape::kKeys>(problem, problem.k_len) +
                     first_slot<Shape::kKeys>(tile.keys.start, tile.segment) +
                     tile.row / Shape::kKeys;
    Progress progress(args.progress + slot, tile.row == 0);
#pragma unroll 1
    for (int head = 0; head < args.group; ++head) {
#pragma unroll 1
      for (int block = blocks.end - 1; block >= blocks.first; --block) {
        const int position = (head + 1) * args.slots - block;
        progress.await_previous(position);
        shared.addition_ring().full(use).arrive();
        shared.addition_ring().await_empty(++use);
        progress.pass(position);
      }
    }
    progress.pass(INT_MAX);
  }
}

// One warpgroup's side. q's gradient needs both groups' score gradients, so it is computed one
// block late. That lets the groups drift apart and fill each other's gaps on the tensor cores.
template <class Element, class Shape>
class BackwardConsumer {
 public:
  TILE_DEVICE BackwardConsumer(const BackwardArguments<Shape>& args, BackwardStorage<Shape>& shared,
                               int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  TILE_DEVICE void run() {
    for (;; ++jobs_) {
      shared_.k_ring().await_full(jobs_);
      const int end = warp_uniform(job().blocks.end), first = warp_uniform(job().blocks.first);
      if (end == 0) return;
      begin_job();

      if (first < end) {
        Place place{0, end - 1};
        step<false>(place, place);
#pragma unroll 1
        while (place.block > first || place.head + 1 < args_.group) {
          const Place previous = place;
          place = place.block > first ? Place{place.head, place.block - 1}
                                      : Place{place.head + 1, end - 1};
          step<true>(place, previous);
        }
        shared_.v_ring().release(jobs_);
        finish_query_gradient(place);
      } else {
        shared_.v_ring().release(jobs_);
      }
      shared_.k_ring().release(jobs_);
      store();
    }
  }

 private:
  using Scores = Accumulator<Shape::kQueries>;
  static constexpr int kOwnPieces = Shape::kPieces / 2;

  // A block of queries of one head of the group.
  struct Place {
    int head;
    int block;
  };

  TILE_DEVICE const Job& job() const { return shared_.jobs[jobs_]; }
  TILE_DEVICE int group() const { return warp_ / 4; }
  TILE_DEVICE int group_row() const { return Shape::kSplitsDim ? 0 : group() * kWarpgroupRows; }
  TILE_DEVICE int warp_row() const { return group_row() + 16 * (warp_ % 4); }
  TILE_DEVICE int own_panel() const { return Shape::kSplitsDim ? group() * Shape::kPanels / 2 : 0; }

  TILE_DEVICE void begin_job() {
    const Problem& problem = args_.params.problem;
    const Tile& tile = job().tile;
    row_ = warp_uniform(tile.row) + warp_row();
    keys_ = warp_uniform(tile.keys.length);
    band_ = Band::queries_of_keys(problem, warp_uniform(tile.queries.length), keys_);
    first_block_ = warp_uniform(first_query_block<Shape>(problem, tile));
    k_grad_.clear();
    v_grad_.clear();
    shared_.v_ring().await_full(jobs_);
  }

  template <bool kHasPrevious>
  TILE_DEVICE void step(Place place, Place previous) {
    Scores weights, score_grad;
    shared_.q_ring().await_full(use_);
    start_product<Element, Into::kOverwrite>(weights, over_columns(shared_.k(jobs_), group_row()),
                                             over_columns(shared_.q(use_)));
    start_product<Element, Into::kOverwrite>(score_grad, over_columns(shared_.v(), group_row()),
                                             over_columns(shared_.out_grad(use_)));
    const bool subtracts_peaks = warp_uniform(shared_.rows(use_).subtracts_peaks);
    await_product<1>(weights);
    recompute_weights(weights, place.block, subtracts_peaks);
    pin(weights);
    await_product<0>(score_grad);
    // Using rounded weights here would free registers, but costs q's gradient its accuracy.
    for_each_column(shared_.rows(use_).delta, [&](int i, float delta) {
      score_grad.values[i] = weights.values[i] * (score_grad.values[i] - delta);
    });
    auto narrow_weights = narrow<Element>(weights);
    auto narrow_grad = narrow<Element>(score_grad);
    pin(narrow_grad);
    start_product<Element, Into::kAdd>(v_grad_, narrow_weights,
                                       over_rows(shared_.out_grad(use_), own_panel()));

    const auto start_k_grad = [&] {
      start_product<Element, Into::kAdd>(k_grad_, narrow_grad,
                                         over_rows(shared_.q(use_), own_panel()));
    };
    const auto share_score_grad = [&] {
      shared_.score_ring().await_empty(use_);
      if (!Shape::kSplitsDim || group() == 0)
        share_rows(shared_.score_grad(use_), warp_row(), narrow_grad);
      shared_.score_ring().full(use_).arrive_as_warp();
    };

    if constexpr (kHasPrevious) {
      Piece piece;
      shared_.score_ring().await_full(use_ - 1);
      start_piece(piece, 0);
      if constexpr (kOwnPieces == 2) {
        share_score_grad();
        await_product<0>(piece);
        add_piece(piece, 0, previous);
        start_piece(piece, 1);
        start_k_grad();
      } else {
        start_k_grad();
        share_score_grad();
      }
      await_product<1>(piece);
      add_piece(piece, kOwnPieces - 1, previous);
    } else {
      start_k_grad();
      share_score_grad();
    }
    await_product<0>(k_grad_);
    pin(v_grad_);
    shared_.q_ring().release(use_++);
  }

  // Calls `visit(i, value)` with the value of the column of each of the thread's scores.
  template <class Visit>
  static TILE_DEVICE void for_each_column(const float* values, Visit visit) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(values + column_of(i) + lane_column());
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(i + j, j % 2 ? pair.y : pair.x);
    }
  }

  TILE_DEVICE void recompute_weights(Scores& scores, int block, bool subtracts_peaks) {
    band_.apply(scores, row_, block * Shape::kQueries);
    hide_rows(scores, row_, keys_);
    if (subtracts_peaks) {
      for_each_column(shared_.rows(use_).peak,
                      [&](int i, float peak) { scores.values[i] -= peak; });
    }
    const float scale_log2 = args_.params.problem.scale * kLog2E;
    for_each_column(shared_.rows(use_).shift, [&](int i, float shift) {
      scores.values[i] = fast_exp2(fmaf(scores.values[i], scale_log2, -shift));
    });
  }

  // Starts one of this group's pieces of the previous block's query gradient.
  TILE_DEVICE void start_piece(Piece& piece, int own) {
    const int index = group() * kOwnPieces + own;
    start_product<Element, Into::kOverwrite>(
        piece, over_rows(shared_.score_grad(use_ - 1), index / Shape::kPanels),
        over_rows(shared_.k(jobs_), index % Shape::kPanels));
  }

  TILE_DEVICE void add_piece(const Piece& piece, int own, Place place) {
    const bool last = own == kOwnPieces - 1;
    if (last) shared_.score_ring().release(use_ - 1);
    if (own == 0 && args_.progress) shared_.addition_ring().await_full(use_ - 1);
    args_.blocks[first_block_ + place.head * args_.slots + place.block]
        .sums[group() * kOwnPieces + own][warp_ % 4]
        .add(piece);
    if (last) shared_.addition_ring().release(use_ - 1);
  }

  TILE_DEVICE void finish_query_gradient(Place place) {
    shared_.score_ring().await_full(use_ - 1);
#pragma unroll
    for (int own = 0; own < kOwnPieces; ++own) {
      Piece piece;
      start_piece(piece, own);
      await_product<0>(piece);
      add_piece(piece, own, place);
    }
  }

  TILE_DEVICE void store() {
    const BackwardParams& params = args_.params;
    const Tile tile = job().tile;
    const int column = own_panel() * kPanelColumns;
    const auto store_to = [&](const View& view, const Accumulator<Shape::kOwnDim>& gradient) {
      store_rows(narrow<Element>(gradient),
                 row_pointer(view, tile.batch, tile.keys.start, tile.kv_head) + column,
                 view.row_stride, tile.row + warp_row(), tile.keys.length,
                 params.problem.dim - column);
    };
    k_grad_.scale_rows({{params.problem.scale, params.problem.scale}});
    store_to(params.k_grad, k_grad_);
    store_to(params.v_grad, v_grad_);
    __syncwarp();
  }

  const BackwardArguments<Shape>& args_;
  BackwardStorage<Shape>& shared_;
  const int warp_;
  uint32_t jobs_ = 0;
  uint32_t use_ = 0;
  int row_, keys_, first_block_;
  Band band_;
  Accumulator<Shape::kOwnDim> k_grad_, v_grad_;
};

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments<Shape> args) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<BackwardStorage<Shape>*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    prefetch_map(args.q);
    prefetch_map(args.out_grad);
    shared.jobs.init(args.progress ? 2 : 1);
    shared.addition_ring().init(1, Shape::kWarps);
    shared.k_ring().init(1, Shape::kWarps);
    shared.v_ring().init(1, Shape::kWarps);
    shared.q_ring().init(1, Shape::kWarps);
    shared.score_ring().init(Shape::kWarps, Shape::kWarps);
  }
  publish_barriers();

  if (warp < 4) {
    shrink_registers<Shape::kProducerRegisters>();
    if (warp == 0 && elect_one()) load(args, shared);
    if (warp == 1 && elect_one()) schedule(args, shared);
    if (warp == 2 && args.progress && elect_one()) order_additions(args, shared);
  } else {
    grow_registers<Shape::kConsumerRegisters>();
    BackwardConsumer<Element, Shape>(args, shared, warp - 4).run();
  }
}

template <class Element, class Shape>
void launch_backward(const BackwardParams& whole, Queue& queue) {
  constexpr int kSharedBytes = sizeof(BackwardStorage<Shape>);
  static_assert(kSharedBytes <= kSharedLimit);
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, queue.device);
  const int copies = key_head_copies<Shape>(whole.problem, multiprocessors);
  const BackwardParams params = copies > 1 ? with_copies(whole, copies, queue) : whole;
  const Problem& problem = params.problem;
  const TileOrder<Shape::kQueries> query_order(problem, queue.device);
  const TileOrder<Shape::kKeys, Axis::kKeys> order(problem, queue.device);
  auto* blocks = scratch<QueryBlock<Shape>>(queue, query_order.count());
  int* counters = zeroed_counters(queue, 1 + (params.deterministic ? order.count() : 0));

  const BackwardArguments<Shape> args{
      describe(params.q, problem, problem.q_len, problem.heads, Shape::kQueries),
      describe(params.k, problem, problem.k_len, whole.problem.kv_heads, Shape::kKeys),
      describe(params.v, problem, problem.k_len, whole.problem.kv_heads, Shape::kKeys),
      describe(params.out_grad, problem, problem.q_len, problem.heads, Shape::kQueries),
      params,
      order,
      blocks,
      counters,
      params.deterministic ? counters + 1 : nullptr,
      problem.heads / problem.kv_heads,
      slot_count<Shape::kQueries>(problem, problem.q_len),
      copies};
  const Grid over_queries{query_order.count(), Shape::kPieces * kWarpgroupThreads};
  launch<prepare_kernel<Element, Shape>>(over_queries, queue, params, query_order, blocks);
  launch<backward_kernel<Element, Shape>>(
      {min(order.count(), multiprocessors), Shape::kThreads, kSharedBytes}, queue, args);
  launch<round_kernel<Element, Shape>>(over_queries, queue, params, query_order, blocks);
  if (copies > 1) sum_copies<Element>(params, whole, queue);
}

template <class Element>
void backward(const BackwardParams& params, Queue& queue) {
  check_cuda(cudaSetDevice(queue.device), "select the GPU");
  with_backward_shape(params.problem, [&](auto shape) {
    launch_backward<Element, decltype(shape)>(params, queue);
  });
}

}  // namespace tile_attn::hopper
