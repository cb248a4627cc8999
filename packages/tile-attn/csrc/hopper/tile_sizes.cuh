// Tile sizes of the wgmma kernels. Each table takes the first row that holds the problem.
#pragma once

#include "common/query_gradient.cuh"
#include "common/shared_tile.cuh"
#include "common/sizes.cuh"
#include "hopper/barrier.cuh"
#include "portable/tile_sizes.cuh"

namespace tile_attn::hopper {

constexpr int kSharedLimit = 227 * 1024;

// `kGroups` consumer warpgroups own 64 query rows each, and share blocks of `kKeys` keys.
template <int kDim_, int kValueDim_, int kGroups_, int kKeys_, int kKeyStages_, int kValueStages_,
          Variant kVariant>
struct ForwardShape {
  static constexpr int kDim = kDim_;
  static constexpr int kValueDim = kValueDim_;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr int kGroups = kGroups_;
  static constexpr int kKeys = kKeys_;
  static constexpr int kKeyStages = kKeyStages_;
  static constexpr int kValueStages = kValueStages_;
  static constexpr int kRows = kGroups * kWarpgroupRows;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 160;

  using QueryTile = SharedTile<kWarpgroupRows, kDim>;
  using KeyTile = SharedTile<kKeys, kDim>;
  using ValueTile = SharedTile<kKeys, kValueDim>;
  using OutputTile = SharedTile<16, kValueDim>;

  static constexpr bool kWide = kDim > kMaxNarrowDim;
  static constexpr bool kBoundByProducts = kDim > 128;
  // Groups may work a block apart where the tile is taller than a block, and the rings are deep.
  static constexpr bool kStaggers = kRows > kKeys&& kKeyStages >= 4 && kValueStages >= 4;
  static_assert(!(kStaggers && kGeneral), "a mask's blocks are not consecutive");
  // Where they fit: it spares shared memory's bandwidth, and frees their buffer for the next job.
  static constexpr bool kQueriesInRegisters = kGroups == 2 && kDim <= (kGeneral ? 64 : 128);
  // The output leaves by TMA where shared memory has room for it.
  static constexpr bool kStagesOutput = kGroups * (QueryTile::kBytes + 4 * OutputTile::kBytes) +
                                            kKeyStages * KeyTile::kBytes +
                                            kValueStages * ValueTile::kBytes <
                                        kSharedLimit;
};

template <Dim kDim, ValueDim kValueDim, Groups kGroups, Keys kKeys, KeyStages kKeyStages,
          ValueStages kValueStages, Variant kVariant>
using Forward = ForwardShape<int(kDim), int(kValueDim), int(kGroups), int(kKeys), int(kKeyStages),
                             int(kValueStages), kVariant>;

// Tiles of 192 queries by 96 keys can waste more on short sequences than a dim of 96 saves on 128.
inline bool fills_tall_tiles(const Problem& problem) {
  const auto work = [&](int rows, int keys, int dim) {
    return 1.f * ceil_div(problem.q_len, rows) * rows * ceil_div(problem.k_len, keys) * keys * dim;
  };
  return work(192, 96, 96) < work(128, 128, 128);
}

template <class Run>
void with_forward_shape(const Problem& problem, Run run) {
  const int dim = widest_dim(problem);
  if (is_wide(problem))
    return run(Forward<Dim{512}, ValueDim{256}, Groups{2}, Keys{32}, KeyStages{2}, ValueStages{2},
                       Variant::kGeneral>{});
  if (transforms_scores(problem) || problem.cache.lengths) {
    if (dim <= 64)
      return run(Forward<Dim{64}, ValueDim{64}, Groups{2}, Keys{128}, KeyStages{4}, ValueStages{4},
                         Variant::kGeneral>{});
    if (dim <= 128)
      return run(Forward<Dim{128}, ValueDim{128}, Groups{2}, Keys{128}, KeyStages{3},
                         ValueStages{2}, Variant::kGeneral>{});
    return run(Forward<Dim{256}, ValueDim{256}, Groups{2}, Keys{80}, KeyStages{2}, ValueStages{2},
                       Variant::kGeneral>{});
  }
  if (dim <= 64)
    return run(Forward<Dim{64}, ValueDim{64}, Groups{3}, Keys{128}, KeyStages{4}, ValueStages{4},
                       Variant::kPlain>{});
  if (dim <= 96 && fills_tall_tiles(problem))
    return run(Forward<Dim{96}, ValueDim{96}, Groups{3}, Keys{96}, KeyStages{3}, ValueStages{2},
                       Variant::kPlain>{});
  if (dim <= 128)
    return run(Forward<Dim{128}, ValueDim{128}, Groups{2}, Keys{128}, KeyStages{3}, ValueStages{2},
                       Variant::kPlain>{});
  if (dim <= 192 && problem.v_dim <= 128)
    return run(Forward<Dim{192}, ValueDim{128}, Groups{2}, Keys{128}, KeyStages{2}, ValueStages{2},
                       Variant::kPlain>{});
  if (dim <= 192)
    return run(Forward<Dim{192}, ValueDim{192}, Groups{2}, Keys{96}, KeyStages{2}, ValueStages{2},
                       Variant::kPlain>{});
  return run(Forward<Dim{256}, ValueDim{256}, Groups{2}, Keys{80}, KeyStages{2}, ValueStages{2},
                     Variant::kPlain>{});
}

// Two consumer warpgroups keep the gradients of `kKeys` keys in registers while blocks of
// `kQueries` queries stream past. Each owns 64 of the keys or, where the registers allow only 64
// keys in all, one of the two gradients.
template <int kDim_, int kValueDim_, int kKeys_, int kQueries_, int kStep_, int kStages_,
          int kKeyStages_, Variant kVariant>
struct BackwardShape {
  static constexpr int kDim = kDim_;
  static constexpr int kValueDim = kValueDim_;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr int kKeys = kKeys_;
  static constexpr int kQueries = kQueries_;
  static constexpr int kStep = kStep_;  // The queries whose scores fit the registers: all, or half.
  static constexpr int kStages = kStages_;
  static constexpr int kKeyStages = kKeyStages_;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kProducerRegisters = 24;
  static constexpr int kConsumerRegisters = 240;
  static constexpr bool kSharesKeys = kKeys == kWarpgroupRows;
  // Whether tiles can go in either order. The kernels that are shortest of registers lose about a
  // tenth of their speed to a direction that is known only at run time.
  static constexpr bool kCanTurn = kDim <= 128 || (!kGeneral && kStep == kQueries);

  using QueryTile = SharedTile<kQueries, kDim>;
  using KeyTile = SharedTile<kKeys, kDim>;
  using OutputTile = SharedTile<kQueries, kValueDim>;
  using ValueTile = SharedTile<kKeys, kValueDim>;
  using ScoreTile = SharedTile<kKeys, kQueries>;
  using Sums = SumLayout<kQueries, kDim, Family::kHopper>;

  // The groups take turns with the parts of q's gradient. A part is 64 queries by one panel or, if
  // those are odd in number, by half of one.
  static constexpr int kPanels = QueryTile::kPanels;
  static constexpr bool kFillsPanels = kDim == kPanels * kPanelColumns;
  static constexpr int kStacks = kQueries / kWarpgroupRows * kPanels;
  static constexpr int kPartsPerStack = 1 + kStacks % 2;
  static constexpr int kPartColumns = kPanelColumns / kPartsPerStack;
  static constexpr int kOwnParts = kStacks * kPartsPerStack / 2;
  // Atomics hold up a group's next product, so a lone part leaves through shared memory, by TMA.
  // Dims that do not fill their panels have fewer atomics, and gain nothing.
  static constexpr bool kStagesParts = kOwnParts == 1 && kFillsPanels;
  static constexpr int kAdders = kStagesParts ? 2 : 1;
  // With one panel the softmax is the bound, and a part's product can run under it.
  static constexpr bool kPartGoesFirst = kPanels == 1;
};

template <Dim kDim, ValueDim kValueDim, Keys kKeys, Queries kQueries, Step kStep, Stages kStages,
          KeyStages kKeyStages, Variant kVariant>
using Backward = BackwardShape<int(kDim), int(kValueDim), int(kKeys), int(kQueries), int(kStep),
                               int(kStages), int(kKeyStages), kVariant>;

template <class Run>
void with_backward_shape(const Problem& problem, Run run) {
  const int dim = widest_dim(problem);
  if (transforms_scores(problem)) {
    if (dim <= 64)
      return run(Backward<Dim{64}, ValueDim{64}, Keys{128}, Queries{128}, Step{64}, Stages{2},
                          KeyStages{2}, Variant::kGeneral>{});
    if (dim <= 128)
      return run(Backward<Dim{128}, ValueDim{128}, Keys{128}, Queries{64}, Step{64}, Stages{2},
                          KeyStages{2}, Variant::kGeneral>{});
    return run(Backward<Dim{256}, ValueDim{256}, Keys{64}, Queries{64}, Step{64}, Stages{2},
                        KeyStages{1}, Variant::kGeneral>{});
  }
  if (dim <= 64)
    return run(Backward<Dim{64}, ValueDim{64}, Keys{128}, Queries{128}, Step{128}, Stages{2},
                        KeyStages{2}, Variant::kPlain>{});
  if (dim <= 96)
    return run(Backward<Dim{96}, ValueDim{96}, Keys{128}, Queries{64}, Step{64}, Stages{3},
                        KeyStages{2}, Variant::kPlain>{});
  if (dim <= 128)
    return run(Backward<Dim{128}, ValueDim{128}, Keys{128}, Queries{64}, Step{64}, Stages{2},
                        KeyStages{2}, Variant::kPlain>{});
  if (dim <= 192 && problem.v_dim <= 128)
    return run(Backward<Dim{192}, ValueDim{128}, Keys{128}, Queries{64}, Step{32}, Stages{2},
                        KeyStages{1}, Variant::kPlain>{});
  return run(Backward<Dim{256}, ValueDim{256}, Keys{64}, Queries{64}, Step{64}, Stages{2},
                      KeyStages{1}, Variant::kPlain>{});
}

// The kernel for a latent cache: one warpgroup computes the scores, and two share the values.
struct LatentShape {
  static constexpr int kRows = kWarpgroupRows;
  static constexpr int kKeys = 64;
  static constexpr int kStages = 3;
  static constexpr int kOwnDim = kMaxLatentValueDim / 2;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kScoringRegisters = 184;
  static constexpr int kWeighingRegisters = 160;
  // The queries' columns in registers. No more fit there, and no fewer leave room for three stages.
  static constexpr int kHeldDim = 496;
  static constexpr int kMostBlocks = 1;

  using KeyTile = SharedTile<kKeys, kMaxLatentDim>;
  using ValueTile = SharedTile<kKeys, kMaxLatentValueDim>;
  using Panel = SharedTile<kKeys, kPanelColumns>;
  static constexpr int kBytesInFlight = kStages * KeyTile::kBytes;
  static_assert(kRows == kKeys && KeyTile::kBytes == ValueTile::kBytes + Panel::kBytes);
};

template <class Run>
void with_decode_shape(const Problem& problem, Run run) {
  using portable::Decode;
  const int dim = widest_dim(problem);
  if (dim <= 64) return run(Decode<Dim{64}, Slabs{4}, Keys{64}, Stages{4}, Variant::kGeneral>{});
  if (dim <= 128) return run(Decode<Dim{128}, Slabs{4}, Keys{64}, Stages{3}, Variant::kGeneral>{});
  if (dim <= 256) return run(Decode<Dim{256}, Slabs{4}, Keys{32}, Stages{2}, Variant::kGeneral>{});
  if (!problem.cache.latent)
    return run(Decode<Dim{512}, Slabs{4}, Keys{32}, Stages{2}, Variant::kGeneral>{});
  return run(Decode<Dim{576}, Slabs{4}, Keys{64}, Stages{2}, Variant::kGeneral>{});
}

}  // namespace tile_attn::hopper
