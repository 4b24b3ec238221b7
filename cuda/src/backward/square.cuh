// How the mma.sync kernels move tiles, and the products of those that do not keep a tile's whole rows.
#pragma once

#include "backward/formats.cuh"
#include "sm80/product.cuh"

namespace tilewise::cuda::gradient {

// A tensor with what the tile loader must know of it. Its rows count as chunked only if they need no conversion.
struct Matrix {
  View view;
  sm80::RowFormat format;
  Scale scale;

  template <class T>
  static Matrix scaled(const View& view, int columns, const Scale& scale) {
    Matrix x{view, sm80::row_format<T>(view, columns), scale};
    x.format.chunked &= !scale && element_size(view.dtype) == sizeof(T);
    return x;
  }

  template <class T>
  static Matrix of(const View& view, int columns) {
    return scaled<T>(view, columns, no_scale());
  }
};

// The rows of one head, from which a tile is cut.
struct Rows {
  int batch, head;
  int64_t first;
  int count;
};

// Fills a tile of floats from a tensor of any dtype, scale and strides. A thread takes eight rows of a column at once.
template <int kThreads, class Tile>
TILEWISE_DEVICE void load_converted(Tile tile, const Matrix& from, const Rows& rows, int first_column) {
#pragma unroll 1
  for (unsigned i = opaque(threadIdx.x); i < Tile::kRows / 8 * Tile::kColumns; i += kThreads) {
    const int row = i / Tile::kColumns * 8, column = first_column + i % Tile::kColumns;
    const int count = column < from.format.columns ? rows.count - row : 0;
    float x[8];
    for_stored_type(from.view.dtype, [&](auto zero) {
      const auto* codes = from.view.at<const decltype(zero)>(rows.batch, rows.head, rows.first + row, column);
      TILEWISE_UNROLL
      for (int r = 0; r < 8; ++r) x[r] = to_float(r < count ? codes[r * from.view.stride[2]] : zero);
    });
    const View& runs = from.scale.runs;
    const float* scales = runs.at<const float>(rows.batch, rows.head, rows.first + row, column / from.scale.span);
    TILEWISE_UNROLL
    for (int r = 0; r < 8; ++r) x[r] *= runs && r < count ? scales[r * runs.stride[2]] : from.scale.number;
    TILEWISE_UNROLL
    for (int r = 0; r < 8; ++r) tile.element(row, r, column - first_column) = x[r];
  }
}

template <int kThreads, bool kExtended = true, class Tile>
TILEWISE_DEVICE void load(Tile tile, const Matrix& from, const Rows& rows, int column = 0) {
  constexpr bool kConverts = kExtended && std::is_same_v<typename Tile::Element, float>;
  if constexpr (kConverts) {
    if (!from.format.chunked) return load_converted<kThreads>(tile, from, rows, column);
  }
  const auto* first = from.view.at<const typename Tile::Element>(rows.batch, rows.head, rows.first, column);
  const sm80::RowFormat rest{from.format.column_stride, from.format.columns - column, kConverts || from.format.chunked};
  sm80::load_tile<kThreads>(tile, rest, rows.count, first, from.view.stride[2]);
}

// Writes a tile of a gradient that all these threads can already see.
template <int kThreads, bool kExtended = true, class Tile>
TILEWISE_DEVICE void store(Tile tile, const Matrix& to, const Rows& rows, int column = 0) {
  constexpr bool kConverts = kExtended && std::is_same_v<typename Tile::Element, float>;
  const sm80::RowFormat rest{to.format.column_stride, to.format.columns - column, kConverts || to.format.chunked};
  if (kConverts && !to.format.chunked) {
    return sm80::for_each_element<kThreads, Tile>([&](int r, int c) {
      if (r >= rows.count || c >= rest.columns) return;
      store_scaled(to.view, to.scale, rows.batch, rows.head, rows.first + r, column + c, tile.element(0, r, c));
    });
  }
  auto* first = to.view.at<typename Tile::Element>(rows.batch, rows.head, rows.first, column);
  sm80::scatter_tile<kThreads>(tile, rest, rows.count, [&](int row) { return first + row * to.view.stride[2]; });
}

// After this, every copy so far has landed, and no warp still reads an earlier tile.
TILEWISE_DEVICE void meet() {
  sm80::commit_copies();
  sm80::wait_for_copies();
  __syncthreads();
}

constexpr int kSquare = 64, kSquareThreads = 2 * kSquare;

// The shared memory for a b^T, on kSquare rows of a, kRows of b and kColumns of both, so that one kernel serves every
// head size. Between `start` and `add_to`, the block must meet.
template <class T, int kRows = kSquare, int kColumns = kSquare>
class SquareProduct {
 public:
  TILEWISE_DEVICE void start(const Matrix& a, const Rows& a_rows, const Matrix& b, const Rows& b_rows, int column) {
    load<kSquareThreads>(Left::at(left_), a, a_rows, column);
    load<kSquareThreads>(Right::at(right_), b, b_rows, column);
  }

  template <bool kMirrored = false>
  TILEWISE_DEVICE void add_to(float (&c)[1][kRows / 2]) const {
    constexpr unsigned kManner = sm80::kLifted | (kMirrored ? sm80::kMirrored : 0);  // watching each slice costs more
    sm80::multiply_transposed<kManner>(c, Left::at(left_), threadIdx.x / 32 * 16, Right::at(right_));
  }

 private:
  using Left = sm80::Tile<T, kSquare, kColumns>;
  using Right = sm80::Tile<T, kRows, kColumns>;
  alignas(128) char left_[Left::kBytes], right_[Right::kBytes];
};

// The same over all the columns, which pass through two stages.
template <class T, int kRows>
class LongProduct {
 public:
  // No warp may still be in an earlier call. Afterwards every copy that the block started before has landed.
  template <bool kMirrored>
  TILEWISE_DEVICE void add_to(float (&c)[1][kRows / 2], const Matrix& a, const Rows& a_rows, const Matrix& b,
                              const Rows& b_rows) {
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      const bool more = turn * kColumns < a.format.columns;
      if (more) stages_[turn % 2].start(a, a_rows, b, b_rows, turn * kColumns);
      if (turn > 0) stages_[1 - turn % 2].template add_to<kMirrored>(c);
      if (!more) return;
      meet();
    }
  }

 private:
  static constexpr int kColumns = 256 / sizeof(T);
  SquareProduct<T, kRows, kColumns> stages_[2];
};

}  // namespace tilewise::cuda::gradient
