// How the decode kernel shares out the keys among blocks, and what these leave to be merged.
//
// A split is a run of one row's keys, and has a slot: a block for each tile of the row, and room
// for their results. The host knows only how long rows can be, so it provides enough slots for
// that. Each block then works out from the real lengths which split its slot holds, if any.
#pragma once

#include "common/epilogue.cuh"

namespace tile_attn::portable {

constexpr int kGranule = 32;  // Splits start on multiples of this many keys.
constexpr int kFewestGranules = 4;

// What suits one kernel on one GPU.
struct SplitRule {
  int tiles;     // Of the whole batch.
  int resident;  // The blocks that the GPU holds at once.
  int streams;   // The fewest that keep memory busy, or zero if the cache is not contiguous.
  int keys_each;

  // For rows of equal length. A contiguous cache is read fastest by the fewest streams. Otherwise
  // splits fill the GPU a whole number of times, and long rows get a few, lest one finish alone.
  TILE_HOST_DEVICE int even_splits(int keys) const {
    constexpr int kLongestStream = 8192;
    int splits = streams / tiles;
    if (10 * splits * tiles < 9 * streams || keys > splits * kLongestStream) {
      const int waves = ceil_div(min(max(keys / keys_each, 1), 8) * tiles, resident);
      splits = waves * resident / tiles;
    }
    return max(min(splits, keys / (kFewestGranules * kGranule)), 1);
  }

  TILE_DEVICE bool fills_its_waves(int splits) const {
    return 6 * splits * tiles >= 5 * ceil_div(splits * tiles, resident) * resident;
  }
};

// The consecutive slots of one row.
struct alignas(8) RowSlots {
  int first;
  int count;
};

struct DecodeArguments {
  // In a mixed batch, each portion counts as a row of this problem, and all rows share q and out.
  ForwardParams params;
  int queries;    // The length of q.
  int group;      // Query heads for each key head.
  int row_tiles;  // For each key head.
  SplitRule rule;
  int most_keys;               // That a row can see.
  int splits;                  // There are this many slots for each row of the batch.
  const VisibleKeys* visible;  // [batch], or null without a mask.
  // From a row's first slot on, these are [heads, q_len, its splits]. Both are null for one split.
  float* partial_out;  // v_dim values each, not normalised.
  RowSum* partial_sums;
  RowSlots* pooled;  // [batch]: what each row took. Null if each keeps to its own slots.
};

// Spares a kernel the branches for mixed batches, which would cost a small decode 3% of its time.
TILE_DEVICE void assume_not_mixed(DecodeArguments& args) { args.params.portions = {}; }

// A row of a batch that is not mixed is one portion.
TILE_DEVICE Portion portion_of(const DecodeArguments& args, int batch) {
  const Problem& problem = args.params.problem;
  if (args.params.portions.list) return args.params.portions.list[batch];
  const int* lengths = problem.cache.lengths;
  const int keys = lengths ? clamp(__ldg(lengths + batch), 0, problem.k_len) : problem.k_len;
  return {batch, 0, problem.q_len, 0, keys};
}

// The new tokens of one row of the batch, and the keys that they can see.
struct Row {
  int sequence;
  Span tokens;   // In q.
  int diagonal;  // The key at which the first of them stands.
  int first, end;
  bool reads_mask;

  Row() = default;

  TILE_DEVICE Row(const DecodeArguments& args, int batch) : reads_mask(false) {
    const Problem& problem = args.params.problem;
    const Portion portion = portion_of(args, batch);
    sequence = portion.sequence;
    tokens = {portion.start + portion.row, min(portion.queries - portion.row, problem.q_len)};
    diagonal = portion.keys - portion.queries + portion.row;
    const int* starts = sequence == kNoSequence ? nullptr : problem.cache.starts;
    const int start = starts ? clamp(__ldg(starts + sequence), 0, portion.keys) : 0;
    first = max(diagonal - problem.window_left, start);
    end = portion.keys;
    if (args.visible) {
      const VisibleKeys visible = args.visible[batch];
      first = max(first, visible.first);
      end = max(first, visible.end);
      reads_mask = !visible.solid;
    }
  }

  // Tokens with no keys count as one, since their first split holds the sink.
  TILE_DEVICE int granules() const {
    return max(ceil_div(end - first, kGranule), min(tokens.length, 1));
  }
};

struct Split {
  int batch;
  int index;  // Within the row.
  int keys;   // In each of the row's splits but the last.
  RowSlots slots;

  TILE_DEVICE bool is_idle() const { return index >= slots.count; }
};

// Where rows do not pool their slots, short ones leave some of theirs idle.
TILE_DEVICE Split own_split(const DecodeArguments& args, int batch, int index) {
  const int granules = Row(args, batch).granules();
  const int each = max(ceil_div(granules, args.splits), kFewestGranules);
  return {batch, index, each * kGranule, {batch * args.splits, ceil_div(granules, each)}};
}

// The granules of all rows.
struct Granules {
  int total = 0;
  int longest = 0;

  // A whole warp calls this.
  TILE_DEVICE explicit Granules(const DecodeArguments& args) {
#pragma unroll 1
    for (int row = lane_index(); row < args.params.problem.batch; row += 32) {
      const int granules = Row(args, row).granules();
      total += granules;
      longest = max(longest, granules);
    }
    total = __reduce_add_sync(kWholeWarp, total);
    longest = __reduce_max_sync(kWholeWarp, longest);
  }

  TILE_DEVICE bool nearly_fill(int rows, int each) const {
    return total >= rows * (each - each / 16);
  }
};

// The most granules in a split, where rows pool their slots.
TILE_DEVICE int granules_each(const DecodeArguments& args, Granules granules) {
  const SplitRule& rule = args.rule;
  const int rows = args.params.problem.batch;
  int wanted;
  if (granules.nearly_fill(rows, granules.longest)) {
    int splits = rule.even_splits(granules.longest * kGranule);
    while (splits < args.splits && !rule.fills_its_waves(splits)) ++splits;
    wanted = ceil_div(granules.longest, splits);
  } else {
    // Ragged rows cannot end together, so their splits are short, and so is the wait for the last.
    constexpr int kMostGranules = 1024 / kGranule;
    wanted = min(granules.total / ceil_div(rule.resident, rule.tiles / rows), kMostGranules);
  }
  // With either of these lengths, the slots are enough.
  const int fitting = min(ceil_div(granules.longest, args.splits),
                          ceil_div(granules.total, rows * (args.splits - 1)));
  return max(max(wanted, fitting), kFewestGranules);
}

// Rows take the slots that they need, one after the other. A whole warp calls this.
TILE_DEVICE Split pooled_split(const DecodeArguments& args, Granules granules, int slot) {
  const int rows = args.params.problem.batch, each = granules_each(args, granules);
  // Most idle slots are known without the search.
  if (slot >= min(rows * ceil_div(granules.longest, each), rows + granules.total / each)) return {};
  for (int first_row = 0, taken = 0; first_row < rows; first_row += 32) {
    const int row = first_row + lane_index();
    const int own = row < rows ? Row(args, row).granules() : 0, count = ceil_div(own, each);
    int end = count;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, end, step);
      if (lane_index() >= step) end += earlier;
    }
    end += taken;
    if (const unsigned beyond = __ballot_sync(kWholeWarp, end > slot)) {
      const int lane = __ffs(beyond) - 1;
      const RowSlots slots{__shfl_sync(kWholeWarp, end - count, lane),
                           __shfl_sync(kWholeWarp, count, lane)};
      const int keys = ceil_div(__shfl_sync(kWholeWarp, own, lane), slots.count) * kGranule;
      return {first_row + lane, slot - slots.first, keys, slots};
    }
    taken = __shfl_sync(kWholeWarp, end, 31);
  }
  return {};
}

// A whole warp calls this. Rows that are as long as the host took them to be need no pooling.
TILE_DEVICE Split split_in(const DecodeArguments& args, int slot) {
  if (args.pooled) {
    const Granules granules(args);
    if (!granules.nearly_fill(args.params.problem.batch, ceil_div(args.most_keys, kGranule))) {
      return pooled_split(args, granules, slot);
    }
  }
  return own_split(args, slot / args.splits, slot % args.splits);
}

// Where the first split of a row leaves its results for a head and token. The others follow.
TILE_DEVICE int64_t first_partial(const Problem& problem, RowSlots slots, int head, int token) {
  return int64_t{slots.first} * (problem.heads * problem.q_len) +
         int64_t{head * problem.q_len + token} * slots.count;
}

// Stores the log-sum-exp of one query, and what a backward pass needs.
TILE_DEVICE void store_result(const DecodeArguments& args, int batch, int token, int head,
                              const RowResult& result) {
  const ForwardParams& tensors = args.params;
  const int64_t plane = (tensors.portions.list ? 0 : batch * tensors.problem.heads) + head;
  const int64_t query = plane * args.queries + token;
  if (tensors.lse) tensors.lse[query] = result.lse;
  if (tensors.statistics) tensors.statistics[query] = result.statistic;
}

// Launches the kernel that makes the results of the rows that have several splits.
template <class Element>
void merge_splits(const DecodeArguments& args, Queue& queue);

}  // namespace tile_attn::portable
