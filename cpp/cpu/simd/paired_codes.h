// The two products of decoding from an 8-bit cache, on pairs of bfloat16. Every code of int8 and of FP8 is exact in
// bfloat16, so a table turns them into factors, and the multiply-adds are half those of streaming.h.
#pragma once

#include "cpu/simd/streaming.h"

// The rest of the target does without VBMI, and choose_kernels sends it no codes on a CPU that lacks it.
#define TILEWISE_VBMI __attribute__((target("avx512vbmi")))

namespace tilewise::cpu::TILEWISE_TARGET {

// The two bytes of the bfloat16 of a code's magnitude, by its lowest seven bits. For int8, entry 0 is that of 128.
struct CodeTable {
  alignas(kCacheLine) uint8_t low[128], high[128];

  constexpr explicit CodeTable(tilewise_dtype dtype) : low{}, high{} {
    for (int code = 0; code < 128; ++code) {
      int whole = code ? code : 128, exponent = 0;  // the magnitude is whole * 2^exponent
      if (dtype != TILEWISE_INT8) whole = code < 8 ? code : 8 + code % 8, exponent = max(code / 8, 1) - 10;
      while (whole && whole < 128) whole *= 2, --exponent;
      const int bits = dtype != TILEWISE_INT8 && code == 127 ? 0x7fc0 : whole ? (exponent + 133) * 128 + whole : 0;
      low[code] = static_cast<uint8_t>(bits), high[code] = static_cast<uint8_t>(bits >> 8);
    }
  }
};

template <tilewise_dtype kDtype>
class CodeReader {
 public:
  // Of each 16 codes, the first eight go to to[0] and the others to to[1].
  TILEWISE_VBMI TILEWISE_INLINE void convert(__m512i codes, __m512bh* to) const {
    constexpr bool kInt8 = kDtype == TILEWISE_INT8;
    constexpr int kFirstOrBothOthers = 0xf8;
    const __m512i index = kInt8 ? _mm512_abs_epi8(codes) : codes;
    const __mmask64 looked_up = kInt8 ? _mm512_test_epi8_mask(codes, codes) : ~__mmask64{};
    const __m512i low = _mm512_permutex2var_epi8(low_[0], index, low_[1]);
    const __m512i size = _mm512_maskz_permutex2var_epi8(looked_up, high_[0], index, high_[1]);
    const __m512i high = _mm512_ternarylogic_epi32(size, codes, _mm512_set1_epi8(-128), kFirstOrBothOthers);
    to[0] = __m512bh(_mm512_unpacklo_epi8(low, high));
    to[1] = __m512bh(_mm512_unpackhi_epi8(low, high));
  }

 private:
  static constexpr CodeTable kTable{kDtype};
  const __m512i low_[2] = {__m512i(load(kTable.low)), __m512i(load(kTable.low + 64))};
  const __m512i high_[2] = {__m512i(load(kTable.high)), __m512i(load(kTable.high + 64))};
};

// Rows are a multiple of kLeastSpan codes wide. Both products apply the scales of their source.
class PairedCodes {
 public:
  // products[row][key] = q[row] . k[key], where q is in pairs. It writes a multiple of kKeys keys.
  static void multiply(Queries q, int rows, const Source& k, int count, Matrix products) {
    for_each_run(rows, k.dtype, [&](auto form, auto run, int row) {
      dot(form, run, Queries{q.at(row, 0)}, k, count, products.from(row));
    });
  }

  // acc[row] += weights[row] * v. The weights are zero from `count` on, up to a multiple of kKeys.
  static void add_values(Matrix weights, int rows, const Source& source, int count, Matrix acc) {
    for_each_run(rows, source.dtype, [&](auto form, auto run, int row) {
      Source v = source;
      const auto add = [&](auto strip, int column) {
        add_strip(form, run, strip, weights.from(row), v, count, acc.from(row), column);
      };
      int column = 0;
      for (; column + 2 * kLeastSpan <= v.width; column += 2 * kLeastSpan) {
        const bool two_scales = v.span < v.width && (column + kLeastSpan) % v.span == 0;
        two_scales ? add(Strip<2, 2>{}, column) : add(Strip<2, 1>{}, column);
      }
      if (column < v.width) add(Strip<1, 1>{}, column);
    });
  }

 private:
  static constexpr int kKeys = 4 * kLanes;

  // Some pieces of kLeastSpan columns, and the number of scales that a key has for them.
  template <int kPieces, int kScales>
  struct Strip {};

  template <class Body>
  TILEWISE_INLINE static void for_each_run(int rows, tilewise_dtype dtype, const Body& body) {
    TILEWISE_TARGET::for_each_run(rows, [&](auto run, int row) {
      dtype == TILEWISE_INT8 ? body(Form<TILEWISE_INT8>{}, run, row) : body(Form<TILEWISE_FLOAT8_E4M3FN>{}, run, row);
    });
  }

  TILEWISE_INLINE static __m512i load_half(const char* from) { return _mm512_castsi256_si512(_mm256_loadu_epi8(from)); }

  // The codes are first transposed, which is cheap while they are small. Each key then has a lane of its own, and
  // nothing is summed across lanes.
  template <class Form, int kRows>
  TILEWISE_VBMI __attribute__((noinline)) static void dot(Form, Run<kRows>, Queries q, const Source& source, int count,
                                                          Matrix products) {
    const CodeReader<Form::kDtype> reader;
    Source k = source;
    constexpr int kColumns = 2 * kCacheLine;  // transposed at a time, so that a line of the cache is visited once
    __m512i codes[4][kColumns / 4];
    for (int key = 0; key < count; key += kKeys) {
      const float* scales = k.scales[0] + key;
      for (int first = 0; first < k.width; first += k.span, scales += k.scales.stride) {
        Vec sums[kRows][4];
        TILEWISE_UNROLL for (int n = 0; n < 4 * kRows; ++n) sums[n / 4][n % 4] = Vec{};
        for (int64_t column = first, end = min(first + k.span, k.width); column < end; column += kLeastSpan) {
          const int64_t place = column % kColumns;
          for (int i = 0; i < 4 && place == 0; ++i) {
            for (int64_t c = 0; c < min<int64_t>(kColumns, k.width - column); c += kLeastSpan) {
              k.ahead.advance<2 * kCacheLine>();
              transpose_codes(k.rows + key + i * kLanes, column + c, codes[i] + c / 4);
            }
          }
          for (int64_t step = 0; step < 8; ++step) {
            k.ahead.advance<3 * kCacheLine>();
            const float* words = q.at(0, column / 2) + 2 * step;
            __m512bh x[4][2];
            TILEWISE_UNROLL for (int i = 0; i < 4; ++i) reader.convert(codes[i][place / 4 + step], x[i]);
            TILEWISE_UNROLL for (int n = 0; n < 2 * kRows; ++n) {
              const int c = n / kRows, r = n % kRows;
              const __m512bh pair = __m512bh(splat(words[r * kLanes + c]));
              TILEWISE_UNROLL for (int i = 0; i < 4; ++i) sums[r][i] = _mm512_dpbf16_ps(sums[r][i], pair, x[i][c]);
            }
          }
        }
        TILEWISE_UNROLL for (int n = 0; n < 4 * kRows; ++n) {
          const Vec sum = sums[n / 4][n % 4], scale = load(scales + n % 4 * kLanes);
          float* to = products[n / 4] + key + n % 4 * kLanes;
          store(first == 0 ? sum * scale : fma(sum, scale, load(to)), to);
        }
      }
    }
  }

  // Of kLanes keys and kLeastSpan columns. Each of the 8 results has four columns, in the order that `convert` turns
  // into a pair of them for each key, and then another.
  TILEWISE_INLINE static void transpose_codes(const char* const* rows, int64_t column, __m512i* to) {
    const auto join = [&](int i) __attribute__((always_inline)) {
      return _mm512_inserti64x4(load_half(rows[i] + column), _mm256_loadu_epi8(rows[i + 4] + column), 1);
    };
    __m512i x[2][4];  // quarter j of x[half][i] has 16 columns of key 4 j + i
    TILEWISE_UNROLL for (int i = 0; i < 4; ++i) {
      const __m512i a = join(i), b = join(i + 8);
      x[0][i] = _mm512_shuffle_i32x4(a, b, 0x88), x[1][i] = _mm512_shuffle_i32x4(a, b, 0xdd);
    }
    TILEWISE_UNROLL for (int n = 0; n < 4; ++n) {
      const __m512i* y = x[n / 2];
      const __m512i a = n % 2 ? _mm512_unpackhi_epi16(y[0], y[1]) : _mm512_unpacklo_epi16(y[0], y[1]);
      const __m512i b = n % 2 ? _mm512_unpackhi_epi16(y[2], y[3]) : _mm512_unpacklo_epi16(y[2], y[3]);
      to[2 * n] = _mm512_unpacklo_epi32(a, b), to[2 * n + 1] = _mm512_unpackhi_epi32(a, b);
    }
  }

  // A word holds one column of two keys. The weights take in the scales, and are then rounded.
  template <class Form, int kRows, int kPieces, int kScales>
  TILEWISE_VBMI __attribute__((noinline)) static void add_strip(Form, Run<kRows>, Strip<kPieces, kScales>,
                                                                Matrix weights, Source& source, int count, Matrix acc,
                                                                int column) {
    alignas(kCacheLine) float pairs[kScales][kRows][kMostTileKeys / 2];
    TILEWISE_UNROLL for (int i = 0; i < kScales; ++i) {
      const float* scales = source.scales[column / source.span + i];
      for (int key = 0; key < count; key += 2 * kLanes) {
        const Vec low = load(scales + key), high = load(scales + key + kLanes);
        TILEWISE_UNROLL for (int r = 0; r < kRows; ++r) {
          const float* from = weights[r] + key;
          store(Vec(_mm512_cvtne2ps_pbh(load(from + kLanes) * high, load(from) * low)), pairs[i][r] + key / 2);
        }
      }
    }

    // Unpacking is the cheapest way to interleave two keys, but it leaves some columns of both pieces in each vector.
    // `order` interleaves one piece so that `convert` leaves its columns in order.
    constexpr bool kUnpacks = kPieces > kScales;
    constexpr Halves kColumn = {0, 1, 2,  3,  16, 17, 18, 19, 4,  5,  6,  7,  20, 21, 22, 23,
                                8, 9, 10, 11, 24, 25, 26, 27, 12, 13, 14, 15, 28, 29, 30, 31};
    const Halves order[] = {kColumn * 0x101 + 0x4000, kColumn * 0x101 + 0x6020};
    const CodeReader<Form::kDtype> reader;
    const char* const* rows = source.rows;
    Lookahead ahead = source.ahead;
    Vec sums[kRows][2 * kPieces];
    TILEWISE_UNROLL for (int n = 0; n < 2 * kPieces * kRows; ++n) sums[n % kRows][n / kRows] = Vec{};
    for (int64_t pair = 0, end = ceil_div(count, 2); pair < end; ++pair) {
      ahead.advance<2 * kPieces * kLeastSpan>();
      const char *first = rows[2 * pair] + column, *second = rows[2 * pair + 1] + column;
      const __m512i a = kPieces == 2 ? __m512i(load(first)) : load_half(first);
      const __m512i b = kPieces == 2 ? __m512i(load(second)) : load_half(second);
      __m512bh x[2 * kPieces];
      TILEWISE_UNROLL for (int i = 0; i < kPieces; ++i) {
        const __m512i unpacked = i == 0 ? _mm512_unpacklo_epi8(a, b) : _mm512_unpackhi_epi8(a, b);
        reader.convert(kUnpacks ? unpacked : _mm512_permutex2var_epi8(a, __m512i(order[i]), b), x + 2 * i);
      }
      TILEWISE_UNROLL for (int n = 0; n < 2 * kPieces * kRows; ++n) {
        const int c = n / kRows, r = n % kRows;
        sums[r][c] = _mm512_dpbf16_ps(sums[r][c], __m512bh(splat(pairs[c / 2 % kScales][r][pair])), x[c]);
      }
    }
    source.ahead = ahead;
    TILEWISE_UNROLL for (int r = 0; r < kRows; ++r) {
      Vec* x = sums[r];
      if constexpr (kUnpacks) {
        exchange<4>(x[0], x[1], Lanes{}), exchange<4>(x[2], x[3], Lanes{});
        exchange<8>(x[0], x[2], Lanes{}), exchange<8>(x[1], x[3], Lanes{});
      }
      float* to = acc[r] + column;
      TILEWISE_UNROLL for (int c = 0; c < 2 * kPieces; ++c) store(load(to + c * kLanes) + x[c], to + c * kLanes);
    }
  }
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
