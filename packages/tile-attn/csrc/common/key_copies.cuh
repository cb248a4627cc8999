// A job of the backward kernel is a tile of keys with all the query heads that share it. Few such
// jobs leave the GPU idle, and long ones overflow L2. Each key head then counts as several copies,
// which read the same keys and share out its query heads. Where there are more copies than query
// heads, they share out each head's queries too. A last kernel adds up the copies' gradients.
#pragma once

#include "common/scheduler.cuh"

namespace tile_attn {

// Equal jobs run in waves, and the last wave takes as long as a full one.
inline int copies_for_waves(const Problem& problem, int64_t jobs, int resident_blocks) {
  constexpr int kFewestRows = 512, kMostWaves = 16;
  // Time is counted in query rows. Starting a job and storing its results takes some.
  constexpr int kOverhead = 256;
  const int group = problem.heads / problem.kv_heads;
  const int64_t rows = int64_t{group} * problem.q_len;
  const auto waves = [&](int copies) { return (jobs * copies - 1) / resident_blocks + 1; };
  const auto time = [&](int copies) { return waves(copies) * (rows / copies + kOverhead); };
  int best = 1;
  for (int copies = 2; rows / copies >= kFewestRows && waves(copies) <= kMostWaves; ++copies) {
    const bool shares_evenly = group % copies == 0 || copies % group == 0;
    if (shares_evenly && 10 * time(copies) < 9 * time(best)) best = copies;
  }
  return best;
}

// The copies that keep the GPU full.
inline int copies_to_fill(const BackwardParams& params, int tile_keys, int resident_blocks) {
  const Problem& problem = params.problem;
  // A job with fewer query rows than this is over too soon to pay for the last kernel.
  constexpr int kRowsWorthSharing = 4096;
  const int group = problem.heads / problem.kv_heads;
  if (int64_t{group} * problem.q_len < kRowsWorthSharing) return 1;
  const int64_t jobs =
      int64_t{problem.batch} * problem.kv_heads * ceil_div(problem.k_len, tile_keys);
  if (tiles_cost_the_same(problem)) return copies_for_waves(problem, jobs, resident_blocks);

  // Under a causal mask the longest job takes twice the mean, so nearly two balance out. In a
  // fixed order the longest may start last, and half of it must then be little beside the whole.
  const int enough_jobs = params.deterministic ? resident_blocks * 15 : resident_blocks * 7 / 4;
  int copies = 1;
  while (copies < group && (jobs * copies < enough_jobs || group % copies != 0)) ++copies;
  return copies;
}

// The copies with which the running jobs' queries stay in L2. Jobs of equal length read the same
// queries at the same time, but those along a diagonal drift apart, and need all at once.
inline int copies_to_stay_cached(const Problem& problem, int running_keys, int device) {
  constexpr int kRowsThatDrift = 6144;
  const int group = problem.heads / problem.kv_heads;
  const int mean_length = problem.q_len / (problem.q_offsets ? max(problem.sequences, 1) : 1);
  const int64_t rows = int64_t{group} * min(mean_length, problem.window_left);
  const bool diagonal = problem.window_right < problem.q_len || problem.mask.query_stride != 0;
  if (!diagonal || rows < kRowsThatDrift) return 1;

  // A query has q and out's gradient in 16 bits, and q's gradient in 32.
  const float head_bytes = 1.f * running_keys * min(problem.q_len, problem.k_len) / problem.k_len *
                           (6 * problem.dim + 2 * problem.v_dim);
  const float fitting_heads =
      device_attribute(cudaDevAttrL2CacheSize, device) * 2.f / 3 / head_bytes;
  // Copies cost time too, so a job gets the number of heads that is nearest in ratio.
  const auto misfit = [&](int copies) {
    const float ratio = group / copies / fitting_heads;
    return max(ratio, 1 / ratio);
  };
  int best = 1;
  for (int copies = 2; copies <= group; ++copies) {
    if (group % copies == 0 && misfit(copies) < misfit(best)) best = copies;
  }
  return best;
}

// Gives each copy gradients of its own, in scratch memory.
inline BackwardParams with_copies(BackwardParams params, int copies, Queue& queue) {
  Problem& problem = params.problem;
  problem.kv_heads *= copies;
  const auto gradient = [&](int dim) {
    const int64_t row_stride = int64_t{problem.kv_heads} * dim;
    const int64_t batch_stride = problem.k_len * row_stride;
    return View{scratch<uint16_t>(queue, problem.batch * batch_stride), batch_stride, row_stride,
                dim};
  };
  params.k_grad = gradient(problem.dim);
  params.v_grad = gradient(problem.v_dim);
  return params;
}

template <class Element>
void sum_copies(const BackwardParams& copied, const BackwardParams& whole, Queue& queue);

}  // namespace tile_attn
