// Everything that the kernels assume is checked here, because the ops can be called directly.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "binding/tensors.h"

namespace tile_attn {

using OptionalTensor = std::optional<Tensor>;

inline bool is_bf16(const Tensor& tensor) {
  return dtype_code(tensor) == aoti_torch_dtype_bfloat16();
}

inline void check_beside(const Tensor& tensor, const char* name, const Tensor& q) {
  STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == q.get_device_index(), name,
                  " must be on the same GPU as q");
}

inline void check_like(const Tensor& tensor, const char* name, const Tensor& q) {
  STD_TORCH_CHECK(tensor.dim() == 4, name, " must have the shape [batch, length, heads, dim]");
  STD_TORCH_CHECK(dtype_code(tensor) == dtype_code(q), name, " must have the dtype of q");
  check_beside(tensor, name, q);
}

inline void check_output(const Tensor& tensor, const char* name, const Tensor& q) {
  check_like(tensor, name, q);
  STD_TORCH_CHECK(shape_of(tensor) == shape_of(q), name, " must have the shape of q");
}

inline float* checked_floats(const Tensor& tensor, const char* name,
                             std::initializer_list<int64_t> shape, const Tensor& q) {
  check_beside(tensor, name, q);
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(dtype_code(tensor) == aoti_torch_dtype_float32() &&
                      std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()),
                  name, " must be a float32 tensor of a shape that fits q");
  return static_cast<float*>(tensor.data_ptr());
}

// The same for a contiguous tensor that may be absent.
inline float* checked_array(const OptionalTensor& tensor, const char* name,
                            std::initializer_list<int64_t> shape, const Tensor& q) {
  if (!tensor) return nullptr;
  STD_TORCH_CHECK(tensor->is_contiguous(), name, " must be contiguous");
  return checked_floats(*tensor, name, shape, q);
}

inline float* checked_rows(const OptionalTensor& tensor, const char* name, const Problem& problem,
                           const Tensor& q) {
  return checked_array(tensor, name, {problem.batch, problem.heads, problem.q_len}, q);
}

inline RowStatistic* checked_statistics(const OptionalTensor& tensor, const Problem& problem,
                                        const Tensor& q) {
  float* data =
      checked_array(tensor, "statistics", {problem.batch, problem.heads, problem.q_len, 2}, q);
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(data) % alignof(RowStatistic) == 0,
                  "statistics must start on an 8-byte boundary");
  return reinterpret_cast<RowStatistic*>(data);
}

inline Slopes checked_slopes(const OptionalTensor& slopes, const Problem& problem,
                             const Tensor& q) {
  if (!slopes) return {};
  return {checked_floats(*slopes, "alibi_slopes", {problem.batch, problem.heads}, q),
          slopes->stride(0), slopes->stride(1)};
}

inline const int* checked_integers(const Tensor& tensor, const char* name, int rank,
                                   const Tensor& q) {
  check_beside(tensor, name, q);
  STD_TORCH_CHECK(dtype_code(tensor) == aoti_torch_dtype_int32() && tensor.dim() == rank &&
                      tensor.is_contiguous() && tensor.numel() < kMaxLength,
                  name, " must be a contiguous int32 tensor of rank ", rank);
  return static_cast<const int*>(tensor.data_ptr());
}

// A negative side means no limit.
inline int window_side(int64_t side, int64_t length) {
  return static_cast<int>(side < 0 ? length : std::min(side, length));
}

inline Problem checked_problem(const Tensor& q, const Tensor& k, const Tensor& v, double scale,
                               int64_t window_left, int64_t window_right) {
  STD_TORCH_CHECK(q.is_cuda(), "q must be a CUDA tensor");
  STD_TORCH_CHECK(is_bf16(q) || dtype_code(q) == aoti_torch_dtype_float16(),
                  "q must be float16 or bfloat16");
  check_like(q, "q", q);
  check_like(k, "k", q);
  check_like(v, "v", q);
  const auto [batch, q_len, heads, dim] = shape_of(q);
  const auto [k_batch, k_len, kv_heads, k_dim] = shape_of(k);
  STD_TORCH_CHECK(shape_of(v) == shape_of(k), "v must have the shape of k");
  STD_TORCH_CHECK(k_dim == dim, "k must have the head dim of q");
  STD_TORCH_CHECK(dim > 0 && dim <= 256 && dim % 8 == 0,
                  "the head dim of q must be a multiple of 8 up to 256, not ", dim);
  STD_TORCH_CHECK(kv_heads > 0 && heads % kv_heads == 0, "the heads of k must divide those of q");
  STD_TORCH_CHECK(std::max({batch, k_batch, heads, batch * heads, q_len, k_len}) < kMaxLength,
                  "the lengths, and batch times heads, must be below ", kMaxLength);
  STD_TORCH_CHECK(static_cast<float>(scale) > 0, "scale must be positive");

  Problem problem{};
  problem.batch = static_cast<int>(batch);
  problem.heads = static_cast<int>(heads);
  problem.kv_heads = static_cast<int>(kv_heads);
  problem.dim = static_cast<int>(dim);
  problem.q_len = static_cast<int>(q_len);
  problem.k_len = static_cast<int>(k_len);
  problem.window_left = window_side(window_left, k_len);
  problem.window_right = window_side(window_right, q_len);
  problem.scale = static_cast<float>(scale);
  return problem;
}

// Checks that q and k hold the same batch: dense, or packed at the given offsets.
inline void add_batch(Problem& problem, const Tensor& q, const Tensor& k,
                      const OptionalTensor& q_offsets, const OptionalTensor& k_offsets) {
  STD_TORCH_CHECK(k.size(0) == problem.batch, "k must have the batch size of q");
  if (!q_offsets && !k_offsets) return;
  STD_TORCH_CHECK(q_offsets && k_offsets && problem.batch == 1,
                  "packed sequences need q_offsets, k_offsets and a batch of one");
  problem.q_offsets = checked_integers(*q_offsets, "q_offsets", 1, q);
  problem.k_offsets = checked_integers(*k_offsets, "k_offsets", 1, q);
  STD_TORCH_CHECK(q_offsets->numel() > 0 && k_offsets->numel() == q_offsets->numel(),
                  "q_offsets and k_offsets must each hold one more entry than there are sequences");
  problem.sequences = static_cast<int>(q_offsets->numel() - 1);
}

// The problem, and where each row's keys lie.
inline DecodeParams checked_cache(const Tensor& q, const Tensor& k, const Tensor& v,
                                  const Tensor& lengths, const OptionalTensor& starts,
                                  const OptionalTensor& page_table, double scale,
                                  int64_t window_left, int64_t window_right) {
  DecodeParams params{};
  Problem& problem = params.forward.problem =
      checked_problem(q, k, v, scale, window_left, window_right);
  params.pages = static_cast<int>(k.size(0));
  params.page_size = problem.k_len;
  params.lengths = checked_integers(lengths, "lengths", 1, q);
  STD_TORCH_CHECK(lengths.size(0) == problem.batch, "lengths must have the batch size of q");
  if (starts) {
    params.starts = checked_integers(*starts, "starts", 1, q);
    STD_TORCH_CHECK(starts->size(0) == problem.batch, "starts must have the batch size of q");
  }
  if (!page_table) {
    add_batch(problem, q, k, std::nullopt, std::nullopt);
    return params;
  }
  params.page_table = checked_integers(*page_table, "page_table", 2, q);
  STD_TORCH_CHECK(page_table->size(0) == problem.batch, "page_table must have the batch size of q");
  const int64_t capacity = params.pages > 0 ? page_table->size(1) * params.page_size : 0;
  STD_TORCH_CHECK(capacity < kMaxLength, "page_table must span fewer than ", kMaxLength, " keys");
  problem.k_len = static_cast<int>(capacity);
  problem.window_left = window_side(window_left, capacity);
  return params;
}

}  // namespace tile_attn
