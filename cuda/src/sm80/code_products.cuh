// The products of one warp with tiles of 8-bit codes, a group of columns at a time, for 16 rows or for 8.
//
// ldmatrix gives a thread four neighbouring codes, and `widen` pairs the even ones and the odd ones. So within each 16
// columns of q, and of acc, the even columns come before the odd ones.
#pragma once

#include "sm80/product.cuh"
#include "sm80/widen.cuh"

namespace tilewise::cuda::sm80 {

constexpr int kGroup = 32;  // the columns of one ldmatrix, and so the fewest that can have a scale of their own

// Calls use(i, scale) for each element i of a fragment of N, with the scale of its key.
template <int N, class Use>
TILEWISE_DEVICE void for_each_key_scale(const float* scales, Use use) {
  const float2* own = reinterpret_cast<const float2*>(scales) + lane_index() % 4;
  TILEWISE_UNROLL
  for (int i = 0; i < N; i += 4) {
    const float2 scale = own[i];
    use(i, scale.x), use(i + 1, scale.y), use(i + 2, scale.x), use(i + 3, scale.y);
  }
}

// The codes are the right operand, as numbers of 16 bits are in product.cuh.
template <class T, int kKeys, int kWidth>
struct SixteenRows {
  static constexpr int kRowsOfThread = 2, kSums = kKeys / 2;
  using Sums = float[kSums];  // of q . k
  using Scores = float[kKeys / 2];
  using Acc = float[kWidth / 2];
  struct Scratch {};

  // sums += q . k for 16 columns. `codes` has a word for each 8 keys, and `q` the pairs of the thread's rows.
  template <class Code>
  TILEWISE_DEVICE static void multiply_keys(Code, Sums& sums, const Pairs (&q)[2], const uint32_t (&codes)[kKeys / 8]) {
    TILEWISE_UNROLL
    for (int n = 0; n < kKeys / 8; ++n) {
      const Pairs k = widen<T>(Code{}, codes[n]);
      mma<T>(sums + 4 * n, {q[0].even, q[1].even, q[0].odd, q[1].odd}, k.even, k.odd);
    }
  }

  template <class Use>
  TILEWISE_DEVICE static void for_each_scale_of_sums(const float* scales, Use use) {
    for_each_key_scale<kSums>(scales, use);
  }

  TILEWISE_DEVICE static void to_scores(Scores& s, const Sums& sums, Scratch&) { memcpy(s, sums, sizeof s); }

  // Adds 16 keys, of which `low` has the first 8, to columns 16 n to 16 n + 15.
  TILEWISE_DEVICE static void multiply_values(Acc& acc, int n, const Operand<T, 4>& weights, Pairs low, Pairs high) {
    mma<T>(acc + 8 * n, weights.word, low.even, high.even);
    mma<T>(acc + 8 * n + 4, weights.word, low.odd, high.odd);
  }

  TILEWISE_DEVICE static void scale_acc(Acc& acc, const float (&factor)[2]) { scale_rows(acc, factor); }

  // Of each 16 columns, lane t of a quad has those from 4 t on. A fragment has two from 2 t, and two from 8 + 2 t.
  // Lanes 0 and 1 send their lower two first, and lanes 2 and 3 their upper two, so none is asked for both at once.
  TILEWISE_DEVICE static void to_fragment(Acc& acc, void* /*spare*/) {
    const int lane = lane_index(), from = lane % 4 / 2 + lane % 2 * 2;
    const bool is_low = lane % 4 < 2;
    TILEWISE_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      float* x = acc + i / 2 * 8 + i % 2 * 2;
      const float own[4] = {x[0], x[4], x[1], x[5]};
      TILEWISE_UNROLL
      for (int j = 0; j < 2; ++j) {
        const float early = __shfl_sync(kWholeWarp, is_low ? own[j] : own[2 + j], from, 4);
        const float late = __shfl_sync(kWholeWarp, is_low ? own[2 + j] : own[j], from ^ 2, 4);
        x[j] = lane % 2 ? late : early;
        x[4 + j] = lane % 2 ? early : late;
      }
    }
  }
};

// The codes are the left operand, which is twice as large, so there are half as many products. Both results are then
// transposed, and turn into fragments in shared memory. The weights need no turning. The block must be a single warp.
template <class T, int kKeys, int kWidth>
struct EightRows {
  static constexpr int kRowsOfThread = 1, kSums = kKeys / 4;
  using Sums = float[kSums];
  using Scores = float[kKeys / 2];
  using Acc = float[kWidth / 2];  // of which the first half is used
  struct alignas(8) Scratch {
    float scores[8][kKeys + 4];
  };

  template <class Code>
  TILEWISE_DEVICE static void multiply_keys(Code, Sums& sums, const Pairs (&q)[1], const uint32_t (&codes)[kKeys / 8]) {
    TILEWISE_UNROLL
    for (int n = 0; n < kKeys / 16; ++n) {
      const Pairs upper = widen<T>(Code{}, codes[2 * n]), lower = widen<T>(Code{}, codes[2 * n + 1]);
      mma<T>(sums + 4 * n, {upper.even, lower.even, upper.odd, lower.odd}, q[0].even, q[0].odd);
    }
  }

  template <class Use>
  TILEWISE_DEVICE static void for_each_scale_of_sums(const float* scales, Use use) {
    TILEWISE_UNROLL
    for (int i = 0; i < kSums; i += 2) {
      const float scale = scales[4 * i + lane_index() / 4];
      use(i, scale), use(i + 1, scale);
    }
  }

  TILEWISE_DEVICE static void to_scores(Scores& s, const Sums& sums, Scratch& scratch) {
    const int quad = lane_index() / 4, in_quad = lane_index() % 4 * 2;
    TILEWISE_UNROLL
    for (int i = 0; i < kSums; ++i) scratch.scores[in_quad + i % 2][i / 2 * 8 + quad] = sums[i];
    __syncwarp();
    read_upper_rows(s, scratch.scores[quad] + in_quad);
  }

  TILEWISE_DEVICE static void multiply_values(Acc& acc, int n, const Operand<T, 4>& weights, Pairs low, Pairs high) {
    mma<T>(acc + 4 * n, {low.even, low.odd, high.even, high.odd}, weights.word[0], weights.word[2]);
  }

  TILEWISE_DEVICE static void scale_acc(Acc& acc, const float (&factor)[2]) {
    const int from = lane_index() % 4 * 8;
    const float own[2] = {__shfl_sync(kWholeWarp, factor[0], from), __shfl_sync(kWholeWarp, factor[0], from + 4)};
    TILEWISE_UNROLL
    for (int i = 0; i < kWidth / 4; ++i) acc[i] *= own[i % 2];
  }

  TILEWISE_DEVICE static void to_fragment(Acc& acc, void* spare) {
    const auto rows = static_cast<float (*)[kWidth + 8]>(spare);
    const int quad = lane_index() / 4, in_quad = lane_index() % 4 * 2;
    __syncwarp();
    TILEWISE_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      const float* x = acc + i / 2 * 4 + i % 2;
      *reinterpret_cast<float2*>(&rows[in_quad + i % 2][i / 2 * 16 + 2 * quad]) = {x[0], x[2]};
    }
    __syncwarp();
    read_upper_rows(acc, rows[quad] + in_quad);
  }

 private:
  template <int N>
  TILEWISE_DEVICE static void read_upper_rows(float (&x)[N], const float* first) {
    TILEWISE_UNROLL
    for (int i = 0; i < N; i += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(first + column_step(i));
      x[i] = pair.x, x[i + 1] = pair.y, x[i + 2] = x[i + 3] = 0;
    }
  }
};

}  // namespace tilewise::cuda::sm80
