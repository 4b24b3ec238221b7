// A score is (q . codes) * k_scale * q_scale, in that order. It may be ordinary while a step on the way leaves float32,
// if q is huge or its scale is far from 1. Such a row first trades a power of two with its scale.
#pragma once

#include "common/fragment.cuh"
#include "sm80/widen.cuh"

namespace tilewise::cuda::sm80 {

// For one row of q, which the four lanes of a quad hold between them.
template <class T>
class QueryBalance {
 public:
  TILEWISE_DEVICE void note(Pairs pairs) {
    constexpr uint32_t kSigns = 0x8000 * kBoth;
    negated_largest_ = min_of_pairs<T>(negated_largest_, min_of_pairs<T>(pairs.even | kSigns, pairs.odd | kSigns));
  }

  // pairs_at(i) points to each of the `count` pairs that were noted. The whole warp must call it.
  template <class PairsAt>
  TILEWISE_DEVICE void apply(float& scale, int count, PairsAt pairs_at) const {
    const float2 own = unpack<T>(negated_largest_);
    const int shift = shift_for(exponent_of(quad_max(-fminf(own.x, own.y))), exponent_of(scale));
    if (shift == 0) return;
    const auto shifted = [&](uint32_t word) {
      const float2 x = unpack<T>(word);
      return pack<T>(ldexpf(x.x, shift), ldexpf(x.y, shift));
    };
#pragma unroll 1
    for (int i = 0; i < count; ++i) *pairs_at(i) = {shifted(pairs_at(i)->even), shifted(pairs_at(i)->odd)};
    scale = ldexpf(scale, -shift);
  }

 private:
  static constexpr int kFar = 24;  // the contract's range leaves room for a scale with an exponent up to this

  uint32_t negated_largest_ = 0;

  TILEWISE_DEVICE static int exponent_of(float x) { return int(__float_as_uint(x) >> 23 & 0xff) - 127; }

  // bfloat16 can take in all of the scale, but must stay so small that its sum with 256 codes is finite. float16
  // cannot, so under a tiny scale it becomes so small that its sum with a huge key is finite; FP8 stays exact.
  TILEWISE_DEVICE static int shift_for(int largest, int scale) {
    if constexpr (std::is_same_v<T, Half>) return scale < -kFar ? min(0, -7 - largest) : 0;
    return min(abs(scale) > kFar ? scale : 0, 109 - largest);
  }
};

}  // namespace tilewise::cuda::sm80
