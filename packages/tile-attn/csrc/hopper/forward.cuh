// The forward kernel for Hopper. One persistent block runs on each multiprocessor: a scheduler
// thread claims tiles of queries, and a loader thread feeds them by TMA to consumer warpgroups that
// take turns on the tensor cores.
#pragma once

#include "common/epilogue.cuh"
#include "common/transform.cuh"
#include "hopper/cache.cuh"
#include "hopper/jobs.cuh"
#include "hopper/tile_sizes.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"

namespace tile_attn::hopper {

template <class Shape>
struct ForwardArguments {
  TensorMap q, k, v, out;
  ForwardParams params;
  TileOrder<Shape::kRows> order;
  MaskTable mask;
  CacheLayout k_cache, v_cache;
  int* claimed;
};

template <class Shape>
struct ForwardStorage {
  using QueryTile = typename Shape::QueryTile;
  using KeyTile = typename Shape::KeyTile;
  using ValueTile = typename Shape::ValueTile;
  using OutputTile = typename Shape::OutputTile;
  using KeyRing = Ring<Shape::kKeyStages>;
  using ValueRing = Ring<Shape::kValueStages>;

  uint8_t q_bytes[Shape::kGroups][QueryTile::kBytes];
  uint8_t k_bytes[Shape::kKeyStages][KeyTile::kBytes];
  uint8_t v_bytes[Shape::kValueStages][ValueTile::kBytes];
  uint8_t out_bytes[Shape::kStagesOutput ? 4 * Shape::kGroups * OutputTile::kBytes : 8];
  uint8_t q_barriers[Shape::kGroups][Ring<1>::kBytes];
  uint8_t k_barriers[KeyRing::kBytes];
  uint8_t v_barriers[ValueRing::kBytes];
  JobQueue jobs;

  TILE_DEVICE QueryTile q(int group) { return QueryTile{shared_address(q_bytes)}[group]; }
  TILE_DEVICE KeyTile k(uint32_t use) {
    return KeyTile{shared_address(k_bytes)}[KeyRing::stage(use)];
  }
  TILE_DEVICE ValueTile v(uint32_t use) {
    return ValueTile{shared_address(v_bytes)}[ValueRing::stage(use)];
  }
  TILE_DEVICE OutputTile out(int warp) { return OutputTile{shared_address(out_bytes)}[warp]; }
  TILE_DEVICE Ring<1> q_ring(int group) { return {shared_address(q_barriers[group])}; }
  TILE_DEVICE KeyRing k_ring() { return {shared_address(k_barriers)}; }
  TILE_DEVICE ValueRing v_ring() { return {shared_address(v_barriers)}; }
};

// The first row of a group's queries. TMA does not check the start of a packed sequence, so a group
// that hangs off the top is sent past the end instead.
TILE_DEVICE int checked_row(const Tile& tile, int offset) {
  return tile.row + offset < 0 ? tile.queries.length : tile.row + offset;
}

// Keys and values then come from two further warps.
template <class Shape>
TILE_DEVICE bool reads_cache(const ForwardArguments<Shape>& args) {
  return Shape::kGeneral && args.params.problem.cache.lengths;
}

// The tiles of a mixed batch are the heads of its portions. Those of any other are in their order.
template <class Shape>
class QueryTiles {
 public:
  TILE_DEVICE explicit QueryTiles(const ForwardArguments<Shape>& args) : args_(args) {}

  TILE_DEVICE int count() const {
    if (!is_mixed()) return args_.order.count();
    return args_.params.portions.counters->listed * args_.params.problem.heads;
  }

  TILE_DEVICE bool locate(const Problem& problem, int index, Tile& tile) const {
    if (is_mixed()) {
      const Portion portion = args_.params.portions.list[index / problem.heads];
      const int head = index % problem.heads;
      tile = {0,
              head,
              head / heads_of_key_head(problem),
              {portion.start, portion.queries},
              {0, portion.keys},
              portion.row,
              portion.sequence + 1};
      return true;
    }
    if (!args_.order.locate(problem, index, tile)) return false;
    if (reads_cache(args_)) {
      tile.keys.length = clamp(__ldg(problem.cache.lengths + tile.batch), 0, problem.k_len);
      check_length(args_.params, tile.batch);
    }
    return true;
  }

 private:
  static_assert(!Shape::kGeneral || Shape::kRows == kCacheTileRows);

  TILE_DEVICE bool is_mixed() const { return Shape::kGeneral && args_.params.portions.list; }

  const ForwardArguments<Shape>& args_;
};

// Hands out jobs, and warms L2 with their queries, whose buffer frees up late.
template <class Shape>
TILE_DEVICE void schedule(const ForwardArguments<Shape>& args, ForwardStorage<Shape>& shared) {
  const Problem& problem = args.params.problem;
  shared.jobs.serve(problem, QueryTiles<Shape>(args), args.claimed, [&](Job& job) {
    const Tile tile = job.tile;
    for (int row = 0; row < Shape::kRows; row += kWarpgroupRows) {
      prefetch_tile<typename Shape::QueryTile>(args.q, query_origin(problem, tile),
                                               checked_row(tile, row));
    }
    job.sink = raw_sink(args.params, tile);
    job.route =
        args.mask.template route<Shape::kRows, Shape::kKeys, Axis::kQueries, Shape::kGeneral>(
            problem, tile);
  });
}

template <class Shape>
TILE_DEVICE void load(const ForwardArguments<Shape>& args, ForwardStorage<Shape>& shared) {
  const Problem& problem = args.params.problem;
  for (uint32_t jobs = 0, use = 0;; ++jobs) {
    const Job job = shared.jobs.await(jobs);
    if (job.is_stop()) {
      for (int group = 0; group < Shape::kGroups; ++group) {
        shared.q_ring(group).await_empty(jobs);
        shared.q_ring(group).full(jobs).arrive();
      }
      return;
    }

    const Origin queries = query_origin(problem, job.tile);
    const auto load_queries = [&] {
      for (int group = 0; group < Shape::kGroups; ++group) {
        load_tile(shared.q(group), args.q, queries, checked_row(job.tile, group * kWarpgroupRows),
                  shared.q_ring(group), jobs, Reuse::kNone);
      }
    };
    if (reads_cache(args)) {
      load_queries();
      shared.jobs.request_next();
      continue;
    }

    const Origin keys = key_origin(problem, job.tile);
    const int first = job.route.steps.first, last = job.route.steps.end - 1;
    // The queries' buffer frees up late, so the keys that any group starts with go before them.
    const int with_queries = Shape::kStaggers ? max(last - 1, first) : last;
#pragma unroll 1
    for (int step = last; step >= first; --step, ++use) {
      const int key = job.route.at<Shape::kGeneral>(step).index * Shape::kKeys;
      load_tile(shared.k(use), args.k, keys, key, shared.k_ring(), use);
      if (step == with_queries) load_queries();
      if (step == min(first + kLeadBlocks, with_queries)) shared.jobs.request_next();
      load_tile(shared.v(use), args.v, keys, key, shared.v_ring(), use);
    }
  }
}

// One warpgroup's side. On each turn it starts the scores of one block and the weighted values of
// the block before, then runs the softmax while those and the other groups' products compute. The
// overlap carries on from one job into the next, so that short sequences leave no bubble.
template <class Element, class Shape>
class ForwardConsumer {
 public:
  TILE_DEVICE ForwardConsumer(const ForwardArguments<Shape>& args, ForwardStorage<Shape>& shared,
                              int warp)
      : args_(args), shared_(shared), warp_(warp), turns_(group()) {}

  TILE_DEVICE void run() {
    if (!begin_job()) return;
    Scores scores;
    start_scores(scores);
    turns_.pass();
    prepare_transform();
    await_product<0>(scores);
    weigh(scores, true);
    weights_ = narrow<Element>(scores);
    out_.clear();

    while (true) {
#pragma unroll 1
      while (step_ >= first_step_) {
        const uint32_t weighed = use_ - 1;
        start_both(scores, weighed);
        const RowValues correction = weigh(scores, false);
        await_values(weighed);
        weights_ = narrow<Element>(scores);
        pin(weights_);  // Before the branch, rounding fills the gaps between the exponentials.
        // Three groups are bound by the softmax, where the test costs more than it saves.
        if (Shape::kGroups > 2 || changes_any_row(correction)) out_.scale_rows(correction);
      }

      const OnlineSoftmax finished = softmax_;
      const uint32_t weighed = use_ - 1;
      if (skips_first_) skip_block();
      if (!begin_job()) {
        shared_.v_ring().await_full(weighed);
        turns_.take();
        start_values(weighed);
        turns_.pass();
        await_values(weighed);
        store(finished);
        return await_stores();
      }
      start_both(scores, weighed);
      weigh(scores, true);
      await_values(weighed);
      weights_ = narrow<Element>(scores);
      if constexpr (Shape::kGeneral) pin(weights_);  // Or the scores are spilled for the store.
      store(finished);
      out_.clear();
    }
  }

 private:
  using Scores = Accumulator<Shape::kKeys>;

  TILE_DEVICE int group() const { return warp_ / 4; }
  TILE_DEVICE float scale_log2() const { return args_.params.problem.scale_log2; }

  TILE_DEVICE bool begin_job() {
    shared_.q_ring(group()).await_full(jobs_);
    const Job& job = shared_.jobs[jobs_++];
    step_ = warp_uniform(job.route.steps.end) - 1;
    if (step_ < 0) return false;
    first_step_ = warp_uniform(job.route.steps.first);
    row_ = warp_uniform(job.tile.row) + 16 * warp_;
    band_ = Band::of<Axis::kQueries>(args_.params.problem, warp_uniform(job.tile.queries.length),
                                     warp_uniform(job.tile.keys.length));
    if constexpr (Shape::kStaggers) {
      const BlockRange own = band_.share<Shape::kKeys, Shape::kGroups>(
          {first_step_, step_ + 1}, row_ - 16 * warp_, kWarpgroupRows, group());
      if (own.end == step_) skip_block();
      skips_first_ = own.first != first_step_;
      first_step_ = own.first;
    }
    softmax_ = OnlineSoftmax({{job.sink, job.sink}});
    if constexpr (Shape::kQueriesInRegisters) {
      queries_ = shared_.q(group()).load_rows(16 * (warp_ % 4));
    }
    return true;
  }

  // Lets go of a block that only other groups need.
  TILE_DEVICE void skip_block() {
    shared_.k_ring().await_full(use_);
    shared_.v_ring().await_full(use_);
    shared_.k_ring().release(use_);
    shared_.v_ring().release(use_++);
    --step_;
  }

  TILE_DEVICE void start_scores(Scores& scores) {
    shared_.k_ring().await_full(use_);
    turns_.take();
    const auto keys = over_columns(shared_.k(use_));
    if constexpr (Shape::kQueriesInRegisters) {
      start_product<Element, Into::kOverwrite>(scores, queries_, keys);
    } else if constexpr (Shape::kWide) {
      halves_.template start<Element>(scores, over_columns(shared_.q(group())), keys);
    } else {
      start_product<Element, Into::kOverwrite>(scores, over_columns(shared_.q(group())), keys);
    }
  }

  TILE_DEVICE void start_values(uint32_t use) {
    start_product<Element, Into::kAdd>(out_, weights_, over_rows(shared_.v(use)));
  }

  TILE_DEVICE void prepare_transform() {
    const Job& job = shared_.jobs[jobs_ - 1];
    const Block block = job.route.at<Shape::kGeneral>(step_);
    transform_ = {args_.params.problem,       args_.mask,   job.tile, job.tile.head, row_,
                  block.index * Shape::kKeys, block.partial};
  }

  // One turn. Returns once the scores are ready.
  TILE_DEVICE void start_both(Scores& scores, uint32_t weighed) {
    // A barrier costs time either on the tensor cores or in the softmax's chain.
    if constexpr (Shape::kBoundByProducts) shared_.v_ring().await_full(weighed);
    start_scores(scores);
    if constexpr (!Shape::kBoundByProducts) shared_.v_ring().await_full(weighed);
    start_values(weighed);
    turns_.pass();
    prepare_transform();
    await_product<1>(scores);
  }

  // Turns finished scores into weights, and moves on to the next block.
  TILE_DEVICE RowValues weigh(Scores& scores, bool opens_job) {
    shared_.k_ring().release(use_++);
    const bool queries_read = Shape::kQueriesInRegisters ? opens_job : step_ == first_step_;
    if (queries_read) shared_.q_ring(group()).release(0);
    --step_;
    if constexpr (Shape::kWide) halves_.finish(scores);
    transform_.apply(scores, args_.params.problem, band_);
    const RowValues correction = softmax_.absorb(scores, scale_log2());
    transform_.drop(scores, args_.params.problem);
    pin(scores);
    return correction;
  }

  TILE_DEVICE void await_values(uint32_t use) {
    await_product<0>(out_);
    shared_.v_ring().release(use);
  }

  // Stores the job before the one just begun.
  TILE_DEVICE void store(const OnlineSoftmax& softmax) {
    const Tile tile = shared_.jobs[jobs_ - 2].tile;
    const SoftmaxResult result = softmax.finish(scale_log2());
    const int row = tile.row + 16 * warp_;
    if constexpr (Shape::kStagesOutput) {
      out_.scale_rows(result.normaliser(dropout_gain<Shape::kGeneral>(args_.params.problem)));
      await_stores();
      share_rows(shared_.out(warp_), 0, narrow<Element>(out_));
      store_tile(args_.out, query_origin(args_.params.problem, tile), checked_row(tile, 16 * warp_),
                 shared_.out(warp_));
      store_statistics(args_.params, tile, row, result);
    } else {
      store_output<Element, Shape::kGeneral>(args_.params, tile, row, out_, result);
    }
    __syncwarp();  // Or ptxas takes the main loop for divergent, and shuns uniform registers.
  }

  const ForwardArguments<Shape>& args_;
  ForwardStorage<Shape>& shared_;
  const int warp_;
  const Turns<Shape::kGroups> turns_;
  uint32_t jobs_ = 0;
  uint32_t use_ = 0;  // Key blocks whose scores are done.
  int step_, first_step_, row_;
  bool skips_first_ = false;
  Band band_;
  ScoreTransform<Shape::kKeys, Axis::kQueries, Shape::kGeneral> transform_;
  OnlineSoftmax softmax_;
  Operand<Shape::kDim> queries_;
  HalvedProduct<Shape::kKeys> halves_;
  Operand<Shape::kKeys> weights_;
  Accumulator<Shape::kValueDim> out_;
};

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArguments<Shape> args) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<ForwardStorage<Shape>*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    prefetch_map(args.q);
    prefetch_map(args.k);
    prefetch_map(args.v);
    for (int group = 0; group < Shape::kGroups; ++group) shared.q_ring(group).init(1, 4);
    shared.jobs.init(reads_cache(args) ? 3 : 1);
    shared.k_ring().init(1, 4 * Shape::kGroups);
    shared.v_ring().init(1, 4 * Shape::kGroups);
  }
  publish_barriers();
  if (Shape::kGeneral && args.params.portions.list) {
    await_portions();
    if (blockIdx.x >= warp_uniform(args.params.portions.counters->blocks)) return;
  }

  if (warp < 4) {
    shrink_registers<Shape::kProducerRegisters>();
    if (warp == 0 && elect_one()) load(args, shared);
    if (warp == 1 && elect_one()) schedule(args, shared);
    if (warp == 2) check_offsets(args.params, 32 * blockIdx.x + lane_index(), 32 * gridDim.x);
    if (warp == 2 && reads_cache(args)) {
      stream_cache<Shape::kKeys>(args.params, shared.jobs, args.k, args.k_cache, shared.k_ring(),
                                 [&](uint32_t use) { return shared.k(use); });
    }
    if (warp == 3 && reads_cache(args)) {
      stream_cache<Shape::kKeys>(args.params, shared.jobs, args.v, args.v_cache, shared.v_ring(),
                                 [&](uint32_t use) { return shared.v(use); });
    }
  } else {
    grow_registers<Shape::kConsumerRegisters>();
    ForwardConsumer<Element, Shape>(args, shared, warp - 4).run();
  }
}

template <class Element, class Shape>
void launch_forward(const ForwardParams& params, Queue& queue) {
  constexpr int kSharedBytes = sizeof(ForwardStorage<Shape>);
  static_assert(kSharedBytes <= kSharedLimit);
  const Problem& problem = params.problem;
  const TileOrder<Shape::kRows> order(problem, queue.device);
  const Portions& portions = params.portions;
  const int tiles = portions.list ? portions.capacity * problem.heads : order.count();
  const int blocks = min(tiles, device_attribute(cudaDevAttrMultiProcessorCount, queue.device));
  const bool uneven = tiles > blocks && !tiles_cost_the_same(problem);
  int* claimed = portions.list ? &portions.counters->claimed
                 : uneven      ? zeroed_counters(queue, 1)
                               : nullptr;

  const Cache& cache = problem.cache;
  const auto layout_of = [&](const View& view) {
    return cache.lengths ? CacheLayout::of(view, cache, Shape::kKeys)
                         : CacheLayout{0, Shape::kKeys};
  };
  const auto describe_keys = [&](const View& view, int dim) {
    const CacheLayout layout = layout_of(view);
    const Rows rows = cache.lengths ? layout.rows(cache) : key_rows(problem);
    return describe(view, rows, problem.kv_heads, dim, layout.copy_keys);
  };
  const ForwardArguments<Shape> args{
      describe(params.q, query_rows(problem), problem.heads, problem.dim, kWarpgroupRows),
      describe_keys(params.k, problem.dim),
      describe_keys(params.v, problem.v_dim),
      describe(params.out, query_rows(problem), problem.heads, problem.v_dim, 16),
      params,
      order,
      tabulate_mask(problem, {Axis::kQueries, Shape::kRows, Shape::kKeys}, queue),
      layout_of(params.k),
      layout_of(params.v),
      claimed};
  launch<forward_kernel<Element, Shape>>(
      {blocks, Shape::kThreads, kSharedBytes, /*starts_early=*/portions.list != nullptr}, queue,
      args);
}

// The call for up to `count` of the values' columns, from `first` on.
inline ForwardParams with_value_columns(ForwardParams params, int first, int count) {
  params.problem.v_dim = min(params.problem.v_dim - first, count);
  params.v.data += first;
  params.out.data += first;
  return params;
}

// Values that are wider than the registers take two passes, each of which computes the scores.
template <class Element>
void forward(const ForwardParams& params, Queue& queue) {
  select_device(queue.device);
  with_forward_shape(params.problem, [&](auto shape) {
    using Shape = decltype(shape);
    for (int first = 0; first < params.problem.v_dim; first += Shape::kValueDim) {
      launch_forward<Element, Shape>(with_value_columns(params, first, Shape::kValueDim), queue);
    }
  });
}

}  // namespace tile_attn::hopper
