// What lies between a product and its weight: the cap, ALiBi, a boolean mask and dropout. Each
// kernel is compiled twice. The plain one has none of this, and the general one branches on each.
//
// Scores stay raw, that is, not yet scaled. So the softmax is the same with and without all this.
#pragma once

#include "common/mask_table.cuh"

namespace tile_attn {

// Replaces each scaled score s by softcap * tanh(s / softcap). The cap magnifies any error in the
// tanh, so the hardware's approximation will not do.
template <int kColumns>
TILE_DEVICE void cap_scores(Accumulator<kColumns>& scores, const Problem& problem) {
  // Near zero the exponential form loses its digits, and two terms of the series are enough.
  constexpr float kSeriesLimit = 0.125f;
  constexpr float kPerTanh = 2 * kLog2E;
  const float to_exponent = kPerTanh * __fdividef(problem.scale, problem.softcap);
  const float cap = __fdividef(problem.softcap, problem.scale);
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const float x = scores.values[i] * to_exponent;
    const float series = scores.values[i] * fmaf(x * x, -1 / (3 * kPerTanh * kPerTanh), 1.f);
    const float capped = fmaf(fast_reciprocal(fast_exp2(x) + 1.f), -2 * cap, cap);
    scores.values[i] = fabsf(x) < kSeriesLimit ? series : capped;
  }
}

// ALiBi's slope, in raw scores for each step from the diagonal.
TILE_DEVICE float raw_slope(const Problem& problem, int sequence, int head) {
  const Slopes& slopes = problem.slopes;
  return __fdividef(__ldg(slopes.data + sequence * slopes.batch_stride + head * slopes.head_stride),
                    problem.scale);
}

// `offset` is how far the tile's first column lies past the diagonal, in each of the two rows.
template <int kColumns>
TILE_DEVICE void subtract_distances(Accumulator<kColumns>& scores, RowValues slope,
                                    RowValues offset) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const float distance = offset.of[half_of(i)] + lane_column() + column_of(i);
    scores.values[i] = fmaf(-slope.of[half_of(i)], fabsf(distance), scores.values[i]);
  }
}

// Seven rounds of Philox 2x32 with a fixed key: a permutation of 64 bits that looks random.
TILE_DEVICE uint2 scramble(uint2 counter) {
#pragma unroll
  for (uint32_t round = 1; round <= 7; ++round) {
    uint2 product;  // In C++, this would cost an addition too.
    asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, 0xD256D193; mov.b64 {%0, %1}, wide; }"
        : "=r"(product.x), "=r"(product.y)
        : "r"(counter.x));
    counter = {product.y ^ counter.y ^ round * 0x9E3779B9u, product.x};
  }
  return counter;
}

// Which weights dropout keeps in a warp's tile at (row, column). One draw serves queries q and
// q + 8 with keys k and k + 8, since one lane holds all four whether or not the tile is transposed.
// Each of its words serves one of the queries, and each half of that word one of the keys.
template <int kColumns, Axis kAxis>
class KeptWeights {
 public:
  KeptWeights() = default;

  TILE_DEVICE KeptWeights(const Problem& problem, int sequence, int head, int row, int column)
      : words_{} {
    const uint2 seed = __ldg(reinterpret_cast<const uint2*>(problem.dropout.seed));
    const uint2 start = scramble({seed.x + sequence, seed.y + head});
    const uint32_t own_row = (kOverKeys ? start.y : start.x) + row + row_of_half(0);
    const uint32_t own_column = (kOverKeys ? start.x : start.y) + column + lane_column();
#pragma unroll
    for (int draw = 0; draw < kColumns / 8; ++draw) {
      const uint32_t other = own_column + column_of(draw / 2 * 8 + draw % 2);
      const uint2 random = scramble(kOverKeys ? uint2{other, own_row} : uint2{own_row, other});
#pragma unroll
      for (int late_query = 0; late_query < 2; ++late_query) {
        // One subtraction compares both halves: a top bit survives if the bits below are enough.
        const uint32_t topped = (late_query ? random.y : random.x) | kEachHalf << kDropoutBits;
        const uint32_t tops = topped - kEachHalf * problem.dropout.threshold;
        const int bit = draw % 8 * 2 + late_query;
        words_[draw / 8] |= tops >> (kDropoutBits - bit) & kEachHalf << bit;
      }
    }
  }

  TILE_DEVICE void zero_the_rest(Accumulator<kColumns>& tile) const {
#pragma unroll
    for (int i = 0; i < tile.kSize; ++i) {
      const int draw = i / 8 * 2 + i % 2, late_row = half_of(i), late_column = i / 4 % 2;
      const int late_query = kOverKeys ? late_column : late_row;
      const int late_key = kOverKeys ? late_row : late_column;
      const int bit = draw % 8 * 2 + late_query + 16 * late_key;
      if (!(words_[draw / 8] & 1u << bit)) tile.values[i] = 0.f;
    }
  }

 private:
  static constexpr bool kOverKeys = kAxis == Axis::kKeys;
  static constexpr uint32_t kEachHalf = 0x10001;

  uint32_t words_[LaneBits<kColumns>::kWords];
};

// The transform of one warp's tile at (row, column), whose rows are queries or keys. Making it
// needs no scores, so a kernel can do that while it waits for them.
template <int kColumns, Axis kAxis, bool kGeneral>
class ScoreTransform {
 public:
  using Scores = Accumulator<kColumns>;

  ScoreTransform() = default;

  TILE_DEVICE ScoreTransform(const Problem& problem, const MaskTable& table, const Tile& tile,
                             int head, int row, int column, bool partial)
      : row_(row), column_(column), partial_(partial) {
    if constexpr (kGeneral) {
      if (partial) visible_ = table.read<kColumns>(tile.batch, head, row, column);
      if (problem.slopes.data) {
        const int excess = tile.keys.length - tile.queries.length;
        slope_ = raw_slope(problem, sequence_of(problem, tile), head);
        offset_ = column - row - row_of_half(0) - (kAxis == Axis::kKeys ? -excess : excess);
      }
      if (problem.dropout.seed) {
        kept_ = {problem, sequence_of(problem, tile), head, row, column};
      }
    }
  }

  TILE_DEVICE int row() const { return row_; }

  static TILE_DEVICE bool caps(const Problem& problem) { return kGeneral && problem.softcap > 0.f; }

  TILE_DEVICE bool biases_or_hides(const Problem& problem, const Band& band) const {
    return (kGeneral && (partial_ || problem.slopes.data)) | band.cuts<kColumns>(row_, column_);
  }

  // All that follows the cap.
  TILE_DEVICE void bias_and_hide(Scores& scores, const Problem& problem, const Band& band) const {
    if constexpr (kGeneral) {
      if (problem.slopes.data) {
        subtract_distances(scores, {{slope_, slope_}}, {{offset_, offset_ - 8.f}});
      }
      if (partial_) visible_.hide_the_rest(scores);
    }
    band.apply(scores, row_, column_);
  }

  TILE_DEVICE void apply(Scores& scores, const Problem& problem, const Band& band) const {
    if (caps(problem)) cap_scores(scores, problem);
    bias_and_hide(scores, problem, band);
  }

  // What is kept must also be multiplied by dropout's gain, which is left to the results.
  TILE_DEVICE void drop(Scores& values, const Problem& problem) const {
    if (kGeneral && problem.dropout.seed) kept_.zero_the_rest(values);
  }

 private:
  int row_, column_;
  bool partial_;
  float slope_, offset_;
  LaneBits<kColumns> visible_;
  KeptWeights<kColumns, kAxis> kept_;
};

template <bool kGeneral>
TILE_DEVICE float dropout_gain(const Problem& problem) {
  return kGeneral ? problem.dropout.gain : 1.f;
}

}  // namespace tile_attn
