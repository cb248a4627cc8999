// Merges the splits of the decode kernel. Both families use this.

#include "portable/splits.cuh"

namespace tile_attn::portable {
namespace {

// Some quads of columns of a row's weighted values, and the sum of its weights, over some splits.
template <int kQuads>
struct Blend {
  float4 quads[kQuads]{};
  RowSum weights{minus_infinity(), 0.f};

  TILE_DEVICE void load(const DecodeArguments& args, int64_t partial, int column, int spacing) {
    const float* values = args.partial_out + partial * args.params.problem.v_dim + column;
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      quads[i] = *reinterpret_cast<const float4*>(values + i * spacing);
    weights = args.partial_sums[partial];
  }

  TILE_DEVICE void absorb(const Blend& other, float scale_log2) {
    const float highest = fmaxf(weights.peak, other.weights.peak);
    const float finite = finite_peak(highest);
    const float mine = fast_exp2((weights.peak - finite) * scale_log2);
    const float theirs = fast_exp2((other.weights.peak - finite) * scale_log2);
    const auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 a = quads[i], b = other.quads[i];
      quads[i] = {mix(a.x, b.x), mix(a.y, b.y), mix(a.z, b.z), mix(a.w, b.w)};
    }
    weights = {highest, mix(weights.sum, other.weights.sum)};
  }

  TILE_DEVICE Blend of_lane(int bit) const {
    const auto fetch = [&](float value) { return __shfl_xor_sync(kWholeWarp, value, bit); };
    Blend other;
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      other.quads[i] = {fetch(quads[i].x), fetch(quads[i].y), fetch(quads[i].z), fetch(quads[i].w)};
    other.weights = {fetch(weights.peak), fetch(weights.sum)};
    return other;
  }
};

constexpr int kMostQuads = 4;
// On a multiprocessor. Left to itself, ptxas saves registers by waiting for each load in turn.
constexpr int kFewestThreads = 1024;

template <int kQuads>
constexpr int kMergeThreads = kQuads == 1 ? 128 : 256;

// `lanes` neighbouring threads share `kQuads` times four columns of one query, and take the splits
// in turn.
template <class Element, bool kMixed, int kQuads>
__global__ void __launch_bounds__(kMergeThreads<kQuads>, kFewestThreads / kMergeThreads<kQuads>)
    merge_kernel(DecodeArguments args, int lanes) {
  if constexpr (!kMixed) assume_not_mixed(args);
  const ForwardParams& tensors = args.params;
  const Problem& problem = tensors.problem;
  const int thread = blockIdx.x * kMergeThreads<kQuads> + threadIdx.x;
  const int spacing = problem.v_dim / kQuads;  // From one of a thread's quads to the next.
  const int column = thread / lanes % (spacing / 4) * 4, query = thread / lanes / (spacing / 4);
  const int batch = query / problem.q_len / problem.heads;
  const int head = query / problem.q_len % problem.heads, token = query % problem.q_len;
  const Portion portion = batch < problem.batch ? portion_of(args, batch) : Portion{};
  const bool exists =
      batch < problem.batch && (!kMixed || token < portion.queries);  // Only whole rows are split.
  // One block always waits, so that this kernel does not end before the decode kernel.
  if (kMixed && blockIdx.x > 0 && !__any_sync(kWholeWarp, exists)) return;
  RowSlots slots{};
  if (exists && !args.pooled) slots = own_split(args, batch, 0, args.splits).slots;
  const float scale_log2 = problem.scale_log2;

  await_previous_kernel();
  if (exists && args.pooled) slots = args.pooled[batch];
  const int used = slots.count > 1 ? slots.count : 0;  // A lone split has stored its results.
  if (!__any_sync(kWholeWarp, used)) return;
  const int64_t first = first_partial(problem, slots, head, token);
  Blend<kQuads> blend;
  // A long row's splits would each wait for their loads, so several are loaded at once. Those past
  // the last stay empty, and change no bit.
  constexpr int kAtOnce = kMostQuads / kQuads;
#pragma unroll 1
  for (int split = thread % lanes; split < used; split += kAtOnce * lanes) {
    Blend<kQuads> partials[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int own = split + i * lanes;
      if (own < used) partials[i].load(args, first + own, column, spacing);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) blend.absorb(partials[i], scale_log2);
  }
  for (int bit = 1; bit < lanes; bit *= 2) blend.absorb(blend.of_lane(bit), scale_log2);
  if (used == 0 || thread % lanes != 0) return;

  const RowResult result = conclude(blend.weights, scale_log2);
  const float factor = result.normaliser;
  uint16_t* row = row_pointer(tensors.out, batch, portion.start + token, head);
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const float4 quad = blend.quads[i];
    *reinterpret_cast<uint2*>(row + column + i * spacing) = {
        Element::pack(quad.x * factor, quad.y * factor),
        Element::pack(quad.z * factor, quad.w * factor)};
  }
  if (column == 0) store_result(args, batch, portion.start + token, head, result);
}

template <class Element, int kQuads>
void launch_merge(const DecodeArguments& args, int quads, int lanes, Queue& queue) {
  constexpr int kThreads = kMergeThreads<kQuads>;
  const Grid grid{ceil_div(quads / kQuads * lanes, kThreads), kThreads, 0, /*starts_early=*/true};
  if (args.params.portions.list)
    return launch<merge_kernel<Element, true, kQuads>>(grid, queue, args, lanes);
  launch<merge_kernel<Element, false, kQuads>>(grid, queue, args, lanes);
}

}  // namespace

template <class Element>
void merge_splits(const DecodeArguments& args, Queue& queue) {
  const Problem& problem = args.params.problem;
  int lanes = 1;
  // The lanes decide the order of the sum, and the number of slots depends on the batch.
  const int most_lanes = args.params.division == Division::kByRow ? 1 : 32;
  while (lanes < most_lanes && 4 * lanes < args.splits) lanes *= 2;
  const int quads = problem.batch * problem.heads * problem.q_len * (problem.v_dim / 4);
  // Each wave of threads takes time, even if no row turns out to be split. So where they would not
  // all run at once, fewer take more columns each. That changes no bit.
  const int resident = device_attribute(cudaDevAttrMultiProcessorCount, queue.device) *
                       device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, queue.device);
  if (quads * lanes > resident && problem.v_dim % (4 * kMostQuads) == 0)
    return launch_merge<Element, kMostQuads>(args, quads, lanes, queue);
  launch_merge<Element, 1>(args, quads, lanes, queue);
}

template void merge_splits<Fp16>(const DecodeArguments&, Queue&);
template void merge_splits<Bf16>(const DecodeArguments&, Queue&);

}  // namespace tile_attn::portable
