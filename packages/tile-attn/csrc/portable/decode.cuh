// Attention of a few new tokens to a cache, which is bound by memory. The query heads that share a
// key head become the rows of one tile, so that the cache is read once. Each row of the batch is
// split among small blocks that never wait for each other, and a second kernel merges them if
// there are several.
//
// `Products` holds the queries and multiplies. Hopper runs this kernel too, with its own.
#pragma once

#include "portable/decode_inputs.cuh"
#include "portable/decode_tile.cuh"
#include "portable/fp8.cuh"
#include "portable/tile_sizes.cuh"
#include "portable/tiles.cuh"

namespace tile_attn::portable {

// The mask's bits for a warp's tile from `key` on. Its two rows start at `rows`.
template <int kKeys>
TILE_DEVICE LaneBits<kKeys> read_mask(const Problem& problem, const uint8_t* const (&rows)[2],
                                      int key) {
  LaneBits<kKeys> bits{};
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) {
    const int own_key = min(key + lane_column() + column_of(i), problem.k_len - 1);
    if (__ldg(rows[half_of(i)] + own_key * problem.mask.key_stride)) bits.words[0] |= 1u << i;
  }
  return bits;
}

template <class Element, class Shape, class Products>
__global__ void __launch_bounds__(32 * Shape::kWarps, Shape::kFewestBlocks)
    decode_kernel(DecodeArguments args) {
  constexpr int kKeys = Shape::kKeys, kStages = Shape::kStages, kWarps = Shape::kWarps;
  constexpr bool kGeneral = Shape::kGeneral;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const typename Shape::KeyTile stages{shared_address(shared)};
  const Problem& problem = args.params.problem;

  const int warp = kWarps == 1 ? 0 : warp_uniform(threadIdx.x / 32);
  const int first_column = Shape::kWide ? warp / Shape::kSlabs * Shape::kOwnDim : 0;
  if constexpr (!kGeneral) assume_not_mixed(args);
  DecodeTile tile;
  if (!tile.locate<Shape>(args)) return;
  tile = tile.from(warp % Shape::kSlabs * 16);

  Products products(shared + Shape::kBytesInFlight, warp, tile.rows, problem.dim,
                    [&](int row) { return tile.pointer(args, args.params.q, row); });
  CacheReader<Shape> cache(args.params, tile.own.sequence, tile.kv_head, tile.first_key, tile.end,
                           warp);
  const auto stage_of = [&](int block) { return stages[block % kStages * Shape::kTilesPerStage]; };
  const auto load_block = [&](int block) {
    cache.load_next(stage_of(block));
    commit_copies();
  };
#pragma unroll 1
  for (int block = 0; block < kStages; ++block) load_block(block);
  products.template prepare<Element>(args.params, tile.kv_head);
  tile.check(args);

  const SeenKeys seen(args, tile);
  int diagonal[2];
  RowValues slope{};
  const uint8_t* mask_rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_of_half(half), head = tile.head(args, row);
    diagonal[half] = tile.diagonal(args, row);
    if (kGeneral && problem.slopes.data && tile.own.sequence != kNoSequence) {
      slope.of[half] = raw_slope(problem, tile.own.sequence, head);
    }
    const Mask& mask = problem.mask;
    mask_rows[half] = mask.data + tile.split.batch * mask.batch_stride + head * mask.head_stride +
                      min(tile.token(args, row), problem.q_len - 1) * mask.query_stride;
  }

  const float scale_log2 = problem.scale_log2;
  OnlineSoftmax softmax(tile.sinks(args));
  Accumulator<Shape::kOwnDim> out[1];
  out[0].clear();
  const bool idle = kWarps > 1 && !Products::kByWarpgroup && tile.rows <= 0;
  const auto attend = [&](auto k_tile, int key) {
    Accumulator<kKeys> scores[1] = {};
    if (!idle) products.template score<Element>(scores, k_tile);
    products.complete(scores);
    if (idle) return;
    if constexpr (kGeneral) {
      if (problem.softcap > 0.f) cap_scores(scores[0], problem);
      if (problem.slopes.data) {
        subtract_distances(scores[0], slope,
                           {{float(key - diagonal[0]), float(key - diagonal[1])}});
      }
      if (Shape::kMasks && tile.own.reads_mask) {
        read_mask<kKeys>(problem, mask_rows, key).hide_the_rest(scores[0]);
      }
    }
    seen.hide_the_rest(scores[0], key);
    const RowValues correction = softmax.absorb(scores[0], scale_log2);
    if (changes_any_row(correction)) out[0].scale_rows(correction);
    Operand<kKeys> weights[] = {narrow<typename Products::template Weight<Element>>(scores[0])};
    const auto v_tile = k_tile[Shape::kTilesPerStage - 1].from(0, first_column / kPanelColumns);
    Products::template weigh<Element>(out, weights, v_tile);
  };
#pragma unroll 1
  for (int block = 0; tile.first_key + block * kKeys < tile.end; ++block) {
    await_copies_but<kStages - 1>();
    Products::publish_copies();
    sync_block<kWarps>();
    attend(stage_of(block), tile.first_key + block * kKeys);
    sync_block<kWarps>();
    load_block(block + kStages);
  }

  allow_next_kernel();
  const RowSum sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    tile.store<Element>(args, row_of_half(half), sums[half], first_column,
                        [&](auto store) { products.for_each_pair(out[0], half, store); });
  }
}

template <class Shape>
SplitRule split_rule(const Problem& problem, int tiles, int shared_bytes, int device) {
  constexpr int kReservedBytes = 1024, kSaturatingBytes = 96 * 1024;
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device);
  const int fitting = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) /
                      (shared_bytes + kReservedBytes);
  const int resident = multiprocessors * min(fitting, Shape::kMostBlocks);
  const int streams = min(multiprocessors * (kSaturatingBytes / Shape::kBytesInFlight), resident);
  if (Shape::kRows == 16) {
    const bool in_streams = !is_wide(problem) && !problem.cache.page_table && !problem.mask.data;
    return {tiles, resident, in_streams ? streams : 0, /*keys_each=*/2048, /*start_cost=*/3};
  }
  // Each split leaves a tile of float32 results, so taller tiles take longer splits.
  return {tiles, resident, 0, /*keys_each=*/4096, /*start_cost=*/is_wide(problem) ? 12 : 8};
}

// Pooling pays where rows can differ in length, one row's slots cannot keep memory busy, and rows
// are too few to balance each other out. Each block then reads all lengths, and adds them as ints.
inline bool pools_slots(const Problem& problem, const SplitRule& rule) {
  constexpr int kFewestRows = 3, kMostRows = 256, kMostKeys = kMaxLength / kMostRows * kGranule;
  return (problem.cache.lengths || problem.mask.data) && problem.batch >= kFewestRows &&
         problem.batch <= kMostRows && rule.tiles <= 8 * rule.resident && problem.k_len < kMostKeys;
}

// A mixed batch as one whose rows are its portions.
inline ForwardParams with_portions_as_rows(ForwardParams params) {
  if (!params.portions.list) return params;
  params.problem.batch = params.portions.capacity;
  params.problem.q_len = params.portions.tokens;
  params.q.batch_stride = params.out.batch_stride = 0;
  return params;
}

inline int64_t query_count(const Problem& problem) {
  return int64_t{problem.batch} * problem.heads * problem.q_len;
}

// Prefills have tiles enough. Decodes seldom use their room for several tokens, so that is bounded.
inline int most_splits(const ForwardParams& params) {
  constexpr int64_t kMostPartialValues = 32 << 20;
  const int64_t values = query_count(params.problem) * params.problem.v_dim;
  return params.portions.follows ? max(int(kMostPartialValues / values), 1) : 1;
}

// What the host provides for each row. The fields are those of DecodeArguments.
struct Slots {
  int splits;
  int fewest_granules = kFewestGranules;
  int shares = 0;  // If the rows pool their slots.
};

// One for each place on the GPU, as long as blocks keep in step. Beside prefills they start at odd
// times, which halved shares even out. Widening fp8 slows some down, which spare places even out.
inline int share_count(const ForwardParams& params, const SplitRule& rule) {
  const int places = params.portions.list   ? 2 * rule.resident
                     : params.k_scales.data ? rule.resident * 4 / 5
                                            : rule.resident;
  return max(places / (rule.tiles / params.problem.batch), 1);
}

inline Slots slots_by_batch(const ForwardParams& params, const SplitRule& rule, int most_keys) {
  const Problem& problem = params.problem;
  int splits = rule.even_splits(most_keys);
  if (params.portions.list) splits = min(splits, most_splits(params));
  if (!pools_slots(problem, rule)) return {splits};
  // The idle slots of a pool come last, where nothing hides the time that their blocks take. A
  // latent block has a multiprocessor to itself, so there they cost the most.
  const int most_waves = problem.cache.latent ? 2 : 4;
  splits = min(splits, max(most_waves * rule.resident / rule.tiles, 2));
  const int shares = splits > 1 ? min(share_count(params, rule), problem.batch * splits) : 0;
  return {splits, kFewestGranules, shares};
}

// Splits have a fixed length, until a row has so many that they must grow. That bounds the scratch
// memory and the idle blocks, however wide the page table is.
inline Slots slots_by_row(const SplitRule& rule, int most_keys) {
  constexpr int kMostSplits = 16;
  const int keys = rule.keys_each / 4;
  return {min(max(ceil_div(most_keys, keys), 1), kMostSplits), keys / kGranule};
}

// Shares out the keys, has `start(grid, args)` launch a decode kernel, and merges its splits.
template <class Element, class Shape, class Start>
void launch_splits(const ForwardParams& given, int threads, int shared_bytes, Queue& queue,
                   Start start) {
  const ForwardParams params = with_portions_as_rows(given);
  const Portions& portions = params.portions;
  const Problem& problem = params.problem;
  const int64_t queries = query_count(problem);
  if ((!portions.list || params.division == Division::kByRow) && queries > kMaxDecodeQueries)
    fail("decode so many queries", "use attention");
  const int group = problem.heads / problem.kv_heads;
  const int row_tiles = ceil_div(problem.q_len * group, Shape::kRows);
  const int tiles = problem.batch * problem.kv_heads * row_tiles;
  const SplitRule rule = split_rule<Shape>(problem, tiles, shared_bytes, queue.device);
  const int most_keys = min(problem.k_len, problem.window_left + problem.q_len);
  const auto [splits, fewest_granules, shares] =
      params.division == Division::kByBatch ? slots_by_batch(params, rule, most_keys)
      : params.division == Division::kByRow ? slots_by_row(rule, most_keys)
                                            : Slots{1};
  DecodeArguments args{params, given.problem.q_len, group, row_tiles, rule, most_keys,
                       splits, fewest_granules,     shares};
  args.visible = find_visible_keys(problem, queue);
  const int slots = max(problem.batch * splits, problem.batch + shares);
  if (splits > 1) {
    const int64_t partials = queries / problem.batch * slots;
    // One allocation costs the host less than three.
    args.partial_out = scratch<float>(queue, partials * (problem.v_dim + 2) + 2 * problem.batch);
    args.partial_sums = reinterpret_cast<RowSum*>(args.partial_out + partials * problem.v_dim);
    if (shares > 0) args.pooled = reinterpret_cast<RowSlots*>(args.partial_sums + partials);
  }
  start(Grid{tiles / problem.batch * slots + portions.follows, threads, shared_bytes,
             /*starts_early=*/portions.list != nullptr},
        args);
  if (splits > 1) merge_splits<Element>(args, queue);
}

template <class Element, class Shape, class Products>
void launch_decode(const ForwardParams& params, Queue& queue) {
  constexpr int kSharedBytes = Shape::kBytesInFlight + Products::kSharedBytes;
  static_assert(kSharedBytes <= Products::kSharedLimit);
  launch_splits<Element, Shape>(params, 32 * Shape::kWarps, kSharedBytes, queue,
                                [&](const Grid& grid, const DecodeArguments& args) {
                                  launch<decode_kernel<Element, Shape, Products>>(grid, queue,
                                                                                  args);
                                });
}

template <class Element>
void decode(const ForwardParams& params, Queue& queue) {
  with_decode_shape(params, [&](auto shape) {
    using Shape = decltype(shape);
    if constexpr (Shape::kFp8) {
      launch_decode<Element, Shape, Fp8Products<Shape>>(params, queue);
    } else if constexpr (Shape::kWide) {
      launch_decode<Element, Shape, HalvedProducts<Shape>>(params, queue);
    } else {
      launch_decode<Element, Shape, SharedQueries<Shape>>(params, queue);
    }
  });
}

}  // namespace tile_attn::portable
