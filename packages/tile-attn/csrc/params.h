// What the binding hands to the kernels. Plain C++: neither torch's nor CUDA's headers.
#pragma once

#include <cstdint>

namespace tile_attn {

// Lengths stay below this, so that a position plus a window fits in 32 bits.
constexpr int kMaxLength = 1 << 29;

// The decode kernel numbers the threads that merge its splits in 32 bits.
constexpr int kMaxDecodeQueries = INT32_MAX / 512;

// A [batch, length, heads, dim] tensor of 16-bit elements whose rows are contiguous and start on
// 16-byte boundaries. Strides count elements.
struct View {
  uint16_t* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t head_stride;
};

struct Problem {
  int batch;
  int heads;
  int kv_heads;
  int dim;
  int q_len;
  int k_len;
  // Packed sequences lie end to end in a batch of one, and the offsets hold their `sequences + 1`
  // boundaries. Both are null for a dense batch.
  const int* q_offsets;
  const int* k_offsets;
  int sequences;
  // Keys seen on each side of the bottom-right diagonal. k_len and q_len mean no limit.
  int window_left;
  int window_right;
  float scale;
};

// What the backward pass needs of a row's softmax. Their sum, the log-sum-exp, would not do: beside
// a huge peak, float32 has no digits left for the rest.
struct alignas(8) RowStatistic {
  float peak;      // The highest raw score or sink; minus infinity for a row that has neither.
  float log2_sum;  // Of the weights relative to the peak.
};

struct ForwardParams {
  Problem problem;
  View q, k, v, out;
  float* lse;                // [batch, heads, q_len]; null if it is not wanted.
  const float* sinks;        // [heads], or null.
  RowStatistic* statistics;  // Beside lse, and laid out like it; null if no backward pass follows.
};

struct BackwardParams {
  Problem problem;
  View q, k, v, out, out_grad;
  View q_grad, k_grad, v_grad;  // Contiguous.
  const RowStatistic* statistics;
  const float* lse_grad;  // Null if the log-sum-exp was not used.
  float* row_dots;        // If not null, gets each row's product of out and its gradient.
  bool deterministic;
};

// ALiBi's slope for each row of the batch and each head.
struct Slopes {
  const float* data;  // Null for none.
  int64_t batch_stride;
  int64_t head_stride;
};

// Here k and v are [pages, page_size, kv_heads, dim], and the problem's k_len is the most keys that
// a row of the batch can have. Without a page table, row i has page i alone.
struct DecodeParams {
  ForwardParams forward;
  const int* lengths;     // [batch], or null if every row is full.
  const int* starts;      // [batch]: the slots to skip at the start of each row. May be null.
  const int* page_table;  // [batch, k_len / page_size]
  int pages;
  int page_size;
  float softcap;  // Zero for none.
  Slopes slopes;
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
