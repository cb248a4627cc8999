// The order in which tiles are worked on, for dense and packed batches alike.
//
// Under a causal mask tiles differ in cost, so the longest must start first or the GPU ends up
// waiting for one of them. But sorting all heads together would push their keys out of L2. So
// heads are taken in sections that fit L2, and tiles go longest first within a section. Only the
// last section decides the balance, so it alone is made wide enough to fill the GPU twice.
#pragma once

#include <climits>

#include "common/numeric.cuh"
#include "common/runtime.cuh"

namespace tile_attn {

// The rows of one sequence in a tensor.
struct Span {
  int start;
  int length;
};

struct Tile {
  int batch;
  int head;
  int kv_head;
  Span queries;
  Span keys;
  int row;      // The first one, counted from the start of the sequence.
  int segment;  // Of a packed batch; otherwise 0.
};

// Segment 0 is whatever precedes the first packed sequence, and the last segment whatever follows
// the last. Treating that padding as sequences with nothing to attend to gets it zeroed. Offsets
// are clamped because the host cannot check them without waiting for the GPU.
TILE_DEVICE int segment_start(const int* offsets, int sequences, int total, int segment) {
  if (segment == 0) return 0;
  return segment > sequences + 1 ? total : clamp(__ldg(offsets + segment - 1), 0, total);
}

TILE_DEVICE bool is_padding(const Problem& problem, int segment) {
  return problem.q_offsets && (segment == 0 || segment > problem.sequences);
}

// The row of the batch, or the packed sequence. Padding counts as the nearest one.
TILE_DEVICE int sequence_of(const Problem& problem, const Tile& tile) {
  return problem.q_offsets ? clamp(tile.segment - 1, 0, problem.sequences - 1) : tile.batch;
}

TILE_DEVICE Span segment_span(const int* offsets, int sequences, int total, int segment) {
  const int start = segment_start(offsets, sequences, total, segment);
  return {start, max(segment_start(offsets, sequences, total, segment + 1) - start, 0)};
}

// Drops the keys before a query tile's window, so that its blocks start where the window does and
// it meets as few as possible. The diagonal is counted from the end, and so stays where it is.
// A mask and dropout count keys from the start, so with them all keys stay.
TILE_DEVICE void trim_keys(const Problem& problem, Tile& tile) {
  if (problem.mask.data || problem.dropout.seed) return;
  const int unseen =
      max(tile.row + tile.keys.length - tile.queries.length - problem.window_left, 0);
  tile.keys = {tile.keys.start + unseen, tile.keys.length - unseen};
}

// Query rows left over, in steps of 64, hang off the top, where a causal mask makes them cheap.
TILE_DEVICE int overhang(int queries, int tile_rows) {
  return (ceil_div(queries, tile_rows) * tile_rows - queries) / 64 * 64;
}

inline bool tiles_cost_the_same(const Problem& problem) {
  return !problem.q_offsets && !problem.mask.data && !problem.cache.lengths &&
         problem.window_left >= problem.k_len && problem.window_right >= problem.q_len;
}

// The backward pass can count more key heads than there are query heads: see key_copies.cuh.
TILE_HOST_DEVICE int heads_of_key_head(const Problem& problem) {
  return max(problem.heads / problem.kv_heads, 1);
}

TILE_HOST_DEVICE int key_heads_of_head(const Problem& problem) {
  return max(problem.kv_heads / problem.heads, 1);
}

// Which rows are cut into tiles. A tile of keys stands for all query heads of its group.
enum class Axis { kQueries, kKeys };

// Room for one value for each block of `kRows` rows of one head. Segment s owns the slots from
// start(s) / kRows + s on: enough for its blocks and at most one more, with no prefix sum.
template <int kRows>
TILE_HOST_DEVICE int slot_count(const Problem& problem, int length) {
  return ceil_div(length, kRows) + (problem.q_offsets ? problem.sequences + 2 : 0);
}

template <int kRows>
TILE_DEVICE int first_slot(int start, int segment) {
  return start / kRows + segment;
}

template <int kRows, Axis kAxis = Axis::kQueries>
class TileOrder {
 public:
  TileOrder(const Problem& problem, int device) {
    const int64_t tiles =
        int64_t{problem.batch} * heads(problem) * slot_count<kRows>(problem, length(problem));
    if (tiles > INT_MAX / 2) fail("number its tiles", "split the batch");
    count_ = static_cast<int>(tiles);

    // Several sections are under way at once, other tensors stream through, and lines are held
    // twice. A query tile rereads k and v; a key tile q, out's gradient and q's float32 gradient.
    constexpr int kSectionsInCache = 12;
    const int row_bytes = (kOverKeys ? 8 * heads_of_key_head(problem) : 4) * problem.dim;
    const bool sorted = !tiles_cost_the_same(problem);
    const int cache_bytes = sorted ? device_attribute(cudaDevAttrL2CacheSize, device) : 0;
    section_rows_ = cache_bytes / kSectionsInCache / row_bytes;
    closing_tiles_ = sorted ? 2 * device_attribute(cudaDevAttrMultiProcessorCount, device) : 1;
  }

  // Makes tiles of keys that add to q's gradient in turn (see walk.cuh) seldom wait for each other.
  void spread_out(const Problem& problem, int resident_blocks, int block_rows, bool can_turn) {
    // Under a causal mask, tiles that go longest first all start in the last block, and queue
    // there. Shortest first they start apart, but a long one ends last, which only many waves hide.
    constexpr int kFewestWaves = 6;
    const bool last_is_shortest =
        !tiles_cost_the_same(problem) &&
        (problem.window_right < problem.q_len || problem.window_left >= problem.k_len);
    stride_ = can_turn && last_is_shortest && count_ >= kFewestWaves * resident_blocks ? -1 : 1;

    // With this many heads in a section, a tile is claimed some blocks after the one before it.
    // That covers the handover, and more would push the blocks between them out of L2.
    const int lag_rows = (stride_ < 0 ? 2 : 4) * block_rows;
    section_rows_ = max(section_rows_, resident_blocks * lag_rows / heads_of_key_head(problem));
  }

  TILE_HOST_DEVICE int count() const { return count_; }

  // 1 if a head's tiles of keys go from its first to its last, and -1 if they go back.
  TILE_DEVICE int stride() const { return stride_; }

  // Finds tile `index`. Returns false for the few indices of a packed batch that hold no rows.
  TILE_DEVICE bool locate(const Problem& problem, int index, Tile& tile) const {
    tile.queries = {0, problem.q_len};
    tile.keys = {0, problem.k_len};
    tile.segment = 0;
    if (problem.q_offsets) index = enter_segment(problem, index, tile);

    const int tiles = ceil_div((kOverKeys ? tile.keys : tile.queries).length, kRows);
    const int all_heads = problem.batch * heads(problem);
    if (index < 0 || index >= tiles * all_heads) return false;

    const int sharing = heads(problem) / problem.kv_heads;
    const int reread = max((kOverKeys ? tile.queries : tile.keys).length, 1);
    int width = min(ceil_div(closing_tiles_, tiles), all_heads);
    int first_head = all_heads - width;
    if (index < first_head * tiles) {
      const int early_heads = first_head;
      width = clamp(section_rows_ / reread, 1, problem.batch * problem.kv_heads) * sharing;
      first_head = index / (width * tiles) * width;
      width = min(width, early_heads - first_head);
    }
    index -= first_head * tiles;
    const int head = (first_head + index % width) % heads(problem);
    tile.batch = (first_head + index % width) / heads(problem);
    tile.kv_head = head / sharing;
    tile.head = kOverKeys ? head / key_heads_of_head(problem) * heads_of_key_head(problem) : head;

    tile.row = (kOverKeys && stride_ > 0 ? index / width : tiles - 1 - index / width) * kRows;
    if constexpr (!kOverKeys) {
      tile.row -= overhang(tile.queries.length, kRows);
      trim_keys(problem, tile);
    }
    return true;
  }

 private:
  static constexpr bool kOverKeys = kAxis == Axis::kKeys;

  static TILE_HOST_DEVICE int heads(const Problem& p) { return kOverKeys ? p.kv_heads : p.heads; }
  static TILE_HOST_DEVICE int length(const Problem& p) { return kOverKeys ? p.k_len : p.q_len; }

  // Each slot has one index for each head. Finds the segment, and returns the index within it.
  // The search keeps each offset between those that it has met. So even wrong ones give segments
  // that do not overlap, and no tile waits for one that never runs.
  static TILE_DEVICE int enter_segment(const Problem& problem, int index, Tile& tile) {
    const int* offsets = kOverKeys ? problem.k_offsets : problem.q_offsets;
    int segment = 0, start = 0, end = length(problem);
    for (int last = problem.sequences + 1; segment < last;) {
      const int middle = (segment + last + 1) / 2;
      const int offset = max(segment_start(offsets, problem.sequences, end, middle), start);
      if (first_slot<kRows>(offset, middle) * heads(problem) <= index) {
        segment = middle, start = offset;
      } else {
        last = middle - 1, end = offset;
      }
    }
    tile.segment = segment;
    // Neither is negative. A compiler that sees this saves the registers of their signs.
    (kOverKeys ? tile.keys : tile.queries) = {max(start, 0), max(end - start, 0)};
    Span& other = kOverKeys ? tile.queries : tile.keys;
    other = segment_span(kOverKeys ? problem.q_offsets : problem.k_offsets, problem.sequences,
                         other.length, segment);
    if (is_padding(problem, segment)) other.length = 0;
    return index - first_slot<kRows>(start, segment) * heads(problem);
  }

  int count_;
  int section_rows_;
  int closing_tiles_;
  int stride_ = 1;
};

// The tiles of one persistent block. They go to whichever block asks first or, without a counter,
// round in order.
class Claims {
 public:
  TILE_DEVICE explicit Claims(int* counter) : counter_(counter) {}

  template <class Order>
  TILE_DEVICE bool next(const Problem& problem, const Order& order, Tile& tile) {
    do {
      index_ = counter_ ? atomicAdd(counter_, 1) : index_ < 0 ? blockIdx.x : index_ + gridDim.x;
      if (index_ >= order.count()) return false;
    } while (!order.locate(problem, index_, tile));
    return true;
  }

 private:
  int* counter_;
  int index_ = -1;
};

}  // namespace tile_attn
