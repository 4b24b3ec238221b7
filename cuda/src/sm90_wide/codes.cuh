// A latent cache of 8-bit codes. The loader turns it into bfloat16 in place, so the consumers never know.
//
// A thread copies 16 codes to where the first 8 of their numbers belong, and later widens those same codes. So it waits
// for no other thread. Four threads take a row of a panel.
#pragma once

#include "layout.cuh"
#include "sm80/ptx.cuh"
#include "sm80/widen.cuh"

namespace tilewise::cuda::sm90_wide {

// One warp's 16 rows of a stage. Its lower lanes speak for the rows of V, and its upper ones for those of K.
class CodeRows {
 public:
  TILEWISE_DEVICE CodeRows(const Problem& p, uint32_t stage, int warp) : p_(p), stage_(stage), warp_(warp) {}

  // Starts the copies, in one group for each half of the rows. `start` is null for a row that must not be read.
  TILEWISE_DEVICE void copy(const char* start, float scale) const {
    const int column = lane_index() % 4 * kCodes;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const char* from = pointer_of_lane(start, row(half));
      const int left = from ? p_.dv - column : 0;
      TILEWISE_UNROLL
      for (int panel = 0; panel < kWidePanels; ++panel) {
        copy_async(place(half) + panel * kPanelBytes, from + column + panel * kPanelColumns,
                   left <= panel * kPanelColumns);
      }
      from = pointer_of_lane(start, kWarpRows + row(half));
      copy_async(place(half) + kWidePanels * kPanelBytes, from + column, !from || column >= p_.d);
      sm80::commit_copies();
      const auto scale_of = [&](int lane) { return __shfl_sync(kWholeWarp, __float_as_uint(scale), lane); };
      store_shared(scales(half), {scale_of(row(half)), scale_of(kWarpRows + row(half)), 0, 0});
    }
  }

  // Waits for the codes, and replaces them by their products with their row's scale.
  template <class Code>
  TILEWISE_DEVICE void widen() const {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      half == 0 ? sm80::wait_for_copies<1>() : sm80::wait_for_copies<0>();
      const uint32_t at = place(half);
      uint4 next = load_shared(at);
      float factor = __uint_as_float(load_shared(scales(half)).x);
      TILEWISE_UNROLL
      for (int panel = 0; panel <= kWidePanels; ++panel) {
        const uint4 codes = next;
        if (panel < kWidePanels) next = load_shared(at + (panel + 1) * kPanelBytes);
        if (panel == kWidePanels) factor = __uint_as_float(load_shared(scales(half)).y);
        store_shared(at + panel * kPanelBytes, numbers<Code>({codes.x, codes.y}, factor));
        store_shared((at ^ 16) + panel * kPanelBytes, numbers<Code>({codes.z, codes.w}, factor));
      }
    }
    fence_async_proxy();
  }

 private:
  static constexpr int kCodes = 16;

  const Problem& p_;
  const uint32_t stage_;
  const int warp_;

  TILEWISE_DEVICE static int row(int half) { return 8 * half + lane_index() / 4; }

  TILEWISE_DEVICE uint32_t place(int half) const {
    return stage_ + (warp_ * kWarpRows + row(half)) * kPanelRowBytes + (lane_index() % 4 * 2 ^ lane_index() / 4) * 16;
  }

  // The row's two scales wait where its last numbers will go.
  TILEWISE_DEVICE uint32_t scales(int half) const { return (place(half) ^ 16) + kWidePanels * kPanelBytes; }

  template <bool kUpper>
  TILEWISE_DEVICE static float2 pair_of(sm80::Float8, uint32_t word) {
    return unpack<Half>(sm80::float8_to_halves<kUpper>(word));
  }

  // A code goes into the mantissa of 2^23, whose last bit is worth 1.
  template <bool kUpper>
  TILEWISE_DEVICE static float2 pair_of(sm80::Int8, uint32_t word) {
    const auto one = [&](int byte) {
      return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7650 + byte)) - (0x1p23f + 128);
    };
    return {one(2 * kUpper), one(2 * kUpper + 1)};
  }

  template <class Code>
  TILEWISE_DEVICE static uint4 numbers(uint2 codes, float factor) {
    const auto scaled = [&](float2 x) { return pack<BFloat16>(x.x * factor, x.y * factor); };
    return {scaled(pair_of<false>(Code{}, codes.x)), scaled(pair_of<true>(Code{}, codes.x)),
            scaled(pair_of<false>(Code{}, codes.y)), scaled(pair_of<true>(Code{}, codes.y))};
  }
};

}  // namespace tilewise::cuda::sm90_wide
