// The softmax's part of the backward pass, on a warp's transposed tile: 16 keys by some queries.
#pragma once

#include "common/query_gradient.cuh"
#include "common/transform.cuh"

namespace tile_attn {

// Most tiles need neither hiding nor the peaks. With `kOneBranch`, they skip all that in one jump.
template <int kColumns, int kQueries, bool kGeneral, bool kOneBranch = false>
struct ScoreGradient {
  using Scores = Accumulator<kColumns>;
  using Transform = ScoreTransform<kColumns, Axis::kKeys, kGeneral>;

  const Problem& problem;
  const Transform transform;
  const Band& band;
  const int keys;
  const BlockStatistics<kQueries>& statistics;
  const int first_query;  // Within the block that the statistics describe.
  const bool subtracts_peaks;

  // The product that gives the weights' gradient adds to this, which spares a subtraction. But
  // dropout must come between the two.
  static TILE_DEVICE void start(Scores& gradient, const BlockStatistics<kQueries>& statistics,
                                int first_query) {
    for_each_column(statistics.minus_delta + first_query,
                    [&](int i, float value) { gradient.values[i] = kGeneral ? 0.f : value; });
  }

  // What can be done before the weights' gradient is there. A cap's derivative has no registers to
  // wait in, so with a cap that is nothing.
  TILE_DEVICE void begin(Scores& scores) const {
    if (!Transform::caps(problem)) exponentiate(scores);
  }

  // Leaves the weights that v's gradient needs, and turns their gradient into that of the scores.
  // Both still lack dropout's gain.
  TILE_DEVICE void finish(Scores& scores, Scores& gradient) const {
    if constexpr (kGeneral) centre(gradient);
    weigh(scores, gradient);
  }

  // The two halves of that. This one needs no scores, and serves a product that started from zero.
  TILE_DEVICE void centre(Scores& gradient) const {
    transform.drop(gradient, problem);
    for_each_column(statistics.minus_delta + first_query,
                    [&](int i, float value) { gradient.values[i] += value; });
  }

  // This one only multiplies the gradient.
  TILE_DEVICE void weigh(Scores& scores, Scores& gradient) const {
    if (Transform::caps(problem)) {
      cap_scores(scores, problem);
      const float inner = __fdividef(problem.scale, problem.softcap);
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        const float tanh = scores.values[i] * inner;
        gradient.values[i] *= fmaf(-tanh, tanh, 1.f);
      }
      exponentiate(scores);
    }
    // Using rounded weights here would free registers, but costs q's gradient its accuracy.
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) gradient.values[i] *= scores.values[i];
    transform.drop(scores, problem);
  }

 private:
  // Calls `visit(i, value)` with the value of the column of each of the thread's scores.
  template <class Visit>
  static TILE_DEVICE void for_each_column(const float* values, Visit visit) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(values + column_of(i) + lane_column());
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(i + j, j % 2 ? pair.y : pair.x);
    }
  }

  TILE_DEVICE bool needs_adjusting() const {
    return transform.biases_or_hides(problem, band) | (transform.row() + 16 > keys) |
           subtracts_peaks;
  }

  TILE_DEVICE void adjust(Scores& scores) const {
    transform.bias_and_hide(scores, problem, band);
    hide_rows(scores, transform.row(), keys);
    if (subtracts_peaks) {
      for_each_column(statistics.peak + first_query,
                      [&](int i, float peak) { scores.values[i] -= peak; });
    }
  }

  TILE_DEVICE void exponentiate(Scores& scores) const {
    if (!kOneBranch || needs_adjusting()) adjust(scores);
    const float scale_log2 = problem.scale_log2;
    for_each_column(statistics.shift + first_query, [&](int i, float shift) {
      scores.values[i] = fast_exp2(fmaf(scores.values[i], scale_log2, -shift));
    });
  }
};

}  // namespace tile_attn
