// Whole-tile loads and products for the mma.sync kernels.
#pragma once

#include "common/epilogue.cuh"
#include "common/shared_tile.cuh"
#include "portable/ptx.cuh"

namespace tile_attn::portable {

// One head of one sequence in global memory.
struct Matrix {
  const uint16_t* origin;
  int64_t row_stride;
  int rows;
  int columns;

  static TILE_DEVICE Matrix of(const View& view, int batch, Span span, int head, int dim) {
    return {row_pointer(view, batch, span.start, head), view.row_stride, span.length, dim};
  }
};

// Starts copying the matrix from `row` on. What lies outside it becomes zero.
template <int kThreads, int kRows, int kColumns, class Address>
TILE_DEVICE void load_tile(SharedTile<kRows, kColumns, Address> tile, const Matrix& matrix,
                           int row) {
  constexpr int kRowsPerPass = kThreads / 8 < kRows ? kThreads / 8 : kRows;
  constexpr int kLanes = kThreads / kRowsPerPass, kWidth = 8 * kLanes;
  const int own_row = threadIdx.x / kLanes;
  const int own_chunk = threadIdx.x % kLanes;
  const uint32_t target = tile.chunk(own_row, own_chunk);
  const uint16_t* source = matrix.origin + (row + own_row) * matrix.row_stride + 8 * own_chunk;

  const auto copy = [&](auto present) {
#pragma unroll
    for (int r = 0; r < kRows; r += kRowsPerPass, source += kRowsPerPass * matrix.row_stride) {
#pragma unroll
      for (int c = 0; c < kColumns; c += kWidth) {
        copy_async(tile.step(target, r, c / 8), source + c, present(r, c));
      }
    }
  };
  if (row >= 0 && row + kRows <= matrix.rows && matrix.columns == kColumns) {
    copy([&](int, int c) { return c + kWidth <= kColumns || 8 * own_chunk + c < kColumns; });
  } else {
    copy([&](int r, int c) {
      return within(row + own_row + r, matrix.rows) && 8 * own_chunk + c < matrix.columns;
    });
  }
}

// Writes a warp's 16 rows at (row, column) of a tile. `column` is a multiple of their width.
template <int kRows, int kColumns, int kWidth, class Address>
TILE_DEVICE void write_rows(SharedTile<kRows, kColumns, Address> tile, int row, int column,
                            const Operand<kWidth>& rows) {
  const uint32_t origin = tile.chunk(row + row_of_half(0), column / 8) + 2 * lane_column();
#pragma unroll
  for (int i = 0; i < rows.kSize; ++i) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(tile.step(origin, i % 2 * 8, i / 2)),
                 "r"(rows.pairs[i])
                 : "memory");
  }
}

// scores += q[row : row + 16 * kSlabs] * transpose(k[:kKeys]). A slab is 16 rows.
template <class Element, int kSlabs, int kRows, int kKeys, int kTileKeys, int kDim, class Address>
TILE_DEVICE void multiply_keys(Accumulator<kKeys> (&scores)[kSlabs],
                               SharedTile<kRows, kDim, Address> q, int row,
                               SharedTile<kTileKeys, kDim, Address> k) {
  const Address q_origin = q.operand_origin(row);
  const Address k_origin = k.transposed_origin(0);
#pragma unroll
  for (int depth = 0; depth < kDim; depth += 16) {
    uint32_t a[kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      load_matrices(a[slab], q.step(q_origin, 16 * slab, depth / 8));
    }
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t b[4];
      load_matrices(b, k.step(k_origin, key, depth / 8));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma<Element>(scores[slab].values + key / 2, a[slab], b);
        mma<Element>(scores[slab].values + key / 2 + 4, a[slab], b + 2);
      }
    }
  }
}

// The same for slabs that are already in registers, and k's columns from `column` on. That is a
// multiple of 32.
template <class Element, int kSlabs, int kKeys, int kDim, int kTileKeys, int kTileDim,
          class Address>
TILE_DEVICE void multiply_keys(Accumulator<kKeys> (&scores)[kSlabs],
                               const Operand<kDim> (&q)[kSlabs],
                               SharedTile<kTileKeys, kTileDim, Address> k, int column = 0) {
  const Address origins[] = {k.transposed_origin(column), k.transposed_origin(column + 32)};
#pragma unroll
  for (int depth = 0; depth < kDim; depth += 16) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t b[4];
      load_matrices(b, k.step(origins[depth / 32 % 2], key, (depth / 64 * 64 + depth % 32) / 8));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma<Element>(scores[slab].values + key / 2, q[slab].pairs + depth / 4, b);
        mma<Element>(scores[slab].values + key / 2 + 4, q[slab].pairs + depth / 4, b + 2);
      }
    }
  }
}

// out += weights * v[:kKeys, first : first + kDim], where `first` is a multiple of kDim.
template <class Element, int kSlabs, int kKeys, int kDim, int kTileKeys, int kTileDim,
          class Address>
TILE_DEVICE void multiply_values(Accumulator<kDim> (&out)[kSlabs],
                                 const Operand<kKeys> (&weights)[kSlabs],
                                 SharedTile<kTileKeys, kTileDim, Address> v, int first = 0) {
  const Address origin = v.step(v.operand_origin(0), 0, first / 8);
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
    for (int column = 0; column < kDim; column += 16) {
      uint32_t b[4];
      load_matrices_transposed(b, v.step(origin, key, column / 8));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma<Element>(out[slab].values + column / 2, weights[slab].pairs + key / 4, b);
        mma<Element>(out[slab].values + column / 2 + 4, weights[slab].pairs + key / 4, b + 2);
      }
    }
  }
}

}  // namespace tile_attn::portable
