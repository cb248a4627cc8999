// The kernels that read a boolean mask before attention does. Both families use them.

#include "common/mask_table.cuh"

namespace tile_attn {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr uint32_t kFourTrue = 0x01010101u;

// What a part of the mask holds. The flags of several parts are joined by a bitwise or.
enum Contents : uint8_t { kShows = 1, kHides = 2 };

TILE_DEVICE int contents_of(uint4 bytes) {
  const bool shows = bytes.x | bytes.y | bytes.z | bytes.w;
  const bool hides = (bytes.x & bytes.y & bytes.z & bytes.w) != kFourTrue;
  return shows * kShows | hides * kHides;
}

TILE_DEVICE int64_t warp_index() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

// Takes the lowest digit off a number.
TILE_DEVICE int take(uint32_t& number, int base) {
  const int digit = number % base;
  number /= base;
  return digit;
}

// Whether runs of 16 keys can be read as one vector.
bool is_vectorised(const Mask& mask) {
  const int64_t offsets = reinterpret_cast<intptr_t>(mask.data) | mask.batch_stride |
                          mask.head_stride | mask.query_stride;
  return mask.key_stride == 1 && offsets % 16 == 0;
}

struct TableArguments {
  Problem problem;
  Tiling tiling;
  MaskTable table;
  uint8_t* contents;  // [batch, heads, slabs, cells]
  int all_cells, all_tiles;
  bool vectorised;
};

// One warp for each cell. Past the end of the mask it repeats the last row or column.
template <Axis kAxis>
__global__ void __launch_bounds__(kThreads) cells_kernel(const TableArguments args) {
  constexpr bool kOverKeys = kAxis == Axis::kKeys;
  constexpr int kKeys = kOverKeys ? 16 : kCellColumns, kQueries = kOverKeys ? kCellColumns : 16;
  const Problem& problem = args.problem;
  const Mask& mask = problem.mask;
  const MaskTable& table = args.table;
  if (warp_index() >= args.all_cells) return;

  // Neighbouring warps read neighbouring keys.
  uint32_t index = warp_index();
  const int key = take(index, kOverKeys ? table.slabs : table.cells) * kKeys;
  const int query = take(index, kOverKeys ? table.cells : table.slabs) * kQueries;
  const int64_t plane = index;
  const int head = take(index, table.heads);
  const uint8_t* origin = mask.data + index * mask.batch_stride + head * mask.head_stride;
  const auto row_at = [&](int offset) {
    return origin + min(query + offset, problem.q_len - 1) * mask.query_stride;
  };

  // Most cells show all or hide all, which a few wide loads can tell.
  int contents = kShows | kHides;
  if (args.vectorised && key + kKeys <= problem.k_len) {
    constexpr int kRuns = kKeys / 16;
    const auto run = [&](int i) {
      return contents_of(
          __ldg(reinterpret_cast<const uint4*>(row_at(i / kRuns) + key) + i % kRuns));
    };
    contents = __reduce_or_sync(kWholeWarp, run(lane_index()) | run(lane_index() + 32));
  }
  uint32_t bits = contents == kShows ? ~0u : 0u;
  if (contents == (kShows | kHides)) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = row_of_half(half_of(i)), column = column_of(i) + lane_column();
      const int own_key = min(key + (kOverKeys ? row : column), problem.k_len - 1);
      if (__ldg(row_at(kOverKeys ? column : row) + own_key * mask.key_stride)) bits |= 1u << i;
    }
    contents = __reduce_or_sync(kWholeWarp, (bits != 0) * kShows | (bits != ~0u) * kHides);
  }

  const int slab = (kOverKeys ? key : query) / 16, cell = (kOverKeys ? query : key) / kCellColumns;
  const int64_t target = (plane * table.slabs + slab) * table.cells + cell;
  table.bits[target * 32 + lane_index()] = bits;
  if (lane_index() == 0) args.contents[target] = contents;
}

// One warp for each tile, and one lane for each of its blocks.
template <Axis kAxis>
__global__ void __launch_bounds__(kThreads) lists_kernel(const TableArguments args) {
  const Problem& problem = args.problem;
  const MaskTable& table = args.table;
  const int rows = args.tiling.rows, columns = args.tiling.columns;
  if (warp_index() >= args.all_tiles) return;
  uint32_t index = warp_index();
  const int row = take(index, table.tiles) * rows -
                  (kAxis == Axis::kQueries ? overhang(problem.q_len, rows) : 0);
  const int group = table.heads / table.list_heads;

  const auto contents_at = [&](int block) {
    const int first_cell = min(block * columns / kCellColumns, table.cells - 1);
    const int last_cell = min(((block + 1) * columns - 1) / kCellColumns, table.cells - 1);
    int contents = 0;
    for (int64_t plane = index * group; plane < (index + 1) * group; ++plane) {
      for (int cell = first_cell; cell <= last_cell; ++cell) {
#pragma unroll 4
        for (int offset = 0; offset < rows; offset += 16) {
          const int slab = clamp((row + offset) / 16, 0, table.slabs - 1);
          contents |= args.contents[(plane * table.slabs + slab) * table.cells + cell];
        }
      }
    }
    return contents;
  };

  const BlockRange blocks =
      Band::of<kAxis>(problem, problem.q_len, problem.k_len).blocks(row, rows, columns);
  int* list = table.lists + warp_index() * table.list_size;
  int count = 0;
  for (int first = blocks.first; first < blocks.end; first += 32) {
    const int block = first + lane_index();
    const int contents = block < blocks.end ? contents_at(block) : 0;
    const uint32_t shown = __ballot_sync(kWholeWarp, contents & kShows);
    const int place = 1 + count + __popc(shown & ((1u << lane_index()) - 1));
    if (contents & kShows) list[place] = 2 * block + (contents != kShows);
    count += __popc(shown);
  }
  if (lane_index() != 0) return;
  // The forward kernels count on one block, if only a hidden one.
  if (kAxis == Axis::kQueries && count == 0) list[++count] = 2 * blocks.first + 1;
  list[0] = count;
}

constexpr int kScanThreads = 1024;

// One block for each row of the batch.
__global__ void __launch_bounds__(kScanThreads)
    visible_keys_kernel(const Problem problem, VisibleKeys* results) {
  __shared__ int first, end, solid_keys;
  const Mask& mask = problem.mask;
  const int heads = mask.head_stride ? problem.heads : 1;
  const int queries = mask.query_stride ? problem.q_len : 1;
  if (threadIdx.x == 0) first = problem.k_len, end = solid_keys = 0;
  __syncthreads();

  // A thread's loads of several keys are in flight together.
  constexpr int kKeysEach = 8;
  int own_first = problem.k_len, own_end = 0, own_solid_keys = 0;
  for (int start = threadIdx.x; start < problem.k_len; start += kKeysEach * kScanThreads) {
    int seen_by[kKeysEach] = {};
    for (int row = 0; row < heads * queries; ++row) {
      const uint8_t* values = mask.data + blockIdx.x * mask.batch_stride +
                              row / queries * mask.head_stride + row % queries * mask.query_stride;
#pragma unroll
      for (int i = 0; i < kKeysEach; ++i) {
        const int key = min(start + i * kScanThreads, problem.k_len - 1);
        seen_by[i] += __ldg(values + key * mask.key_stride) != 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      const int key = start + i * kScanThreads;
      if (key >= problem.k_len || seen_by[i] == 0) continue;
      own_first = min(own_first, key);
      own_end = key + 1;
      own_solid_keys += seen_by[i] == heads * queries;
    }
  }
  own_first = __reduce_min_sync(kWholeWarp, own_first);
  own_end = __reduce_max_sync(kWholeWarp, own_end);
  own_solid_keys = __reduce_add_sync(kWholeWarp, own_solid_keys);
  if (lane_index() == 0) {
    atomicMin(&first, own_first);
    atomicMax(&end, own_end);
    atomicAdd(&solid_keys, own_solid_keys);
  }
  __syncthreads();
  if (threadIdx.x == 0) results[blockIdx.x] = {min(first, end), end, solid_keys >= end - first};
}

template <Axis kAxis>
void fill_table(const TableArguments& args, Queue& queue) {
  launch<cells_kernel<kAxis>>({ceil_div(args.all_cells, kWarps), kThreads}, queue, args);
  launch<lists_kernel<kAxis>>({ceil_div(args.all_tiles, kWarps), kThreads}, queue, args);
}

}  // namespace

MaskTable tabulate_mask(const Problem& problem, Tiling tiling, Queue& queue) {
  const Mask& mask = problem.mask;
  if (!mask.data) return {};
  const bool over_keys = tiling.axis == Axis::kKeys;
  const int queries = mask.query_stride ? problem.q_len : 1;
  const int keys = mask.key_stride ? problem.k_len : 1;

  MaskTable table;
  table.batch = mask.batch_stride ? problem.batch : 1;
  table.heads = mask.head_stride ? problem.heads : 1;
  table.slabs = ceil_div(over_keys ? keys : queries, 16);
  table.cells = ceil_div(over_keys ? queries : keys, kCellColumns);
  table.list_heads = over_keys ? min(table.heads, problem.kv_heads) : table.heads;
  table.tiles = ceil_div(over_keys ? problem.k_len : problem.q_len, tiling.rows);
  table.list_size = 1 + ceil_div(over_keys ? problem.q_len : problem.k_len, tiling.columns);

  const int64_t cells = int64_t{table.batch} * table.heads * table.slabs * table.cells;
  if (cells > INT_MAX / 2) fail("read so large a mask", "split the batch");
  const int tiles = table.batch * table.list_heads * table.tiles;
  const int64_t list_words = int64_t{tiles} * table.list_size;
  table.bits = scratch<uint32_t>(queue, 32 * cells + list_words + (cells + 3) / 4);
  table.lists = reinterpret_cast<int*>(table.bits + 32 * cells);
  auto* contents = reinterpret_cast<uint8_t*>(table.lists + list_words);

  const TableArguments args{
      problem, tiling, table, contents, static_cast<int>(cells), tiles, is_vectorised(mask)};
  (over_keys ? fill_table<Axis::kKeys> : fill_table<Axis::kQueries>)(args, queue);
  return table;
}

const VisibleKeys* find_visible_keys(const Problem& problem, Queue& queue) {
  if (!problem.mask.data) return nullptr;
  VisibleKeys* results = scratch<VisibleKeys>(queue, problem.batch);
  launch<visible_keys_kernel>({problem.batch, kScanThreads}, queue, problem, results);
  return results;
}

}  // namespace tile_attn
