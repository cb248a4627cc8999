// How a persistent block learns what to work on. A scheduler thread finds each job shortly before
// the loader needs it, which hides the atomic and the divisions without claiming work too early.
#pragma once

#include "common/mask_table.cuh"
#include "common/scheduler.cuh"
#include "hopper/barrier.cuh"

namespace tile_attn::hopper {

// How many blocks before the end of a job the forward kernel asks for the next.
constexpr int kLeadBlocks = 2;

// A tile, and the blocks of the other axis that it meets.
struct Job {
  Route route;
  Tile tile;
  float sink;  // As a raw score. The backward pass needs none.

  TILE_DEVICE bool is_stop() const { return route.steps.end == 0; }
};

// Lives in shared memory. Consumers read a job after the first of its loads has reached them.
class JobQueue {
 public:
  TILE_DEVICE void init(int readers = 1) { ring().init(1, readers); }

  TILE_DEVICE const Job& operator[](uint32_t count) const { return jobs_[count % kJobs]; }

  // The scheduler's whole life. `complete(job)` fills in all but the tile.
  template <class Order, class Complete>
  TILE_DEVICE void serve(const Problem& problem, const Order& order, int* claimed,
                         Complete complete) {
    Claims claims(claimed);
    for (uint32_t count = 0;; ++count) {
      ring().await_empty(count);
      Job& job = jobs_[count % kJobs];
      const bool found = claims.next(problem, order, job.tile);
      if (found) {
        complete(job);
      } else {
        job.route.steps = {0, 0};
      }
      ring().full(count).arrive();
      if (!found) return;
    }
  }

  // Each reader must request once in each job; the loader only after starting that first load.
  TILE_DEVICE void request_next() { ring().empty(0).arrive(); }

  TILE_DEVICE const Job& await(uint32_t count) {
    ring().await_full(count);
    return (*this)[count];
  }

 private:
  // A job is read until its results are stored, by when the scheduler can be three jobs ahead.
  static constexpr int kJobs = 4;

  TILE_DEVICE Ring<1> ring() { return {shared_address(barriers_)}; }

  alignas(8) uint8_t barriers_[Ring<1>::kBytes];
  Job jobs_[kJobs];
};

}  // namespace tile_attn::hopper
