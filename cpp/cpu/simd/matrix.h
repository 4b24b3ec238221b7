// Scratch matrices, and how the rows of tensors get into and out of them.
#pragma once

#include <cstddef>

#include "cpu/simd/vec.h"

namespace tilewise::cpu::TILEWISE_TARGET {

constexpr int kCacheLine = 64;
constexpr int kLineWords = kCacheLine / sizeof(float);

// Rows of 32-bit words. A word is a float, or a pair of bfloat16 (see arithmetic_float32.h).
struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
};

// Hands out scratch memory. One without memory only counts, so the code that lays scratch out also measures it.
class Arena {
 public:
  explicit Arena(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    char* start = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return reinterpret_cast<T*>(start);
  }

  // A row takes an odd number of cache lines, so that a walk down a column uses every set of the cache.
  static constexpr int stride_for(int columns) { return (ceil_div(columns, kLineWords) | 1) * kLineWords; }
  Matrix matrix(int64_t rows, int columns) { return {take<float>(rows * stride_for(columns)), stride_for(columns)}; }

  size_t used() const { return used_; }

 private:
  char* const memory_;
  size_t used_ = 0;
};

inline void fill(float* to, int64_t n, float value) {
  for (int64_t i = 0; i < n; i += kLanes) store(splat(value), to + i);
}

inline void clear(Matrix matrix, int64_t rows, int columns) {
  for (int64_t row = 0; row < rows; ++row) fill(matrix[row], columns, 0);
}

// Passes the transpose of the kLanes x kLanes words at `from` to take(row, vector).
template <class Take>
TILEWISE_INLINE void transpose_square(Matrix from, const Take& take) {
  Vec x[kLanes];
  TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = load(from[i]);
  transpose(x);
  TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) take(i, x[i]);
}

// Works on whole squares, so both matrices must be padded to multiples of kLanes.
inline void transpose(Matrix from, int rows, int columns, Matrix to) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      transpose_square(from.from(row, column), [&](int i, Vec x) { store(x, to[column + i] + row); });
    }
  }
}

// The elements of a dtype, a vector at a time. FP8 is read by way of float16: see widen_float8.
template <tilewise_dtype kDtype>
struct Elements {
  static constexpr int kSize = kFormats[kDtype].bytes;

  TILEWISE_INLINE static Vec read(const char* from) {
    if constexpr (kDtype == TILEWISE_FLOAT32) return load(from);
    const auto* codes = reinterpret_cast<const int8_t*>(from);
    if constexpr (kDtype == TILEWISE_INT8) return __builtin_convertvector(Ints(widen(codes)), Vec);
    const auto* halves = reinterpret_cast<const uint16_t*>(from);
    return kDtype == TILEWISE_FLOAT16 ? load_float16(halves) : Vec(widen(halves) << 16);
  }

  TILEWISE_INLINE static void write(Vec x, char* to) {
    static_assert(kDtype != TILEWISE_INT8);
    if constexpr (kDtype == TILEWISE_FLOAT32) return store(x, to);
    auto* halves = reinterpret_cast<uint16_t*>(to);
    if constexpr (kDtype == TILEWISE_FLOAT16) return store_float16(x, halves);
    const Bits bits = Bits(x);
    narrow(x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : bits >> 16 | 0x40u, halves);
  }
};

template <class Body>
TILEWISE_INLINE void with_floats(tilewise_dtype dtype, const Body& body) {
  if (dtype == TILEWISE_FLOAT32) return body(Elements<TILEWISE_FLOAT32>{});
  if (dtype == TILEWISE_BFLOAT16) return body(Elements<TILEWISE_BFLOAT16>{});
  if (dtype == TILEWISE_FLOAT16) return body(Elements<TILEWISE_FLOAT16>{});
  throw UnhandledFormat{dtype};
}

// Turns 2 * kLanes elements of FP8 into float16, in units of kFloat8Unit.
TILEWISE_INLINE void widen_float8(const char* from, void* to) {
  store(Vec(float8_as_float16(widen_to_halves(reinterpret_cast<const int8_t*>(from)))), to);
}

// Rows of a tensor that lie `step` bytes apart.
struct Lines {
  Line first;
  int64_t step;
  int count;

  Line operator[](int i) const { return {first.data + i * step, first.stride, first.dtype}; }
};

// Reads n elements of each row as floats, and pads them with zeros to whole vectors.
inline void read_floats(const Lines& source, int n, Matrix to) {
  const Lines from = source;  // passed by value, it would be copied in a way that waits for every earlier store
  // read(row, i, floats) converts the `width` elements from i on. The last of a row may overlap those before them.
  const auto read_by = [&](int width, const auto& read) {
    const bool whole = from.first.stride == 1 && n >= width;
    for (int row = 0; row < from.count; ++row) {
      const Line line = from[row];
      float* floats = to[row];
      if (n % kLanes != 0) store(Vec{}, floats + n / kLanes * kLanes);
      for (int i = 0; !whole && i < n; ++i) floats[i] = line.get(i);
      if (!whole) continue;
      for (int i = 0; i < n - width; i += width) read(line.data, i, floats);
      read(line.data, n - width, floats);
    }
  };
  const auto read_all = [&](auto elements) {
    read_by(kLanes,
            [=](char* row, int i, float* floats) { store(elements.read(row + i * elements.kSize), floats + i); });
  };
  if (from.first.dtype == TILEWISE_INT8) return read_all(Elements<TILEWISE_INT8>{});
  if (from.first.dtype != TILEWISE_FLOAT8_E4M3FN) return with_floats(from.first.dtype, read_all);
  read_by(2 * kLanes, [](char* row, int i, float* floats) {
    uint16_t halves[2 * kLanes];
    widen_float8(row + i, halves);
    store(load_float16(halves) * kFloat8Unit, floats + i);
    store(load_float16(halves + kLanes) * kFloat8Unit, floats + i + kLanes);
  });
}

inline void read_floats(const Line& from, int n, float* to) { read_floats({from, 0, 1}, n, {to, 0}); }

template <class Elements>
TILEWISE_INLINE void write_floats(Elements, const float* from, int n, float factor, Line to) {
  const auto write = [&](int i) { Elements::write(load(from + i) * factor, to.data + i * Elements::kSize); };
  if (to.stride != 1 || n < kLanes) {
    for (int i = 0; i < n; ++i) to.set(i, from[i] * factor);
    return;
  }
  for (int i = 0; i < n - kLanes; i += kLanes) write(i);
  write(n - kLanes);  // it may overlap the vector before it
}

inline void write_floats(const float* from, int n, float factor, const Line& to) {
  with_floats(to.dtype, [&](auto elements) { write_floats(elements, from, n, factor, to); });
}

// Multiplies each run of `span` floats by its scale.
TILEWISE_INLINE void scale_floats(float* row, int n, Line scales, int span) {
  for (int run = 0, i = 0; i < n; ++run) {
    const float scale = scales.at<float>(run);
    const int end = min(i + span, n);
    for (; i + kLanes <= end; i += kLanes) store(load(row + i) * scale, row + i);
    for (; i < end; ++i) row[i] *= scale;
  }
}

}  // namespace tilewise::cpu::TILEWISE_TARGET
