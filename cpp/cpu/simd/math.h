// exp2 and tanh of a vector.
#pragma once

#include "cpu/simd/vec.h"

namespace tilewise::cpu::TILEWISE_TARGET {

constexpr float kLog2E = 1.44269504f;

#ifndef TILEWISE_HAS_SCALEF
// Returns the fraction of x, and leaves its whole part in the form that times_two_to takes.
TILEWISE_INLINE Vec split(Vec& x) {
  const Vec bounded = max(splat(-126.75f), x);  // 2^-127 gets the bits of zero
  x = floor(bounded);
  return bounded - x;
}

TILEWISE_INLINE Vec times_two_to(Vec x, Vec whole) {
  return x * Vec(Bits(whole + (0x1.8p23f + 127)) << 23);  // the sum has the exponent in its lowest bits
}
#endif

// exp2 is one long chain of dependent steps. The pipes stay full only if this many vectors take each step together.
constexpr int kChains = kRegisters / 4;

// 2^f on [0, 1], by the polynomials with the least relative error that are exactly 1 at 0. That error is 1e-7, or
// 3e-6 for weights that are about to be rounded to 16 bits.
constexpr float kExp2[] = {1, 0.693151295f, 0.240164444f, 0.0557999127f, 0.00901702978f, 0.0018671304f};
constexpr float kExp2For16Bits[] = {1, 0.693044841f, 0.241280213f, 0.052242469f, 0.0134266876f};

// Replaces each x by 2^(x + kShift), which must be below 2^128. It gives 0 for -inf, and NaN for NaN.
template <bool kFor16Bits, int kShift = 0, int n>
TILEWISE_INLINE void exp2_each(Vec (&x)[n]) {
  constexpr const float* kTerms = kFor16Bits ? kExp2For16Bits : kExp2;
  constexpr int kDegree = kFor16Bits ? 4 : 5;
  constexpr float kFactor = 1 << kShift;
  Vec fraction[n], power[n];
  TILEWISE_UNROLL for (int i = 0; i < n; ++i) fraction[i] = split(x[i]), power[i] = splat(kFactor * kTerms[kDegree]);
  TILEWISE_UNROLL for (int term = kDegree - 1; term >= 0; --term) {
    TILEWISE_UNROLL for (int i = 0; i < n; ++i) power[i] = fma(power[i], fraction[i], splat(kFactor * kTerms[term]));
  }
  TILEWISE_UNROLL for (int i = 0; i < n; ++i) x[i] = times_two_to(power[i], x[i]);
}

TILEWISE_INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2_each<false>(one);
  return one[0];
}

TILEWISE_INLINE Vec tanh(Vec x) {
  const Vec e = exp2(abs(x) * (-2 * kLog2E));
  const Vec far = Vec(Bits((1.0f - e) / (1.0f + e)) | (Bits(x) & 0x80000000u));
  // Near zero 1 - e cancels, and the Taylor series takes over.
  const Vec square = x * x;
  const auto then = [square](Vec sum, float coefficient) { return fma(sum, square, splat(coefficient)); };
  const Vec near = x * then(then(then(then(splat(62.0f / 2835), -17.0f / 315), 2.0f / 15), -1.0f / 3), 1);
  return square < 0.0625f ? near : far;
}

}  // namespace tilewise::cpu::TILEWISE_TARGET
