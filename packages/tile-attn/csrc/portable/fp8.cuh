// The decode kernel's products with a cache of 8-bit floats (e4m3). Keys and values are widened to
// fp16 on their way from shared memory to the tensor cores, which loses nothing.
//
// Of every 16 columns, a lane then holds four neighbours instead of two pairs. The queries are
// loaded in that order too, and the output is stored in it.
#pragma once

#include "portable/decode_inputs.cuh"

namespace tile_attn::portable {

// The low two bytes and the high two, each as a pair of fp16.
TILE_DEVICE uint2 widen(uint32_t bytes) {
  uint2 pairs;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
#else
  const auto from_top_bytes = [](uint32_t tops) {
    constexpr uint32_t kEachHalf = 0x10001;
    const uint32_t magnitude = tops >> 1 & 0x3f80 * kEachHalf;
    // NaN has all seven bits set, and so alone carries into the exponent's new top bit.
    const uint32_t nan = (magnitude + 0x80 * kEachHalf) & 0x4000 * kEachHalf;
    uint32_t pair = (tops & 0x8000 * kEachHalf) | magnitude | nan;
    // The exponents' biases differ by 8, and 0x5c00 is 256.
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c00 * kEachHalf));
    return pair;
  };
  pairs = {from_top_bytes(__byte_perm(bytes, 0, 0x1404)),
           from_top_bytes(__byte_perm(bytes, 0, 0x3424))};
#endif
  return pairs;
}

// A warp's 16 queries, in registers.
template <class Shape>
class Fp8Products : public WarpProducts {
 public:
  static constexpr int kSharedBytes = 0;

  template <class Element>
  using Weight = Fp16;

  template <class PointerOf>
  TILE_DEVICE Fp8Products(uint8_t*, int, int rows, int dim, PointerOf pointer_of) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of_half(half);
      const auto* fours = reinterpret_cast<const uint2*>(pointer_of(row) + 2 * lane_column());
#pragma unroll
      for (int column = 0; column < kDim; column += 16) {
        const uint2 four = row < rows && column < dim ? __ldg(fours + column / 4) : uint2{};
        queries_.pairs[column / 4 + half] = four.x;
        queries_.pairs[column / 4 + half + 2] = four.y;
      }
    }
  }

  // Turns the queries into fp16. A power of two first brings each to the top of that type's range,
  // so that only elements below 2^-28 of a query's largest can lose digits.
  template <class Element>
  TILE_DEVICE void prepare(const ForwardParams& params, int kv_head) {
    const float k_scale = __ldg(params.k_scales.data + kv_head * params.k_scales.stride);
    v_scale_ = __ldg(params.v_scales.data + kv_head * params.v_scales.stride);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0.f;
#pragma unroll
      for (int i = half; i < queries_.kSize; i += 2) {
        const float2 pair = Element::unpack(queries_.pairs[i]);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
      constexpr int kBias = 127, kTop = 14;
      const int shift = min(kTop + kBias - (__float_as_int(quad_max(largest)) >> 23), 64);
      const float gain = __int_as_float((kBias + shift) << 23);
      score_scale_.of[half] = k_scale * __int_as_float((kBias - shift) << 23);
#pragma unroll
      for (int i = half; i < queries_.kSize; i += 2) {
        const float2 pair = Element::unpack(queries_.pairs[i]);
        queries_.pairs[i] = Fp16::pack(pair.x * gain, pair.y * gain);
      }
    }
  }

  template <class Element>
  TILE_DEVICE void score(Accumulator<Shape::kKeys> (&scores)[1],
                         typename Shape::KeyTile tile) const {
    const uint32_t origin = tile.transposed_origin(0);
#pragma unroll
    for (int depth = 0; depth < kDim; depth += 32) {
#pragma unroll
      for (int key = 0; key < Shape::kKeys; key += 16) {
        uint32_t bytes[4];
        load_matrices(bytes, tile.step(origin, key, depth / 16));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2 pairs = widen(bytes[i]);
          const uint32_t b[] = {pairs.x, pairs.y};
          mma<Fp16>(scores[0].values + key / 2 + i / 2 * 4, queries_.pairs + depth / 4 + i % 2 * 4,
                    b);
        }
      }
    }
    scores[0].scale_rows(score_scale_);
  }

  // A transposing load moves two bytes at a time, so even and odd columns make separate products.
  template <class Element>
  static TILE_DEVICE void weigh(Accumulator<Shape::kDim> (&out)[1],
                                const Operand<Shape::kKeys> (&weights)[1],
                                typename Shape::KeyTile tile) {
    const uint32_t origin = tile.operand_origin(0);
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
#pragma unroll
      for (int column = 0; column < kDim; column += 32) {
        uint32_t bytes[4];
        load_matrices_transposed(bytes, tile.step(origin, key, (kDim + column) / 16));
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint2 early = widen(__byte_perm(bytes[i], 0, 0x3120));
          const uint2 late = widen(__byte_perm(bytes[i + 1], 0, 0x3120));
          const uint32_t even[] = {early.x, late.x}, odd[] = {early.y, late.y};
          float* sums = out[0].values + column / 2 + 4 * i;
          mma<Fp16>(sums, weights[0].pairs + key / 4, even);
          mma<Fp16>(sums + 4, weights[0].pairs + key / 4, odd);
        }
      }
    }
  }

  // Calls `store(column, low, high)` for each pair of neighbours in one of the lane's rows.
  template <class Store>
  TILE_DEVICE void for_each_pair(const Accumulator<Shape::kDim>& out, int half, Store store) const {
#pragma unroll
    for (int column = 0; column < kDim; column += 16) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const float* even = out.values + column / 2 + 2 * half + pair;
        store(column + 2 * (lane_column() + pair), even[0] * v_scale_, even[4] * v_scale_);
      }
    }
  }

 private:
  static constexpr int kDim = Shape::kDim;

  Operand<kDim> queries_;
  RowValues score_scale_;
  float v_scale_;
};

}  // namespace tile_attn::portable
