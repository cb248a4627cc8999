// The order in which a tile of keys meets its queries, and in which tiles add to their gradient.
//
// To round alike on every run, a tile adds to a block only after the tile before it in the tile
// order. That one was claimed earlier, so it is running or about to, and the wait ends. The walk
// goes against the tile order, so along a diagonal a tile starts in blocks that no earlier one has,
// and is behind them when it reaches theirs.
#pragma once

#include "common/mask_table.cuh"

namespace tile_attn {

// One step of a tile's route, for one query head of its group.
struct Place {
  int head;
  int step;
};

// Head by head, and through the steps of each. `tile_stride` is the tile order's.
class Walk {
 public:
  TILE_DEVICE Walk(BlockRange steps, int tile_stride)
      : first_(tile_stride > 0 ? steps.end - 1 : steps.first),
        last_(tile_stride > 0 ? steps.first : steps.end - 1),
        stride_(-tile_stride) {}

  TILE_DEVICE Place first() const { return {0, first_}; }
  TILE_DEVICE bool ends_head(Place place) const { return place.step == last_; }

  TILE_DEVICE Place after(Place place) const {
    return ends_head(place) ? Place{place.head + 1, first_}
                            : Place{place.head, place.step + stride_};
  }

 private:
  int first_, last_, stride_;
};

// The same, in a kernel whose tiles always go from first to last.
class FixedWalk {
 public:
  TILE_DEVICE FixedWalk(BlockRange steps, int /*tile_stride*/) : steps_(steps) {}

  TILE_DEVICE Place first() const { return {0, steps_.end - 1}; }
  TILE_DEVICE bool ends_head(Place place) const { return place.step <= steps_.first; }

  TILE_DEVICE Place after(Place place) const {
    return ends_head(place) ? Place{place.head + 1, steps_.end - 1}
                            : Place{place.head, place.step - 1};
  }

 private:
  BlockRange steps_;
};

// One thread keeps a tile's counter, which says how far it and all earlier tiles have added.
template <int kKeys>
class Progress {
 public:
  // `counters` has one for each tile. `masked` says that the tile may skip blocks.
  TILE_DEVICE Progress(int* counters, const Problem& problem, const Tile& tile, int tile_stride,
                       bool masked)
      : stride_(tile_stride), masked_(masked) {
    const int head = tile.batch * problem.kv_heads + tile.kv_head;
    counter_ = counters + head * slot_count<kKeys>(problem, problem.k_len) +
               first_slot<kKeys>(tile.keys.start, tile.segment) + tile.row / kKeys;
    const int previous_row = tile.row - tile_stride * kKeys;
    previous_ = previous_row < 0 || previous_row >= tile.keys.length ? INT_MAX : 0;
  }

  // Says where the next addition goes, once all before it are made. A head has `slots` blocks.
  TILE_DEVICE void move_to(int head, int block, int slots, bool publishes = true) {
    const int next = head * slots + (stride_ > 0 ? slots - block : block + 1);
    // Under a mask, earlier tiles may still have to add to the blocks in between.
    if (publishes) publish(masked_ ? position_ : next - 1);
    position_ = next;
  }

  TILE_DEVICE void await_turn() {
    while (previous_ < position_) {
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];"
                   : "=r"(previous_)
                   : "l"(counter_ - stride_)
                   : "memory");
    }
  }

  TILE_DEVICE void finish() {
    position_ = INT_MAX;
    if (masked_) await_turn();
    publish(INT_MAX);
  }

 private:
  TILE_DEVICE void publish(int position) const {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter_), "r"(position) : "memory");
  }

  int* counter_;
  int previous_;
  int position_ = 0;
  int stride_;
  bool masked_;
};

}  // namespace tile_attn
