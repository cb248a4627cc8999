// Adds up the gradients of the copies of each key head. Both families use this.

#include "common/key_copies.cuh"

namespace tile_attn {
namespace {

constexpr int kThreads = 128;

// Both tensors are contiguous, and are taken in chunks of 16 bytes.
struct CopySum {
  const uint4* parts;
  uint4* whole;
  int chunks;
  int chunks_per_head;
};

// Each thread takes one chunk of the gradient of k or of v.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    sum_copies_kernel(const CopySum of_keys, const CopySum of_values, int copies) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const CopySum sum = thread < of_keys.chunks ? of_keys : of_values;
  const int chunk = thread < of_keys.chunks ? thread : thread - of_keys.chunks;
  if (chunk >= sum.chunks) return;
  const int64_t first_head = int64_t{chunk / sum.chunks_per_head} * copies;
  const uint4* parts = sum.parts + first_head * sum.chunks_per_head + chunk % sum.chunks_per_head;

  float2 sums[4] = {};
#pragma unroll 4
  for (int copy = 0; copy < copies; ++copy) {
    const uint4 part = parts[int64_t{copy} * sum.chunks_per_head];
    const uint32_t pairs[] = {part.x, part.y, part.z, part.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Element::unpack(pairs[i]);
      sums[i] = {sums[i].x + pair.x, sums[i].y + pair.y};
    }
  }
  const auto rounded = [&](int i) { return Element::pack(sums[i].x, sums[i].y); };
  sum.whole[chunk] = {rounded(0), rounded(1), rounded(2), rounded(3)};
}

}  // namespace

template <class Element>
void sum_copies(const BackwardParams& copied, const BackwardParams& whole, Queue& queue) {
  const Problem& problem = whole.problem;
  const auto sum_of = [&](const View& parts, const View& gradient, int dim) {
    return CopySum{reinterpret_cast<uint4*>(parts.data), reinterpret_cast<uint4*>(gradient.data),
                   problem.batch * problem.k_len * problem.kv_heads * (dim / 8), dim / 8};
  };
  const CopySum of_keys = sum_of(copied.k_grad, whole.k_grad, problem.dim);
  const CopySum of_values = sum_of(copied.v_grad, whole.v_grad, problem.v_dim);
  launch<sum_copies_kernel<Element>>(
      {ceil_div(of_keys.chunks + of_values.chunks, kThreads), kThreads}, queue, of_keys, of_values,
      copied.problem.kv_heads / problem.kv_heads);
}

template void sum_copies<Fp16>(const BackwardParams&, const BackwardParams&, Queue&);
template void sum_copies<Bf16>(const BackwardParams&, const BackwardParams&, Queue&);

}  // namespace tile_attn
