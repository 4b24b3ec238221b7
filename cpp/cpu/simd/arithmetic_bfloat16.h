// Products of bfloat16 summed in float32, by AVX-512 BF16. arithmetic_float32.h says what each name means.
// A word holds two elements that are neighbours in depth, so a right factor has its rows interleaved in pairs.
#pragma once

#include "cpu/simd/math.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/paired_codes.h"

namespace tilewise::cpu::TILEWISE_TARGET {

struct Bfloat16Arithmetic {
  static constexpr int kPerWord = 2;
  static constexpr int kGrain = kChains;

  using Codes = PairedCodes;

  struct Scope {};

  static int words(int n) { return ceil_div(n, 2); }

  TILEWISE_INLINE static void read(Line from, int n, float* to) {
    const int whole = from.stride == 1 ? n / (2 * kLanes) * kLanes : 0;
    for (int word = 0; word < whole; word += kLanes) store(load(from.data + 4 * word), to + word);
    for (int i = 2 * whole; i < n; i += 2 * kLanes) {
      const int count = min(n - i, 2 * kLanes);
      uint16_t gathered[2 * kLanes];
      for (int c = 0; c < count && from.stride != 1; ++c) gathered[c] = from.at<uint16_t>(i + c);
      const uint16_t* source = from.stride == 1 ? &from.at<uint16_t>(i) : gathered;
      store(Vec(_mm512_maskz_loadu_epi16(~0u >> (32 - count), source)), to + i / 2);
    }
  }

  static void read(const Lines& from, int n, Matrix to) {
    for (int row = 0; row < from.count; ++row) read(from[row], n, to[row]);
  }

  // Makes whole vectors of words from twice as many floats.
  TILEWISE_INLINE static void round(const float* from, int words, float* to) {
    for (int i = 0; i < words; i += kLanes)
      store(Vec(rounded(load(from + 2 * i), load(from + 2 * i + kLanes))), to + i);
  }

  static Matrix stacked(Matrix rows, int count, int columns, Matrix spare) {
    for (int row = 0; row < count; row += 2) {
      for (int column = 0; column < columns; column += kLanes) {
        const auto halves = [&](int r) { return widen(reinterpret_cast<const uint16_t*>(rows[r]) + column); };
        store(Vec(halves(row) | halves(row + 1) << 16), spare[row / 2] + column);
      }
    }
    return spare;
  }

  static Left transposed(Matrix rows, int count, int columns, Matrix spare, Matrix) {
    return Left::transpose_of(stacked(rows, count, columns, spare));
  }

  TILEWISE_INLINE static void store_left(Vec first, Vec second, Matrix to, int row, int column) {
    const __m512i both = rounded(first, second);
    _mm256_storeu_epi32(to[row] + column / 2, _mm512_castsi512_si256(both));
    _mm256_storeu_epi32(to[row + 1] + column / 2, _mm512_extracti64x4_epi64(both, 1));
  }

  TILEWISE_INLINE static void store_right(Vec first, Vec second, Matrix to, int row, int column) {
    constexpr Bits kWord = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bits interleaving = kWord | (kWord + 16u) << 16;
    store(Vec(_mm512_permutexvar_epi16(__m512i(interleaving), rounded(first, second))), to[row / 2] + column);
  }

  TILEWISE_INLINE static Vec multiply_add(Vec a, Vec b, Vec acc) {
    return _mm512_dpbf16_ps(acc, __m512bh(a), __m512bh(b));
  }
  static void multiply(const Product& x) { multiply_in_registers<Bfloat16Arithmetic>(x); }

 private:
  TILEWISE_INLINE static __m512i rounded(Vec low, Vec high) { return __m512i(_mm512_cvtne2ps_pbh(high, low)); }
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
