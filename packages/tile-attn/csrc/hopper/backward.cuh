// The backward kernel for Hopper, with the same scheduler, loader and consumers as the forward one.
// A job is a tile of keys. Scores are computed transposed, keys by queries, so that the weights and
// their gradients are already in registers as the left factors of v's and k's gradients.
#pragma once

#include "common/key_copies.cuh"
#include "common/score_gradient.cuh"
#include "hopper/backward_producers.cuh"
#include "hopper/wgmma.cuh"

namespace tile_attn::hopper {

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
      const int end = warp_uniform(job().route.steps.end),
                first = warp_uniform(job().route.steps.first);
      if (end == 0) return;
      begin_job();

      if (first < end) {
        const WalkOf<Shape> walk({first, end}, args_.tile_stride());
        Place place = walk.first();
        step<false>(place, place);
#pragma unroll 1
        while (!walk.ends_head(place) || place.head + 1 < args_.group) {
          const Place previous = place;
          place = walk.after(place);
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
  static constexpr int kStep = Shape::kStep;
  using Gradient = ScoreGradient<kStep, Shape::kQueries, Shape::kGeneral>;
  using Part = Accumulator<Shape::kPartColumns>;
  static constexpr int kOwnParts = Shape::kOwnParts;

  TILE_DEVICE const Job& job() const { return shared_.jobs[jobs_]; }
  TILE_DEVICE int group() const { return warp_ / 4; }
  TILE_DEVICE int group_row() const { return Shape::kSharesKeys ? 0 : group() * kWarpgroupRows; }
  TILE_DEVICE int warp_row() const { return group_row() + 16 * (warp_ % 4); }
  TILE_DEVICE bool has_weights() const { return group() == 0; }  // If the groups share their keys.
  TILE_DEVICE Block block_at(Place place) const {
    return job().route.template at<Shape::kGeneral>(place.step);
  }

  // Zero, as far as ptxas cannot tell. It would otherwise keep every descriptor of k and v in a
  // register for the whole job, and wide heads have more of them than there are uniform registers.
  TILE_DEVICE int varying_zero() const { return Shape::kDim > 128 ? use_ >> 31 : 0; }
  TILE_DEVICE auto keys() const { return shared_.k(jobs_)[varying_zero()]; }
  TILE_DEVICE auto values() const { return shared_.v()[varying_zero()]; }

  TILE_DEVICE void begin_job() {
    const Problem& problem = args_.params.problem;
    const Tile& tile = job().tile;
    row_ = warp_uniform(tile.row) + warp_row();
    keys_ = warp_uniform(tile.keys.length);
    band_ = Band::of<Axis::kKeys>(problem, warp_uniform(tile.queries.length), keys_);
    first_block_ = warp_uniform(first_query_block<typename Shape::Sums>(problem, tile));
    k_grad_.clear();
    v_grad_.clear();
    own_grad_.clear();
    shared_.v_ring().await_full(jobs_);
  }

  TILE_DEVICE Gradient softmax_at(Place place, int query) const {
    const Problem& problem = args_.params.problem;
    const Block block = block_at(place);
    return {problem,
            {problem, args_.mask, job().tile, job().tile.head + place.head, row_,
             block.index * Shape::kQueries + query, block.partial},
            band_,
            keys_,
            shared_.rows(use_),
            query,
            warp_uniform(shared_.rows(use_).subtracts_peaks) != 0};
  }

  // The left factors of v's gradient and of k's, for `kStep` queries from the block's `query` on.
  struct Operands {
    int query;
    Operand<kStep> weights, score_grad;
  };

  TILE_DEVICE Operands differentiate(Place place, int query) {
    Accumulator<kStep> weights, score_grad;
    constexpr Into kInto = Shape::kGeneral ? Into::kOverwrite : Into::kAdd;
    if constexpr (kInto == Into::kAdd) {
      Gradient::start(score_grad, shared_.rows(use_), query);
      pin(score_grad);
    }
    start_product<Element, Into::kOverwrite>(weights, over_columns(keys(), group_row()),
                                             over_columns(shared_.q(use_), query));
    start_product<Element, kInto>(score_grad, over_columns(values(), group_row()),
                                  over_columns(shared_.out_grad(use_), query));
    const Gradient softmax = softmax_at(place, query);
    await_product<1>(weights);
    softmax.begin(weights);
    pin(weights);
    await_product<0>(score_grad);
    softmax.finish(weights, score_grad);
    Operands left{query, narrow<Element>(weights), narrow<Element>(score_grad)};
    pin(left.score_grad);
    return left;
  }

  template <int kColumns, class Rows>
  TILE_DEVICE void start_key_gradient(Accumulator<kColumns>& sums, Operand<kStep>& left, Rows right,
                                      int query) {
    start_product<Element, Into::kAdd>(sums, left,
                                       over_rows(right).template rows_from<kStep>(query));
  }

  template <bool kHasPrevious>
  TILE_DEVICE void step(Place place, Place previous) {
    if constexpr (Shape::kSharesKeys) {
      step_with_shared_keys<kHasPrevious>(place, previous);
    } else {
      step_with_own_keys<kHasPrevious>(place, previous);
    }
  }

  template <bool kHasPrevious>
  TILE_DEVICE void step_with_own_keys(Place place, Place previous) {
    Operands left;
    const auto start_v_grad = [&] {
      start_key_gradient(v_grad_, left.weights, shared_.out_grad(use_), left.query);
    };
    const auto start_k_grad = [&] {
      start_key_gradient(k_grad_, left.score_grad, shared_.q(use_), left.query);
    };
    const auto share_score_grad = [&] {
      if (left.query == 0) shared_.score_ring().await_empty(use_);
      share_rows(shared_.score_grad(use_), warp_row(), left.score_grad, left.query);
      if (left.query + kStep == Shape::kQueries) shared_.score_ring().full(use_).arrive_as_warp();
    };

    shared_.q_ring().await_full(use_);
    if constexpr (kStep < Shape::kQueries) {
      left = differentiate(place, 0);
      start_v_grad();
      start_k_grad();
      share_score_grad();
    }
    left = differentiate(place, Shape::kQueries - kStep);
    if constexpr (kHasPrevious) {
      if constexpr (!Shape::kPartGoesFirst) start_v_grad();
      Part part;
      shared_.score_ring().await_full(use_ - 1);
      start_part(part, 0);
      if constexpr (kOwnParts > 1) share_score_grad();
#pragma unroll
      for (int own = 1; own < kOwnParts; ++own) {
        await_product<0>(part);
        add_part(part, own - 1, previous);
        start_part(part, own);
      }
      if constexpr (Shape::kPartGoesFirst) start_v_grad();
      start_k_grad();
      await_room();  // Any later, ptxas 12.6 moves the descriptors out of uniform registers.
      if constexpr (kOwnParts == 1) share_score_grad();
      await_product<Shape::kPartGoesFirst ? 2 : 1>(part);
      add_part(part, kOwnParts - 1, previous);
    } else {
      start_v_grad();
      start_k_grad();
      share_score_grad();
    }
    await_product<0>(k_grad_);
    pin(v_grad_);
    // Every lane read the statistics, and racecheck takes no lane's arrival for another's.
    shared_.q_ring().empty(use_++).arrive();
  }

  // One group computes the weights and v's gradient, and the other the gradients of the weights, of
  // the scores and of k. Both issue the same products, since none may lie under a branch.
  template <bool kHasPrevious>
  TILE_DEVICE void step_with_shared_keys(Place place, Place previous) {
    static_assert(kStep == Shape::kQueries && Shape::kDim == Shape::kValueDim && kOwnParts == 2);
    Accumulator<kStep> product;
    shared_.q_ring().await_full(use_);
    start_product<Element, Into::kOverwrite>(product,
                                             over_columns(has_weights() ? keys() : values()),
                                             over_columns(q_or_out_grad(!has_weights())));
    // This also shows that the previous factors have been read.
    if constexpr (kHasPrevious) shared_.score_ring().await_full(use_ - 1);
    const Gradient softmax = softmax_at(place, 0);
    await_product<0>(product);
    if (has_weights()) {
      give_factors(softmax, product);
    } else {
      take_factors(softmax, product);
    }
    auto left = narrow<Element>(product);
    pin(left);

    Part part;
    if constexpr (kHasPrevious) start_part(part, 0);
    start_key_gradient(own_grad_, left, q_or_out_grad(has_weights()), 0);
    if (!has_weights()) {
      shared_.score_ring().await_empty(use_);
      share_rows(shared_.score_grad(use_), warp_row(), left);
      shared_.score_ring().full(use_).arrive();
    }
    if constexpr (kHasPrevious) {
      await_product<1>(part);
      add_part(part, 0, previous);
      start_part(part, 1);
    }
    await_product<kHasPrevious ? 1 : 0>(own_grad_);
    shared_.q_ring().empty(use_).arrive();
    if constexpr (kHasPrevious) {
      await_product<0>(part);
      add_part(part, 1, previous);
    }
    ++use_;
  }

  TILE_DEVICE auto q_or_out_grad(bool second) const { return shared_.q(use_)[second]; }

  // A named barrier, for the two warps that have the same keys.
  TILE_DEVICE int pair_barrier() const { return 1 + warp_ % 4; }

  // Turns scores into weights, and hands over what their gradient is to be multiplied by.
  TILE_DEVICE void give_factors(const Gradient& softmax, Accumulator<kStep>& scores) {
    Accumulator<kStep> factors;
#pragma unroll
    for (float& factor : factors.values) factor = 1.f;
    softmax.begin(scores);
    softmax.weigh(scores, factors);
#pragma unroll
    for (int i = 0; i < factors.kSize; i += 4) {
      const float* four = factors.values + i;
      shared_.factors(i) = {four[0], four[1], four[2], four[3]};
    }
    named_arrive(pair_barrier(), 2 * 32);
  }

  // Turns the gradient of the weights into that of the scores.
  TILE_DEVICE void take_factors(const Gradient& softmax, Accumulator<kStep>& gradient) {
    softmax.centre(gradient);
    named_sync(pair_barrier(), 2 * 32);
#pragma unroll
    for (int i = 0; i < gradient.kSize; i += 4) {
      const float4 factors = shared_.factors(i);
      float* four = gradient.values + i;
      four[0] *= factors.x, four[1] *= factors.y, four[2] *= factors.z, four[3] *= factors.w;
    }
  }

  // Where this group's `own`-th part of q's gradient lies.
  TILE_DEVICE int stack_of(int own) const {
    return Shape::kPartsPerStack == 2 ? own : group() * kOwnParts + own;
  }
  TILE_DEVICE int part_column() const {
    return Shape::kPartsPerStack == 2 ? group() * Shape::kPartColumns : 0;
  }

  // Starts one of this group's parts of the previous block's query gradient.
  TILE_DEVICE void start_part(Part& part, int own) {
    start_product<Element, Into::kOverwrite>(
        part, over_rows(shared_.score_grad(use_ - 1), stack_of(own) / Shape::kPanels),
        over_rows(keys(), stack_of(own) % Shape::kPanels, part_column()));
  }

  TILE_DEVICE Ring<1> addition_ring() const { return shared_.addition_ring(group()); }

  // Waits until the part that was staged last has left.
  TILE_DEVICE void await_room() const {
    if constexpr (Shape::kStagesParts) addition_ring().await_full(use_ - 1);
  }

  TILE_DEVICE void add_part(const Part& part, int own, Place place) {
    const bool last = own == kOwnParts - 1;
    if (last) shared_.score_ring().release(use_ - 1);
    if constexpr (Shape::kStagesParts) {
      shared_.part(warp_).write(part);
      fence_async_proxy();
    } else {
      if (own == 0 && args_.progress) addition_ring().await_full(use_ - 1);
      add_directly(part, own, place);
    }
    if (last) addition_ring().release(use_ - 1);
  }

  TILE_DEVICE void add_directly(const Part& part, int own, Place place) {
    const int piece = 4 * stack_of(own) + warp_ % 4;
    // Where the shape's dim fills its panels, a test would cost more than it saves.
    const int columns =
        Shape::kFillsPanels
            ? kPanelColumns
            : Shape::Sums::columns_of(piece, args_.params.problem.dim) - part_column();
    args_.blocks[first_block_ + place.head * args_.slots + block_at(place).index].sums[piece].add(
        part, part_column(), columns);
  }

  TILE_DEVICE void finish_query_gradient(Place place) {
    shared_.score_ring().await_full(use_ - 1);
    await_room();
#pragma unroll
    for (int own = 0; own < kOwnParts; ++own) {
      Part part;
      start_part(part, own);
      await_product<0>(part);
      add_part(part, own, place);
    }
  }

  TILE_DEVICE void store() {
    const Tile tile = job().tile;
    if constexpr (Shape::kSharesKeys) {
      store_key_gradient<Element, Shape::kGeneral>(args_.params, tile, has_weights(), warp_row(), 0,
                                                   own_grad_);
    } else {
      store_key_gradients<Element, Shape::kGeneral>(args_.params, tile, warp_row(), k_grad_,
                                                    v_grad_);
    }
    __syncwarp();
  }

  const BackwardArguments<Shape>& args_;
  BackwardStorage<Shape>& shared_;
  const int warp_;
  uint32_t jobs_ = 0;
  uint32_t use_ = 0;
  int row_, keys_, first_block_;
  Band band_;
  Accumulator<Shape::kDim> k_grad_;
  Accumulator<Shape::kValueDim> v_grad_;
  Accumulator<Shape::kDim> own_grad_;  // Replaces those two if the groups share their keys.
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
    shared.jobs.init(has_adders(args) ? 1 + Shape::kAdders : 1);
    for (int adder = 0; adder < Shape::kAdders; ++adder)
      shared.addition_ring(adder).init(1, Shape::kWarps / Shape::kAdders);
    shared.k_ring().init(1, Shape::kWarps);
    shared.v_ring().init(1, Shape::kWarps);
    shared.q_ring().init(1, 32 * Shape::kWarps);
    shared.score_ring().init(Shape::kSharesKeys ? kWarpgroupThreads : Shape::kWarps, Shape::kWarps);
  }
  publish_barriers();

  if (warp < 4) {
    shrink_registers<Shape::kProducerRegisters>();
    if (warp == 0 && elect_one()) load(args, shared);
    if (warp == 1 && elect_one()) schedule(args, shared);
    if (within(warp - 2, Shape::kAdders) && has_adders(args) && elect_one())
      add_parts(args, shared, warp - 2);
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
  const int running_keys = multiprocessors * Shape::kKeys;
  const int copies = max(copies_to_fill(whole, Shape::kKeys, multiprocessors),
                         copies_to_stay_cached(whole.problem, running_keys, queue.device));
  const BackwardParams params = copies > 1 ? with_copies(whole, copies, queue) : whole;
  const Problem& problem = params.problem;
  TileOrder<Shape::kKeys, Axis::kKeys> order(problem, queue.device);
  if (params.deterministic) {
    order.spread_out(problem, multiprocessors, Shape::kQueries, Shape::kCanTurn);
  }
  int* counters =
      zeroed_counters(queue, 1 + (params.deterministic ? Shape::kAdders * order.count() : 0));
  const QueryGradient<Element, typename Shape::Sums> q_grad(whole, queue);

  const BackwardArguments<Shape> args{
      describe(params.q, query_rows(problem), problem.heads, problem.dim, Shape::kQueries),
      describe(params.k, key_rows(problem), whole.problem.kv_heads, problem.dim, Shape::kKeys),
      describe(params.v, key_rows(problem), whole.problem.kv_heads, problem.v_dim, Shape::kKeys),
      describe(params.out_grad, query_rows(problem), problem.heads, problem.v_dim, Shape::kQueries),
      params,
      order,
      tabulate_mask(problem, {Axis::kKeys, Shape::kKeys, Shape::kQueries}, queue),
      q_grad.blocks(),
      counters,
      params.deterministic ? counters + 1 : nullptr,
      heads_of_key_head(problem),
      slot_count<Shape::kQueries>(problem, problem.q_len),
      copies};
  launch<backward_kernel<Element, Shape>>(
      {min(order.count(), multiprocessors), Shape::kThreads, kSharedBytes}, queue, args);
  q_grad.round(queue);
  if (copies > 1) sum_copies<Element>(params, whole, queue);
}

template <class Element>
void backward(const BackwardParams& params, Queue& queue) {
  select_device(queue.device);
  with_backward_shape(params.problem, [&](auto shape) {
    launch_backward<Element, decltype(shape)>(params, queue);
  });
}

}  // namespace tile_attn::hopper
