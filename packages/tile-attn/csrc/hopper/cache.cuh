// Keys and values that lie in a cache. A block is put together from one copy for each page, or part
// of a page. Each is addressed as a packed sequence, so that TMA gives zeros past the row's length.
#pragma once

#include "common/faults.cuh"
#include "hopper/jobs.cuh"
#include "hopper/tma.cuh"

namespace tile_attn::hopper {

// The keys of one copy, which never straddles two pages or two blocks.
inline int keys_per_copy(const Cache& cache, int block_keys) {
  if (!cache.page_table) return block_keys;
  int keys = block_keys;
  while (block_keys % keys != 0 || cache.page_size % keys != 0) keys -= kPageGranule;
  return keys;
}

// k or v, as one long run of rows.
struct CacheLayout {
  int page_rows;  // From the start of one page to that of the next.
  int copy_keys;

  static CacheLayout of(const View& view, const Cache& cache, int block_keys) {
    return {static_cast<int>(rows_between_pages(view, cache)), keys_per_copy(cache, block_keys)};
  }

  Rows rows(const Cache& cache) const {
    return {1, (cache.pages - 1) * page_rows + cache.page_size, /*packed=*/true};
  }
};

// A warp's copies of one block of a row, which is zeros from `end` on. Each lane looks up the page
// of one copy.
template <int kKeys>
class CacheBlock {
 public:
  static_assert(kKeys <= 32 * kPageGranule);

  TILE_DEVICE CacheBlock(const ForwardParams& params, CacheLayout layout, int batch, int kv_head,
                         int first, int end)
      : row_(lane_index() * layout.copy_keys), kv_head_(kv_head) {
    const Cache& cache = params.problem.cache;
    const int key = first + row_;
    span_ = {0, row_ < kKeys ? clamp(end - key, 0, layout.copy_keys) : 0};
    if (span_.length > 0) {
      const int entry = batch * cache.row_pages + key / cache.page_size;
      const int page = cache.page_table ? __ldg(cache.page_table + entry) : batch;
      span_.start = checked_page(params, page) * layout.page_rows + key % cache.page_size;
    }
  }

  // Fills a stage of a ring, or its part from `panel` on, once its consumers have released it.
  template <class Stage, int kStages>
  TILE_DEVICE void load(Stage stage, const TensorMap& map, Ring<kStages> ring, uint32_t use,
                        Reuse reuse = Reuse::kShared, int panel = 0) const {
    ring.await_empty(use);
    if (lane_index() == 0) ring.full(use).arrive_expecting(stage.kBytes);
    __syncwarp();
    if (row_ < kKeys)
      copy_tile(stage.from(row_), map, Origin::packed(span_, kv_head_), 0, ring.full(use), reuse,
                panel);
  }

 private:
  const int row_, kv_head_;
  Span span_;
};

// The whole life of a warp that loads the keys, or the values, of every job. `stage_of(use)` is the
// tile to fill.
template <int kKeys, int kStages, class StageOf>
TILE_DEVICE void stream_cache(const ForwardParams& params, JobQueue& jobs, const TensorMap& map,
                              CacheLayout layout, Ring<kStages> ring, StageOf stage_of) {
  for (uint32_t count = 0, use = 0;; ++count) {
    const Job& job = jobs.await(count);
    if (job.is_stop()) return;
    const int batch = sequence_of(params.problem, job.tile);
    const int kv_head = job.tile.kv_head, length = job.tile.keys.length;
    const BlockRange blocks = job.route.steps;
#pragma unroll 1
    for (int block = blocks.end - 1; block >= blocks.first; --block, ++use) {
      const CacheBlock<kKeys> keys(params, layout, batch, kv_head, block * kKeys, length);
      keys.load(stage_of(use), map, ring, use);
      if (lane_index() == 0 && block == min(blocks.first + kLeadBlocks, blocks.end - 1)) {
        jobs.request_next();
      }
    }
  }
}

}  // namespace tile_attn::hopper
