// What Hopper's backward kernel keeps in shared memory, and the single threads that serve its
// consumers: the scheduler, the loader, and the adders of q's gradient.
#pragma once

#include <type_traits>

#include "common/query_gradient.cuh"
#include "common/walk.cuh"
#include "hopper/jobs.cuh"
#include "hopper/tile_sizes.cuh"
#include "hopper/tma.cuh"

namespace tile_attn::hopper {

template <class Shape>
using WalkOf = std::conditional_t<Shape::kCanTurn, Walk, FixedWalk>;

template <class Shape>
struct BackwardArguments {
  TensorMap q, k, v, out_grad;
  BackwardParams params;
  TileOrder<Shape::kKeys, Axis::kKeys> order;
  MaskTable mask;
  QueryBlock<typename Shape::Sums>* blocks;
  int* claimed;
  int* progress;  // A counter for each job of each adder, if the order of additions matters.
  int group;      // Query heads for each key head.
  int slots;      // QueryBlocks for each head.
  int copies;     // The problem's key heads for each one in k and v.

  TILE_DEVICE int tile_stride() const { return Shape::kCanTurn ? order.stride() : 1; }
};

template <class Shape>
struct BackwardStorage {
  using QueryTile = typename Shape::QueryTile;
  using KeyTile = typename Shape::KeyTile;
  using OutputTile = typename Shape::OutputTile;
  using ValueTile = typename Shape::ValueTile;
  using ScoreTile = typename Shape::ScoreTile;
  using QueryRing = Ring<Shape::kStages>;
  using KeyRing = Ring<Shape::kKeyStages>;

  // After the two stages of scores come the factors that groups with the same keys hand over, or
  // each warp's part of q's gradient, on its way to the sums.
  static constexpr int kFactorBytes = Shape::kSharesKeys ? 2 * ScoreTile::kBytes : 0;
  static constexpr int kPartBytes = Shape::kStagesParts ? Shape::kWarps * sizeof(PieceSums) : 0;

  uint8_t k_bytes[Shape::kKeyStages][KeyTile::kBytes];
  uint8_t v_bytes[ValueTile::kBytes];
  uint8_t q_bytes[Shape::kStages][QueryTile::kBytes + OutputTile::kBytes];
  uint8_t score_bytes[2 * ScoreTile::kBytes + kFactorBytes + kPartBytes];
  BlockStatistics<Shape::kQueries> statistics[Shape::kStages];
  uint8_t k_barriers[KeyRing::kBytes];
  uint8_t v_barriers[Ring<1>::kBytes];
  uint8_t q_barriers[QueryRing::kBytes];
  uint8_t score_barriers[Ring<2>::kBytes];
  uint8_t addition_barriers[Shape::kAdders][Ring<1>::kBytes];
  JobQueue jobs;

  TILE_DEVICE KeyTile k(uint32_t job) {
    return KeyTile{shared_address(k_bytes)}[KeyRing::stage(job)];
  }
  TILE_DEVICE ValueTile v() { return {shared_address(v_bytes)}; }
  TILE_DEVICE QueryTile q(uint32_t use) {
    return {shared_address(q_bytes) + QueryRing::stage(use) * uint32_t{sizeof(q_bytes[0])}};
  }
  TILE_DEVICE OutputTile out_grad(uint32_t use) { return {q(use)[1].address}; }
  TILE_DEVICE auto& rows(uint32_t use) { return statistics[QueryRing::stage(use)]; }
  TILE_DEVICE ScoreTile score_grad(uint32_t use) {
    return ScoreTile{shared_address(score_bytes)}[use % 2];
  }
  template <class T>
  TILE_DEVICE T* after_scores() {
    return reinterpret_cast<T*>(score_bytes + 2 * ScoreTile::kBytes);
  }
  // Four of this thread's, from the `i`-th on.
  TILE_DEVICE float4& factors(int i) {
    return after_scores<float4>()[i / 4 * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads];
  }
  TILE_DEVICE PieceSums& part(int warp) { return after_scores<PieceSums>()[warp]; }
  TILE_DEVICE KeyRing k_ring() { return {shared_address(k_barriers)}; }
  TILE_DEVICE Ring<1> v_ring() { return {shared_address(v_barriers)}; }
  TILE_DEVICE QueryRing q_ring() { return {shared_address(q_barriers)}; }
  TILE_DEVICE Ring<1> addition_ring(int group) {
    return {shared_address(addition_barriers[Shape::kAdders > 1 ? group : 0])};
  }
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
    prefetch_tile<typename Shape::ValueTile>(args.v, stored_keys(args, tile), tile.row);
    job.route =
        args.mask.template route<Shape::kKeys, Shape::kQueries, Axis::kKeys, Shape::kGeneral>(
            problem, tile);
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
      const int first =
          first_query_block<typename Shape::Sums>(problem, job.tile) + head * args.slots;
      const BlockRange& steps = job.route.steps;
      const int stride = args.tile_stride();
#pragma unroll 1
      for (int step = stride > 0 ? steps.end - 1 : steps.first;
           stride > 0 ? step >= steps.first : step < steps.end; step -= stride, ++use) {
        const int block = job.route.at<Shape::kGeneral>(step).index;
        const Barrier full = shared.q_ring().full(use);
        shared.q_ring().await_empty(use);
        full.arrive_expecting(sizeof(shared.q_bytes[0]) + sizeof(shared.rows(use)));
        copy_bytes(&shared.rows(use), &args.blocks[first + block], sizeof(shared.rows(use)), full);
        copy_tile(shared.q(use), args.q, queries, block * Shape::kQueries, full);
        copy_tile(shared.out_grad(use), args.out_grad, queries, block * Shape::kQueries, full);
      }
    }
    shared.jobs.request_next();
  }
}

// Whether the threads that attend to the additions have any work.
template <class Shape>
TILE_DEVICE bool has_adders(const BackwardArguments<Shape>& args) {
  return Shape::kStagesParts || args.progress;
}

// Adds the parts of q's gradient that one group leaves in shared memory. Where the groups add their
// own, one adder only tells both when. In a fixed order, it waits for this job's turn.
template <class Shape>
TILE_DEVICE void add_parts(const BackwardArguments<Shape>& args, BackwardStorage<Shape>& shared,
                           int group) {
  const Problem& problem = args.params.problem;
  const Ring<1> ring = shared.addition_ring(group);
  if constexpr (Shape::kStagesParts) ring.full(0).arrive();
  for (uint32_t jobs = 0, use = 0;; ++jobs) {
    const Job& job = shared.jobs.await(jobs);
    if (job.is_stop()) return;
    const Route& route = job.route;
    Progress<Shape::kKeys> progress(args.progress + group * args.order.count(), problem, job.tile,
                                    args.tile_stride(), Shape::kGeneral && route.list);
    const WalkOf<Shape> walk(route.steps, args.tile_stride());
    const int heads = route.steps.first < route.steps.end ? args.group : 0;
    const auto block_at = [&](Place place) { return route.at<Shape::kGeneral>(place.step).index; };
    const auto approach = [&](Place place) {
      if (!args.progress) return;
      if (place.head == heads) return progress.finish();
      // A release after TMA's additions takes most of a step, so two adders make theirs in turn.
      progress.move_to(place.head, block_at(place), args.slots, use % Shape::kAdders == group);
      progress.await_turn();
      if constexpr (Shape::kStagesParts) fence_global_proxy();
    };

    Place place = walk.first();
    approach(place);
    // A job claimed any sooner would wait behind this one, and hold up all that follow it.
    shared.jobs.request_next();
#pragma unroll 1
    while (place.head < heads) {
      if constexpr (Shape::kStagesParts) {
        const int first = first_query_block<typename Shape::Sums>(problem, job.tile);
        auto* sums = args.blocks[first + place.head * args.slots + block_at(place)].sums;
        const int columns = min(Shape::Sums::columns_of(4 * group, problem.dim), kPanelColumns);
        ring.await_empty(++use);
#pragma unroll 1
        for (int piece = 4 * group; piece < 4 * group + 4 && columns > 0; ++piece)
          add_floats(sums + piece, &shared.part(piece), 16 * columns);
        await_additions_read();
        ring.full(use).arrive();
        if (args.progress) await_additions();
      } else {
        ring.full(use).arrive();
        ring.await_empty(++use);
      }
      place = walk.after(place);
      approach(place);
    }
  }
}

}  // namespace tile_attn::hopper
