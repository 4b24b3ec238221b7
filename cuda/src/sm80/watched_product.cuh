// multiply_transposed for floats of any size. kLifted is slow, so the warp looks whether its left rows need it.
#pragma once

#include "sm80/product.cuh"

namespace tilewise::cuda::sm80 {

template <unsigned kManner = 0>
class WatchedProduct {
 public:
  // `a` must hold what it held the last time, unless `forget` was called since.
  template <int kStrips, int kSize, class Left, class Right>
  TILEWISE_DEVICE void add_to(float (&c)[kStrips][kSize], Left a, int a_row, Right b) {
    if constexpr (std::is_same_v<typename Left::Element, float>) {
      if (__builtin_expect(!moderate_, 0)) {
        moderate_ = is_moderate<16 * kStrips>(a, a_row);
        if (!moderate_) return multiply_transposed<kManner | kLifted, true>(c, anew(a), opaque(a_row), anew(b));
      }
    }
    multiply_transposed<kManner>(c, a, a_row, b);
  }

  TILEWISE_DEVICE void forget() { moderate_ = false; }

 private:
  bool moderate_ = false;

  // Or the addresses of the rare product are kept in registers throughout, and the usual one spills.
  template <class AnyTile>
  TILEWISE_DEVICE static AnyTile anew(AnyTile tile) {
    return {static_cast<uint32_t>(opaque(tile.base))};
  }

  // Whether no element is tiny, and none so large that a tiny partner would lose more than an underflow does.
  template <int kRows, class Left>
  TILEWISE_DEVICE static bool is_moderate(Left a, int a_row) {
    bool extreme = false;
#pragma unroll 4
    for (unsigned i = opaque(lane_index()); i < kRows * Left::kChunks; i += 32) {
      const float4 x = a.template element<float4>(a_row, i % kRows, i / kRows * 4);
      for (const float size : {fabsf(x.x), fabsf(x.y), fabsf(x.z), fabsf(x.w)})
        extreme |= size > 0x1p11f | (size < 0x1p-112f & size != 0);
    }
    return !__any_sync(kWholeWarp, extreme);
  }
};

}  // namespace tilewise::cuda::sm80
