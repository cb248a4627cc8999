// Decode from a latent cache, where so many heads share each key that the tensor cores bound it.
//
// One warpgroup holds the queries in registers, and turns each block of keys into weights. Two
// others keep half of the output's columns each, and add up the values while the first works on the
// next block. A block's last panel holds no values, so its weights are handed over there.
#pragma once

#include "hopper/cache.cuh"
#include "hopper/tile_sizes.cuh"
#include "hopper/wgmma.cuh"
#include "portable/decode.cuh"

namespace tile_attn::hopper {

struct LatentArguments {
  TensorMap k;
  CacheLayout layout;
  portable::DecodeArguments decode;
};

struct LatentStorage {
  using Shape = LatentShape;
  using KeyRing = Ring<Shape::kStages>;

  uint8_t key_bytes[Shape::kStages][Shape::KeyTile::kBytes];
  union {
    // The columns that the registers cannot hold. Swizzled, they would take two whole panels.
    uint4 queries[(kMaxLatentDim - Shape::kHeldDim) / 8][Shape::kRows];
    RowSum sums[Shape::kRows];  // At the end.
  };
  uint8_t key_barriers[KeyRing::kBytes];
  uint8_t weight_barriers[KeyRing::kBytes];
  float corrections[Shape::kStages][Shape::kRows];
  portable::DecodeTile tile;  // Here it takes no registers.
  bool has_tile;

  TILE_DEVICE Shape::KeyTile keys(int block) {
    return Shape::KeyTile{shared_address(key_bytes)}[KeyRing::stage(block)];
  }
  TILE_DEVICE Shape::ValueTile values(int block) { return {keys(block).address}; }
  TILE_DEVICE Shape::Panel last_panel(int block) { return {values(block)[1].address}; }
  TILE_DEVICE KeyRing key_ring() { return {shared_address(key_barriers)}; }
  TILE_DEVICE KeyRing weight_ring() { return {shared_address(weight_barriers)}; }
};

template <class Element>
class LatentBlock {
 public:
  TILE_DEVICE LatentBlock(const LatentArguments& args, LatentStorage& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(warp),
        blocks_(warp_uniform(ceil_div(max(shared.tile.end - shared.tile.first_key, 0), kKeys))) {}

  TILE_DEVICE void score() {
    const portable::DecodeArguments& args = args_.decode;
    const portable::DecodeTile tile = shared_.tile.from(first_row());
    Operand<Shape::kHeldDim> queries = load_queries(tile);
    const portable::SeenKeys seen(args, tile);
    OnlineSoftmax softmax(tile.sinks(args));
    const int first_key = warp_uniform(tile.first_key);
#pragma unroll 1
    for (int block = 0; block < blocks_; ++block) {
      Accumulator<kKeys> scores;
      shared_.key_ring().await_full(block);
      start_scores(scores, queries, block);
      // The previous block's weights go out only now, so that their product hides this softmax.
      if (block > 0) shared_.weight_ring().full(block - 1).arrive();
      shared_.weight_ring().await_empty(block);
      await_product<0>(scores);
      seen.hide_the_rest(scores, first_key + block * kKeys);
      const RowValues correction = softmax.absorb(scores, args.params.problem.scale_log2);
      named_sync(kScoring, kWarpgroupThreads);  // All four warps have read the last panel.
      if (lane_column() == 0) {
        for (int half = 0; half < 2; ++half)
          corrections(block)[row_of_half(half)] = correction.of[half];
      }
      share_rows(shared_.last_panel(block), first_row(), narrow<Element>(scores));
    }
    if (blocks_ > 0) shared_.weight_ring().full(blocks_ - 1).arrive();
    // The sums take one more turn of the ring.
    shared_.weight_ring().await_empty(blocks_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowSum sum = softmax.row_sum(half);
      if (lane_column() == 0) shared_.sums[first_row() + row_of_half(half)] = sum;
    }
    shared_.weight_ring().full(blocks_).arrive();
  }

  // These warps also load the keys.
  TILE_DEVICE void weigh() {
    const int first_column = (warp_ / 4 - 1) * Shape::kOwnDim;
#pragma unroll 1
    for (int block = 0; block < kStages; ++block) {
      const CacheBlock<kKeys> keys = look_up(block);
      if (block == kStages - 1) named_sync(kQueriesRead, Shape::kThreads);
      load(keys, block);
    }
    Accumulator<Shape::kOwnDim> out;
    out.clear();
#pragma unroll 1
    for (int block = 0; block < blocks_; ++block) {
      const CacheBlock<kKeys> next = look_up(block + kStages);
      shared_.key_ring().await_full(block);
      shared_.weight_ring().await_full(block);
      const RowValues correction{
          {corrections(block)[row_of_half(0)], corrections(block)[row_of_half(1)]}};
      shared_.weight_ring().empty(block).arrive();
      if (changes_any_row(correction)) out.scale_rows(correction);
      start_product<Element, Into::kAdd>(
          out, over_columns(shared_.last_panel(block)),
          over_rows(shared_.values(block), first_column / kPanelColumns));
      await_product<0>(out);
      shared_.key_ring().release(block);
      load(next, block + kStages);
    }

    allow_next_kernel();
    shared_.weight_ring().await_full(blocks_);
    if (shared_.tile.is_alone()) return store_output(out, first_column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + row_of_half(half);
      shared_.tile.store<Element>(
          args_.decode, row, shared_.sums[row], first_column,
          [&](auto store) { portable::BasicProducts::for_each_pair(out, half, store); });
    }
  }

 private:
  using Shape = LatentShape;
  static constexpr int kKeys = Shape::kKeys, kStages = Shape::kStages;
  enum NamedBarrier { kScoring = 1, kQueriesRead };

  TILE_DEVICE int first_row() const { return 16 * (warp_ % 4); }

  TILE_DEVICE float* corrections(int block) {
    return shared_.corrections[block % kStages] + first_row();
  }

  // DecodeTile would store four bytes at a time, which takes so large a tile twice as long.
  TILE_DEVICE void store_output(Accumulator<Shape::kOwnDim>& out, int first_column) const {
    const portable::DecodeArguments& args = args_.decode;
    const portable::DecodeTile& tile = shared_.tile;
    RowValues factor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + row_of_half(half);
      const bool leads = row < tile.rows && lane_column() == 0 && first_column == 0;
      factor.of[half] = tile.finish(args, row, shared_.sums[row], leads);
    }
    out.scale_rows(factor);
    const Operand<Shape::kOwnDim> values = narrow<Element>(out);
    const int lane_start = first_column + lane_index() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + row_of_half(half);
      uint16_t* target = tile.pointer(args, args.params.out, row) + lane_start;
      const int end = row < tile.rows ? args.params.problem.v_dim - lane_start : 0;
#pragma unroll
      for (int column = 0; column < Shape::kOwnDim; column += 32) {
        const uint4 chunk = chunk_of(values, half, column);
        if (column < end) __stcs(reinterpret_cast<uint4*>(target + column), chunk);
      }
    }
  }

  // They pass through the last stage, whose keys therefore wait.
  TILE_DEVICE Operand<Shape::kHeldDim> load_queries(const portable::DecodeTile& tile) {
    const portable::DecodeArguments& args = args_.decode;
    const int dim = args.params.problem.dim;
    const auto pointer_of = [&](int row) { return tile.pointer(args, args.params.q, row); };
    const auto stage = shared_.values(kStages - 1);
    portable::gather_rows<16>(stage, first_row(), tile.rows, dim, pointer_of);
    const int row = lane_index() % 16;
#pragma unroll
    for (int step = 0; step < kMaxLatentDim - Shape::kHeldDim; step += 16) {
      const int chunk = step / 8 + lane_index() / 16, column = Shape::kHeldDim + 8 * chunk;
      portable::copy_async(shared_address(&shared_.queries[chunk][first_row() + row]),
                           pointer_of(row) + column, row < tile.rows && column < dim);
    }
    portable::commit_copies();
    portable::await_copies_but<0>();
    __syncwarp();
    const auto queries = stage.template load_rows<Shape::kHeldDim>(first_row());
    fence_async_proxy();
    named_sync(kQueriesRead, Shape::kThreads);
    return queries;
  }

  TILE_DEVICE void start_scores(Accumulator<kKeys>& scores, Operand<Shape::kHeldDim>& queries,
                                int block) {
    const auto keys = over_columns(shared_.keys(block));
    const Unswizzled rest{shared_address(shared_.queries)};
    pin(queries);
    open_product();
#pragma unroll
    for (int depth = 0; depth < Shape::kHeldDim; depth += 16) {
      Wgmma<kKeys>::issue<Element, false>(scores.values, queries.pairs + depth / 4,
                                          keys.descriptor(depth), depth > 0);
    }
#pragma unroll
    for (int depth = Shape::kHeldDim; depth < kMaxLatentDim; depth += 16) {
      Wgmma<kKeys>::issue<Element, false, false, Unswizzled::kLayout>(
          scores.values, rest.descriptor(depth - Shape::kHeldDim), keys.descriptor(depth), true);
    }
    commit_product();
  }

  TILE_DEVICE CacheBlock<kKeys> look_up(int block) const {
    const portable::DecodeTile& tile = shared_.tile;
    return {args_.decode.params,
            args_.layout,
            tile.own.sequence,
            tile.kv_head,
            tile.first_key + block * kKeys,
            tile.end};
  }

  // Starting a copy is slow, so each warp starts those of one panel, and one warp those of two.
  // Keys are the first to leave L2, which keeps more of the splits' results there for the merge.
  TILE_DEVICE void load(const CacheBlock<kKeys>& keys, int block) {
    if (block >= blocks_) return;
#pragma unroll 1
    for (int panel = warp_ - 4; panel < Shape::KeyTile::kPanels; panel += 8) {
      keys.load(Shape::Panel{shared_.keys(block).address}[panel], args_.k, shared_.key_ring(),
                block, Reuse::kNone, panel);
      __syncwarp();
    }
  }

  const LatentArguments& args_;
  LatentStorage& shared_;
  const int warp_;
  const int blocks_;
};

template <class Element>
__global__ void __launch_bounds__(LatentShape::kThreads, 1)
    latent_kernel(const __grid_constant__ LatentArguments args) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<LatentStorage*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);

  // Twelve warps would take longer to find the tile than one does.
  if (warp == 0) {
    portable::DecodeTile tile{};
    const bool has_tile = tile.locate<LatentShape>(args.decode);
    // Splits meet on the edges of blocks, so that a copy can be as long as a block.
    constexpr int kKeys = LatentShape::kKeys;
    tile.first_key = ceil_div(tile.first_key, kKeys) * kKeys;
    tile.end = min(ceil_div(tile.end, kKeys) * kKeys, tile.own.end);
    if (lane_index() == 0) {
      shared.tile = tile;
      shared.has_tile = has_tile;
    }
  } else if (threadIdx.x == 32) {
    prefetch_map(args.k);
    shared.key_ring().init(LatentShape::KeyTile::kPanels, 8);
    shared.weight_ring().init(kWarpgroupThreads, 2 * kWarpgroupThreads);
  }
  publish_barriers();
  if (!shared.has_tile) return;
  if (warp == 4) shared.tile.check(args.decode);

  if (warp < 4) {
    grow_registers<LatentShape::kScoringRegisters>();
    LatentBlock<Element>(args, shared, warp).score();
  } else {
    shrink_registers<LatentShape::kWeighingRegisters>();
    LatentBlock<Element>(args, shared, warp).weigh();
  }
}

template <class Element>
void launch_latent(const ForwardParams& params, Queue& queue) {
  static_assert(sizeof(LatentStorage) <= kSharedLimit);
  const Problem& problem = params.problem;
  select_device(queue.device);
  const CacheLayout layout = CacheLayout::of(params.k, problem.cache, LatentShape::kKeys);
  const TensorMap k = describe(params.k, layout.rows(problem.cache), problem.kv_heads, problem.dim,
                               layout.copy_keys);
  portable::launch_splits<Element, LatentShape>(
      params, LatentShape::kThreads, sizeof(LatentStorage), queue,
      [&](const Grid& grid, const portable::DecodeArguments& args) {
        launch<latent_kernel<Element>>(grid, queue, LatentArguments{k, layout, args});
      });
}

}  // namespace tile_attn::hopper
