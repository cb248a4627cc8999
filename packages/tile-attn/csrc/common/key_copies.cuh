// A job of the backward kernel is a tile of keys with all the query heads that share it, so few key
// heads leave most of the GPU idle. Each then counts as several copies, which read the same keys
// and share out its query heads. A last kernel adds up the copies' gradients.
#pragma once

#include "common/numeric.cuh"
#include "common/runtime.cuh"

namespace tile_attn {

// The fewest copies that fill the GPU. They divide the query heads of a key head evenly.
inline int key_head_copies(const Problem& problem, int tile_keys, int resident_blocks) {
  // A job with fewer query rows than this is over too soon to pay for the last kernel.
  constexpr int kRowsWorthSharing = 4096;
  const int group = problem.heads / problem.kv_heads;
  if (int64_t{group} * problem.q_len < kRowsWorthSharing) return 1;

  // Under a causal mask the longest job takes twice the mean, so nearly two balance out.
  const int enough_jobs = resident_blocks * 7 / 4;
  const int64_t jobs =
      int64_t{problem.batch} * problem.kv_heads * ceil_div(problem.k_len, tile_keys);
  int copies = 1;
  while (copies < group && (jobs * copies < enough_jobs || group % copies != 0)) ++copies;
  return copies;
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
