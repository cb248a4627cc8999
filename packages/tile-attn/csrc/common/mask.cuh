// Causal masks, windows and ragged ends are all one shape: a diagonal band, cut at the last column.
#pragma once

#include "common/fragment.cuh"
#include "common/scheduler.cuh"

namespace tile_attn {

// Blocks first, first + 1, ..., end - 1.
struct BlockRange {
  int first;
  int end;

  // One of `parts` runs that differ by at most a block. There must be that many blocks.
  TILE_DEVICE BlockRange part(int index, int parts) const {
    const int each = (end - first) / parts, longer = (end - first) % parts;
    const auto start = [&](int i) { return first + i * each + min(i, longer); };
    return {start(index), start(index + 1)};
  }
};

// Row r sees the columns from r + low to r + high that lie in [0, columns).
struct Band {
  int low;
  int high;
  int columns;

  // `kAxis` says whether the rows are queries or keys.
  template <Axis kAxis>
  static TILE_DEVICE Band of(const Problem& problem, int q_len, int k_len) {
    if constexpr (kAxis == Axis::kKeys) {
      return {q_len - k_len - problem.window_right, q_len - k_len + problem.window_left, q_len};
    }
    return {k_len - q_len - problem.window_left, k_len - q_len + problem.window_right, k_len};
  }

  // The column blocks that `rows` rows from `row` on can see. Never empty: rows that see nothing
  // get one fully masked block, which spares every kernel a special case.
  TILE_DEVICE BlockRange blocks(int row, int rows, int block) const {
    const int end = max(ceil_div(clamp(row + rows + high, 0, columns), block), 1);
    return {min(max(row + low, 0) / block, end - 1), end};
  }

  // Stacked groups of `rows` rows share the blocks `all`, and must go through equally many. If each
  // can do without the first or the last, as in a window, this returns what one group is left with.
  template <int kBlock, int kGroups>
  TILE_DEVICE BlockRange share(BlockRange all, int row, int rows, int group) const {
    const auto needs_last = [&](int g) {
      return row + (g + 1) * rows + high > (all.end - 1) * kBlock;
    };
    const auto needs_first = [&](int g) { return row + g * rows + low < (all.first + 1) * kBlock; };
    bool spare = all.end - all.first > 1;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) spare &= !(needs_first(g) && needs_last(g));
    const bool late = needs_last(group);
    return {all.first + (spare && late), all.end - (spare && !late)};
  }

  // Whether any of a warp's tile at (row, column) lies outside the band.
  template <int kColumns>
  TILE_DEVICE bool cuts(int row, int column) const {
    return (column + kColumns > min(row + high + 1, columns)) | (column < row + 15 + low);
  }

  // Hides what lies outside the band in a warp's tile at (row, column). Most tiles lie wholly
  // inside and pay two comparisons.
  template <int kColumns>
  TILE_DEVICE void apply(Accumulator<kColumns>& scores, int row, int column) const {
    const int origin = column + lane_column();
    if (column + kColumns > min(row + high + 1, columns)) {
      const int end[2] = {min(row + row_of_half(0) + high + 1, columns) - origin,
                          min(row + row_of_half(1) + high + 1, columns) - origin};
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        if (column_of(i) >= end[half_of(i)]) scores.values[i] = minus_infinity();
      }
    }
    if (column < row + 15 + low) {
      const int first = row + row_of_half(0) + low - origin;
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        if (column_of(i) - 8 * half_of(i) < first) scores.values[i] = minus_infinity();
      }
    }
  }
};

// Hides the rows from `rows` on in a warp's tile at `row`.
template <int kColumns>
TILE_DEVICE void hide_rows(Accumulator<kColumns>& scores, int row, int rows) {
  if (row + 16 <= rows) return;
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    if (row + row_of_half(half_of(i)) >= rows) scores.values[i] = minus_infinity();
  }
}

}  // namespace tile_attn
