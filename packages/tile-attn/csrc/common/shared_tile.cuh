// Shared-memory tiles of 16-bit elements, in the 128-byte swizzle that TMA and wgmma expect.
//
// A tile is a series of panels, each 64 columns wide. Within a panel, the 16-byte chunks of a row
// are permuted by the row's index, so that a column of 8 rows touches every bank once.
#pragma once

#include "common/fragment.cuh"

namespace tile_attn {

constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kSwizzleBytes = 8 * kPanelRowBytes;

// A lane's address as a sum that is left to the instruction that uses it. The swizzle changes only
// the lane's term, which is alike in all tiles, so a kernel that reads many saves registers.
struct SplitAddress {
  uint32_t of_warp;
  uint32_t of_lane;

  TILE_DEVICE SplitAddress operator+(int bytes) const { return {of_warp + bytes, of_lane}; }
  TILE_DEVICE SplitAddress operator^(int bits) const { return {of_warp, of_lane ^ bits}; }
  TILE_DEVICE operator uint32_t() const { return of_warp + of_lane; }
};

template <int kRows, int kColumns, class Address = uint32_t>
struct SharedTile {
  static_assert(kRows % 8 == 0);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  uint32_t address;  // A multiple of kSwizzleBytes.

  // The tile that lies `count` tiles further on.
  TILE_DEVICE SharedTile operator[](int count) const { return {address + count * kBytes}; }

  // What is left from a row, which is a multiple of 8, and from a panel on.
  TILE_DEVICE SharedTile from(int row, int panel = 0) const {
    return {address + panel * kPanelBytes + row * kPanelRowBytes};
  }

  // The address of columns 8 * index to 8 * index + 7 of a row.
  TILE_DEVICE uint32_t chunk(int row, int index) const {
    return address + index / 8 * kPanelBytes + row * kPanelRowBytes + (index ^ row) % 8 * 16;
  }

  // chunk(row + rows, index + chunks), given chunk(row, index). `rows` is a multiple of 8, and
  // `chunks` shares no bit with `index`. With constant steps this costs one instruction at most.
  template <class Origin>
  static TILE_DEVICE Origin step(Origin origin, int rows, int chunks) {
    return (origin ^ (chunks % 8 * 16)) + chunks / 8 * kPanelBytes + rows * kPanelRowBytes;
  }

  // This lane's address for moving the 16x16 block at (row, 0) to or from an Operand.
  TILE_DEVICE Address operand_origin(int row) const {
    if constexpr (kSplitsAddresses) {
      return {from(row).address, AtZero{}.operand_origin(0)};
    } else {
      return chunk(row + lane_index() % 16, lane_index() / 16);
    }
  }

  // The same for the block at (0, column), with its rows taken as the Operand's columns.
  TILE_DEVICE Address transposed_origin(int column) const {
    if constexpr (kSplitsAddresses) {
      return step(Address{address, AtZero{}.transposed_origin(0)}, 0, column / 8);
    } else {
      const int lane = lane_index();
      return chunk(lane % 8 + lane / 16 * 8, column / 8 + lane / 8 % 2);
    }
  }

  // `column` is a multiple of `kWidth`.
  template <int kWidth = kColumns>
  TILE_DEVICE Operand<kWidth> load_rows(int row, int column = 0) const {
    const Address origin = step(operand_origin(row), 0, column / 8);
    Operand<kWidth> result;
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      load_matrices(result.pairs + 4 * k, step(origin, 0, 2 * k));
    }
    return result;
  }

 private:
  static constexpr bool kSplitsAddresses = std::is_same_v<Address, SplitAddress>;
  using AtZero = SharedTile<kRows, kColumns>;  // Its addresses are the lanes' terms.
};

}  // namespace tile_attn
