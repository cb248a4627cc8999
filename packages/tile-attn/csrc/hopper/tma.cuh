// Tile copies by the tensor memory accelerator. What lies past the end of a sequence is loaded as
// zeros, and not stored.
//
// TMA checks bounds against the tensor, which knows nothing of packed sequences, and a neighbour's
// values may be NaN. So a packed tensor is described as having 2^30 rows, and each sequence is
// addressed as the last of them. The batch axis, which then advances by one row, adds the offset of
// the sequence's end, and a fifth axis takes the 2^30 rows away again by wrapping around 2^64.
// Moving the base back instead would be simpler, but the GPU faults if the base is not mapped.
#pragma once

#include <cuda.h>

#include "common/scheduler.cuh"
#include "common/shared_tile.cuh"
#include "hopper/barrier.cuh"

namespace tile_attn::hopper {

constexpr int kPackedRows = 1 << 30;

// A CUtensorMap with no more alignment than the GPU needs: MSVC cannot pass a stricter one.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Found through the runtime, so that the library loads where there is no driver.
inline decltype(&cuTensorMapEncodeTiled) tensor_map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
    cudaDriverEntryPointQueryResult result;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                                cudaEnableDefault, &result),
               "reach the driver");
    if (!found) fail("reach the driver", "update it to 525 or later");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Describing a tensor needs a current context, which a new thread does not have yet.
inline void select_device(int device) { check_cuda(cudaSetDevice(device), "select the GPU"); }

// The first two axes of a tensor.
struct Rows {
  int batch;
  int length;
  bool packed;
};

inline Rows query_rows(const Problem& problem) {
  return {problem.batch, problem.q_len, problem.q_offsets != nullptr};
}

inline Rows key_rows(const Problem& problem) {
  return {problem.batch, problem.k_len, problem.k_offsets != nullptr};
}

// Describes a tensor for copies of one panel of `tile_rows` rows.
inline TensorMap describe(const View& view, Rows rows, int heads, int dim, int tile_rows) {
  const auto [batch, length, packed] = rows;
  const auto bytes = [](int64_t stride) { return static_cast<cuuint64_t>(2 * stride); };
  const auto count = [](int size) { return static_cast<cuuint64_t>(size); };
  const cuuint64_t row_bytes = bytes(view.row_stride);
  const cuuint64_t sizes[] = {count(dim), count(packed ? kPackedRows : length), count(heads),
                              count(packed ? length + 1 : batch),
                              count(packed ? kPackedRows + 1 : 1)};
  const cuuint64_t strides[] = {row_bytes, bytes(view.head_stride),
                                packed ? row_bytes : bytes(view.batch_stride),
                                packed ? (cuuint64_t{1} << 34) - row_bytes : row_bytes};
  const cuuint32_t box[] = {kPanelColumns, static_cast<cuuint32_t>(tile_rows), 1, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};

  TensorMap map;
  const CUresult status = tensor_map_encoder()(
      reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, view.data, sizes,
      strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("describe a tensor to the GPU", "pass contiguous tensors");
  return map;
}

// The coordinates, in a tensor map, of the first row of one head of one sequence.
struct Origin {
  int row;
  int head;
  int batch;
  int wrap;

  static TILE_DEVICE Origin packed(Span span, int head) {
    return {kPackedRows - span.length, head, span.start + span.length, kPackedRows};
  }

  static TILE_DEVICE Origin of(const Problem& problem, int batch, Span span, int head) {
    return problem.q_offsets ? packed(span, head) : Origin{span.start, head, batch, 0};
  }
};

TILE_DEVICE Origin query_origin(const Problem& problem, const Tile& tile) {
  return Origin::of(problem, tile.batch, tile.queries, tile.head);
}

TILE_DEVICE Origin key_origin(const Problem& problem, const Tile& tile) {
  return Origin::of(problem, tile.batch, tile.keys, tile.kv_head);
}

TILE_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Whether other blocks will read a tile too. If not, it is the first to leave L2.
enum class Reuse { kShared, kNone };

TILE_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Loads a tile from `row` on. Its bytes count towards `full`, which must expect them.
template <int kRows, int kColumns>
TILE_DEVICE void copy_tile(SharedTile<kRows, kColumns> tile, const TensorMap& map, Origin origin,
                           int row, Barrier full, Reuse reuse = Reuse::kShared,
                           int first_panel = 0) {
#define TILE_COPY(HINT, POLICY)                                                                   \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" HINT \
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7]" POLICY ";"                               \
               :                                                                                  \
               : "r"(tile.address + panel * tile.kPanelBytes), "l"(&map),                         \
                 "r"((first_panel + panel) * kPanelColumns), "r"(origin.row + row),               \
                 "r"(origin.head), "r"(origin.batch), "r"(origin.wrap), "r"(full.address),        \
                 "l"(evict_first())                                                               \
               : "memory")
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    if (reuse == Reuse::kNone) {
      TILE_COPY(".L2::cache_hint", ", %8");
    } else {
      TILE_COPY("", "");
    }
  }
#undef TILE_COPY
}

TILE_DEVICE void copy_bytes(void* target, const void* source, int bytes, Barrier full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(full.address)
      : "memory");
}

// Starts to add floats in shared memory to those in global memory, each atomically.
TILE_DEVICE void add_floats(void* target, const void* source, int count) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(target), "r"(shared_address(source)), "r"(4 * count)
               : "memory");
}

// Waits until the source of this thread's additions may be written again.
TILE_DEVICE void await_additions_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Orders this thread's accesses to global memory with those of TMA.
TILE_DEVICE void fence_global_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Lets a release cover the additions. Without one, other blocks can overtake them.
TILE_DEVICE void await_additions() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  fence_global_proxy();
}

// Fills a stage of a ring with one tile, once its consumers have released it.
template <class Target, int kStages>
TILE_DEVICE void load_tile(Target tile, const TensorMap& map, Origin origin, int row,
                           Ring<kStages> ring, uint32_t use, Reuse reuse = Reuse::kShared) {
  ring.await_empty(use);
  ring.full(use).arrive_expecting(tile.kBytes);
  copy_tile(tile, map, origin, row, ring.full(use), reuse);
}

// Called by a whole warp. The tile may be written again after await_stores().
template <int kRows, int kColumns>
TILE_DEVICE void store_tile(const TensorMap& map, Origin origin, int row,
                            SharedTile<kRows, kColumns> tile) {
  if (elect_one()) {
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
          " [%0, {%1, %2, %3, %4, %5}], [%6], %7;"
          :
          : "l"(&map), "r"(panel * kPanelColumns), "r"(origin.row + row), "r"(origin.head),
            "r"(origin.batch), "r"(origin.wrap), "r"(tile.address + panel * tile.kPanelBytes),
            "l"(evict_first())
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

TILE_DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// Brings a tile into L2 while its buffer is still in use.
template <class Target>
TILE_DEVICE void prefetch_tile(const TensorMap& map, Origin origin, int row) {
#pragma unroll
  for (int panel = 0; panel < Target::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
        "r"(panel * kPanelColumns), "r"(origin.row + row), "r"(origin.head), "r"(origin.batch),
        "r"(origin.wrap)
        : "memory");
  }
}

}  // namespace tile_attn::hopper
