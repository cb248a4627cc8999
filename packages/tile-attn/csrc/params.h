// What the binding hands to the kernels. Plain C++: neither torch's nor CUDA's headers.
#pragma once

#include <cstdint>

namespace tile_attn {

// Lengths stay below this, so that a position plus a window fits in 32 bits.
constexpr int kMaxLength = 1 << 29;

// The decode kernel numbers the threads that merge its splits in 32 bits.
constexpr int kMaxDecodeQueries = INT32_MAX / 512;

constexpr int kMaxDim = 512;

// One warp's registers hold 16 rows of at most this many columns. Longer rows are wide. Both passes
// sum a wide score in two halves, since a huge one must have the same bits in each.
constexpr int kMaxNarrowDim = 256;

constexpr float kLog2E = 1.4426950408889634f;

// The decode kernel also takes wider heads, if the values are the first columns of the keys.
constexpr int kMaxLatentDim = 576;
constexpr int kMaxLatentValueDim = 512;

// A [batch, length, heads, dim] tensor of 16-bit elements whose rows are contiguous and start on
// 16-byte boundaries. Strides count elements. In an fp8 cache, each two bytes count as one.
struct View {
  uint16_t* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t head_stride;
};

// ALiBi's slope for each head of each row of the batch, or of each packed sequence.
struct Slopes {
  const float* data;  // Null for none.
  int64_t batch_stride;
  int64_t head_stride;
};

// What each key head of an fp8 cache is to be multiplied by.
struct Scales {
  const float* data;  // Null if the cache is not fp8.
  int64_t stride;
};

// A boolean [batch, heads, q_len, k_len] tensor. A stride is zero where it is broadcast.
struct Mask {
  const uint8_t* data;  // Null for none.
  int64_t batch_stride;
  int64_t head_stride;
  int64_t query_stride;
  int64_t key_stride;
};

// The random bits that each weight gets.
constexpr int kDropoutBits = 15;

struct Dropout {
  const int64_t* seed = nullptr;  // On the device. Null for no dropout.
  uint32_t threshold = 0;         // A weight is kept if its random bits are at least this.
  float gain = 1.f;               // Of the weights that are kept.
};

// With a cache, k and v are [pages, page_size, kv_heads, dim], and the problem's k_len is the most
// keys that a row of the batch can have. Without a page table, row i has page i alone.
struct Cache {
  const int* lengths;     // [batch]. Null if k and v are no cache.
  const int* starts;      // [batch]: the slots to skip at the start of each row. May be null.
  const int* page_table;  // [batch, row_pages]. May be null.
  int row_pages;
  int pages;
  int page_size;
  bool latent;  // Whether the keys are wide, and the values are their first columns.
};

// TMA copies pages whose size is a multiple of this, into rows that its swizzle keeps together.
constexpr int kPageGranule = 8;

inline int64_t rows_between_pages(const View& view, const Cache& cache) {
  return cache.pages > 1 ? view.batch_stride / view.row_stride : 0;
}

struct Problem {
  int batch;
  int heads;
  int kv_heads;
  int dim;
  int v_dim;
  int q_len;
  int k_len;
  // Packed sequences lie end to end in a batch of one, and the offsets hold their `sequences + 1`
  // boundaries. Both are null for a dense batch. On a cache, only the queries can be packed.
  const int* q_offsets;
  const int* k_offsets;
  int sequences;
  // Keys seen on each side of the bottom-right diagonal. k_len and q_len mean no limit.
  int window_left;
  int window_right;
  float scale;
  float scale_log2;  // The same times log2(e), which the kernels then need no register for.
  float softcap;     // Zero for none.
  Slopes slopes;
  Mask mask;
  Dropout dropout;
  Cache cache;
};

inline int widest_dim(const Problem& problem) {
  return problem.dim > problem.v_dim ? problem.dim : problem.v_dim;
}

inline bool is_wide(const Problem& problem) { return widest_dim(problem) > kMaxNarrowDim; }

// A kernel is compiled with the score transform, or without it.
enum class Variant { kPlain, kGeneral };

inline bool transforms_scores(const Problem& problem) {
  return problem.softcap > 0.f || problem.slopes.data || problem.mask.data || problem.dropout.seed;
}

// Sequences that fit the smallest tile would leave most of any other empty.
constexpr int kShortLength = 64;
constexpr int kShortDim = 64;

inline bool is_short(const Problem& problem) {
  return problem.q_len <= kShortLength && problem.k_len <= kShortLength &&
         widest_dim(problem) <= kShortDim && !problem.q_offsets && !transforms_scores(problem);
}

// What the backward pass needs of a row's softmax. Their sum, the log-sum-exp, would not do: beside
// a huge peak, float32 has no digits left for the rest.
struct alignas(8) RowStatistic {
  float peak;      // The highest raw score or sink; minus infinity for a row that has neither.
  float log2_sum;  // Of the weights relative to the peak.
};

// Wrong indices, which only the GPU can see without a wait. Each has a byte in the host's memory,
// which _faults.py reads. The kernels go on with the nearest index that is safe.
enum class Fault { kOffsets, kLengths, kPages, kCount };

// A mixed batch has packed queries and a cache. Only the GPU knows which of its rows are decodes,
// with a few new tokens, and which are prefills. So a first kernel lists the work for two others.
constexpr int kNoSequence = -1;

// A run of one row's new tokens.
struct Portion {
  int sequence;  // Or kNoSequence, for padding.
  int start;     // Of the row in q.
  int queries;   // Of the whole row. Zero in a place that is not used.
  int row;       // The portion's first token, counted from `start`.
  int keys;
};

struct PortionCounters {
  int listed;
  // For a persistent kernel: the blocks that are to work, and their count of tiles, from zero.
  int blocks;
  int claimed;
};

struct Portions {
  Portion* list;              // Null unless the batch is mixed.
  PortionCounters* counters;  // Only prefills have them.
  int capacity;
  int tokens;    // The most in one portion.
  bool follows;  // Whether this is the second kernel, which takes what the first leaves of the GPU.
};

struct MixedBatch {
  Portions decodes;  // Each is a whole row.
  Portions prefills;
};

// The queries in a tile of Hopper's forward kernel, where that reads a cache.
constexpr int kCacheTileRows = 128;

// What decides how the decode kernel tiles a row's queries and splits its keys.
enum class Division {
  kByBatch,  // All rows together, which is fastest.
  kByRow,    // The row alone, so that it rounds alike in any batch.
  kUnsplit,
};

struct ForwardParams {
  Problem problem;
  View q, k, v, out;
  float* lse;                // [batch, heads, q_len]; null if it is not wanted.
  const float* sinks;        // [heads], or null.
  RowStatistic* statistics;  // Beside lse, and laid out like it; null if no backward pass follows.
  uint8_t* faults;           // Null only if there are no offsets and no cache.
  Portions portions;
  Scales k_scales, v_scales;
  Division division;
};

// The queries that choose the decode kernel's tile: those that share a key head, in one row of the
// batch or in one portion. A portion's room for more than one token depends on the other rows.
inline int64_t stacked_rows(const ForwardParams& params) {
  const Problem& problem = params.problem;
  const int64_t tokens = params.portions.list ? params.portions.tokens : problem.q_len;
  return (params.division == Division::kByRow ? 1 : tokens) * (problem.heads / problem.kv_heads);
}

// Whether those are more than one warp's 16 rows.
inline bool has_tall_groups(const ForwardParams& params) { return stacked_rows(params) > 16; }

// TMA can blank the slots after a row's keys, but not those before them.
inline bool tma_reads_cache(const ForwardParams& params) {
  const Problem& problem = params.problem;
  const Cache& cache = problem.cache;
  const auto is_run_of_rows = [&](const View& view) {
    return view.row_stride > 0 && (cache.pages == 1 || view.batch_stride % view.row_stride == 0) &&
           rows_between_pages(view, cache) < kMaxLength / cache.pages;
  };
  // The width of the page table belongs to the batch.
  const int most_keys = params.division == Division::kByBatch ? problem.k_len : kMaxLength;
  return cache.lengths && !params.k_scales.data && problem.k_len > 0 && !cache.starts &&
         problem.window_left >= most_keys &&
         (!cache.page_table || cache.page_size % kPageGranule == 0) && is_run_of_rows(params.k) &&
         is_run_of_rows(params.v);
}

struct BackwardParams {
  Problem problem;
  View q, k, v, out, out_grad;
  View q_grad, k_grad, v_grad;  // Contiguous.
  const RowStatistic* statistics;
  const float* lse_grad;  // Null if the log-sum-exp was not used.
  float* row_dots;        // If not null, gets each row's product of out and its gradient.
  bool deterministic;
};

// Where a launch runs. `scratch` lends device memory that stays valid for work on that stream.
struct Queue {
  int device;
  void* stream;

  virtual void* scratch(int64_t bytes) = 0;

 protected:
  ~Queue() = default;
};

// Throws "tile_attn could not <action>: <reason>". The binding defines it, which keeps the standard
// library's slow headers out of the kernels' files.
[[noreturn]] void fail(const char* action, const char* reason);

}  // namespace tile_attn
