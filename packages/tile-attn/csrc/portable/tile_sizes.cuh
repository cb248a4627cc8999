// Tile sizes of the mma.sync kernels. Each table takes the first row that holds the problem.
#pragma once

#include "common/query_gradient.cuh"
#include "common/shared_tile.cuh"
#include "common/sizes.cuh"

namespace tile_attn::portable {

// What a block may use on compute capability 8.6, 8.9 and 12.0.
constexpr int kSharedLimit = 99 * 1024;

// A block of a short sequence mostly waits for its loads, so a multiprocessor must hold several.
constexpr int kShortBlocks = 4;

// Each of four warps owns `kSlabs` slabs of 16 query rows. A second slab halves the shared-memory
// reads for each product, where the registers allow it. Wide heads take four more warps, which have
// the second half of the columns.
template <int kDim_, int kSlabs_, int kKeys_, Variant kVariant>
struct ForwardShape {
  static constexpr int kDim = kDim_;
  static constexpr int kSlabs = kSlabs_;
  static constexpr int kKeys = kKeys_;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kWide = kDim > kMaxNarrowDim;
  static constexpr int kOwnDim = kWide ? kDim / 2 : kDim;
  static constexpr int kWarps = kWide ? 8 : 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kRows = 4 * 16 * kSlabs;
  static constexpr int kFewestBlocks =
      kRows == kShortLength && kDim <= kShortDim ? kShortBlocks : 1;

  using QueryTile = SharedTile<kRows, kDim>;
  using KeyTile = SharedTile<kKeys, kDim>;
};

template <Dim kDim, Slabs kSlabs, Keys kKeys, Variant kVariant>
using Forward = ForwardShape<int(kDim), int(kSlabs), int(kKeys), kVariant>;

template <class Run>
void with_forward_shape(const Problem& problem, Run run) {
  const int dim = widest_dim(problem);
  if (is_wide(problem)) return run(Forward<Dim{512}, Slabs{1}, Keys{32}, Variant::kGeneral>{});
  if (transforms_scores(problem)) {
    if (dim <= 64) return run(Forward<Dim{64}, Slabs{2}, Keys{64}, Variant::kGeneral>{});
    if (dim <= 128) return run(Forward<Dim{128}, Slabs{1}, Keys{64}, Variant::kGeneral>{});
    return run(Forward<Dim{256}, Slabs{1}, Keys{64}, Variant::kGeneral>{});
  }
  if (is_short(problem)) return run(Forward<Dim{64}, Slabs{1}, Keys{64}, Variant::kPlain>{});
  if (dim <= 64) return run(Forward<Dim{64}, Slabs{2}, Keys{64}, Variant::kPlain>{});
  if (dim <= 96) return run(Forward<Dim{96}, Slabs{2}, Keys{64}, Variant::kPlain>{});
  if (dim <= 128) return run(Forward<Dim{128}, Slabs{2}, Keys{48}, Variant::kPlain>{});
  return run(Forward<Dim{256}, Slabs{1}, Keys{64}, Variant::kPlain>{});
}

// Each warp computes the scores of a stack of `kSlabs` slabs of 16 keys, `kStep` queries at a time.
// Reads of shared memory bound the kernel, and a second slab nearly halves them. So where two slabs
// of the keys' gradients would fill the registers, a warp keeps some columns of only k's or v's.
// Where that leaves more warps than stacks, half of them compute the scores, and half their
// gradient. For wide heads, each computes half of a sum.
template <int kDim_, int kKeys_, int kSlabs_, int kQueries_, int kStep_, Variant kVariant>
struct BackwardShape {
  static constexpr int kDim = kDim_;
  static constexpr int kKeys = kKeys_;
  static constexpr int kSlabs = kSlabs_;
  static constexpr int kQueries = kQueries_;
  static constexpr int kStep = kStep_;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kSplitsDim = kDim >= 2 * kPanelColumns;
  static constexpr int kOwnGradients = kSplitsDim ? 1 : 2;
  // A square of the gradient takes the fewest reads, and the registers hold one of a panel's width.
  static constexpr int kGradientSlabs = kSplitsDim ? (kKeys < 64 ? kKeys / 16 : 4) : kSlabs;
  static constexpr int kOwnDim =
      kSplitsDim ? kPanelColumns * kPanelColumns / (16 * kGradientSlabs) : kDim;
  static constexpr int kWarps = 2 * kKeys * kDim / (kOwnGradients * 16 * kGradientSlabs * kOwnDim);
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kStacks = kKeys / (16 * kSlabs);
  static constexpr int kParts = kWarps / kStacks;  // The warps that share the scores of one stack.
  static constexpr bool kWide = kDim > kMaxNarrowDim;
  static constexpr int kOwnDepth = kWide ? kDim / 2 : kDim;
  static constexpr int kOwnQueries = kWide ? kQueries : kQueries / kParts;
  // Shared memory has no room for the values of wider heads.
  static constexpr bool kValuesInRegisters = kDim > 64;
  // Atomics in one burst would stall all warps, so q's gradient is added in runs of columns. Where
  // registers are to spare, the runs are unrolled, and share their reads.
  static constexpr int kRuns = kSplitsDim && !kWide ? 2 : 1;
  static constexpr bool kUnrollsRuns = kRuns > 1 && kDim <= 128 && !kGeneral;
  // The last queries of a block whose product waits in registers until the next loads have started.
  static constexpr int kLateQueries = kSplitsDim && !kWide ? 16 : 0;
  // One tile holds all keys, so q's gradient needs no sums.
  static constexpr bool kShort = kDim <= kShortDim && kKeys == kShortLength;
  static constexpr int kFewestBlocks = kShort ? kShortBlocks : 1;

  using QueryTile = SharedTile<kQueries, kDim, SplitAddress>;
  using KeyTile = SharedTile<kKeys, kDim, SplitAddress>;
  // The scores' gradient and, if warps share out the head dim, the weights beside it.
  using ScoreTile = SharedTile<kKeys, kSplitsDim ? 2 * kQueries : kQueries, SplitAddress>;
  using Sums = SumLayout<kQueries, kDim, Family::kPortable>;
};

template <Dim kDim, Keys kKeys, Slabs kSlabs, Queries kQueries, Step kStep, Variant kVariant>
using Backward =
    BackwardShape<int(kDim), int(kKeys), int(kSlabs), int(kQueries), int(kStep), kVariant>;

template <class Run>
void with_backward_shape(const Problem& problem, Run run) {
  const int dim = widest_dim(problem);
  if (is_wide(problem))
    return run(Backward<Dim{512}, Keys{32}, Slabs{1}, Queries{16}, Step{16}, Variant::kGeneral>{});
  if (transforms_scores(problem)) {
    if (dim <= 64)
      return run(
          Backward<Dim{64}, Keys{128}, Slabs{2}, Queries{64}, Step{16}, Variant::kGeneral>{});
    if (dim <= 128)
      return run(
          Backward<Dim{128}, Keys{128}, Slabs{1}, Queries{64}, Step{32}, Variant::kGeneral>{});
    return run(Backward<Dim{256}, Keys{64}, Slabs{1}, Queries{32}, Step{16}, Variant::kGeneral>{});
  }
  if (is_short(problem))
    return run(Backward<Dim{64}, Keys{64}, Slabs{1}, Queries{64}, Step{32}, Variant::kPlain>{});
  if (dim <= 64)
    return run(Backward<Dim{64}, Keys{128}, Slabs{2}, Queries{64}, Step{32}, Variant::kPlain>{});
  if (dim <= 96)
    return run(Backward<Dim{96}, Keys{128}, Slabs{1}, Queries{64}, Step{64}, Variant::kPlain>{});
  if (dim <= 128)
    return run(Backward<Dim{128}, Keys{128}, Slabs{1}, Queries{64}, Step{32}, Variant::kPlain>{});
  return run(Backward<Dim{256}, Keys{64}, Slabs{1}, Queries{32}, Step{16}, Variant::kPlain>{});
}

enum class CacheType { kLikeQueries, kFp8 };

// `kSlabs` warps own 16 query rows each, and share `kStages` blocks of `kKeys` keys in flight.
template <int kDim_, int kSlabs_, int kKeys_, int kStages_, Variant kVariant, CacheType kCache>
struct DecodeShape {
  static constexpr int kDim = kDim_;
  static constexpr int kSlabs = kSlabs_;
  static constexpr int kKeys = kKeys_;
  static constexpr int kStages = kStages_;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr int kRows = 16 * kSlabs;
  // Two warps share a wide slab, and each keeps half of the output's columns.
  static constexpr bool kWide = kDim > kMaxNarrowDim;
  static constexpr int kOwnDim = kWide ? kMaxNarrowDim : kDim;
  static constexpr int kWarps = kWide ? 2 * kSlabs : kSlabs;
  // A latent cache's values are the first columns of its keys.
  static constexpr bool kLatent = kDim == kMaxLatentDim;
  // A row of a tile has room for an fp8 key, and for its value after it.
  static constexpr bool kFp8 = kCache == CacheType::kFp8;
  // Only `attention` takes a mask, and only `decode` those two kinds of cache.
  static constexpr bool kMasks = kGeneral && !kLatent && !kFp8;
  static constexpr int kTilesPerStage = kLatent || kFp8 ? 1 : 2;
  // Left to itself, which zero asks for, ptxas saves registers in these loops, and slows them down.
  static constexpr int kFewestBlocks = kWarps == 1 ? 1 : kDim == 64 ? 3 : 0;
  // On a multiprocessor, where the registers run out before shared memory does.
  static constexpr int kMostBlocks = kWarps == 8 ? 1 : kFp8 ? (kDim == 64 ? 12 : 8) / kWarps : 32;

  using QueryTile = SharedTile<kRows, kDim>;
  using KeyTile = SharedTile<kKeys, kDim>;
  static constexpr int kBytesInFlight = kTilesPerStage * kStages * KeyTile::kBytes;
};

template <Dim kDim, Slabs kSlabs, Keys kKeys, Stages kStages, Variant kVariant,
          CacheType kCache = CacheType::kLikeQueries>
using Decode = DecodeShape<int(kDim), int(kSlabs), int(kKeys), int(kStages), kVariant, kCache>;

template <Dim kDim, Slabs kSlabs, Keys kKeys, Stages kStages>
using Fp8Decode = Decode<kDim, kSlabs, kKeys, kStages, Variant::kGeneral, CacheType::kFp8>;

// Even a branch around the transform, or around mixed batches, slows down a single warp. Several
// warps hide it.
template <class Run>
void with_decode_shape(const ForwardParams& params, Run run) {
  const Problem& problem = params.problem;
  const int dim = widest_dim(problem);
  // Each warp widens fp8 keys for itself, so they share a block only if all of them have work.
  const bool has_spare_room = params.portions.follows && params.division == Division::kByBatch;
  if (params.k_scales.data && stacked_rows(params) > 32 && !has_spare_room) {
    if (dim <= 64) return run(Fp8Decode<Dim{64}, Slabs{4}, Keys{64}, Stages{6}>{});
    if (dim <= 128) return run(Fp8Decode<Dim{128}, Slabs{4}, Keys{64}, Stages{4}>{});
    return run(Fp8Decode<Dim{256}, Slabs{4}, Keys{32}, Stages{5}>{});
  }
  if (params.k_scales.data) {
    if (dim <= 64) return run(Fp8Decode<Dim{64}, Slabs{1}, Keys{32}, Stages{2}>{});
    if (dim <= 128) return run(Fp8Decode<Dim{128}, Slabs{1}, Keys{32}, Stages{3}>{});
    return run(Fp8Decode<Dim{256}, Slabs{1}, Keys{16}, Stages{3}>{});
  }
  if (problem.cache.latent)
    return run(Decode<Dim{576}, Slabs{4}, Keys{32}, Stages{2}, Variant::kGeneral>{});
  if (is_wide(problem) && has_tall_groups(params))
    return run(Decode<Dim{512}, Slabs{4}, Keys{16}, Stages{2}, Variant::kGeneral>{});
  if (is_wide(problem))
    return run(Decode<Dim{512}, Slabs{1}, Keys{16}, Stages{2}, Variant::kGeneral>{});
  if (has_tall_groups(params)) {
    if (dim <= 64) return run(Decode<Dim{64}, Slabs{4}, Keys{64}, Stages{3}, Variant::kGeneral>{});
    if (dim <= 128)
      return run(Decode<Dim{128}, Slabs{4}, Keys{32}, Stages{3}, Variant::kGeneral>{});
    return run(Decode<Dim{256}, Slabs{4}, Keys{32}, Stages{2}, Variant::kGeneral>{});
  }
  // Rows that are divided alone take the kernel that they would take in a mixed batch.
  if (transforms_scores(problem) || params.portions.list || params.division == Division::kByRow) {
    if (dim <= 64) return run(Decode<Dim{64}, Slabs{1}, Keys{32}, Stages{3}, Variant::kGeneral>{});
    if (dim <= 128)
      return run(Decode<Dim{128}, Slabs{1}, Keys{32}, Stages{3}, Variant::kGeneral>{});
    return run(Decode<Dim{256}, Slabs{1}, Keys{16}, Stages{3}, Variant::kGeneral>{});
  }
  if (dim <= 64) return run(Decode<Dim{64}, Slabs{1}, Keys{32}, Stages{3}, Variant::kPlain>{});
  if (dim <= 128) return run(Decode<Dim{128}, Slabs{1}, Keys{32}, Stages{3}, Variant::kPlain>{});
  return run(Decode<Dim{256}, Slabs{1}, Keys{16}, Stages{3}, Variant::kPlain>{});
}

}  // namespace tile_attn::portable
