// How the decode kernel shares out a row's keys among blocks, and what these leave to be merged.
#pragma once

#include "common/epilogue.cuh"

namespace tile_attn::portable {

struct DecodeArguments {
  ForwardParams params;
  int group;      // Query heads for each key head.
  int row_tiles;  // For each key head.
  int splits;
  const VisibleKeys* visible;  // [batch], or null without a mask.
  // Both are null for one split.
  float* partial_out;    // [batch, heads, q_len, splits, v_dim], not normalised.
  RowSum* partial_sums;  // [batch, heads, q_len, splits]
};

// How one row of the batch is shared out. Lengths live on the GPU, so short rows leave splits idle.
struct Splitting {
  static constexpr int kGranule = 32;
  static constexpr int kFewestKeys = 4 * kGranule;

  int length, first_key, end_key, keys_each, used;
  bool reads_mask = false;

  TILE_DEVICE Splitting(const DecodeArguments& args, int batch) {
    const Problem& problem = args.params.problem;
    const int* lengths = problem.cache.lengths;
    length = lengths ? clamp(__ldg(lengths + batch), 0, problem.k_len) : problem.k_len;
    const int start =
        problem.cache.starts ? clamp(__ldg(problem.cache.starts + batch), 0, length) : 0;
    first_key = max(length - problem.q_len - problem.window_left, start);
    end_key = length;
    if (args.visible) {
      const VisibleKeys visible = args.visible[batch];
      first_key = max(first_key, visible.first);
      end_key = max(first_key, visible.end);
      reads_mask = !visible.solid;
    }
    keys_each = ceil_div(end_key - first_key, args.splits * kGranule) * kGranule;
    if (keys_each < kFewestKeys) keys_each = kFewestKeys;
    used = max(ceil_div(end_key - first_key, keys_each), 1);  // The first holds the sink.
  }
};

// Stores the log-sum-exp of one query, and what a backward pass needs.
TILE_DEVICE void store_result(const ForwardParams& tensors, int64_t query,
                              const RowResult& result) {
  if (tensors.lse) tensors.lse[query] = result.lse;
  if (tensors.statistics) tensors.statistics[query] = result.statistic;
}

// Launches the kernel that makes the results of the splits' partial ones.
template <class Element>
void merge_splits(const DecodeArguments& args, Queue& queue);

}  // namespace tile_attn::portable
