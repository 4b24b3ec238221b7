// The kernels flush subnormal numbers to zero, and the bfloat16 instructions do so in any mode. A sum would lose every
// product under 2^-126, however many there are. So one factor has a gain, which comes off when the sum is written.
#pragma once

#include "cpu/simd/matrix.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// What is flushed now is under 2^-149, where float32 ends anyway. In the forward pass the weights have the gain. They
// reach 2^4 without it, and the contract keeps the sum of a row's values under 2^100, so nothing overflows.
constexpr int kGainBits = 23;
constexpr float kGain = 1 << kGainBits;

// In the backward pass dout has it. Gradients have no such room, so the pass may have to run again with a gain of 1.
class GradientGain {
 public:
  explicit GradientGain(float gain) : gain(gain) {}

  // Writes factor * sums without the gain. The sums are padded to whole vectors, and are overwritten.
  void write(float* sums, int n, float factor, const Line& to) const {
    Vec zeros{};  // unless a sum is not finite
    for (int c = 0; c < n; c += kLanes) {
      const Vec x = load(sums + c) * factor;
      store(x, sums + c);
      zeros = fma(x, Vec{}, zeros);
    }
    if (any_greater(zeros == 0.0f ? Vec{} : splat(1), Vec{})) note_overflow();
    write_floats(sums, n, 1 / gain, to);
  }

  float removed_from(float sum) const {
    if (!(__builtin_fabsf(sum) < kInfinity)) note_overflow();
    return sum * (1 / gain);
  }

  bool overflowed() const { return __atomic_load_n(&overflowed_, __ATOMIC_RELAXED); }

  const float gain;

 private:
  void note_overflow() const { __atomic_store_n(&overflowed_, true, __ATOMIC_RELAXED); }

  mutable bool overflowed_ = false;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
