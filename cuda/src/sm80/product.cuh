// Matrix products by one warp on the tensor cores, in float16, bfloat16, or with the accuracy of float32.
//
// A result of 16 * kStrips rows and N columns is `float c[kStrips][N / 2]`: a fragment for each strip of 16 rows.
// Each step of a product covers 32 bytes of its inner axis.
#pragma once

#include "sm80/tile.cuh"

namespace tilewise::cuda::sm80 {

// A thread's share of one step's operand.
template <class T, int kWords>
struct Operand {
  uint32_t word[kWords];
};

// TF32 holds 11 bits, so a float is the sum of two: `word`, which is within 2^-11 of it, and `rest`.
template <int kWords>
struct Operand<float, kWords> {
  uint32_t word[kWords], rest[kWords];
};

template <class T>
TILEWISE_DEVICE Operand<T, 4> operand(const uint32_t (&words)[4]) {
  Operand<T, 4> x;
  TILEWISE_UNROLL
  for (int i = 0; i < 4; ++i) {
    x.word[i] = words[i];
    if constexpr (std::is_same_v<T, float>) {
      // Rounding to nearest could turn the largest floats into infinity, and a hidden value times 0 into NaN.
      const float value = __uint_as_float(words[i]);
      x.word[i] = __float_as_uint(__fmul_rz(value, 1 + 0x1p-11f)) & 0xffffe000;
      x.rest[i] = __float_as_uint(value - __uint_as_float(x.word[i]));
    }
  }
  return x;
}

// How floats are multiplied, as a set of flags.
enum Manner : unsigned {
  // The inner axis is so short that the budget has no room to drop the product of the two rests, which is up to 2^-22
  // of each term.
  kShort = 1,
  kMirrored = 2,  // it gives the bits that the product of the exchanged operands would have
  // TF32 ends at 2^-136, so a number under 2^-112 loses the last bits of its rest. That shows if its partner is large.
  // With this flag the rests are lifted by 2^11 for their products, which takes longer and changes no other bits.
  kLifted = 4,
};

// c[16 x 16] += a b, where words 0 and 1 of b are its first 8 columns.
template <unsigned kManner = 0, class T>
TILEWISE_DEVICE void multiply_step(float* c, const Operand<T, 4>& a, const Operand<T, 4>& b) {
  TILEWISE_UNROLL
  for (int n = 0; n < 2; ++n) {
    if constexpr (std::is_same_v<T, float>) {
      // The tensor cores truncate their sums. So each step starts from zero, takes its small terms first, and is
      // added to c by an instruction that rounds.
      float step[4] = {};
      constexpr float kLift = kManner & kLifted ? 0x1p11f : 1;
      const auto lifted = [](uint32_t x) { return kLift == 1 ? x : __float_as_uint(__uint_as_float(x) * kLift); };
      const auto lower = [&] {
        TILEWISE_UNROLL
        for (int i = 0; i < 4 && kLift != 1; ++i) step[i] *= 1 / kLift;
      };
      const uint32_t a_rest[] = {lifted(a.rest[0]), lifted(a.rest[1]), lifted(a.rest[2]), lifted(a.rest[3])};
      const uint32_t b_rest[] = {lifted(b.rest[2 * n]), lifted(b.rest[2 * n + 1])};
      if (kManner & kShort) mma<T>(step, a_rest, b_rest[0], b_rest[1]), lower();
      if (!(kManner & kMirrored)) mma<T>(step, a_rest, b.word[2 * n], b.word[2 * n + 1]);
      mma<T>(step, a.word, b_rest[0], b_rest[1]);
      if (kManner & kMirrored) mma<T>(step, a_rest, b.word[2 * n], b.word[2 * n + 1]);
      lower();
      mma<T>(step, a.word, b.word[2 * n], b.word[2 * n + 1]);
      TILEWISE_UNROLL
      for (int i = 0; i < 4; ++i) c[4 * n + i] += step[i];
    } else {
      mma<T>(c + 4 * n, a.word, b.word[2 * n], b.word[2 * n + 1]);
    }
  }
}

// The left operand, from 16 rows of a tile.
template <class T, int kRows, int kColumns>
TILEWISE_DEVICE Operand<T, 4> left_operand(Tile<T, kRows, kColumns> a, int first_row, int step) {
  const unsigned lane = lane_index();
  uint32_t words[4];
  load_matrices(words, a.address(first_row, lane % 16, 2 * step + lane / 16));
  return operand<T>(words);
}

// The left operand, from a strip of an earlier result. A thread holds neighbouring columns of that, so with float the
// inner axis is taken in the order 0 2 4 6 1 3 5 7, which right_operand follows.
template <class T>
TILEWISE_DEVICE Operand<T, 4> left_operand(const float* strip, int step) {
  if constexpr (std::is_same_v<T, float>) {
    const float* x = strip + 4 * step;
    return operand<T>({__float_as_uint(x[0]), __float_as_uint(x[2]), __float_as_uint(x[1]), __float_as_uint(x[3])});
  } else {
    const float* x = strip + 8 * step;
    return operand<T>({pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])});
  }
}

// The right operand, from 16 columns of a tile whose rows, from `first_row`, are the inner axis.
template <class T, int kRows, int kColumns>
TILEWISE_DEVICE Operand<T, 4> right_operand(Tile<T, kRows, kColumns> b, int first_row, int first_column) {
  const unsigned lane = lane_index();
  uint32_t words[4];
  if constexpr (std::is_same_v<T, float>) {
    TILEWISE_UNROLL
    for (int i = 0; i < 4; ++i) {
      words[i] = b.template element<uint32_t>(first_row, lane % 4 * 2 + i % 2, first_column + i / 2 * 8 + lane / 4);
    }
  } else {
    load_matrices<true>(words, b.address(first_row, lane % 16, first_column / 8 + lane / 16));
  }
  return operand<T>(words);
}

// The right operand, from 16 rows of a tile whose columns are the inner axis.
template <class T, int kRows, int kColumns>
TILEWISE_DEVICE Operand<T, 4> transposed_right_operand(Tile<T, kRows, kColumns> b, int first_row, int step) {
  const unsigned lane = lane_index();
  uint32_t words[4];
  load_matrices(words, b.address(first_row, lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
  return operand<T>(words);
}

// c += a[a_row...] b^T over all the columns of both tiles, as for Q K^T. a_row is a multiple of 8. kRare keeps
// the code small.
template <unsigned kManner = 0, bool kRare = false, int kStrips, int kSize, class T, int kRowsA, int kRowsB, int kInner>
TILEWISE_DEVICE void multiply_transposed(float (&c)[kStrips][kSize], Tile<T, kRowsA, kInner> a, int a_row,
                                         Tile<T, kRowsB, kInner> b) {
  constexpr int kSteps = kInner * sizeof(T) / 32;
#pragma unroll(kRare ? 1 : kSteps)
  for (int step = 0; step < kSteps; ++step) {
    Operand<T, 4> left[kStrips];
    TILEWISE_UNROLL
    for (int s = 0; s < kStrips; ++s) left[s] = left_operand(a, a_row + 16 * s, step);
    TILEWISE_UNROLL
    for (int n = 0; n < kSize / 8; ++n) {
      const auto right = transposed_right_operand(b, 16 * n, step);
      TILEWISE_UNROLL
      for (int s = 0; s < kStrips; ++s)
        multiply_step<kManner | (kInner <= 32 ? kShort : 0)>(c[s] + 8 * n, left[s], right);
    }
  }
}

// c += a b, as for P V. a is an earlier result, and is rounded to T.
template <unsigned kManner = 0, int kStrips, int kSize, int kSizeA, class T, int kRows, int kColumns>
TILEWISE_DEVICE void multiply(float (&c)[kStrips][kSize], const float (&a)[kStrips][kSizeA],
                              Tile<T, kRows, kColumns> b) {
  constexpr int kDepth = 32 / sizeof(T);
  TILEWISE_UNROLL
  for (int step = 0; step < 2 * kSizeA / kDepth; ++step) {
    Operand<T, 4> left[kStrips];
    TILEWISE_UNROLL
    for (int s = 0; s < kStrips; ++s) left[s] = left_operand<T>(a[s], step);
    TILEWISE_UNROLL
    for (int n = 0; n < kSize / 8; ++n) {
      const auto right = right_operand(b, kDepth * step, 16 * n);
      TILEWISE_UNROLL
      for (int s = 0; s < kStrips; ++s) multiply_step<kManner>(c[s] + 8 * n, left[s], right);
    }
  }
}

// Rounds a result to T and writes it to a tile, from a row that is a multiple of 8.
template <int kStrips, int kSize, class T, int kRows, int kColumns>
TILEWISE_DEVICE void store_result(Tile<T, kRows, kColumns> tile, const float (&c)[kStrips][kSize], int first_row) {
  const unsigned lane = lane_index();
  TILEWISE_UNROLL
  for (int s = 0; s < kStrips; ++s) {
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; i += 2) {
      const int row = first_row + 16 * s + i % 4 * 4, column = i / 4 * 8 + lane % 4 * 2;
      if constexpr (std::is_same_v<T, float>) {
        tile.template element<float2>(row, lane / 4, column) = {c[s][i], c[s][i + 1]};
      } else {
        tile.template element<uint32_t>(row, lane / 4, column) = pack<T>(c[s][i], c[s][i + 1]);
      }
    }
  }
}

}  // namespace tilewise::cuda::sm80
