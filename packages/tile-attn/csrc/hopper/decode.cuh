// The decode kernel with wgmma products, for tiles of 64 rows. With mma.sync each of four warps
// would read every key and value from shared memory, which then bounds the kernel.
#pragma once

#include "hopper/latent.cuh"
#include "hopper/tile_sizes.cuh"
#include "hopper/wgmma.cuh"
#include "portable/decode.cuh"

namespace tile_attn::hopper {

// For wide heads that latent.cuh does not serve, two warpgroups share out the values' columns, and
// both compute the same scores.
template <class Shape>
class WarpgroupProducts : public portable::BasicProducts {
 public:
  static_assert(Shape::kRows == kWarpgroupRows);
  static constexpr bool kByWarpgroup = true;
  static constexpr int kSharedLimit = hopper::kSharedLimit;
  static constexpr int kSharedBytes = Shape::QueryTile::kBytes;

  template <class PointerOf>
  TILE_DEVICE WarpgroupProducts(uint8_t* room, int warp, int rows, int dim, PointerOf pointer_of)
      : queries_{shared_address(room)} {
    if (warp < Shape::kSlabs) portable::gather_rows<16>(queries_, 16 * warp, rows, dim, pointer_of);
  }

  static TILE_DEVICE void publish_copies() { fence_async_proxy(); }

  template <class Element>
  TILE_DEVICE void score(Accumulator<Shape::kKeys> (&scores)[1],
                         typename Shape::KeyTile keys) const {
    const auto left = over_columns(queries_);
    if constexpr (Shape::kWide && !Shape::kLatent) {
      HalvedProduct<Shape::kKeys> product;
      product.template start<Element>(scores[0], left, over_columns(keys));
      await_product<0>(scores[0]);
      product.finish(scores[0]);
    } else {
      start_product<Element, Into::kOverwrite>(scores[0], left, over_columns(keys));
      await_product<0>(scores[0]);
    }
  }

  template <class Element, class Out, class Weights, class ValueTile>
  static TILE_DEVICE void weigh(Out& out, Weights& weights, ValueTile values) {
    start_product<Element, Into::kAdd>(out[0], weights[0], over_rows(values));
    await_product<0>(out[0]);
  }

 private:
  const typename Shape::QueryTile queries_;
};

template <class Element>
void decode(const ForwardParams& params, Queue& queue) {
  if (params.problem.cache.latent && tma_reads_cache(params) &&
      !transforms_scores(params.problem)) {
    return launch_latent<Element>(params, queue);
  }
  with_decode_shape(params.problem, [&](auto shape) {
    using Shape = decltype(shape);
    portable::launch_decode<Element, Shape, WarpgroupProducts<Shape>>(params, queue);
  });
}

}  // namespace tile_attn::hopper
