// Cuts a mixed batch into the portions that its two kernels work on. Both families use this.

#include "common/faults.cuh"
#include "common/scheduler.cuh"
#include "kernels.h"

namespace tile_attn {
namespace {

constexpr int kThreads = 256;

enum Kind { kDecode, kPrefill, kKinds };

// Rows go longest first, or one would finish alone. Two classes to the octave are order enough.
constexpr int kClasses = 64, kNoClass = -1;

TILE_DEVICE int class_of(int keys) {
  return kClasses - 1 - ((__float_as_int(keys + 1.f) - __float_as_int(1.f)) >> 22);
}

// The time that a row keeps a multiprocessor busy, in that of one key for one tile of queries.
TILE_DEVICE float work_of(const Problem& problem, const Portion& row, int kind, int count) {
  constexpr float kDecodeCost = 0.8f;  // Tuned for Hopper's forward kernel, the only user.
  constexpr int kKeysPerStart = 256;   // What it costs to start a tile.
  if (kind == kDecode) return kDecodeCost * row.keys * problem.kv_heads;
  const int hidden = max(row.queries / 2 - problem.window_right, 0);
  return 1.f * count * problem.heads * (max(row.keys - hidden, 0) + kKeysPerStart);
}

// Decodes are bound by memory and prefills by the tensor cores, so the two run best side by side.
// Prefills get their share of the multiprocessors, and enough more that none has a tile too many.
TILE_DEVICE int prefill_blocks(int tiles, float decode_work, float prefill_work,
                               int multiprocessors) {
  // A smaller share gains little more, and can cost the decodes a wave.
  constexpr float kMostDelay = 2.6f;
  if (tiles == 0) return 0;
  const float each = fminf(1.f + decode_work / prefill_work, kMostDelay) * tiles / multiprocessors;
  return ceil_div(tiles, clamp(static_cast<int>(each), 1, tiles));
}

// Gives each thread that has a class the next place of that class, in the order of the threads. The
// whole block calls this.
TILE_DEVICE int place_in_order(int* places, int own_class) {
  const unsigned peers = __match_any_sync(kWholeWarp, own_class);
  const int earlier = __popc(peers & ((1u << lane_index()) - 1));
  const bool leads = own_class != kNoClass && earlier == 0;
  int first = 0;
#pragma unroll 1
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (leads && warp == threadIdx.x / 32) first = atomicAdd(places + own_class, __popc(peers));
    __syncthreads();
  }
  return __shfl_sync(kWholeWarp, first, __ffs(peers) - 1) + earlier;
}

// One block. It counts the portions of each class, and then hands out their places.
__global__ void __launch_bounds__(kThreads)
    cut_kernel(const __grid_constant__ ForwardParams params, const MixedBatch batch,
               int multiprocessors) {
  __shared__ int counts[kKinds][kClasses], places[kKinds][kClasses];
  __shared__ float work[kKinds];
  const Problem& problem = params.problem;
  const int sequences = problem.sequences;
  const auto list_of = [&](int kind) { return kind == kPrefill ? batch.prefills : batch.decodes; };

  if (threadIdx.x < kKinds * kClasses) counts[threadIdx.x / kClasses][threadIdx.x % kClasses] = 0;
  if (threadIdx.x < kKinds) work[threadIdx.x] = 0.f;
  allow_next_kernel();
  bool wrong = false;
  for (int i = threadIdx.x; i <= sequences; i += kThreads) {
    wrong |= is_wrong_offset(problem.q_offsets, i, problem.q_len);
  }
  report_if(wrong, params, Fault::kOffsets);
  // Rows that overlap could outnumber the places, so with wrong offsets all tokens are padding.
  wrong = __syncthreads_or(wrong);

  // Calls `visit(row, kind, count)` for this thread's rows, and for the padding at both ends.
  // All threads make equally many calls, some with a count of zero.
  const auto for_each_row = [&](auto visit) {
    const int segments = wrong ? 1 : sequences + 2;
    for (int first = 0; first < segments; first += kThreads) {
      const int segment = first + threadIdx.x;
      Span span{0, segment < segments ? problem.q_len : 0};
      if (segment < segments && !wrong)
        span = segment_span(problem.q_offsets, sequences, problem.q_len, segment);
      Portion row{kNoSequence, span.start, span.length, 0, 0};
      if (span.length > 0 && !is_padding(problem, segment)) {
        row.sequence = segment - 1;
        row.keys = clamp(__ldg(problem.cache.lengths + row.sequence), 0, problem.k_len);
        check_length(params, row.sequence);
      }
      const bool few = row.sequence != kNoSequence && span.length <= batch.decodes.tokens;
      const Kind kind = few ? kDecode : kPrefill;
      visit(row, kind, ceil_div(span.length, list_of(kind).tokens));
    }
  };
  float own_work[kKinds] = {};
  for_each_row([&](const Portion& row, int kind, int count) {
    if (count == 0) return;
    atomicAdd(&counts[kind][class_of(row.keys)], count);
    (kind == kPrefill ? own_work[kPrefill] : own_work[kDecode]) +=
        work_of(problem, row, kind, count);
  });
#pragma unroll
  for (int kind = 0; kind < kKinds; ++kind) {
    for (int bit = 1; bit < 32; bit *= 2)
      own_work[kind] += __shfl_xor_sync(kWholeWarp, own_work[kind], bit);
    if (lane_index() == 0 && own_work[kind] > 0.f) atomicAdd(&work[kind], own_work[kind]);
  }
  __syncthreads();

  if (threadIdx.x < kKinds * kClasses) {
    const int kind = threadIdx.x / kClasses, own = threadIdx.x % kClasses;
    int place = 0;
#pragma unroll
    for (int other = 0; other < kClasses; ++other) place += other < own ? counts[kind][other] : 0;
    places[kind][own] = place;
  }
  __syncthreads();

  for_each_row([&](Portion portion, int kind, int count) {
    const Portions portions = list_of(kind);
    const int own_class = class_of(portion.keys);
    // A decode's place decides where it is split, and so its bits. A prefill's decides nothing.
    int first = place_in_order(places[kDecode], kind == kDecode ? own_class : kNoClass);
    if (kind == kPrefill && count > 0) first = atomicAdd(&places[kPrefill][own_class], count);
    for (int i = 0; i < count; ++i) {
      portion.row = (count - 1 - i) * portions.tokens - overhang(portion.queries, portions.tokens);
      portions.list[first + i] = portion;
    }
  });
  __syncthreads();

  for (int kind = 0; kind < kKinds; ++kind) {
    const Portions portions = list_of(kind);
    const int count = places[kind][kClasses - 1];
    if (threadIdx.x == 0 && kind == kPrefill) {
      const int blocks =
          prefill_blocks(count * problem.heads, work[kDecode], work[kPrefill], multiprocessors);
      *portions.counters = {count, blocks, 0};
    }
    for (int i = count + threadIdx.x; i < portions.capacity; i += kThreads) {
      portions.list[i] = {kNoSequence};
    }
  }
}

}  // namespace

MixedBatch cut_into_portions(const ForwardParams& params, int decode_tokens, int prefill_tokens,
                             Queue& queue) {
  const int tokens = params.problem.q_len, sequences = params.problem.sequences;
  const int decodes = min(sequences, tokens);
  // Each prefill may end in a portion that is not full, and so may the padding at both ends.
  const int prefills = tokens / prefill_tokens + min(sequences, tokens / (decode_tokens + 1)) + 2;
  auto* counters = static_cast<PortionCounters*>(
      queue.scratch(sizeof(PortionCounters) + (int64_t{decodes} + prefills) * sizeof(Portion)));
  auto* list = reinterpret_cast<Portion*>(counters + 1);
  const MixedBatch batch{{list, nullptr, decodes, decode_tokens, /*follows=*/true},
                         {list + decodes, counters, prefills, prefill_tokens, false}};
  launch<cut_kernel>({1, kThreads}, queue, params, batch,
                     device_attribute(cudaDevAttrMultiProcessorCount, queue.device));
  return batch;
}

}  // namespace tile_attn
