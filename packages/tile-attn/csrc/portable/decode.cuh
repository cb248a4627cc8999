// Attention of a few new tokens to a cache, which is bound by memory. The query heads that share a
// key head become the rows of one tile, so that the cache is read once. Each row of the batch is
// split among single-warp blocks that never wait for each other, and a second kernel merges them
// if there are several.
#pragma once

#include "portable/tile_sizes.cuh"
#include "portable/tiles.cuh"

namespace tile_attn::portable {

struct DecodeArguments {
  DecodeParams params;
  int group;      // Query heads for each key head.
  int row_tiles;  // For each key head.
  int splits;
  // Both are null for one split.
  float* partial_out;    // [batch, heads, q_len, splits, dim], not normalised.
  RowSum* partial_sums;  // [batch, heads, q_len, splits]
};

// A cap or a bias works on scaled scores, which leaves the softmax nothing to scale.
TILE_HOST_DEVICE bool adjusts_scores(const DecodeParams& params) {
  return params.softcap > 0.f || params.slopes.data;
}

TILE_DEVICE float softmax_scale(const DecodeParams& params) {
  return adjusts_scores(params) ? 1.f : params.forward.problem.scale;
}

// How one row of the batch is shared out. Lengths live on the GPU, so short rows leave splits idle.
struct Splitting {
  static constexpr int kGranule = 32;
  static constexpr int kFewestKeys = 4 * kGranule;

  int length, first_key, keys_each, used;

  TILE_DEVICE Splitting(const DecodeArguments& args, int batch) {
    const Problem& problem = args.params.forward.problem;
    const int* lengths = args.params.lengths;
    length = lengths ? clamp(__ldg(lengths + batch), 0, problem.k_len) : problem.k_len;
    const int start = args.params.starts ? clamp(__ldg(args.params.starts + batch), 0, length) : 0;
    first_key = max(length - problem.q_len - problem.window_left, start);
    keys_each = ceil_div(length - first_key, args.splits * kGranule) * kGranule;
    if (keys_each < kFewestKeys) keys_each = kFewestKeys;
    used = max(ceil_div(length - first_key, keys_each), 1);  // The first holds the sink.
  }
};

// Starts a warp's copy of a tile whose row r is at `pointer_of(r)`. Rows from `rows` on are zeros.
template <int kRows, int kColumns, class PointerOf>
TILE_DEVICE void gather_tile(SharedTile<kRows, kColumns> tile, int rows, int columns,
                             PointerOf pointer_of) {
  const int chunk = lane_index() % 8;
#pragma unroll
  for (int pass = 0; pass < kRows; pass += 4) {
    const int row = pass + lane_index() / 8;
    const uint16_t* source = pointer_of(row) + 8 * chunk;
#pragma unroll
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      copy_async(tile.step(tile.chunk(row, chunk), 0, column / 8), source + column,
                 row < rows && 8 * chunk + column < columns);
    }
  }
}

// Walks through the keys and values of one row, a block at a time. Each lane follows one key of the
// block, and looks up its page a block ahead, so that no copy waits for the table.
template <int kKeys>
class CacheReader {
 public:
  TILE_DEVICE CacheReader(const DecodeParams& params, int batch, int kv_head, int first, int end)
      : params_(params), kv_head_(kv_head), left_(end - first), page_(batch) {
    slot_ = first + lane_index();
    if (!params.page_table) return;
    entry_ = batch * (params.forward.problem.k_len / params.page_size) + slot_ / params.page_size;
    slot_ %= params.page_size;
    look_up();
  }

  // Starts loading the next block, if there is one: keys into `k_tile`, values into the tile after.
  template <class KeyTile>
  TILE_DEVICE void load_next(KeyTile k_tile) {
    if (left_ <= 0) return;
    const int page = clamp(page_, 0, params_.pages - 1);
    const auto gather = [&](KeyTile tile, const View& view) {
      const auto own = reinterpret_cast<uintptr_t>(row_pointer(view, page, slot_, kv_head_));
      gather_tile(tile, left_, params_.forward.problem.dim, [&](int row) {
        return reinterpret_cast<const uint16_t*>(__shfl_sync(kWholeWarp, own, row));
      });
    };
    gather(k_tile, params_.forward.k);
    gather(k_tile[1], params_.forward.v);

    left_ -= kKeys;
    slot_ += kKeys;
    if (!params_.page_table) return;
    entry_ += slot_ / params_.page_size;
    slot_ %= params_.page_size;
    look_up();
  }

 private:
  TILE_DEVICE void look_up() {
    if (lane_index() < left_) page_ = __ldg(params_.page_table + entry_);
  }

  const DecodeParams& params_;
  const int kv_head_;
  int left_;  // Keys not yet loaded.
  int page_, slot_;
  int entry_ = 0;  // Of the page table.
};

template <int kColumns>
TILE_DEVICE void scale_and_cap(Accumulator<kColumns>& scores, float scale, float softcap) {
  if (softcap == 0.f) return scores.scale_rows({{scale, scale}});
  const float inner_scale = scale / softcap;
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i)
    scores.values[i] = softcap * tanhf(scores.values[i] * inner_scale);
}

// Even a branch around the cap and the bias slows down a single warp, so they have their own
// kernel.
template <class Element, class Shape, bool kAdjustsScores>
__global__ void __launch_bounds__(32) decode_kernel(const DecodeArguments args) {
  constexpr int kKeys = Shape::kKeys, kStages = Shape::kStages;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const typename Shape::QueryTile q_tile{shared_address(shared)};
  const typename Shape::KeyTile stages{q_tile[1].address};
  const Problem& problem = args.params.forward.problem;

  // Neighbouring blocks read neighbouring memory: the same keys of the same or the next head.
  int index = blockIdx.x;
  const auto take = [&](int count) {
    const int digit = index % count;
    index /= count;
    return digit;
  };
  const int first_row = take(args.row_tiles) * Shape::kRows;
  const int kv_head = take(problem.kv_heads), split = take(args.splits), batch = index;
  const Splitting splitting(args, batch);
  if (split >= splitting.used) return;
  const int first_key = splitting.first_key + split * splitting.keys_each;
  const int end = min(first_key + splitting.keys_each, splitting.length);

  const int rows = problem.q_len * args.group - first_row;
  const auto token_of = [&](int row) { return (first_row + row) / args.group; };
  const auto head_of = [&](int row) {
    return kv_head * args.group + (first_row + row) % args.group;
  };
  gather_tile(q_tile, rows, problem.dim, [&](int row) {
    return row_pointer(args.params.forward.q, batch, token_of(row), head_of(row));
  });
  CacheReader<kKeys> cache(args.params, batch, kv_head, first_key, end);
  const auto load_block = [&](int block) {
    cache.load_next(stages[block % kStages * 2]);
    commit_copies();
  };
#pragma unroll 1
  for (int block = 0; block < kStages; ++block) load_block(block);

  int diagonal[2], lowest[2], highest[2];
  RowValues slope{}, sink;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    diagonal[half] = splitting.length - problem.q_len + token_of(row_of_half(half));
    lowest[half] = diagonal[half] - problem.window_left;
    highest[half] = min(diagonal[half] + problem.window_right, end - 1);
    sink.of[half] =
        split == 0 && row_of_half(half) < rows
            ? raw_sink(args.params.forward, head_of(row_of_half(half)), softmax_scale(args.params))
            : minus_infinity();
    if (const Slopes& slopes = args.params.slopes; kAdjustsScores && slopes.data) {
      slope.of[half] = __ldg(slopes.data + batch * slopes.batch_stride +
                             head_of(row_of_half(half)) * slopes.head_stride);
    }
  }

  const float scale_log2 = softmax_scale(args.params) * kLog2E;
  OnlineSoftmax softmax(sink);
  Accumulator<Shape::kDim> out[1];
  out[0].clear();
#pragma unroll 1
  for (int block = 0; first_key + block * kKeys < end; ++block) {
    const auto k_tile = stages[block % kStages * 2];
    await_warp_copies<kStages - 1>();
    Accumulator<kKeys> scores[1];
    multiply_keys<Element>(scores, q_tile, 0, k_tile);
    const int lane_key = first_key + block * kKeys + lane_column();
    if constexpr (kAdjustsScores) {
      scale_and_cap(scores[0], problem.scale, args.params.softcap);
#pragma unroll
      for (int i = 0; i < scores[0].kSize; ++i) {
        const int distance = abs(lane_key + column_of(i) - diagonal[half_of(i)]);
        scores[0].values[i] -= slope.of[half_of(i)] * distance;
      }
    }
#pragma unroll
    for (int i = 0; i < scores[0].kSize; ++i) {
      const int key = lane_key + column_of(i);
      if (key < lowest[half_of(i)] || key > highest[half_of(i)])
        scores[0].values[i] = minus_infinity();
    }
    const RowValues correction = softmax.absorb(scores[0], scale_log2);
    if (changes_any_row(correction)) out[0].scale_rows(correction);
    const Operand<kKeys> weights[] = {narrow<Element>(scores[0])};
    multiply_values<Element>(out, weights, k_tile[1]);
    __syncwarp();
    load_block(block + kStages);
  }

  allow_next_kernel();
  const ForwardParams& tensors = args.params.forward;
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
        if (column_of(i) < problem.dim)
          store(lane_column() + column_of(i), out[0].values[i], out[0].values[i + 1]);
      }
    };
    if (args.splits == 1) {
      const RowResult result = conclude(sums[half], scale_log2);
      if (tensors.lse && lane_column() == 0) tensors.lse[query] = result.lse;
      uint16_t* target = row_pointer(tensors.out, batch, token_of(row), head_of(row));
      for_each_pair([&](int column, float low, float high) {
        *reinterpret_cast<uint32_t*>(target + column) =
            Element::pack(low * result.normaliser, high * result.normaliser);
      });
    } else {
      const int64_t partial = query * args.splits + split;
      if (lane_column() == 0) args.partial_sums[partial] = sums[half];
      float* target = args.partial_out + partial * problem.dim;
      for_each_pair([&](int column, float low, float high) {
        *reinterpret_cast<float2*>(target + column) = {low, high};
      });
    }
  }
}

// Four columns of a row's weighted values, and the sum of its weights, over some of the splits.
struct Blend {
  float4 values{};
  RowSum weights{minus_infinity(), 0.f};

  TILE_DEVICE void absorb(const Blend& other, float scale_log2) {
    const float highest = fmaxf(weights.peak, other.weights.peak);
    const float finite = finite_peak(highest);
    const float mine = fast_exp2((weights.peak - finite) * scale_log2);
    const float theirs = fast_exp2((other.weights.peak - finite) * scale_log2);
    const auto mix = [&](float a, float b) { return a * mine + b * theirs; };
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y),
              mix(values.z, other.values.z), mix(values.w, other.values.w)};
    weights = {highest, mix(weights.sum, other.weights.sum)};
  }

  TILE_DEVICE Blend of_lane(int bit) const {
    const auto fetch = [&](float value) { return __shfl_xor_sync(kWholeWarp, value, bit); };
    return {{fetch(values.x), fetch(values.y), fetch(values.z), fetch(values.w)},
            {fetch(weights.peak), fetch(weights.sum)}};
  }
};

constexpr int kMergeThreads = 128;

// `lanes` neighbouring threads share four columns of one query, and take the splits in turn.
template <class Element>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const DecodeArguments args, int lanes) {
  const ForwardParams& tensors = args.params.forward;
  const Problem& problem = tensors.problem;
  const int thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const int column = thread / lanes % (problem.dim / 4) * 4,
            query = thread / lanes / (problem.dim / 4);
  const int batch = query / problem.q_len / problem.heads;
  const int used = batch < problem.batch ? Splitting(args, batch).used : 0;
  const float scale_log2 = softmax_scale(args.params) * kLog2E;

  await_previous_kernel();
  Blend blend;
#pragma unroll 4
  for (int split = thread % lanes; split < used; split += lanes) {
    const int64_t partial = int64_t{query} * args.splits + split;
    blend.absorb(
        {*reinterpret_cast<const float4*>(args.partial_out + partial * problem.dim + column),
         args.partial_sums[partial]},
        scale_log2);
  }
  for (int bit = 1; bit < lanes; bit *= 2) blend.absorb(blend.of_lane(bit), scale_log2);
  if (batch >= problem.batch || thread % lanes != 0) return;

  const int head = query / problem.q_len % problem.heads;
  const RowResult result = conclude(blend.weights, scale_log2);
  const float factor = result.normaliser;
  uint16_t* row = row_pointer(tensors.out, batch, query % problem.q_len, head);
  *reinterpret_cast<uint2*>(row + column) = {
      Element::pack(blend.values.x * factor, blend.values.y * factor),
      Element::pack(blend.values.z * factor, blend.values.w * factor)};
  if (tensors.lse && column == 0) tensors.lse[query] = result.lse;
}

// A contiguous cache is read fastest by the fewest streams that keep memory busy. Otherwise splits
// fill the GPU a whole number of times, and long rows get a few, lest one finish last, alone.
template <class Shape>
int choose_splits(const DecodeParams& params, int64_t tiles, int device) {
  const Problem& problem = params.forward.problem;
  constexpr int kReservedBytes = 1024, kSaturatingBytes = 96 * 1024, kLongestStream = 8192;
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device);
  const int resident =
      multiprocessors * (device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) /
                         (Shape::kSharedBytes + kReservedBytes));
  const int streams = min(multiprocessors * (kSaturatingBytes / Shape::kBytesInFlight), resident);
  const int keys = min(problem.k_len, problem.window_left + problem.q_len);

  int64_t splits = streams / tiles;
  if (params.page_table || 10 * splits * tiles < 9 * streams || keys > splits * kLongestStream) {
    const int64_t waves = (min(max(keys / 2048, 1), 8) * tiles + resident - 1) / resident;
    splits = waves * resident / tiles;
  }
  return max(min(static_cast<int>(splits), keys / Splitting::kFewestKeys), 1);
}

template <class Element, class Shape>
void launch_decode(const DecodeParams& params, Queue& queue) {
  const Problem& problem = params.forward.problem;
  const int64_t queries = int64_t{problem.batch} * problem.heads * problem.q_len;
  if (queries > kMaxDecodeQueries) fail("decode so many queries", "use attention");
  const int group = problem.heads / problem.kv_heads;
  const int row_tiles = ceil_div(problem.q_len * group, Shape::kRows);
  const int tiles = problem.batch * problem.kv_heads * row_tiles;
  const int splits = choose_splits<Shape>(params, tiles, queue.device);
  DecodeArguments args{params, group, row_tiles, splits, nullptr, nullptr};
  if (splits > 1) {
    args.partial_out = scratch<float>(queue, queries * splits * (problem.dim + 2));
    args.partial_sums =
        reinterpret_cast<RowSum*>(args.partial_out + queries * splits * problem.dim);
  }
  const Grid grid{tiles * splits, 32, Shape::kSharedBytes};
  if (adjusts_scores(params)) {
    launch<decode_kernel<Element, Shape, true>>(grid, queue, args);
  } else {
    launch<decode_kernel<Element, Shape, false>>(grid, queue, args);
  }
  if (splits == 1) return;

  int lanes = 1;
  while (lanes < 32 && 4 * lanes < splits) lanes *= 2;
  const int threads = static_cast<int>(queries) * (problem.dim / 4) * lanes;
  launch<merge_kernel<Element>>(
      {ceil_div(threads, kMergeThreads), kMergeThreads, 0, /*starts_early=*/true}, queue, args,
      lanes);
}

template <class Element>
void decode(const DecodeParams& params, Queue& queue) {
  with_decode_shape(params.forward.problem.dim,
                    [&](auto shape) { launch_decode<Element, decltype(shape)>(params, queue); });
}

}  // namespace tile_attn::portable
