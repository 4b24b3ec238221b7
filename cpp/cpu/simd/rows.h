// The rows of a tensor as the factors of a product: a tile of keys or values, or the queries of a panel.
#pragma once

#include "cpu/simd/group.h"
#include "cpu/simd/multiply.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// A matrix with one lane for each row of a panel.
inline Matrix panel_matrix(int rows, Arena& arena) { return arena.matrix(round_up(rows, kLanes), kPanelRows); }
constexpr int kPanelStride = Arena::stride_for(kPanelRows);

// Up to `capacity` rows of a tensor, in the forms that the arithmetic multiplies. Of pairs, only codes can be scaled.
template <class Arithmetic>
class Rows {
 public:
  Rows() = default;
  Rows(int capacity, int width, Arena& arena)
      : width_(width),
        words_(round_up(Arithmetic::words(width), kLanes)),
        rows_(arena.matrix(capacity, words_)),
        spare_(arena.matrix(kPaired ? capacity / 2 : 0, width)),
        turned_(arena.matrix(kPaired ? round_up(width, kLanes) : 0, capacity / 2)) {}

  // Both pad with rows of zeros. Keys before the window of the first query are zeros too, as their pages may be gone.
  void read_keys(const Group& group, const View& view, const Scale& scale, Range keys) {
    const Range live{clamp(group.keys_of_any(group.queries).begin, keys.begin, keys.end), keys.end};
    const Matrix rows = rows_.from(live.begin - keys.begin);
    clear(rows_, live.begin - keys.begin, words_);
    pad(static_cast<int>(size(keys)), Arithmetic::kGrain);
    if constexpr (kPaired) {
      if (view.dtype != TILEWISE_BFLOAT16) return read_codes(group, view, scale, live, rows);
    }
    group.for_each_span(view, live, [&](int n, const Lines& from) { Arithmetic::read(from, width_, rows.from(n)); });
    if (scale) group.for_each_key(scale, live, [&](int n, Line of) { scale_floats(rows[n], width_, of, scale.span); });
  }

  // The same for keys that only serve as a left factor, which needs no padding. Floats that lie close enough together
  // to share the first-level cache stay where they are.
  void find_keys(const Group& group, const View& view, const Scale& scale, Range keys) {
    constexpr int64_t kMostWords = 4096;
    const bool plain = !kPaired && view.dtype == TILEWISE_FLOAT32 && view.stride[3] == 1 && !scale;
    const bool in_one_span = !group.p.page_table && !group.list && keys.begin >= group.keys_of_any(group.queries).begin;
    if (!plain || !in_one_span || view.stride[2] < 0 || view.stride[2] > kMostWords / size(keys)) {
      return read_keys(group, view, scale, keys);
    }
    left_ = {&key_line(group.p, view, group.s, group.b, group.kv_head, keys.begin).at<float>(0), view.stride[2]};
  }

  // Puts the queries of a panel into the lanes of `right`. It may overwrite the rows.
  void transpose_queries(const Group& group, const View& view, const Scale& scale, const Panel& panel, Matrix right) {
    if (kPaired || scale || view.stride[3] != 1 || width_ < kLanes || element_size(view.dtype) == 1) {
      read_queries(group, view, scale, panel);
      return transpose_into(right);
    }
    const char* rows[kPanelRows];
    group.list_rows(view, panel, 0, rows);
    with_floats(view.dtype, [&](auto elements) {
      for (int lane = 0; lane < round_up(panel.rows, Arithmetic::kGrain); lane += kLanes) {
        for (int done = 0, n = width_; done < n; done += kLanes) {
          const int column = min(done, n - kLanes);  // the last square may overlap the one before it
          Vec x[kLanes];
          TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) x[i] =
              elements.read(rows[lane + i] + column * elements.kSize);
          transpose(x);
          float* to = right[column] + lane;
          TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) store(x[i], to + i * kPanelStride);
        }
      }
    });
  }

  void read_queries(const Group& group, const View& view, const Scale& scale, const Panel& panel) {
    group.for_each_head(view, panel, 0, [&](int row, int apart, const Lines& from) {
      Arithmetic::read(from, width_, {rows_[row], rows_.stride * apart});
    });
    for (int row = 0; scale && row < panel.rows; ++row) {
      scale_floats(rows_[row], width_, group.query_scales(scale, panel, row), scale.span);
    }
    pad(panel.rows, max(Arithmetic::kGrain, kLanes));
  }

  // Multiplies the rows by a power of two.
  void amplify(float gain) const {
    for (int row = 0; row < padded_; ++row) {
      for (float *word = rows_[row], *end = word + words_; word < end; word += kLanes) {
        const Bits x = Bits(load(word));
        store(kPaired ? Vec(Bits(Vec(x & 0xffff0000u) * gain) | Bits(Vec(x << 16) * gain) >> 16) : Vec(x) * gain, word);
      }
    }
  }

  int padded() const { return padded_; }

  // For sums along the rows.
  int depth() const { return Arithmetic::words(width_); }
  Left left() const { return Left::of(left_); }
  void transpose_into(Matrix right) const { transpose(rows_, padded_, words_, right); }

  // For sums over the rows.
  Matrix right() const { return Arithmetic::stacked(rows_, padded_, width_, spare_); }
  Left left_transposed() const { return Arithmetic::transposed(left_, padded_, width_, spare_, turned_); }

 private:
  static constexpr bool kPaired = Arithmetic::kPerWord == 2;
  static_assert(kMostGrain % Arithmetic::kGrain == 0 && kMostGrain % kLanes == 0);

  // They are scaled as floats, a few rows at a time, and then rounded.
  void read_codes(const Group& group, const View& view, const Scale& scale, Range keys, Matrix to) const {
    alignas(kCacheLine) float memory[4 * kMaxHeadDim];
    const Matrix floats{memory, 2 * words_};
    const int most = 2 * kMaxHeadDim / words_;
    for (int row = 0; row < most && width_ % (2 * kLanes) != 0; ++row) store(Vec{}, floats[row + 1] - kLanes);
    for (int done = 0; done < size(keys); done += most) {
      const Range some = part_of(keys, done / most, most);
      group.for_each_span(view, some, [&](int n, const Lines& from) { read_floats(from, width_, floats.from(n)); });
      if (scale)
        group.for_each_key(scale, some, [&](int n, Line of) { scale_floats(floats[n], width_, of, scale.span); });
      for (int n = 0; n < size(some); ++n) Arithmetic::round(floats[n], words_, to[done + n]);
    }
  }

  void pad(int count, int grain) {
    padded_ = round_up(count, grain);
    left_ = rows_;
    clear(rows_.from(count), padded_ - count, words_);
  }

  int width_, words_, padded_ = 0;
  Matrix rows_, spare_, turned_;
  Matrix left_;  // rows_, or the tensor's own memory
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
