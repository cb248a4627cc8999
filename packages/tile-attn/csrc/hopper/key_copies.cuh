// A job of the backward kernel is a tile of keys with all the query heads that share it, so few key
// heads leave most of the GPU idle. Each then counts as several copies, which read the same keys
// and share out its query heads. A last kernel adds up the copies' gradients.
#pragma once

#include "common/numeric.cuh"
#include "common/runtime.cuh"

namespace tile_attn::hopper {

// The fewest copies that fill the GPU. They divide the query heads of a key head evenly.
template <class Shape>
int key_head_copies(const Problem& problem, int multiprocessors) {
  // A job with fewer query rows than this is over too soon to pay for the last kernel.
  constexpr int kRowsWorthSharing = 4096;
  const int group = problem.heads / problem.kv_heads;
  if (int64_t{group} * problem.q_len < kRowsWorthSharing) return 1;

  // Under a causal mask the longest job takes twice the mean, so nearly two balance out.
  const int enough_jobs = multiprocessors * 7 / 4;
  const int64_t jobs =
      int64_t{problem.batch} * problem.kv_heads * ceil_div(problem.k_len, Shape::kKeys);
  int copies = 1;
  while (copies < group && (jobs * copies < enough_jobs || group % copies != 0)) ++copies;
  return copies;
}

// Gives each copy gradients of its own, in scratch memory.
inline BackwardParams with_copies(BackwardParams params, int copies, Queue& queue) {
  Problem& problem = params.problem;
  problem.kv_heads *= copies;
  const int64_t row_stride = int64_t{problem.kv_heads} * problem.dim;
  const int64_t batch_stride = problem.k_len * row_stride;
  const int64_t elements = problem.batch * batch_stride;
  uint16_t* memory = scratch<uint16_t>(queue, 2 * elements);
  params.k_grad = {memory, batch_stride, row_stride, problem.dim};
  params.v_grad = {memory + elements, batch_stride, row_stride, problem.dim};
  return params;
}

constexpr int kSumThreads = 128;

// All four tensors are contiguous. Each thread takes 16 bytes of the gradient of k or of v.
struct CopySums {
  const uint4 *k_parts, *v_parts;
  uint4 *k_grad, *v_grad;
  int chunks;  // Of one gradient.
  int chunks_per_head;
  int copies;
};

template <class Element>
__global__ void __launch_bounds__(kSumThreads) sum_copies_kernel(const CopySums args) {
  const int thread = blockIdx.x * kSumThreads + threadIdx.x;
  if (thread >= 2 * args.chunks) return;
  const bool of_values = thread >= args.chunks;
  const int chunk = thread % args.chunks;
  const int64_t first_head = int64_t{chunk / args.chunks_per_head} * args.copies;
  const uint4* parts = (of_values ? args.v_parts : args.k_parts) +
                       first_head * args.chunks_per_head + chunk % args.chunks_per_head;

  float2 sums[4] = {};
#pragma unroll 4
  for (int copy = 0; copy < args.copies; ++copy) {
    const uint4 part = parts[int64_t{copy} * args.chunks_per_head];
    const uint32_t pairs[] = {part.x, part.y, part.z, part.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Element::unpack(pairs[i]);
      sums[i] = {sums[i].x + pair.x, sums[i].y + pair.y};
    }
  }
  const auto rounded = [&](int i) { return Element::pack(sums[i].x, sums[i].y); };
  (of_values ? args.v_grad : args.k_grad)[chunk] = {rounded(0), rounded(1), rounded(2), rounded(3)};
}

template <class Element>
void sum_copies(const BackwardParams& copied, const BackwardParams& whole, Queue& queue) {
  const Problem& problem = whole.problem;
  const auto chunks_of = [](const View& view) { return reinterpret_cast<uint4*>(view.data); };
  const int chunks_per_head = problem.dim / 8;
  const int chunks = problem.batch * problem.k_len * problem.kv_heads * chunks_per_head;
  const CopySums args{chunks_of(copied.k_grad),
                      chunks_of(copied.v_grad),
                      chunks_of(whole.k_grad),
                      chunks_of(whole.v_grad),
                      chunks,
                      chunks_per_head,
                      copied.problem.kv_heads / problem.kv_heads};
  launch<sum_copies_kernel<Element>>({ceil_div(2 * chunks, kSumThreads), kSumThreads}, queue, args);
}

}  // namespace tile_attn::hopper
