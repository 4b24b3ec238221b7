// The kernels flush subnormal numbers to zero, and the bfloat16 instructions do so in any mode. A sum would lose every
// product under 2^-126, however many there are. So one factor has a gain, which comes off when the sum is written.
#pragma once

#include "cpu/simd/matrix.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// What is flushed now is under 2^-149, where float32 ends anyway. In the forward pass the weights have the gain. They
// reach 2^4 without it, and the contract keeps the sum of a row's values under 2^100, so nothing overflows.
constexpr int kGainBits = 23;
constexpr float kGain = 1 << kGainBits;

// Decoding multiplies q by 8-bit codes before it applies their scales. So a row that is huge or tiny gets a power of
// two that keeps those sums within float32. Returns what then restores the scores.
inline float bring_into_range(float* q, int n) {
  Vec sizes{};
  for (int c = 0; c < n; c += kLanes) sizes = max(sizes, abs(load(q + c)));
  const float largest = max_of_lanes(sizes)[0];
  const float gain = largest >= 0x1p108f ? 0x1p-20f : largest < 0x1p-60f ? 0x1p40f : 1;
  for (int c = 0; gain != 1 && c < n; c += kLanes) store(load(q + c) * gain, q + c);
  return 1 / gain;
}

// A gradient is that of the stored elements, so it takes on their scales. With `factor` alone it is that of the exact
// ones, which the contract keeps in range, so that comes first.
inline void scale_gradient(float* sums, int n, float factor, Line scales, int span) {
  for (int c = 0; c < n; c += kLanes) store(load(sums + c) * factor, sums + c);
  scale_floats(sums, n, scales, span);
}

// In the backward pass dout has the gain. Gradients have no such room, so the pass may have to run again with a gain
// of 1. It then replaces only what overflowed, since a tiny gradient may stand beside a huge one.
class GradientGain {
 public:
  explicit GradientGain(float gain) : gain(gain) {}

  // Writes factor * sums without the gain. The sums are padded to whole vectors, and are overwritten.
  void write(float* sums, int n, float factor, const Line& to) const {
    if (gain == 1) {
      for (int c = 0; c < n; ++c) write(sums[c] * factor, to, c);
      return;
    }
    Vec zeros{};  // unless a sum is not finite
    for (int c = 0; c < n; c += kLanes) {
      const Vec x = load(sums + c) * factor;
      store(x, sums + c);
      zeros = fma(x, Vec{}, zeros);
    }
    if (any_greater(zeros == 0.0f ? Vec{} : splat(1), Vec{})) note_overflow();
    write_floats(sums, n, 1 / gain, to);
  }

  void write(float sum, const Line& to, int column) const {
    if (gain == 1 && __builtin_isfinite(to.get(column))) return;
    if (!__builtin_isfinite(sum)) note_overflow();
    to.set(column, sum * (1 / gain));
  }

  bool overflowed() const { return __atomic_load_n(&overflowed_, __ATOMIC_RELAXED); }

  const float gain;

 private:
  void note_overflow() const { __atomic_store_n(&overflowed_, true, __ATOMIC_RELAXED); }

  mutable bool overflowed_ = false;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
