// The ops of the `tile_attn` namespace, on torch's stable ABI.

#include <torch/csrc/stable/library.h>

#include <atomic>
#include <tuple>

#include "binding/checks.h"
#include "kernels.h"

namespace tile_attn {
namespace {

// The device must be current.
bool runs_hopper_kernels(int device) {
  if (!has_hopper_kernels()) return false;
  static std::array<std::atomic<int>, 128> capabilities{};  // torch numbers devices in 7 bits.
  std::atomic<int>& capability = capabilities.at(device);
  if (capability == 0) capability = usable_capability(device);
  return capability == 90;
}

// Throws, with CUDA's reason, if no kernel of this build runs on the device.
bool probe(int64_t device) {
  const torch::stable::accelerator::DeviceGuard guard(static_cast<int>(device));
  usable_capability(static_cast<int>(device));
  return runs_hopper_kernels(static_cast<int>(device));
}

ForwardParams forward_params(const Problem& problem, const Tensor& q, const Tensor& k,
                             const Tensor& v, const OptionalTensor& sinks, const Tensor& out,
                             const OptionalTensor& lse, const OptionalTensor& faults,
                             TorchQueue& queue) {
  return {.problem = problem,
          .q = queue.readable(q),
          .k = queue.readable(k),
          .v = queue.readable(v),
          .out = view_of(out),
          .lse = checked_rows(lse, "lse", problem, q),
          .sinks = checked_array(sinks, "sinks", {problem.heads}, q),
          .faults = checked_faults(faults, problem, q)};
}

// The forward kernels compute about twice as fast as the decode kernel, but they neither stack
// heads in a tile nor split a row's keys. They need queries that fill half of a tile, and tiles
// that fill half of a large GPU.
bool fills_forward_tiles(const Problem& problem) {
  constexpr int kTileRows = kCacheTileRows, kFewestTiles = 64;
  const int64_t tiles =
      int64_t{problem.batch} * problem.heads * ((problem.q_len - 1) / kTileRows + 1);
  return 2 * problem.q_len >= kTileRows && tiles >= kFewestTiles;
}

constexpr int kFewQueries = 8;

// For a few queries the decode kernel reads the keys no more often than a forward kernel. For more,
// it needs keys enough to split, and no mask, in which it skips no blocks.
bool decodes_faster(const Problem& problem) {
  constexpr int kManyKeys = 2048;
  const int64_t queries = int64_t{problem.batch} * problem.heads * problem.q_len;
  if (problem.q_offsets || problem.dropout.seed || queries > kMaxDecodeQueries) return false;
  if (problem.q_len <= kFewQueries) return true;
  const int earlier_keys = std::min(problem.k_len - problem.q_len, problem.window_left);
  return earlier_keys >= kManyKeys && !problem.mask.data && !fills_forward_tiles(problem);
}

// TMA cannot describe a tensor with no rows, and Hopper's tiles are too large for short sequences.
bool takes_hopper_kernel(const Problem& problem, int device) {
  return problem.k_len > 0 && !is_short(problem) && runs_hopper_kernels(device);
}

// wgmma takes 64 rows at once, which pays where the mma.sync kernel would need several warps. But
// it reads keys from shared memory as they are, and fp8 ones must be widened.
auto decode_kernel(const ForwardParams& params, bool bf16, bool portable, int device) {
  const bool tall = has_tall_groups(params) || is_wide(params.problem);
  if (!portable && tall && !params.k_scales.data && runs_hopper_kernels(device)) {
    return bf16 ? hopper_decode_bf16 : hopper_decode_fp16;
  }
  return bf16 ? portable_decode_bf16 : portable_decode_fp16;
}

// Results that only some callers want are passed in, and are filled if they are.
Tensor forward(Tensor q, Tensor k, Tensor v, OptionalTensor q_offsets, OptionalTensor k_offsets,
               double scale, int64_t window_left, int64_t window_right, bool portable,
               OptionalTensor sinks, OptionalTensor lse, OptionalTensor statistics, double softcap,
               OptionalTensor alibi_slopes, OptionalTensor mask, double dropout_p,
               OptionalTensor seed, OptionalTensor faults) {
  STD_TORCH_CHECK(lse || !statistics, "statistics need lse");
  Problem problem = checked_problem(q, k, v, scale, window_left, window_right);
  add_batch(problem, q, k, q_offsets, k_offsets);
  add_transform(problem, q, softcap, alibi_slopes, mask, dropout_p, seed);
  TorchQueue queue(q.get_device_index());
  const Tensor out = allocate_output(q, problem);
  if (q.numel() == 0) return out;

  ForwardParams params = forward_params(problem, q, k, v, sinks, out, lse, faults, queue);
  params.statistics = checked_statistics(statistics, problem, q);
  if (decodes_faster(problem)) {
    decode_kernel(params, is_bf16(q), portable, queue.device)(params, queue);
    return out;
  }

  auto kernel = is_bf16(q) ? portable_forward_bf16 : portable_forward_fp16;
  if (!portable && takes_hopper_kernel(problem, queue.device)) {
    kernel = is_bf16(q) ? hopper_forward_bf16 : hopper_forward_fp16;
  }
  kernel(params, queue);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> backward(
    Tensor q, Tensor k, Tensor v, Tensor out, Tensor statistics, Tensor out_grad,
    OptionalTensor lse_grad, OptionalTensor q_offsets, OptionalTensor k_offsets, double scale,
    int64_t window_left, int64_t window_right, bool portable, bool deterministic,
    OptionalTensor row_dots, double softcap, OptionalTensor alibi_slopes, OptionalTensor mask,
    double dropout_p, OptionalTensor seed) {
  Problem problem = checked_problem(q, k, v, scale, window_left, window_right);
  add_batch(problem, q, k, q_offsets, k_offsets);
  add_transform(problem, q, softcap, alibi_slopes, mask, dropout_p, seed);
  check_output(out, "out", problem, q);
  check_output(out_grad, "out_grad", problem, q);
  TorchQueue queue(q.get_device_index());
  const std::array gradients{allocate_like(q), allocate_like(k), allocate_like(v)};
  const auto& [q_grad, k_grad, v_grad] = gradients;
  if (q.numel() == 0 || k.numel() == 0) {
    for (const Tensor& gradient : gradients)
      TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(gradient.get()));
    return {q_grad, k_grad, v_grad};
  }
  auto kernel = is_bf16(q) ? portable_backward_bf16 : portable_backward_fp16;
  // A warpgroup takes 64 keys, and the gradients of so many wide ones would fill all registers.
  if (!portable && !is_wide(problem) && takes_hopper_kernel(problem, queue.device)) {
    kernel = is_bf16(q) ? hopper_backward_bf16 : hopper_backward_fp16;
  }
  kernel({.problem = problem,
          .q = queue.readable(q),
          .k = queue.readable(k),
          .v = queue.readable(v),
          .out = queue.readable(out),
          .out_grad = queue.readable(out_grad),
          .q_grad = view_of(q_grad),
          .k_grad = view_of(k_grad),
          .v_grad = view_of(v_grad),
          .statistics = checked_statistics(statistics, problem, q),
          .lse_grad = checked_rows(lse_grad, "lse_grad", problem, q),
          .row_dots = checked_rows(row_dots, "row_dots", problem, q),
          .deterministic = deterministic},
         queue);
  return {q_grad, k_grad, v_grad};
}

// The new tokens that fill a tall tile of the decode kernel.
int tile_tokens(const Problem& problem) {
  constexpr int kTallRows = 64;
  return std::max(kTallRows / (problem.heads / problem.kv_heads), 1);
}

// The most new tokens that make a row a decode, whatever else its batch holds.
int fixed_decode_tokens(const Problem& problem) {
  return std::min(tile_tokens(problem), kFewQueries);
}

// The most new tokens that make a row of a mixed batch a decode. A tile's spare rows cost little,
// so it has room for the tokens that speculation adds, unless rows have one token on average.
int decode_tokens(const ForwardParams& params) {
  const Problem& problem = params.problem;
  if (params.division == Division::kByRow) return fixed_decode_tokens(problem);
  const int mean = (problem.q_len - 1) / std::max(problem.sequences, 1) + 1;
  return mean == 1 ? 1 : std::min(std::max(mean, tile_tokens(problem)), kFewQueries);
}

// The prefills start first, and the decodes take the multiprocessors that those leave.
void attend_mixed(ForwardParams params, bool bf16, bool portable, bool by_forward, Queue& queue) {
  const int prefill_tokens = by_forward ? kCacheTileRows : tile_tokens(params.problem);
  const MixedBatch batch = cut_into_portions(params, decode_tokens(params), prefill_tokens, queue);
  ForwardParams prefills = params;
  prefills.portions = batch.prefills;
  if (params.division == Division::kByRow) prefills.division = Division::kUnsplit;
  if (by_forward) {
    (bf16 ? hopper_forward_bf16 : hopper_forward_fp16)(prefills, queue);
  } else {
    decode_kernel(prefills, bf16, portable, queue.device)(prefills, queue);
  }
  params.portions = batch.decodes;
  if (params.portions.capacity > 0)
    decode_kernel(params, bf16, portable, queue.device)(params, queue);
}

Tensor decode(Tensor q, Tensor k, Tensor v, Tensor lengths, OptionalTensor page_table, double scale,
              int64_t window_left, int64_t window_right, OptionalTensor starts, double softcap,
              OptionalTensor alibi_slopes, OptionalTensor sinks, OptionalTensor lse, bool portable,
              OptionalTensor faults, OptionalTensor q_offsets, OptionalTensor k_scale,
              OptionalTensor v_scale, bool deterministic) {
  Problem problem = checked_cache(q, k, v, lengths, starts, page_table, q_offsets, scale,
                                  window_left, window_right);
  add_transform(problem, q, softcap, alibi_slopes);
  TorchQueue queue(q.get_device_index());
  const Tensor out = allocate_output(q, problem);
  if (q.numel() == 0) return out;

  ForwardParams params = forward_params(problem, q, k, v, sinks, out, lse, faults, queue);
  params.k_scales = checked_scales(k_scale, "k_scale", k, q);
  params.v_scales = checked_scales(v_scale, "v_scale", v, q);
  if (deterministic) {
    const bool decodes = q_offsets || problem.q_len <= fixed_decode_tokens(problem);
    params.division = decodes ? Division::kByRow : Division::kUnsplit;
    params.problem.window_left = window_side(window_left, kMaxLength);
  }
  const bool prefills =
      deterministic ? params.division == Division::kUnsplit : fills_forward_tiles(problem);
  const bool by_forward = !portable && !is_wide(problem) && tma_reads_cache(params) &&
                          runs_hopper_kernels(queue.device);
  if (q_offsets) {
    attend_mixed(params, is_bf16(q), portable, by_forward, queue);
  } else if (by_forward && prefills) {
    (is_bf16(q) ? hopper_forward_bf16 : hopper_forward_fp16)(params, queue);
  } else {
    decode_kernel(params, is_bf16(q), portable, queue.device)(params, queue);
  }
  return out;
}

}  // namespace

void fail(const char* action, const char* reason) {
  throw std::runtime_error(std::string("tile_attn could not ") + action + ": " + reason);
}

STABLE_TORCH_LIBRARY(tile_attn, library) {
  library.def("probe(int device) -> bool");
  library.def(
      "forward(Tensor q, Tensor k, Tensor v, Tensor? q_offsets, Tensor? k_offsets, float scale, "
      "int window_left, int window_right, bool portable, Tensor? sinks, "
      "Tensor(a!)? lse, Tensor(b!)? statistics, float softcap=0., Tensor? alibi_slopes=None, "
      "Tensor? mask=None, float dropout_p=0., Tensor? seed=None, Tensor(c!)? faults=None) "
      "-> Tensor");
  library.def(
      "backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor statistics, Tensor out_grad, "
      "Tensor? lse_grad, Tensor? q_offsets, Tensor? k_offsets, float scale, int window_left, "
      "int window_right, bool portable, bool deterministic, Tensor(a!)? row_dots, float "
      "softcap=0., Tensor? alibi_slopes=None, Tensor? mask=None, float dropout_p=0., Tensor? "
      "seed=None) -> (Tensor, Tensor, Tensor)");
  library.def(
      "decode(Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor? page_table, float scale, "
      "int window_left, int window_right, Tensor? starts, float softcap, Tensor? alibi_slopes, "
      "Tensor? sinks, Tensor(a!)? lse, bool portable, Tensor(b!)? faults, Tensor? q_offsets, "
      "Tensor? k_scale, Tensor? v_scale, bool deterministic) -> Tensor");
}

// Registered for every device, so that a tensor on the wrong one gets an error that names it.
STABLE_TORCH_LIBRARY_IMPL(tile_attn, CompositeExplicitAutograd, library) {
  library.impl("probe", TORCH_BOX(&probe));
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
  library.impl("decode", TORCH_BOX(&decode));
}

}  // namespace tile_attn
