// Softmax over keys that arrive one block at a time.
#pragma once

#include "common/fragment.cuh"
#include "common/scheduler.cuh"

namespace tile_attn {

// A weight is exp2((score - peak) * scale_log2). One fused multiply-add does that if the product
// peak * scale_log2 is rounded first. Up to this size the rounding is too small to show in a 16-bit
// weight. Past it the peak must be subtracted apart, or the weights drift and then overflow.
constexpr float kLargestFusedLogit = 1024.f;

TILE_DEVICE bool too_large_to_fuse(float peak, float scale_log2) {
  return fabsf(peak) * scale_log2 > kLargestFusedLogit;
}

// A row that has seen no key must not compute infinity minus infinity.
TILE_DEVICE float finite_peak(float peak) { return peak == minus_infinity() ? 0.f : peak; }

// A row's highest raw score, and the sum of its weights relative to that score.
struct alignas(8) RowSum {
  float peak;
  float sum;
};

struct RowResult {
  float normaliser;  // Zero for a row that saw no key, so that its output is zero.
  float lse;
  RowStatistic statistic;
};

TILE_DEVICE RowResult conclude(RowSum row, float scale_log2) {
  const float log2_sum = __log2f(row.sum);
  return {row.sum == 0.f ? 0.f : __fdividef(1.f, row.sum),
          fmaf(row.peak, scale_log2, log2_sum) * kLn2,
          {row.peak, log2_sum}};
}

struct SoftmaxResult {
  RowResult of[2];

  TILE_DEVICE RowValues normaliser(float gain) const {
    return {{of[0].normaliser * gain, of[1].normaliser * gain}};
  }
};

// A head's sink as a raw score, which the scale brings back to the logit that it is.
TILE_DEVICE float raw_sink(const ForwardParams& params, int head) {
  if (!params.sinks) return minus_infinity();
  return __fdividef(__ldg(params.sinks + head), params.problem.scale);
}

TILE_DEVICE float raw_sink(const ForwardParams& params, const Tile& tile) {
  return is_padding(params.problem, tile.segment) ? minus_infinity() : raw_sink(params, tile.head);
}

// Where absorb() has its branch for huge peaks. The result is the same, but a branch keeps the
// compiler from interleaving what lies on its two sides, so each kernel takes its faster place.
enum class Subtraction { kBeforeCorrection, kAfterCorrection };

// In all of these, `scale_log2` is the positive softmax scale times log2(e).
class OnlineSoftmax {
 public:
  OnlineSoftmax() = default;

  // Starts each row with a sink: one more raw score, which has no value. Minus infinity is none.
  TILE_DEVICE explicit OnlineSoftmax(RowValues sinks) : max_(sinks) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Its weight is one, shared among the quad.
      sum_.of[half] = sinks.of[half] == minus_infinity() ? 0.f : 0.25f;
    }
  }

  // Turns raw scores into unnormalised weights, in place. Returns the factor that brings earlier
  // sums to the new row maxima.
  template <Subtraction kPlace = Subtraction::kBeforeCorrection, int kColumns>
  TILE_DEVICE RowValues absorb(Accumulator<kColumns>& scores, float scale_log2) {
    // Two chains for each row halve the time spent waiting on the previous instruction.
    float peak[4] = {max_.of[0], minus_infinity(), max_.of[1], minus_infinity()};
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      peak[i % 4] = i == 1 || i == 3 ? scores.values[i] : fmaxf(peak[i % 4], scores.values[i]);
    }
    const RowValues lane_peak{{fmaxf(peak[0], peak[1]), fmaxf(peak[2], peak[3])}};
    // Voting on each lane's own peaks need not wait for the shuffles below.
    const float extreme = fmaxf(fabsf(lane_peak.of[0]), fabsf(lane_peak.of[1]));
    const bool subtracts = __any_sync(kWholeWarp, too_large_to_fuse(extreme, scale_log2));

    const RowValues highest{{quad_max(lane_peak.of[0]), quad_max(lane_peak.of[1])}};
    const auto subtract_peaks = [&] {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i)
        scores.values[i] -= finite_peak(highest.of[half_of(i)]);
    };
    constexpr bool kEarly = kPlace == Subtraction::kBeforeCorrection;
    if (kEarly && subtracts) subtract_peaks();

    RowValues shift, correction;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float finite = finite_peak(highest.of[half]);
      correction.of[half] = fast_exp2((max_.of[half] - finite) * scale_log2);
      shift.of[half] = finite * (kEarly && subtracts ? 0.f : scale_log2);
      max_.of[half] = highest.of[half];
      sum_.of[half] *= correction.of[half];
    }
    if (!kEarly && __builtin_expect(subtracts, false)) {
      subtract_peaks();
      shift = {};
    }

#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores.values[i] = fast_exp2(fmaf(scores.values[i], scale_log2, -shift.of[half_of(i)]));
      sum_.of[half_of(i)] += scores.values[i];
    }
    return correction;
  }

  // The whole warp must call these two.
  TILE_DEVICE RowSum row_sum(int half) const { return {max_.of[half], quad_sum(sum_.of[half])}; }

  TILE_DEVICE SoftmaxResult finish(float scale_log2) const {
    return {{conclude(row_sum(0), scale_log2), conclude(row_sum(1), scale_log2)}};
  }

 private:
  RowValues max_{{minus_infinity(), minus_infinity()}};
  RowValues sum_{{0.f, 0.f}};  // This lane's share; the quad adds up only at the end.
};

// In a long row the maximum soon stops moving, and absorb() then returns ones.
TILE_DEVICE bool changes_any_row(const RowValues& correction) {
  return __any_sync(kWholeWarp, correction.of[0] != 1.f || correction.of[1] != 1.f);
}

}  // namespace tile_attn
