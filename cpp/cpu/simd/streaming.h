// The two products of decoding. They read a tile of K or V once, where it lies, with the lanes running along a head,
// while the rows that come next are being fetched.
#pragma once

#include "cpu/simd/arithmetic_float32.h"
#include "cpu/simd/prefetch.h"

namespace tilewise::cpu::TILEWISE_TARGET {

constexpr int kSums = max(kLanes, 8);  // accumulators: enough to hide the latency of a multiply-add
constexpr int kMostTileKeys = 256;
constexpr int kLeastSpan = 32;  // the products apply a scale to a multiple of this many elements

// A tile of k or v whose rows are whole, contiguous vectors, and the rows to prefetch meanwhile.
struct Source {
  tilewise_dtype dtype;
  int width;
  const char* const* rows;  // with a stand-in for each missing key, up to a multiple of kSums
  Lookahead ahead;
  // Of 8-bit rows, as [run][key]. If a row is one run, the products leave its scale to their caller.
  Matrix scales;
  int span;

  const float* scales_of_keys() const { return scales.data && span >= width ? scales[0] : nullptr; }
};

// Reads kRuns scales of each key, where they follow each other with no gap. Returns how many keys it has done.
template <int kRuns>
TILEWISE_INLINE int read_dense_scales(const float* from, int keys, float unit, Matrix to) {
  int n = 0;
  for (; n + kLanes <= keys; n += kLanes) {
    Vec x[kRuns];
    TILEWISE_UNROLL for (int i = 0; i < kRuns; ++i) x[i] = load(from + n * kRuns + i * kLanes);
    deal(x, std::make_integer_sequence<int, kRuns>{});
    TILEWISE_UNROLL for (int run = 0; run < kRuns; ++run) store(x[run] * unit, to[run] + n);
  }
  return n;
}

// to[run][key] = unit * from[key][run].
TILEWISE_INLINE void read_scales(const Lines from, int runs, float unit, Matrix to) {
  const float* first = &from.first.at<float>(0);
  int n = 0;
  if (runs == 1 && from.step == 0) {
    for (const Vec same = splat(*first * unit); n + kLanes <= from.count; n += kLanes) store(same, to[0] + n);
  } else if (from.step == runs * int64_t{sizeof(float)} && (runs == 1 || from.first.stride == 1)) {
    if (runs == 1) n = read_dense_scales<1>(first, from.count, unit, to);
    if (runs == 2) n = read_dense_scales<2>(first, from.count, unit, to);
    if (runs == 3) n = read_dense_scales<3>(first, from.count, unit, to);
    if (runs == 4) n = read_dense_scales<4>(first, from.count, unit, to);
    if (runs == 6) n = read_dense_scales<6>(first, from.count, unit, to);
    if (runs == 8) n = read_dense_scales<8>(first, from.count, unit, to);
    if (runs == 16) n = read_dense_scales<16>(first, from.count, unit, to);
  }
  for (int run = 0; run < runs; ++run) {
    for (int key = n; key < from.count; ++key) to[run][key] = from[key].at<float>(run) * unit;
  }
}

// The rows take turns, a vector at a time, so that a product needs one register to address them all.
struct Queries {
  static constexpr int kMostRows = 12;
  float* data;

  static Queries take(int width, Arena& arena) { return {arena.take<float>(kMostRows * round_up(width, kLanes))}; }
  TILEWISE_INLINE float* at(int row, int64_t column) const { return data + column * kMostRows + row * kLanes; }
};

// Reads these columns of kKeys rows, a vector at a time.
template <tilewise_dtype kDtype, int kKeys, int kMostColumns>
class Window {
 public:
  TILEWISE_INLINE Window(const char* const* rows, int64_t first, int) : rows_(rows), first_(first) {}

  TILEWISE_INLINE Vec read(int key, int64_t column) const {
    const char* start = rows_[key] + first_ * Elements<kDtype>::kSize;
    if constexpr (kKeys == 1) __asm__("" : "+r"(start));  // or each column gets a register of its own
    return Elements<kDtype>::read(start + column * Elements<kDtype>::kSize);
  }

 private:
  const char* const* const rows_;
  const int64_t first_;
};

// FP8 goes by way of float16, which converts much faster from memory than from a register.
template <int kKeys, int kMostColumns>
class Window<TILEWISE_FLOAT8_E4M3FN, kKeys, kMostColumns> {
 public:
  TILEWISE_INLINE Window(const char* const* rows, int64_t first, int columns) {
    for (int i = 0; i < columns; i += 2 * kLanes) {
      TILEWISE_UNROLL for (int key = 0; key < kKeys; ++key) widen_float8(rows[key] + first + i, halves_[key] + i);
    }
    __asm__("" : "+m"(halves_));
  }

  TILEWISE_INLINE Vec read(int key, int64_t column) const { return load_float16(halves_[key] + column); }

 private:
  alignas(kCacheLine) uint16_t halves_[kKeys][kMostColumns + 2 * kLanes];
};

// The dtype of a source, and whether its rows have several scales.
template <tilewise_dtype kStored, bool kRuns = false>
struct Form {
  static constexpr tilewise_dtype kDtype = kStored;
  static constexpr bool kInRuns = kRuns;
  static constexpr int kVectorBytes = kLanes * kFormats[kStored].bytes;
};

template <class Body>
TILEWISE_INLINE void with_form(const Source& source, const Body& body) {
  constexpr tilewise_dtype kFloat8 = TILEWISE_FLOAT8_E4M3FN, kInt8 = TILEWISE_INT8;
  if (source.dtype == TILEWISE_FLOAT32) return body(Form<TILEWISE_FLOAT32>{});
  if (source.dtype == TILEWISE_BFLOAT16) return body(Form<TILEWISE_BFLOAT16>{});
  if (source.dtype == TILEWISE_FLOAT16) return body(Form<TILEWISE_FLOAT16>{});
  if (source.dtype == kInt8) return source.scales_of_keys() ? body(Form<kInt8>{}) : body(Form<kInt8, true>{});
  if (source.dtype == kFloat8) return source.scales_of_keys() ? body(Form<kFloat8>{}) : body(Form<kFloat8, true>{});
  throw UnhandledFormat{source.dtype};
}

template <int kRows>
struct Run {};

// Calls body(run, first row) for runs of 4, 2 and 1 rows. A run converts each vector of K or V only once.
template <class Body>
TILEWISE_INLINE void for_each_run(int rows, const Body& body) {
  int row = 0;
  for (; row + 4 <= rows; row += 4) body(Run<4>{}, row);
  for (; row + 2 <= rows; row += 2) body(Run<2>{}, row);
  for (; row < rows; ++row) body(Run<1>{}, row);
}

// scores[row][key] = q[row] . k[key]. The sums across lanes are made for kLanes products at once.
template <class Words, class Form, int kRows>
__attribute__((noinline)) void dot(Form, Run<kRows>, Queries q, const Source& source, int count, Matrix scores) {
  constexpr int kKeys = kSums / kRows, kVectors = Form::kInRuns ? kLeastSpan / kLanes : 1;
  // A scale goes into whichever there are fewer of: the sums, or the vectors that it covers.
  constexpr bool kIntoSums = Form::kInRuns && kRows <= kVectors;
  Source k = source;
  const int words = Words::words(k.width);
  for (int key = 0; key < count; key += kKeys) {
    const Window<Form::kDtype, kKeys, kMaxHeadDim> window(k.rows + key, 0, words);
    Vec sums[kSums];
    TILEWISE_UNROLL for (Vec& sum : sums) sum = Vec{};
    const float* scales = Form::kInRuns ? k.scales[0] + key : nullptr;
    for (int64_t column = 0, run_end = k.span; column < words; column += kVectors * kLanes) {
      k.ahead.advance<kKeys * kVectors * Form::kVectorBytes>();
      if (Form::kInRuns && column == run_end) run_end += k.span, scales += k.scales.stride;
      TILEWISE_UNROLL for (int j = 0; j < kKeys; ++j) {
        Vec x[kVectors];
        TILEWISE_UNROLL for (int c = 0; c < kVectors; ++c) {
          x[c] = window.read(j, column + c * kLanes);
          if (Form::kInRuns && !kIntoSums) x[c] *= scales[j];
        }
        TILEWISE_UNROLL for (int r = 0; r < kRows; ++r) {
          Vec& sum = sums[r * kKeys + j];
          if constexpr (kIntoSums) {
            Vec part = load(q.at(r, column)) * x[0];
            TILEWISE_UNROLL for (int c = 1; c < kVectors; ++c) part =
                fma(load(q.at(r, column + c * kLanes)), x[c], part);
            sum = fma(part, splat(scales[j]), sum);
          } else {
            TILEWISE_UNROLL for (int c = 0; c < kVectors; ++c) {
              sum = Words::multiply_add(load(q.at(r, column + c * kLanes)), x[c], sum);
            }
          }
        }
      }
    }
    TILEWISE_UNROLL for (int i = 0; i < kSums; i += kLanes) {
      const Vec products = sum_each(sums + i);
      constexpr int kPiece = min(kKeys, kLanes);
      TILEWISE_UNROLL for (int lane = 0; lane < kLanes; lane += kPiece) {
        float* to = scores[(i + lane) / kKeys] + key + (i + lane) % kKeys;
        __builtin_memcpy(to, reinterpret_cast<const float*>(&products) + lane, kPiece * sizeof(float));
      }
    }
  }
}

// acc[row] += weights[row] * v, from `column` on: kVectors at a time, and then what is left in narrower strips.
template <class Form, int kRows, int kVectors = min(kSums / kRows, 8)>
__attribute__((noinline)) void accumulate(Form form, Run<kRows> run, Matrix weights, const Source& source, int count,
                                          Matrix all_acc, int column = 0) {
  constexpr int kColumns = kVectors * kLanes, kPerScale = kLeastSpan / kLanes;
  constexpr bool kFloat8 = Form::kDtype == TILEWISE_FLOAT8_E4M3FN;
  constexpr int kKeys = kFloat8 ? 8 : 1;
  // Likewise, a scale goes into the weights or into the vectors.
  constexpr bool kIntoWeights = kRows < min(kVectors, kPerScale);
  Source v = source;
  for (; column + kColumns - kLanes < v.width; column += kColumns) {
    const Matrix acc = all_acc.from(0, column);
    Vec sums[kRows][kVectors];
    const float* scales[kVectors];
    TILEWISE_UNROLL for (int c = 0; c < kVectors; ++c) {
      scales[c] = Form::kInRuns ? v.scales[(column + c * kLanes) / v.span] : nullptr;
      TILEWISE_UNROLL for (int r = 0; r < kRows; ++r) sums[r][c] = load(acc[r] + c * kLanes);
    }
    for (int first = 0; first < count; first += kKeys) {
      const Window<Form::kDtype, kKeys, kColumns> window(v.rows + first, column, kColumns);
      for (int j = 0; j < (kKeys == 1 ? 1 : min(kKeys, count - first)); ++j) {
        const int key = first + j;
        v.ahead.advance<kVectors * Form::kVectorBytes>();
        TILEWISE_UNROLL for (int c = 0; c < kVectors; ++c) {
          const Vec scale = Form::kInRuns ? splat(scales[c / kPerScale * kPerScale][key]) : Vec{};
          Vec x = window.read(j, c * kLanes);
          if (Form::kInRuns && !kIntoWeights) x *= scale;
          TILEWISE_UNROLL for (int r = 0; r < kRows; ++r) {
            const Vec weight = splat(weights[r][key]);
            sums[r][c] = fma(Form::kInRuns && kIntoWeights ? weight * scale : weight, x, sums[r][c]);
          }
        }
      }
    }
    TILEWISE_UNROLL for (int r = 0; r < kRows; ++r) {
      TILEWISE_UNROLL for (int c = 0; c < kVectors; ++c) store(sums[r][c], acc[r] + c * kLanes);
    }
  }
  // Rows of FP8 have an even number of vectors.
  if constexpr (kVectors > (kFloat8 ? 2 : 1)) {
    if (column < v.width) accumulate<Form, kRows, kVectors / 2>(form, run, weights, v, count, all_acc, column);
  }
}

}  // namespace tilewise::cpu::TILEWISE_TARGET
