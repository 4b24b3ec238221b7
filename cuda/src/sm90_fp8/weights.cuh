// The online softmax for weights that are rounded to e4m3, whose numbers run only from 2^-9 to 448.
//
// A score of `m` gets the weight 2^8, so that small weights do not underflow. `m` then has to move as soon as a score
// passes it by a little, or the weight would saturate. Every function must be called by the whole warp.
#pragma once

#include "common/softmax.cuh"

namespace tilewise::cuda::sm90_fp8 {

class GainedSoftmax {
 public:
  static constexpr float kGain = 256;

  // The unit of scores that have still to be multiplied by `factor`.
  TILEWISE_DEVICE static ScoreUnit unit_of(float factor) {
    return {factor, factor * kLog2e, __fdividef(kHeadroom, factor * kLog2e)};
  }

  // Replaces a block's scores by their weights. What has been summed before must be multiplied by `shrink`.
  template <int N>
  TILEWISE_DEVICE void merge_block(float (&s)[N], const ScoreUnit (&unit)[2], float (&shrink)[2]) {
    float top[2], offset[2];
    bool stays = true;  // a negative or a huge m needs the care of move_m in every block
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      top[r] = top_if_positive(s, r);
      offset[r] = fmaf(m_[r], -unit[r].base2, kGainBits);
      stays &= m_[r] >= 0 & offset[r] >= -kLargestOffset & top[r] <= m_[r] + unit[r].slack;
      shrink[r] = 1;
    }
    if (!__all_sync(kWholeWarp, stays)) move_m(s, top, unit, offset, shrink);
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) {
      s[i] = fast_exp2(fmaf(s[i], unit[row_of(i)].base2, offset[row_of(i)]));
      total_[row_of(i)] += s[i];
    }
  }

  // The same state without the gain, and with a unit of 1.
  TILEWISE_DEVICE Softmax plain(const ScoreUnit (&unit)[2]) const {
    Softmax softmax;
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) softmax.m[r] = m_[r] * unit[r].natural, softmax.total[r] = total_[r] * (1 / kGain);
    return softmax;
  }

 private:
  static constexpr float kGainBits = 8;
  static constexpr float kHeadroom = 0.85f;      // 2^8.85 still rounds to 448 as to its nearest
  static constexpr float kLargestOffset = 1024;  // past this, m is subtracted first; see Softmax

  float m_[2] = {-INFINITY, -INFINITY};
  float total_[2] = {0, 0};

  TILEWISE_DEVICE float base(int r) const { return m_[r] == -INFINITY ? 0 : m_[r]; }

  // Integers have a maximum of three, which halves the work. Read as integers, positive numbers keep their order and
  // pass every negative one. If all three are negative, so is the result.
  TILEWISE_DEVICE static float largest_if_positive(float a, float b, float c) {
    asm("{.reg .s32 a, b, c; mov.b32 a, %0; mov.b32 b, %1; mov.b32 c, %2;"
        " max.s32 a, a, b; max.s32 a, a, c; mov.b32 %0, a;}"
        : "+f"(a)
        : "f"(b), "f"(c));
    return a;
  }

  // The same of row r, in two chains.
  template <int N>
  TILEWISE_DEVICE static float top_if_positive(const float (&s)[N], int r) {
    float chains[2] = {s[2 * r], s[2 * r + 1]};
    TILEWISE_UNROLL
    for (int i = 4 + 2 * r; i < N; i += 4) chains[i / 4 % 2] = largest_if_positive(chains[i / 4 % 2], s[i], s[i + 1]);
    return largest_if_positive(chains[0], chains[1], chains[1]);
  }

  template <int N>
  TILEWISE_DEVICE void move_m(float (&s)[N], float (&top)[2], const ScoreUnit (&unit)[2], float (&offset)[2],
                              float (&shrink)[2]) {
    if (__any_sync(kWholeWarp, !(top[0] > 0 && top[1] > 0))) {
      top[0] = s[0], top[1] = s[2];
      TILEWISE_UNROLL
      for (int i = 0; i < N; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], s[i]);
    }
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float before = m_[r];
      m_[r] = fmaxf(before, quad_max(top[r]));
      shrink[r] = fast_exp2((before - base(r)) * unit[r].base2);
      total_[r] *= shrink[r];
      offset[r] = fmaf(base(r), -unit[r].base2, kGainBits);
    }
    const bool is_huge = fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargestOffset;
    if (!__any_sync(kWholeWarp, is_huge)) return;
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) s[i] -= base(row_of(i));
    offset[0] = offset[1] = kGainBits;
  }
};

}  // namespace tilewise::cuda::sm90_fp8
