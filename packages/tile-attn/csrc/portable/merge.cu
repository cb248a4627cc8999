// Merges the splits of the decode kernel. Both families use this.

#include "portable/splits.cuh"

namespace tile_attn::portable {
namespace {

// Four columns of a row's weighted values, and the sum of its weights, over some of the splits.
struct Blend {
  float4 values{};
  RowSum weights{minus_infinity(), 0.f};

  TILE_DEVICE void absorb(const Blend& other, float scale_log2) {
    const float highest = fmaxf(weights.peak, other.weights.peak);
    const float finite = finite_peak(highest);
    const float mine = fast_exp2((weights.peak - finite) * scale_log2);
    const float theirs = fast_exp2((other.weights.peak - finite) * scale_log2);
    const auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y),
              mix(values.z, other.values.z), mix(values.w, other.values.w)};
    weights = {highest, mix(weights.sum, other.weights.sum)};
  }

  TILE_DEVICE Blend of_lane(int bit) const {
    const auto fetch = [&](float value) { return __shfl_xor_sync(kWholeWarp, value, bit); };
    return {{fetch(values.x), fetch(values.y), fetch(values.z), fetch(values.w)},
            {fetch(weights.peak), fetch(weights.sum)}};
  }
};

constexpr int kMergeThreads = 128;

// `lanes` neighbouring threads share four columns of one query, and take the splits in turn.
template <class Element, bool kMixed>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(DecodeArguments args, int lanes) {
  if constexpr (!kMixed) assume_not_mixed(args);
  const ForwardParams& tensors = args.params;
  const Problem& problem = tensors.problem;
  const int thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const int column = thread / lanes % (problem.v_dim / 4) * 4,
            query = thread / lanes / (problem.v_dim / 4);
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
  Blend blend;
#pragma unroll 4
  for (int split = thread % lanes; split < used; split += lanes) {
    const int64_t partial = first + split;
    blend.absorb(
        {*reinterpret_cast<const float4*>(args.partial_out + partial * problem.v_dim + column),
         args.partial_sums[partial]},
        scale_log2);
  }
  for (int bit = 1; bit < lanes; bit *= 2) blend.absorb(blend.of_lane(bit), scale_log2);
  if (used == 0 || thread % lanes != 0) return;

  const RowResult result = conclude(blend.weights, scale_log2);
  const float factor = result.normaliser;
  uint16_t* row = row_pointer(tensors.out, batch, portion.start + token, head);
  *reinterpret_cast<uint2*>(row + column) = {
      Element::pack(blend.values.x * factor, blend.values.y * factor),
      Element::pack(blend.values.z * factor, blend.values.w * factor)};
  if (column == 0) store_result(args, batch, portion.start + token, head, result);
}

}  // namespace

template <class Element>
void merge_splits(const DecodeArguments& args, Queue& queue) {
  const Problem& problem = args.params.problem;
  int lanes = 1;
  // The lanes decide the order of the sum, and the number of slots depends on the batch.
  const int most_lanes = args.params.division == Division::kByRow ? 1 : 32;
  while (lanes < most_lanes && 4 * lanes < args.splits) lanes *= 2;
  const int threads = problem.batch * problem.heads * problem.q_len * (problem.v_dim / 4) * lanes;
  const Grid grid{ceil_div(threads, kMergeThreads), kMergeThreads, 0, /*starts_early=*/true};
  if (args.params.portions.list)
    return launch<merge_kernel<Element, true>>(grid, queue, args, lanes);
  launch<merge_kernel<Element, false>>(grid, queue, args, lanes);
}

template void merge_splits<Fp16>(const DecodeArguments&, Queue&);
template void merge_splits<Bf16>(const DecodeArguments&, Queue&);

}  // namespace tile_attn::portable
