// Attention of a few new tokens to a cache, which is bound by memory. The query heads that share a
// key head become the rows of one tile, so that the cache is read once. Each row of the batch is
// split among small blocks that never wait for each other, and a second kernel merges them if
// there are several.
//
// `Products` holds the queries and multiplies. Hopper runs this kernel too, with its own.
#pragma once

#include "portable/decode_inputs.cuh"
#include "portable/splits.cuh"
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
    decode_kernel(const DecodeArguments args) {
  constexpr int kKeys = Shape::kKeys, kStages = Shape::kStages, kWarps = Shape::kWarps;
  constexpr bool kGeneral = Shape::kGeneral;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const typename Shape::KeyTile stages{shared_address(shared)};
  const Problem& problem = args.params.problem;

  // Neighbouring blocks read neighbouring memory: the same keys of the same or the next head.
  int index = blockIdx.x;
  const auto take = [&](int count) {
    const int digit = index % count;
    index /= count;
    return digit;
  };
  const int warp = kWarps == 1 ? 0 : warp_uniform(threadIdx.x / 32);
  const int first_column = warp / Shape::kSlabs * Shape::kOwnDim;
  const int tile_row = take(args.row_tiles) * Shape::kRows;
  const int first_row = tile_row + warp % Shape::kSlabs * 16;
  const int kv_head = take(problem.kv_heads);
  const Split split = split_in(args, index);
  if (split.is_idle()) return;
  const int batch = split.batch;
  if (args.pooled && split.index + kv_head + tile_row + threadIdx.x == 0) {
    args.pooled[batch] = split.slots;
  }
  const RowKeys keys(args, batch);
  int first_key = keys.first + split.index * split.keys;
  int end = min(first_key + split.keys, keys.end);
  // Among many new tokens, those of one tile see only some of the keys.
  if constexpr (kWarps > 1) {
    const Band band = Band::of<Axis::kQueries>(problem, problem.q_len, keys.length);
    first_key = max(first_key, tile_row / args.group + band.low);
    end = min(end, (tile_row + Shape::kRows - 1) / args.group + band.high + 1);
  }

  const int rows = problem.q_len * args.group - first_row;
  const auto token_of = [&](int row) { return (first_row + row) / args.group; };
  const auto head_of = [&](int row) {
    return kv_head * args.group + (first_row + row) % args.group;
  };
  const Products products(shared + Shape::kBytesInFlight, warp, rows, problem.dim, [&](int row) {
    return row_pointer(args.params.q, batch, token_of(row), head_of(row));
  });
  CacheReader<Shape> cache(args.params, batch, kv_head, first_key, end, warp);
  const auto stage_of = [&](int block) { return stages[block % kStages * Shape::kTilesPerStage]; };
  const auto load_block = [&](int block) {
    cache.load_next(stage_of(block));
    commit_copies();
  };
#pragma unroll 1
  for (int block = 0; block < kStages; ++block) load_block(block);
  if (split.index == 0) check_length(args.params, batch);

  int diagonal[2], lowest[2], highest[2];
  RowValues slope{}, sink;
  const uint8_t* mask_rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    diagonal[half] = keys.length - problem.q_len + token_of(row_of_half(half));
    lowest[half] = diagonal[half] - problem.window_left;
    highest[half] = min(diagonal[half] + problem.window_right, end - 1);
    const int head = head_of(row_of_half(half));
    sink.of[half] = split.index == 0 ? raw_sink(args.params, head) : minus_infinity();
    if (kGeneral && problem.slopes.data) slope.of[half] = raw_slope(problem, batch, head);
    const Mask& mask = problem.mask;
    mask_rows[half] = mask.data + batch * mask.batch_stride + head * mask.head_stride +
                      min(token_of(row_of_half(half)), problem.q_len - 1) * mask.query_stride;
  }

  const float scale_log2 = problem.scale_log2;
  OnlineSoftmax softmax(sink);
  Accumulator<Shape::kOwnDim> out[1];
  out[0].clear();
  const bool idle = kWarps > 1 && !Products::kByWarpgroup && rows <= 0;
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
      if (keys.reads_mask) {
        read_mask<kKeys>(problem, mask_rows, key).hide_the_rest(scores[0]);
      }
    }
    if (key < max(lowest[0], lowest[1]) || key + kKeys - 1 > min(highest[0], highest[1])) {
#pragma unroll
      for (int i = 0; i < scores[0].kSize; ++i) {
        const int own_key = key + lane_column() + column_of(i);
        if (own_key < lowest[half_of(i)] || own_key > highest[half_of(i)])
          scores[0].values[i] = minus_infinity();
      }
    }
    const RowValues correction = softmax.absorb(scores[0], scale_log2);
    if (changes_any_row(correction)) out[0].scale_rows(correction);
    Operand<kKeys> weights[] = {narrow<Element>(scores[0])};
    const auto v_tile = Shape::kLatent ? k_tile.from(0, first_column / kPanelColumns) : k_tile[1];
    Products::template weigh<Element>(out, weights, v_tile);
  };
#pragma unroll 1
  for (int block = 0; first_key + block * kKeys < end; ++block) {
    await_copies_but<kStages - 1>();
    Products::publish_copies();
    sync_block<kWarps>();
    attend(stage_of(block), first_key + block * kKeys);
    sync_block<kWarps>();
    load_block(block + kStages);
  }

  allow_next_kernel();
  const ForwardParams& tensors = args.params;
  const RowSum sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_of_half(half);
    if (row >= rows) continue;
    const int64_t query =
        int64_t{batch * problem.heads + head_of(row)} * problem.q_len + token_of(row);
    const auto for_each_pair = [&](auto store) {
#pragma unroll
      for (int i = 2 * half; i < out[0].kSize; i += 4) {
        if (first_column + column_of(i) < problem.v_dim)
          store(first_column + lane_column() + column_of(i), out[0].values[i],
                out[0].values[i + 1]);
      }
    };
    const bool leads = lane_column() == 0 && first_column == 0;
    if (split.slots.count == 1) {
      const RowResult result = conclude(sums[half], scale_log2);
      if (leads) store_result(tensors, query, result);
      uint16_t* target = row_pointer(tensors.out, batch, token_of(row), head_of(row));
      for_each_pair([&](int column, float low, float high) {
        *reinterpret_cast<uint32_t*>(target + column) =
            Element::pack(low * result.normaliser, high * result.normaliser);
      });
    } else {
      const int64_t partial =
          first_partial(problem, split.slots, head_of(row), token_of(row)) + split.index;
      if (leads) args.partial_sums[partial] = sums[half];
      float* target = args.partial_out + partial * problem.v_dim;
      for_each_pair([&](int column, float low, float high) {
        *reinterpret_cast<float2*>(target + column) = {low, high};
      });
    }
  }
}

template <class Shape>
SplitRule split_rule(const Problem& problem, int tiles, int shared_bytes, int device) {
  constexpr int kReservedBytes = 1024, kSaturatingBytes = 96 * 1024;
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device);
  const int fitting = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) /
                      (shared_bytes + kReservedBytes);
  // One latent block takes all registers.
  const int resident = multiprocessors * (Shape::kLatent ? 1 : fitting);
  const int streams = min(multiprocessors * (kSaturatingBytes / Shape::kBytesInFlight), resident);
  const bool streams_evenly = Shape::kWarps == 1 && !problem.cache.page_table && !problem.mask.data;
  // Each split leaves a tile of float32 results, so taller tiles take longer splits.
  return {tiles, resident, streams_evenly ? streams : 0, Shape::kWarps == 1 ? 2048 : 4096};
}

// Pooling pays where rows can differ in length, one row's slots cannot keep memory busy, and rows
// are too few to balance each other out. Each block then reads all lengths, and adds them as ints.
inline bool pools_slots(const Problem& problem, const SplitRule& rule) {
  constexpr int kFewestRows = 3, kMostRows = 256, kMostKeys = kMaxLength / kMostRows * kGranule;
  return (problem.cache.lengths || problem.mask.data) && problem.batch >= kFewestRows &&
         problem.batch <= kMostRows && rule.tiles <= 2 * rule.resident && problem.k_len < kMostKeys;
}

template <class Element, class Shape, class Products>
void launch_decode(const ForwardParams& params, Queue& queue) {
  constexpr int kSharedBytes = Shape::kBytesInFlight + Products::kSharedBytes;
  static_assert(kSharedBytes <= Products::kSharedLimit);
  const Problem& problem = params.problem;
  const int64_t queries = int64_t{problem.batch} * problem.heads * problem.q_len;
  if (queries > kMaxDecodeQueries) fail("decode so many queries", "use attention");
  const int group = problem.heads / problem.kv_heads;
  const int row_tiles = ceil_div(problem.q_len * group, Shape::kRows);
  const int tiles = problem.batch * problem.kv_heads * row_tiles;
  const SplitRule rule = split_rule<Shape>(problem, tiles, kSharedBytes, queue.device);
  const int most_keys = min(problem.k_len, problem.window_left + problem.q_len);
  const bool pools = pools_slots(problem, rule);
  int splits = rule.even_splits(most_keys);
  // The idle slots of a pool come last, where nothing hides the time that their blocks take.
  constexpr int kMostPooledWaves = 4;
  if (pools) splits = min(splits, kMostPooledWaves * rule.resident / tiles);
  DecodeArguments args{
      params, group, row_tiles, rule, most_keys, splits, find_visible_keys(problem, queue)};
  if (splits > 1) {
    const int64_t partials = queries * splits;  // One allocation costs the host less than three.
    args.partial_out = scratch<float>(queue, partials * (problem.v_dim + 2) + 2 * problem.batch);
    args.partial_sums = reinterpret_cast<RowSum*>(args.partial_out + partials * problem.v_dim);
    if (pools) args.pooled = reinterpret_cast<RowSlots*>(args.partial_sums + partials);
  }
  launch<decode_kernel<Element, Shape, Products>>(
      {tiles * splits, 32 * Shape::kWarps, kSharedBytes}, queue, args);
  if (splits > 1) merge_splits<Element>(args, queue);
}

template <class Element>
void decode(const ForwardParams& params, Queue& queue) {
  with_decode_shape(params.problem, [&](auto shape) {
    using Shape = decltype(shape);
    using Products = std::conditional_t<Shape::kLatent, HalvedQueries<Shape>, SharedQueries<Shape>>;
    launch_decode<Element, Shape, Products>(params, queue);
  });
}

}  // namespace tile_attn::portable
