// The running maximum of the online softmax.
#pragma once

#include "cpu/simd/math.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// Any m gives the same answer, as long as exp(score - m) stays in range. So m follows the scores only when they get
// well ahead of it, and after the first tile there is seldom anything to rescale.
class Softmax {
 public:
  explicit Softmax(float unit) : rate_(splat(unit * kLog2E)) {}

  bool lags(Vec m, Vec highest) const { return any_greater(lead(m, highest), splat(kMaxLead)); }

  // One factor would underflow before the weights over 1 that it applies to.
  struct Rescale {
    Vec first, second;

    Vec operator()(Vec x) const { return x * first * second; }
  };

  // Raises the lanes of m that lag, and returns what total and acc need for it.
  Rescale catch_up(Vec& m, Vec highest) const {
    const Vec ahead = lead(m, highest);
    m = ahead > kMaxLead ? highest : m;
    const Vec rest = exp2((ahead > 64.0f ? splat(64) : Vec{}) - ahead);
    return {ahead > 64.0f ? splat(0x1p-64f) : splat(1), ahead > kMaxLead ? rest : splat(1)};
  }

  // What to subtract from scores. Before a row has seen a key its m is -inf, and -inf - -inf would be NaN.
  static Vec shift(Vec m) { return m == -kInfinity ? Vec{} : m; }

  // A weight is 2 to this power. Subtracting first keeps it exact where the score is m, however huge both are.
  Vec exponent(Vec score, Vec shift) const { return (score - shift) * rate_; }

 private:
  static constexpr float kMaxLead = 4;  // so a weight is at most 2^4

  Vec lead(Vec m, Vec highest) const { return (highest - m) * rate_; }

  const Vec rate_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
