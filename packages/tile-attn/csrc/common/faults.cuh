// Tells the host of wrong offsets, lengths and pages. Right ones cost a comparison.
#pragma once

#include "common/numeric.cuh"
#include "params.h"

namespace tile_attn {

TILE_DEVICE void report_if(bool wrong, const ForwardParams& params, Fault fault) {
  if (wrong) params.faults[static_cast<int>(fault)] = 1;
}

TILE_DEVICE bool is_wrong_offset(const int* offsets, int64_t index, int total) {
  const int offset = __ldg(offsets + index);
  return (offset < (index == 0 ? 0 : __ldg(offsets + index - 1))) | (offset > total);
}

// For packed queries and keys. The threads that share this work give their number and their count.
TILE_DEVICE void check_offsets(const ForwardParams& params, int64_t thread, int64_t threads) {
  const Problem& problem = params.problem;
  if (!problem.k_offsets) return;
#pragma unroll 1
  for (int64_t i = thread; i <= problem.sequences; i += threads) {
    report_if(is_wrong_offset(problem.q_offsets, i, problem.q_len) |
                  is_wrong_offset(problem.k_offsets, i, problem.k_len),
              params, Fault::kOffsets);
  }
}

// An empty row may start anywhere.
TILE_DEVICE void check_length(const ForwardParams& params, int batch) {
  const Cache& cache = params.problem.cache;
  if (!cache.lengths) return;
  const int length = __ldg(cache.lengths + batch);
  const bool starts_early = cache.starts && length > 0 && __ldg(cache.starts + batch) < 0;
  report_if(length < 0 || length > params.problem.k_len || starts_early, params, Fault::kLengths);
}

// For a page that holds keys in use.
TILE_DEVICE int checked_page(const ForwardParams& params, int page) {
  const int safe = clamp(page, 0, params.problem.cache.pages - 1);
  report_if(safe != page, params, Fault::kPages);
  return safe;
}

}  // namespace tile_attn
