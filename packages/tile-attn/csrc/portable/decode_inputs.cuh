// How the decode kernel gets at its queries, and at the keys and values of a cache.
#pragma once

#include "common/faults.cuh"
#include "portable/halved_queries.cuh"
#include "portable/tile_sizes.cuh"
#include "portable/tiles.cuh"

namespace tile_attn::portable {

// Starts a warp's copy of `kCount` rows of a tile, from `first` on. The r-th of them is at
// `pointer_of(r)`, or is zeros if r is not below `rows`. They fill one of `kParts` runs of columns.
template <int kCount, int kParts = 1, int kRows, int kColumns, class PointerOf>
TILE_DEVICE void gather_rows(SharedTile<kRows, kColumns> tile, int first, int rows, int columns,
                             PointerOf pointer_of, int part = 0) {
  constexpr int kWidth = kColumns / kParts;
  constexpr int kLanes = (kWidth < kPanelColumns ? kWidth : kPanelColumns) / 8;
  const int chunk = lane_index() % kLanes;
#pragma unroll
  for (int pass = 0; pass < kCount; pass += 32 / kLanes) {
    const int row = pass + lane_index() / kLanes;
    const uint16_t* source = pointer_of(row) + 8 * chunk;
    if (kCount < 32 / kLanes && row >= kCount) return;
#pragma unroll
    for (int column = 0; column < kWidth; column += kPanelColumns) {
      copy_async(tile.step(tile.chunk(first + row, chunk), 0, (part * kWidth + column) / 8),
                 source + column, row < rows && 8 * chunk + column < columns);
    }
  }
}

// Walks through the keys and values of one row, a block at a time. Each warp loads an equal share
// of a block. A lane follows one key, and looks up its page a block ahead, so that no copy waits
// for the table.
template <class Shape>
class CacheReader {
 public:
  TILE_DEVICE CacheReader(const ForwardParams& params, int batch, int kv_head, int first, int end,
                          int warp)
      : params_(params),
        kv_head_(kv_head),
        share_(warp * kOwnKeys),
        left_(end - first),
        page_(cache().page_table ? 0 : batch) {
    slot_ = first + share_ + lane_index();
    if (!cache().page_table) return;
    entry_ = batch * cache().row_pages + slot_ / cache().page_size;
    slot_ %= cache().page_size;
    whole_pages_ = kKeys / cache().page_size;
    look_up();
  }

  // Starts loading the next block, if there is one: keys into `k_tile`, and values after them.
  template <class KeyTile>
  TILE_DEVICE void load_next(KeyTile k_tile) {
    if (left_ <= 0) return;
    const int page = checked_page(params_, page_);
    constexpr int kParts = Shape::kFp8 ? 2 : 1;
    const auto gather = [&](int index, const View& view, int dim) {
      const auto own = reinterpret_cast<uintptr_t>(row_pointer(view, page, slot_, kv_head_));
      const auto pointer_of = [&](int row) {
        return reinterpret_cast<const uint16_t*>(__shfl_sync(kWholeWarp, own, row));
      };
      gather_rows<kOwnKeys, kParts>(k_tile[index / kParts], share_, left_ - share_, dim / kParts,
                                    pointer_of, index % kParts);
    };
    gather(0, params_.k, params_.problem.dim);
    if constexpr (!Shape::kLatent) gather(1, params_.v, params_.problem.v_dim);

    left_ -= kKeys;
    slot_ += kKeys;
    if (!cache().page_table) return;
    const int size = cache().page_size;
    const int pages = whole_pages_ + (slot_ - whole_pages_ * size >= size);
    entry_ += pages;
    slot_ -= pages * size;
    look_up();
  }

 private:
  static constexpr int kKeys = Shape::kKeys, kOwnKeys = kKeys / Shape::kWarps;

  TILE_DEVICE const Cache& cache() const { return params_.problem.cache; }

  TILE_DEVICE void look_up() {
    if (share_ + lane_index() < left_) page_ = __ldg(cache().page_table + entry_);
  }

  const ForwardParams& params_;
  const int kv_head_;
  const int share_;  // Where this warp's keys start in a block.
  int left_;         // Keys not yet loaded.
  int page_, slot_;
  int entry_ = 0;        // Of the page table.
  int whole_pages_ = 0;  // In a block, which spares the loop a division.
};

// What the decode kernel's products do unless they say otherwise.
struct BasicProducts {
  template <class Element>
  using Weight = Element;

  // Called once the first keys are on their way.
  template <class Element>
  TILE_DEVICE void prepare(const ForwardParams&, int) {}

  template <class Scores>
  TILE_DEVICE void complete(Scores&) const {}

  // Calls `store(column, low, high)` for each pair of neighbours in one of the lane's rows.
  template <int kColumns, class Store>
  static TILE_DEVICE void for_each_pair(const Accumulator<kColumns>& out, int half, Store store) {
#pragma unroll
    for (int i = 2 * half; i < out.kSize; i += 4) {
      store(lane_column() + column_of(i), out.values[i], out.values[i + 1]);
    }
  }
};

// What they have in common where each warp makes its own.
struct WarpProducts : BasicProducts {
  static constexpr bool kByWarpgroup = false;
  static constexpr int kSharedLimit = portable::kSharedLimit;

  static TILE_DEVICE void publish_copies() {}

  template <class Element, class Out, class Weights, class ValueTile>
  static TILE_DEVICE void weigh(Out& out, Weights& weights, ValueTile values) {
    multiply_values<Element>(out, weights, values);
  }
};

// A warp's 16 queries, in shared memory. They have arrived once the first keys have.
template <class Shape>
class SharedQueries : public WarpProducts {
 public:
  static constexpr int kSharedBytes = Shape::QueryTile::kBytes;

  template <class PointerOf>
  TILE_DEVICE SharedQueries(uint8_t* room, int warp, int rows, int dim, PointerOf pointer_of)
      : tile_{shared_address(room)}, row_(16 * warp) {
    gather_rows<16>(tile_, row_, rows, dim, pointer_of);
  }

  template <class Element>
  TILE_DEVICE void score(Accumulator<Shape::kKeys> (&scores)[1],
                         typename Shape::KeyTile keys) const {
    multiply_keys<Element>(scores, tile_, row_, keys);
  }

 private:
  const typename Shape::QueryTile tile_;
  const int row_;
};

// The same for wide heads.
template <class Shape>
struct HalvedProducts : WarpProducts, HalvedQueries<Shape> {
  using HalvedQueries<Shape>::HalvedQueries;
  using HalvedQueries<Shape>::complete;
};

}  // namespace tile_attn::portable
