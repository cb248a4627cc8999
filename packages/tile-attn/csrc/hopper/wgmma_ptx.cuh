// The wgmma instruction, for each tile width in use. Inline PTX must name every register of the
// accumulator, hence the macros.
#pragma once

#include "common/fragment.cuh"

namespace tile_attn::hopper {

// sum[64 x kColumns] = a[64 x 16] * b[16 x kColumns] + (accumulate ? sum : 0), asynchronously.
// `a` is four registers or a descriptor, and `b` a descriptor. Descriptors are passed as their low
// word. The high word says 128-byte swizzle and 1024 bytes between groups of 8 rows, unless
// `kLayoutA` gives another.
template <int kColumns>
struct Wgmma;

// clang-format off
#define TILE_NAMES_16 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TILE_NAMES_32 TILE_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TILE_NAMES_40 TILE_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TILE_NAMES_48 TILE_NAMES_40 \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TILE_NAMES_64 TILE_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TILE_NAMES_96 TILE_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TILE_NAMES_128 TILE_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103" \
  ", %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"

#define TILE_EIGHT(i) \
  "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), \
  "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define TILE_SUMS_16 TILE_EIGHT(0), TILE_EIGHT(8)
#define TILE_SUMS_32 TILE_SUMS_16, TILE_EIGHT(16), TILE_EIGHT(24)
#define TILE_SUMS_40 TILE_SUMS_32, TILE_EIGHT(32)
#define TILE_SUMS_48 TILE_SUMS_40, TILE_EIGHT(40)
#define TILE_SUMS_64 TILE_SUMS_48, TILE_EIGHT(48), TILE_EIGHT(56)
#define TILE_SUMS_96 TILE_SUMS_64, TILE_EIGHT(64), TILE_EIGHT(72), TILE_EIGHT(80), TILE_EIGHT(88)
#define TILE_SUMS_128 TILE_SUMS_96, TILE_EIGHT(96), TILE_EIGHT(104), TILE_EIGHT(112), TILE_EIGHT(120)

#define TILE_OPEN(B, ACCUMULATE) \
  "{ .reg .b64 a, b; .reg .pred p;\n" \
  "mov.b64 b, {" B ", 0x40000040}; setp.ne.b32 p, " ACCUMULATE ", 0;\n"
#define TILE_OPCODE(COLUMNS, SIZE, TYPE) \
  "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" TILE_NAMES_##SIZE "}, "

#define TILE_FROM_SHARED(TYPE, COLUMNS, SIZE, B, ACCUMULATE, FLIP_B, A, FLIP_A, LAYOUT_A) \
  asm volatile(TILE_OPEN(B, ACCUMULATE) "mov.b64 a, {" A ", " LAYOUT_A "};\n" \
               TILE_OPCODE(COLUMNS, SIZE, TYPE) "a, b, p, 1, 1, " FLIP_A ", " FLIP_B "; }" \
               : TILE_SUMS_##SIZE \
               : "r"(b), "r"(int{accumulate}), "n"(int{kFlipB}), "r"(a), "n"(int{kFlipA}), \
                 "n"(kLayoutA))

#define TILE_FROM_REGISTERS(TYPE, COLUMNS, SIZE, B, ACCUMULATE, FLIP_B, A0, A1, A2, A3) \
  asm volatile(TILE_OPEN(B, ACCUMULATE) TILE_OPCODE(COLUMNS, SIZE, TYPE) \
               "{" A0 ", " A1 ", " A2 ", " A3 "}, b, p, 1, 1, " FLIP_B "; }" \
               : TILE_SUMS_##SIZE \
               : "r"(b), "r"(int{accumulate}), "n"(int{kFlipB}), \
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

// N0 to N6 name the seven operands that follow the accumulator.
#define TILE_WGMMA(COLUMNS, SIZE, N0, N1, N2, N3, N4, N5, N6) \
  template <> \
  struct Wgmma<COLUMNS> { \
    template <class Element, bool kFlipA, bool kFlipB, uint32_t kLayoutA = 0x40000040> \
    static TILE_DEVICE void issue(float* sum, uint32_t a, uint32_t b, bool accumulate) { \
      if constexpr (kIsBf16<Element>) \
        TILE_FROM_SHARED("bf16", COLUMNS, SIZE, N0, N1, N2, N3, N4, N5); \
      else TILE_FROM_SHARED("f16", COLUMNS, SIZE, N0, N1, N2, N3, N4, N5); \
    } \
    template <class Element, bool kFlipB> \
    static TILE_DEVICE void issue(float* sum, const uint32_t* a, uint32_t b, bool accumulate) { \
      if constexpr (kIsBf16<Element>) \
        TILE_FROM_REGISTERS("bf16", COLUMNS, SIZE, N0, N1, N2, N3, N4, N5, N6); \
      else TILE_FROM_REGISTERS("f16", COLUMNS, SIZE, N0, N1, N2, N3, N4, N5, N6); \
    } \
  };

TILE_WGMMA(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
TILE_WGMMA(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
TILE_WGMMA(80, 40, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
TILE_WGMMA(96, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
TILE_WGMMA(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
TILE_WGMMA(192, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
TILE_WGMMA(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on

}  // namespace tile_attn::hopper
