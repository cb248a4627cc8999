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
  int start_cost;  // The time that a split takes to start and to end, in granules.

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
  int splits;                  // The most slots that a row has of its own.
  int fewest_granules;         // In each of a row's own splits but the last.
  int shares;                  // Of a ragged batch.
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
  Span keys;  // Counted from the row's first. The last split may reach past its end.
  RowSlots slots;

  TILE_DEVICE bool is_idle() const { return index >= slots.count; }
};

// Each row has `splits` slots of its own, and a short one leaves some idle.
TILE_DEVICE Split own_split(const DecodeArguments& args, int batch, int index, int splits) {
  const int granules = Row(args, batch).granules();
  const int each = max(ceil_div(granules, splits), args.fewest_granules);
  return {batch,
          index,
          {index * each * kGranule, each * kGranule},
          {batch * splits, ceil_div(granules, each)}};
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

TILE_DEVICE int sum_up_to_lane(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, step);
    if (lane_index() >= step) value += earlier;
  }
  return value;
}

// Divides many numbers, none negative, by one. That takes far fewer instructions than `/`.
class Divisor {
 public:
  TILE_DEVICE explicit Divisor(int value) : value_(value), inverse_(UINT32_MAX / value_) {}

  TILE_DEVICE int into(unsigned number) const {
    const unsigned nearly = __umulhi(number, inverse_);  // At most one too small.
    return nearly + (number - nearly * value_ >= value_);
  }

 private:
  const unsigned value_, inverse_;
};

// Ragged rows are laid end to end, and cut into equal shares, each of which keeps one place on the
// GPU busy to the end. A split starts at each cut and at each row. The first slots have those at
// the cuts. The rows follow by how far into a share they start, which is when a place falls free.
// A whole warp calls all of this.
class Shares {
 public:
  TILE_DEVICE Shares(const DecodeArguments& args, int granules)
      : args_(args),
        share_(max(ceil_div(granules + rows() * args.rule.start_cost, args.shares),
                   kFewestGranules + args.rule.start_cost)),
        by_share_(share_),
        by_turn_(ceil_div(share_, kTurns)) {}

  TILE_DEVICE Split split_in(int slot) const {
    const int cut = slot + 1;
    int rank = cut - args_.shares;  // Among the rows, and then among those of its turn.
    if (rank >= rows()) return {};
    const bool at_cut = rank < 0;
    const int turn = at_cut ? 0 : turn_of(rank);
    for (int first_row = 0, taken = 0; first_row < rows(); first_row += 32) {
      const Stretch own = stretch_of(first_row, taken);
      const bool fits = at_cut ? cut >= own.first_cut && cut < own.end_cut : own.turn == turn;
      const unsigned lanes = __ballot_sync(kWholeWarp, fits);
      if (max(rank, 0) < __popc(lanes)) {
        const int earlier = __popc(lanes & ((1u << lane_index()) - 1));
        const int lane = __ffs(__ballot_sync(kWholeWarp, fits && earlier == max(rank, 0))) - 1;
        const auto fetch = [&](int value) { return __shfl_sync(kWholeWarp, value, lane); };
        const int start = fetch(own.start), first_cut = fetch(own.first_cut);
        const int index = at_cut ? cut - first_cut + 1 : 0, cuts = fetch(own.end_cut) - first_cut;
        const int from = at_cut ? cut * share_ : start;
        const int to = index < cuts ? (first_cut + index) * share_ : fetch(own.end);
        return {first_row + lane,
                index,
                {(from - start) * kGranule, (to - from) * kGranule},
                {first_row + lane + first_cut - 1, cuts + 1}};
      }
      rank -= __popc(lanes);
    }
    return {};
  }

 private:
  static constexpr int kTurns = 32, kMargin = kFewestGranules / 2;

  // A row's granules among all, and the cuts that lie within it, but not within its margins.
  struct Stretch {
    int start, end;
    int first_cut, end_cut;
    int turn;  // The part of a share in which it starts, or -1 past the last row.
  };

  TILE_DEVICE int rows() const { return args_.params.problem.batch; }

  // That of this lane's row. `taken` is what the earlier rows take, and moves on by these 32.
  TILE_DEVICE Stretch stretch_of(int first_row, int& taken) const {
    const int row = first_row + lane_index();
    const int granules = row < rows() ? Row(args_, row).granules() : 0;
    const int end = taken + sum_up_to_lane(granules + args_.rule.start_cost);
    taken = __shfl_sync(kWholeWarp, end, 31);
    const int start = end - granules, uncut = start + kMargin - 1;
    const int share = by_share_.into(uncut), last_share = by_share_.into(max(end - kMargin, 0));
    return {start, end, share + 1, max(last_share, share) + 1,
            row < rows() ? by_turn_.into(uncut - share * share_) : -1};
  }

  // The turn of the row with this rank, which becomes its rank within that turn.
  TILE_DEVICE int turn_of(int& rank) const {
    int count = 0;  // Of the turn that has this lane's number.
    for (int first_row = 0, taken = 0; first_row < rows(); first_row += 32) {
      const int turn = stretch_of(first_row, taken).turn;
      unsigned lanes = __ballot_sync(kWholeWarp, turn >= 0);
#pragma unroll
      for (int bit = 1; bit < kTurns; bit *= 2) {
        const unsigned set = __ballot_sync(kWholeWarp, turn & bit);
        lanes &= lane_index() & bit ? set : ~set;
      }
      count += __popc(lanes);
    }
    const int end = sum_up_to_lane(count);
    const int turn = __ffs(__ballot_sync(kWholeWarp, end > rank)) - 1;
    rank -= __shfl_sync(kWholeWarp, end - count, turn);
    return turn;
  }

  const DecodeArguments& args_;
  const int share_;  // In granules.
  const Divisor by_share_, by_turn_;
};

// A whole warp calls this.
TILE_DEVICE Split split_in(const DecodeArguments& args, int slot) {
  const int rows = args.params.problem.batch;
  int splits = args.splits;
  if (args.pooled) {
    const Granules granules(args);
    if (!granules.nearly_fill(rows, granules.longest)) {
      return Shares(args, granules.total).split_in(slot);
    }
    // Rows of one length may still be shorter than the host took them to be.
    if (!granules.nearly_fill(rows, ceil_div(args.most_keys, kGranule))) {
      splits = min(args.rule.even_splits(granules.longest * kGranule), args.splits);
      while (splits < args.splits && !args.rule.fills_its_waves(splits)) ++splits;
    }
    if (slot >= rows * splits) return {};
  }
  return own_split(args, slot / splits, slot % splits, splits);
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
