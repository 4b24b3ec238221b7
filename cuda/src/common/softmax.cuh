// The online softmax of a thread's two rows: `m` and `total` here, and `acc` with the caller.
//
// `m` is a reference point, not always the maximum. It stays put until a weight would pass 2^kHeadroom, so most blocks
// need no shuffle and no rescaling of `acc`. Every function must be called by the whole warp.
#pragma once

#include "fragment.cuh"

namespace tilewise::cuda {

// The positive factor that the softmax still has to apply: the scale for plain scores, and 1 for changed ones.
struct ScoreUnit {
  static constexpr float kHeadroom = 8;

  float natural, base2;
  float slack;  // how far a score may pass m

  TILEWISE_INLINE static constexpr ScoreUnit of(float factor) {
    return {factor, factor * kLog2e, kHeadroom / (factor * kLog2e)};
  }
};

// A row's denominator, total * exp(m). It is kept in two pieces because their sum in `lse` loses `total` beside a huge
// m.
struct alignas(8) Mass {
  float m, total;

  TILEWISE_DEVICE float lse() const { return fmaf(__log2f(total), kLn2, m); }
};

struct Softmax {
  float m[2] = {-INFINITY, -INFINITY};
  float total[2] = {0, 0};  // of this thread's columns only, until `finish`

  // Replaces a block's scores by their weights. `rescale` must follow before their values are added to acc.
  // kFirst promises that this is the first block, which saves a vote and the rescaling.
  template <bool kFirst = false, int N>
  TILEWISE_DEVICE void merge_block(float (&s)[N], const ScoreUnit& unit) {
    float top[2] = {s[0], s[2]};
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], s[i]);
    moved_ = !kFirst && __any_sync(kWholeWarp, top[0] > limit_[0] || top[1] > limit_[1]);
    if (kFirst || moved_) move_m(s, top, unit);
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) {
      s[i] = fast_exp2(fmaf(s[i], unit.base2, -offset_[row_of(i)]));
      total[row_of(i)] += s[i];
    }
  }

  template <int N>
  TILEWISE_DEVICE void rescale(float (&acc)[N]) const {
    if (moved_) scale_rows(acc, shrink_);
  }

  // Turns acc into the output, and gives each row's mass. A row without a sink passes -inf for it.
  template <int N>
  TILEWISE_DEVICE void finish(float (&acc)[N], Mass (&mass)[2], const ScoreUnit& unit, const float (&sink)[2]) {
    close(mass, unit, sink);
    normalise(acc);
  }

  // The two halves of `finish`. The first does not need acc, so it can run while the last product does.
  TILEWISE_DEVICE void close(Mass (&mass)[2], const ScoreUnit& unit, const float (&sink)[2]) {
    total[0] = quad_sum(total[0]);
    total[1] = quad_sum(total[1]);
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      float peak = __fmul_rn(m[r], unit.natural), sum = total[r], share = 1;
      if (sink[r] != -INFINITY) {
        const float joint = fmaxf(peak, sink[r]);
        share = exp2f((peak - joint) * kLog2e);  // not flushed to 0: acc may be large enough to lift it again
        sum = fmaf(sum, share, fast_exp2((sink[r] - joint) * kLog2e));
        peak = joint;
      }
      shrink_[r] = __fdividef(share, sum);
      mass[r] = {peak, sum};
    }
  }

  template <int N>
  TILEWISE_DEVICE void normalise(float (&acc)[N]) const {
    scale_rows(acc, shrink_);
    if (!__any_sync(kWholeWarp, total[0] == 0 || total[1] == 0)) return;
    // An empty row is 0, even if its zero weights met a value that is not finite.
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) acc[i] = total[row_of(i)] == 0 ? 0 : acc[i];
  }

 private:
  // Past this, the rounding of m * base2 would show in the weights.
  static constexpr float kLargestOffset = 1024;

  float offset_[2] = {0, 0};  // m * base2, so that one fused multiply-add gives an exponent
  float limit_[2] = {-INFINITY, -INFINITY};
  float shrink_[2];
  bool moved_ = false;

  template <int N>
  TILEWISE_DEVICE void move_m(float (&s)[N], const float (&top)[2], const ScoreUnit& unit) {
    float base[2];
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float next = fmaxf(m[r], quad_max(top[r]));
      base[r] = next == -INFINITY ? 0 : next;
      shrink_[r] = exp2f((m[r] - base[r]) * unit.base2);  // not flushed to 0: it meets weights over 1
      total[r] *= shrink_[r];
      m[r] = next;
      offset_[r] = base[r] * unit.base2;
      limit_[r] = next + unit.slack;
    }
    if (!__any_sync(kWholeWarp, fmaxf(fabsf(offset_[0]), fabsf(offset_[1])) > kLargestOffset)) return;
    // Huge scores subtract m first, and come back here for every block.
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) s[i] -= base[row_of(i)];
    offset_[0] = offset_[1] = 0;
    limit_[0] = limit_[1] = -INFINITY;
  }
};

TILEWISE_DEVICE float sink_of(const Problem& p, int head) {
  return p.sinks ? *p.sinks.at<const float>(0, head) : -INFINITY;
}

}  // namespace tilewise::cuda
