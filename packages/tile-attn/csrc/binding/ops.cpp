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
                             const OptionalTensor& lse, TorchQueue& queue) {
  return {.problem = problem,
          .q = queue.readable(q),
          .k = queue.readable(k),
          .v = queue.readable(v),
          .out = view_of(out),
          .lse = checked_rows(lse, "lse", problem, q),
          .sinks = checked_array(sinks, "sinks", {problem.heads}, q)};
}

// The forward kernels read the keys once for each query head, and never split a row's keys. With so
// few queries the decode kernel, which stacks heads in tiles of 16 rows, reads them no more often.
bool decodes_faster(const ForwardParams& params) {
  constexpr int kFewQueries = 8;
  const Problem& problem = params.problem;
  const int64_t queries = int64_t{problem.batch} * problem.heads * problem.q_len;
  const bool decodable = !problem.q_offsets && !params.statistics && queries <= kMaxDecodeQueries;
  return decodable && problem.q_len <= kFewQueries;
}

// Results that only some callers want are passed in, and are filled if they are.
Tensor forward(Tensor q, Tensor k, Tensor v, OptionalTensor q_offsets, OptionalTensor k_offsets,
               double scale, int64_t window_left, int64_t window_right, bool portable,
               OptionalTensor sinks, OptionalTensor lse, OptionalTensor statistics) {
  STD_TORCH_CHECK(lse || !statistics, "statistics need lse");
  Problem problem = checked_problem(q, k, v, scale, window_left, window_right);
  add_batch(problem, q, k, q_offsets, k_offsets);
  TorchQueue queue(q.get_device_index());
  const Tensor out = allocate_like(q);
  if (q.numel() == 0) return out;

  ForwardParams params = forward_params(problem, q, k, v, sinks, out, lse, queue);
  params.statistics = checked_statistics(statistics, problem, q);
  if (!portable && decodes_faster(params)) {
    const DecodeParams full_cache{
        .forward = params, .pages = problem.batch, .page_size = problem.k_len};
    (is_bf16(q) ? portable_decode_bf16 : portable_decode_fp16)(full_cache, queue);
    return out;
  }

  auto kernel = is_bf16(q) ? portable_forward_bf16 : portable_forward_fp16;
  // TMA cannot describe a tensor with no rows.
  if (!portable && problem.k_len > 0 && runs_hopper_kernels(queue.device)) {
    kernel = is_bf16(q) ? hopper_forward_bf16 : hopper_forward_fp16;
  }
  kernel(params, queue);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> backward(Tensor q, Tensor k, Tensor v, Tensor out,
                                            Tensor statistics, Tensor out_grad,
                                            OptionalTensor lse_grad, OptionalTensor q_offsets,
                                            OptionalTensor k_offsets, double scale,
                                            int64_t window_left, int64_t window_right,
                                            bool deterministic, OptionalTensor row_dots) {
  Problem problem = checked_problem(q, k, v, scale, window_left, window_right);
  add_batch(problem, q, k, q_offsets, k_offsets);
  check_output(out, "out", q);
  check_output(out_grad, "out_grad", q);
  TorchQueue queue(q.get_device_index());
  STD_TORCH_CHECK(runs_hopper_kernels(queue.device),
                  "the backward kernel needs a Hopper GPU and a build for it");
  const std::array gradients{allocate_like(q), allocate_like(k), allocate_like(v)};
  const auto& [q_grad, k_grad, v_grad] = gradients;
  if (q.numel() == 0 || k.numel() == 0) {
    for (const Tensor& gradient : gradients)
      TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(gradient.get()));
    return {q_grad, k_grad, v_grad};
  }
  const auto kernel = is_bf16(q) ? hopper_backward_bf16 : hopper_backward_fp16;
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

Tensor decode(Tensor q, Tensor k, Tensor v, Tensor lengths, OptionalTensor page_table, double scale,
              int64_t window_left, int64_t window_right, OptionalTensor starts, double softcap,
              OptionalTensor alibi_slopes, OptionalTensor sinks, OptionalTensor lse) {
  DecodeParams params =
      checked_cache(q, k, v, lengths, starts, page_table, scale, window_left, window_right);
  const Problem problem = params.forward.problem;
  STD_TORCH_CHECK(softcap >= 0, "softcap must be positive, or zero for none");
  params.softcap = static_cast<float>(softcap);
  params.slopes = checked_slopes(alibi_slopes, problem, q);
  TorchQueue queue(q.get_device_index());
  const Tensor out = allocate_like(q);
  if (q.numel() == 0) return out;

  params.forward = forward_params(problem, q, k, v, sinks, out, lse, queue);
  (is_bf16(q) ? portable_decode_bf16 : portable_decode_fp16)(params, queue);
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
      "Tensor(a!)? lse, Tensor(b!)? statistics) -> Tensor");
  library.def(
      "backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor statistics, Tensor out_grad, "
      "Tensor? lse_grad, Tensor? q_offsets, Tensor? k_offsets, float scale, int window_left, "
      "int window_right, bool deterministic, Tensor(a!)? row_dots) -> (Tensor, Tensor, Tensor)");
  library.def(
      "decode(Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor? page_table, float scale, "
      "int window_left, int window_right, Tensor? starts, float softcap, Tensor? alibi_slopes, "
      "Tensor? sinks, Tensor(a!)? lse) -> Tensor");
}

// Registered for every device, so that a tensor on the wrong one gets an error that names it.
STABLE_TORCH_LIBRARY_IMPL(tile_attn, CompositeExplicitAutograd, library) {
  library.impl("probe", TORCH_BOX(&probe));
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
  library.impl("decode", TORCH_BOX(&decode));
}

}  // namespace tile_attn
