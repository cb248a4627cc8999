// Element types and scalar arithmetic.
#pragma once

#include <cstdint>
#include <type_traits>

#define TILE_DEVICE __device__ __forceinline__
#define TILE_HOST_DEVICE __host__ __device__ __forceinline__

namespace tile_attn {

constexpr float kLn2 = 0.6931471805599453f;
constexpr unsigned kWholeWarp = 0xffffffffu;

// Elements only ever travel in pairs, so tags replace CUDA's half types and their slow headers.
struct Fp16 {
  static TILE_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }

  static TILE_DEVICE float2 unpack(uint32_t pair) {
    float2 values;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
};

struct Bf16 {
  static TILE_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }

  static TILE_DEVICE float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
};

template <class Element>
constexpr bool kIsBf16 = std::is_same_v<Element, Bf16>;

TILE_HOST_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

TILE_DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

TILE_DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

TILE_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TILE_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TILE_DEVICE int lane_index() { return threadIdx.x % 32; }

// Broadcasting a value that the warp already agrees on lets the compiler use uniform registers.
TILE_DEVICE int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

TILE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace tile_attn
