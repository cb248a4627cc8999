// Everything that the kernels assume is checked here, because the ops can be called directly.
#pragma once

#include <algorithm>
#include <cmath>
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

inline void check_like(const Tensor& tensor, const char* name, const Tensor& q, bool fp8 = false) {
  STD_TORCH_CHECK(tensor.dim() == 4, name, " must have the shape [batch, length, heads, dim]");
  STD_TORCH_CHECK(fp8 ? is_fp8(tensor) : dtype_code(tensor) == dtype_code(q), name,
                  " must have the dtype of ", fp8 ? "k" : "q");
  check_beside(tensor, name, q);
}

inline void check_output(const Tensor& tensor, const char* name, const Problem& problem,
                         const Tensor& q) {
  check_like(tensor, name, q);
  STD_TORCH_CHECK(shape_of(tensor) == output_shape(q, problem), name,
                  " must have the shape of q, with the head dim of v");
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

// The rows of a dense batch, or the sequences of a packed one.
inline int sequence_count(const Problem& problem) {
  return problem.q_offsets ? problem.sequences : problem.batch;
}

inline Slopes checked_slopes(const OptionalTensor& slopes, const Problem& problem,
                             const Tensor& q) {
  if (!slopes) return {};
  return {checked_floats(*slopes, "alibi_slopes", {sequence_count(problem), problem.heads}, q),
          slopes->stride(0), slopes->stride(1)};
}

inline Scales checked_scales(const OptionalTensor& scales, const char* name, const Tensor& cache,
                             const Tensor& q) {
  STD_TORCH_CHECK(scales.has_value() == is_fp8(cache), name,
                  " is for an fp8 cache, which needs it");
  if (!scales) return {};
  return {checked_floats(*scales, name, {cache.size(2)}, q), scales->stride(0)};
}

inline Mask checked_mask(const OptionalTensor& mask, const Problem& problem, const Tensor& q) {
  if (!mask) return {};
  check_beside(*mask, "mask", q);
  STD_TORCH_CHECK(dtype_code(*mask) == aoti_torch_dtype_bool() && mask->dim() == 4,
                  "mask must be a boolean tensor of rank 4");
  STD_TORCH_CHECK(!problem.q_offsets, "packed sequences take no mask");
  const int64_t sizes[] = {problem.batch, problem.heads, problem.q_len, problem.k_len};
  const auto stride = [&](int axis) -> int64_t {
    if (mask->size(axis) == 1) return 0;
    STD_TORCH_CHECK(mask->size(axis) == sizes[axis],
                    "mask must broadcast to [batch, heads, queries, keys]");
    return mask->stride(axis);
  };
  const auto* data = problem.k_len > 0 ? static_cast<const uint8_t*>(mask->data_ptr()) : nullptr;
  return {data, stride(0), stride(1), stride(2), stride(3)};
}

inline Dropout checked_dropout(double probability, const OptionalTensor& seed, const Tensor& q) {
  if (probability == 0) return {};
  STD_TORCH_CHECK(probability > 0 && probability < 1, "dropout_p must be at least 0 and below 1");
  STD_TORCH_CHECK(seed && dtype_code(*seed) == aoti_torch_dtype_int64() && seed->numel() == 1,
                  "dropout needs a seed, which is one int64");
  check_beside(*seed, "seed", q);
  // The gain is that of the rounded probability, so that the mean weight stays what it was.
  constexpr double kOutcomes = 1 << kDropoutBits;
  const double dropped = std::min(std::round(probability * kOutcomes), kOutcomes - 1);
  return {static_cast<const int64_t*>(seed->data_ptr()), static_cast<uint32_t>(dropped),
          static_cast<float>(kOutcomes / (kOutcomes - dropped))};
}

// Call this once the batch is known.
inline void add_transform(Problem& problem, const Tensor& q, double softcap,
                          const OptionalTensor& slopes, const OptionalTensor& mask = {},
                          double dropout_p = 0, const OptionalTensor& seed = {}) {
  STD_TORCH_CHECK(softcap >= 0, "softcap must be positive, or zero for none");
  problem.softcap = static_cast<float>(softcap);
  problem.slopes = checked_slopes(slopes, problem, q);
  problem.mask = checked_mask(mask, problem, q);
  problem.dropout = checked_dropout(dropout_p, seed, q);
}

// Whether v is the first columns of k.
inline bool is_latent(const Tensor& k, const Tensor& v) {
  const auto k_strides = k.strides(), v_strides = v.strides();
  return k.data_ptr() == v.data_ptr() && v.size(3) <= k.size(3) &&
         std::equal(k_strides.begin(), k_strides.end(), v_strides.begin());
}

inline const int* checked_integers(const Tensor& tensor, const char* name, int rank,
                                   const Tensor& q) {
  check_beside(tensor, name, q);
  STD_TORCH_CHECK(dtype_code(tensor) == aoti_torch_dtype_int32() && tensor.dim() == rank &&
                      tensor.is_contiguous() && tensor.numel() < kMaxLength,
                  name, " must be a contiguous int32 tensor of rank ", rank);
  return static_cast<const int*>(tensor.data_ptr());
}

inline uint8_t* checked_faults(const OptionalTensor& faults, const Problem& problem,
                               const Tensor& q) {
  if (!problem.q_offsets && !problem.cache.lengths) return nullptr;
  STD_TORCH_CHECK(faults && dtype_code(*faults) == aoti_torch_dtype_uint8() &&
                      faults->is_contiguous() && faults->numel() >= static_cast<int>(Fault::kCount),
                  "offsets and caches need faults, which is a uint8 for each kind of fault");
  check_beside(*faults, "faults", q);
  return static_cast<uint8_t*>(faults->data_ptr());
}

// A negative side means no limit.
inline int window_side(int64_t side, int64_t length) {
  return static_cast<int>(side < 0 ? length : std::min(side, length));
}

inline Problem checked_problem(const Tensor& q, const Tensor& k, const Tensor& v, double scale,
                               int64_t window_left, int64_t window_right, bool decodes = false) {
  STD_TORCH_CHECK(q.is_cuda(), "q must be a CUDA tensor");
  STD_TORCH_CHECK(is_bf16(q) || dtype_code(q) == aoti_torch_dtype_float16(),
                  "q must be float16 or bfloat16");
  check_like(q, "q", q);
  const bool fp8 = decodes && is_fp8(k);
  check_like(k, "k", q, fp8);
  check_like(v, "v", q, fp8);
  const auto [batch, q_len, heads, dim] = shape_of(q);
  const auto [k_batch, k_len, kv_heads, k_dim] = shape_of(k);
  const int64_t v_dim = v.size(3);
  STD_TORCH_CHECK((shape_of(v) == std::array{k_batch, k_len, kv_heads, v_dim}),
                  "v must have the shape of k, but for the head dim");
  STD_TORCH_CHECK(k_dim == dim, "k must have the head dim of q");
  const bool latent = decodes && !fp8 && dim > kMaxNarrowDim && is_latent(k, v);
  const int chunk = fp8 ? 16 : 8;
  const auto check_dim = [&](int64_t size, const char* name, int most) {
    STD_TORCH_CHECK(size > 0 && size <= most && size % chunk == 0, "the head dim of ", name,
                    " must be a multiple of ", chunk, " up to ", most, ", not ", size);
  };
  const int most = fp8 ? kMaxNarrowDim : kMaxDim;
  check_dim(dim, "q", latent ? kMaxLatentDim : most);
  check_dim(v_dim, "v", latent ? kMaxLatentValueDim : most);
  STD_TORCH_CHECK(kv_heads > 0 && heads % kv_heads == 0, "the heads of k must divide those of q");
  STD_TORCH_CHECK(std::max({batch, k_batch, heads, batch * heads, q_len, k_len}) < kMaxLength,
                  "the lengths, and batch times heads, must be below ", kMaxLength);
  STD_TORCH_CHECK(static_cast<float>(scale) > 0, "scale must be positive");

  Problem problem{};
  problem.batch = static_cast<int>(batch);
  problem.heads = static_cast<int>(heads);
  problem.kv_heads = static_cast<int>(kv_heads);
  problem.dim = static_cast<int>(dim);
  problem.v_dim = static_cast<int>(v_dim);
  problem.cache.pages = static_cast<int>(k_batch);
  problem.cache.page_size = static_cast<int>(k_len);
  problem.cache.latent = latent;
  problem.q_len = static_cast<int>(q_len);
  problem.k_len = static_cast<int>(k_len);
  problem.window_left = window_side(window_left, k_len);
  problem.window_right = window_side(window_right, q_len);
  problem.scale = static_cast<float>(scale);
  problem.scale_log2 = problem.scale * kLog2E;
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

// Checks the offsets of a mixed batch.
inline void add_packed_queries(Problem& problem, const Tensor& q, const Tensor& q_offsets) {
  problem.q_offsets = checked_integers(q_offsets, "q_offsets", 1, q);
  STD_TORCH_CHECK(problem.batch == 1 && q_offsets.numel() > 0,
                  "q_offsets need a batch of one, and one more entry than there are rows");
  problem.sequences = static_cast<int>(q_offsets.numel() - 1);
  STD_TORCH_CHECK(int64_t{problem.q_len + problem.sequences} * problem.heads < kMaxLength / 8,
                  "tokens and rows, times heads, must be below ", kMaxLength / 8);
}

// The problem, and where each row's keys lie.
inline Problem checked_cache(const Tensor& q, const Tensor& k, const Tensor& v,
                             const Tensor& lengths, const OptionalTensor& starts,
                             const OptionalTensor& page_table, const OptionalTensor& q_offsets,
                             double scale, int64_t window_left, int64_t window_right) {
  Problem problem = checked_problem(q, k, v, scale, window_left, window_right, /*decodes=*/true);
  if (q_offsets) add_packed_queries(problem, q, *q_offsets);
  const auto check_rows = [&](const Tensor& tensor, const char* name) {
    STD_TORCH_CHECK(tensor.size(0) == sequence_count(problem), name,
                    " must have the batch size of q");
  };
  Cache& cache = problem.cache;
  cache.lengths = checked_integers(lengths, "lengths", 1, q);
  check_rows(lengths, "lengths");
  if (starts) {
    cache.starts = checked_integers(*starts, "starts", 1, q);
    check_rows(*starts, "starts");
  }
  if (!page_table) {
    check_rows(k, "k");
    return problem;
  }
  cache.page_table = checked_integers(*page_table, "page_table", 2, q);
  check_rows(*page_table, "page_table");
  const int64_t capacity = cache.pages > 0 ? page_table->size(1) * cache.page_size : 0;
  STD_TORCH_CHECK(capacity < kMaxLength, "page_table must span fewer than ", kMaxLength, " keys");
  cache.row_pages = static_cast<int>(page_table->size(1));
  problem.k_len = static_cast<int>(capacity);
  problem.window_left = window_side(window_left, capacity);
  return problem;
}

}  // namespace tile_attn
