// What one block of a decode kernel works on, and where its results go.
#pragma once

#include "common/faults.cuh"
#include "portable/splits.cuh"

namespace tile_attn::portable {

// One split of a row's keys, against a tile whose rows are the heads of each new token in turn.
struct DecodeTile {
  Split split;
  Row own;
  int kv_head;
  int first_row;  // Among those of the key head.
  int rows;       // That are left from there.
  int first_key, end;

  // Finds this block's tile, and says whether it has one. Whole warps call this.
  template <class Shape>
  TILE_DEVICE bool locate(const DecodeArguments& args) {
    const Problem& problem = args.params.problem;
    // Neighbouring blocks read neighbouring memory: the same keys of the same or the next head.
    int index = blockIdx.x;
    const auto take = [&](int count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    first_row = take(args.row_tiles) * Shape::kRows;
    kv_head = take(problem.kv_heads);

    const Portions& portions = args.params.portions;
    // A spare block keeps the second kernel of a mixed batch from ending before the first.
    if (portions.follows && blockIdx.x == gridDim.x - 1) {
      await_previous_kernel();
      return false;
    }
    if (portions.list && !portions.follows) await_portions();

    split = split_in(args, index);
    if (split.is_idle()) return false;
    if (args.pooled && split.index + kv_head + first_row + threadIdx.x == 0) {
      args.pooled[split.batch] = split.slots;
    }
    own = Row(args, split.batch);
    rows = own.tokens.length * args.group - first_row;
    first_key = own.first + split.keys.start;
    end = min(first_key + split.keys.length, own.end);
    // Among many new tokens, those of one tile see only some of the keys.
    if constexpr (Shape::kRows > 16) {
      first_key = max(first_key, diagonal(args, 0) - problem.window_left);
      end = min(end, diagonal(args, Shape::kRows - 1) + problem.window_right + 1);
    }
    return rows > 0;
  }

  // The rows of a mixed batch were checked as they were listed.
  TILE_DEVICE void check(const DecodeArguments& args) const {
    if (split.index == 0 && !args.params.portions.list) check_length(args.params, split.batch);
  }

  // What is left of the tile from a row on.
  TILE_DEVICE DecodeTile from(int row) const {
    return {split, own, kv_head, first_row + row, rows - row, first_key, end};
  }

  TILE_DEVICE int token(const DecodeArguments& args, int row) const {
    return (first_row + row) / args.group;
  }

  TILE_DEVICE int head(const DecodeArguments& args, int row) const {
    return kv_head * args.group + (first_row + row) % args.group;
  }

  TILE_DEVICE int diagonal(const DecodeArguments& args, int row) const {
    return own.diagonal + token(args, row);
  }

  // Of a row of q or of the output.
  TILE_DEVICE uint16_t* pointer(const DecodeArguments& args, const View& view, int row) const {
    return row_pointer(view, split.batch, own.tokens.start + token(args, row), head(args, row));
  }

  // Those of the lane's two rows. The first split holds them.
  TILE_DEVICE RowValues sinks(const DecodeArguments& args) const {
    if (split.index > 0 || own.sequence == kNoSequence)
      return {{minus_infinity(), minus_infinity()}};
    return {{raw_sink(args.params, head(args, row_of_half(0))),
             raw_sink(args.params, head(args, row_of_half(1)))}};
  }

  // Whether no other split has keys of these rows, so that there is nothing to merge.
  TILE_DEVICE bool is_alone() const { return split.slots.count == 1; }

  // For a tile that is alone. Stores a row's statistics if the lane `leads`, and gives the factor
  // of its output.
  TILE_DEVICE float finish(const DecodeArguments& args, int row, RowSum sum, bool leads) const {
    const RowResult result = conclude(sum, args.params.problem.scale_log2);
    if (leads) {
      store_result(args, split.batch, own.tokens.start + token(args, row), head(args, row), result);
    }
    return result.normaliser;
  }

  // Stores a row's share of columns from `first_column` on, as the result or for the merge.
  // `for_each_pair(store)` calls `store(column, low, high)` with the lane's values.
  template <class Element, class ForEachPair>
  TILE_DEVICE void store(const DecodeArguments& args, int row, RowSum sum, int first_column,
                         ForEachPair for_each_pair) const {
    if (row >= rows) return;
    const Problem& problem = args.params.problem;
    const int columns = problem.v_dim - first_column;
    const bool leads = lane_column() == 0 && first_column == 0;
    if (is_alone()) {
      const float factor = finish(args, row, sum, leads);
      uint16_t* target = pointer(args, args.params.out, row) + first_column;
      for_each_pair([&](int column, float low, float high) {
        if (column >= columns) return;
        *reinterpret_cast<uint32_t*>(target + column) = Element::pack(low * factor, high * factor);
      });
    } else {
      const int64_t partial =
          first_partial(problem, split.slots, head(args, row), token(args, row)) + split.index;
      if (leads) args.partial_sums[partial] = sum;
      float* target = args.partial_out + partial * problem.v_dim + first_column;
      for_each_pair([&](int column, float low, float high) {
        if (column < columns) *reinterpret_cast<float2*>(target + column) = {low, high};
      });
    }
  }
};

// The keys of a tile that the lane's two rows can see.
class SeenKeys {
 public:
  TILE_DEVICE SeenKeys(const DecodeArguments& args, const DecodeTile& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int diagonal = tile.diagonal(args, row_of_half(half));
      lowest_[half] = diagonal - args.params.problem.window_left;
      highest_[half] = min(diagonal + args.params.problem.window_right, tile.end - 1);
    }
  }

  // In the scores of the keys from `key` on.
  template <int kKeys>
  TILE_DEVICE void hide_the_rest(Accumulator<kKeys>& scores, int key) const {
    if (key >= max(lowest_[0], lowest_[1]) && key + kKeys - 1 <= min(highest_[0], highest_[1]))
      return;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int own_key = key + lane_column() + column_of(i);
      if (own_key < lowest_[half_of(i)] || own_key > highest_[half_of(i)])
        scores.values[i] = minus_infinity();
    }
  }

 private:
  int lowest_[2], highest_[2];
};

}  // namespace tile_attn::portable
