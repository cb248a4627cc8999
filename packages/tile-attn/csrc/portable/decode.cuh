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
__global__ void __launch_bounds__(32 * Shape::kWarps) decode_kernel(const DecodeArguments args) {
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
  const int kv_head = take(problem.kv_heads), split = take(args.splits), batch = index;
  const Splitting splitting(args, batch);
  if (split >= splitting.used) return;
  int first_key = splitting.first_key + split * splitting.keys_each;
  int end = min(first_key + splitting.keys_each, splitting.end_key);
  // Among many new tokens, those of one tile see only some of the keys.
  if constexpr (kWarps > 1) {
    const Band band = Band::of<Axis::kQueries>(problem, problem.q_len, splitting.length);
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

  int diagonal[2], lowest[2], highest[2];
  RowValues slope{}, sink;
  const uint8_t* mask_rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    diagonal[half] = splitting.length - problem.q_len + token_of(row_of_half(half));
    lowest[half] = diagonal[half] - problem.window_left;
    highest[half] = min(diagonal[half] + problem.window_right, end - 1);
    const int head = head_of(row_of_half(half));
    sink.of[half] = split == 0 ? raw_sink(args.params, head) : minus_infinity();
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
      if (splitting.reads_mask) {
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
    if (args.splits == 1) {
      const RowResult result = conclude(sums[half], scale_log2);
      if (leads) store_result(tensors, query, result);
      uint16_t* target = row_pointer(tensors.out, batch, token_of(row), head_of(row));
      for_each_pair([&](int column, float low, float high) {
        *reinterpret_cast<uint32_t*>(target + column) =
            Element::pack(low * result.normaliser, high * result.normaliser);
      });
    } else {
      const int64_t partial = query * args.splits + split;
      if (leads) args.partial_sums[partial] = sums[half];
      float* target = args.partial_out + partial * problem.v_dim;
      for_each_pair([&](int column, float low, float high) {
        *reinterpret_cast<float2*>(target + column) = {low, high};
      });
    }
  }
}

// A contiguous cache is read fastest by the fewest streams that keep memory busy. Otherwise splits
// fill the GPU a whole number of times, and long rows get a few, lest one finish last, alone.
template <class Shape>
int choose_splits(const ForwardParams& params, int64_t tiles, int shared_bytes, int device) {
  const Problem& problem = params.problem;
  constexpr int kReservedBytes = 1024, kSaturatingBytes = 96 * 1024, kLongestStream = 8192;
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device);
  const int fitting = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) /
                      (shared_bytes + kReservedBytes);
  // One latent block takes all registers.
  const int resident = multiprocessors * (Shape::kLatent ? 1 : fitting);
  const int streams = min(multiprocessors * (kSaturatingBytes / Shape::kBytesInFlight), resident);
  const int keys = min(problem.k_len, problem.window_left + problem.q_len);

  int64_t splits = streams / tiles;
  const bool streams_evenly = Shape::kWarps == 1 && !problem.cache.page_table && !problem.mask.data;
  if (!streams_evenly || 10 * splits * tiles < 9 * streams || keys > splits * kLongestStream) {
    // Each split leaves a tile of float32 results, so taller tiles take longer splits.
    constexpr int kKeysEach = Shape::kWarps == 1 ? 2048 : 4096;
    const int64_t waves = (min(max(keys / kKeysEach, 1), 8) * tiles + resident - 1) / resident;
    splits = waves * resident / tiles;
  }
  return max(min(static_cast<int>(splits), keys / Splitting::kFewestKeys), 1);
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
  const int splits = choose_splits<Shape>(params, tiles, kSharedBytes, queue.device);
  DecodeArguments args{params, group, row_tiles, splits, find_visible_keys(problem, queue)};
  if (splits > 1) {
    args.partial_out = scratch<float>(queue, queries * splits * (problem.v_dim + 2));
    args.partial_sums =
        reinterpret_cast<RowSum*>(args.partial_out + queries * splits * problem.v_dim);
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
