// Where the state of a finished row goes: into out and lse, or, if its keys were split, to wait for the other splits.
#pragma once

#include "cpu/machine.h"
#include "cpu/merge.h"
#include "cpu/simd/gain.h"
#include "cpu/simd/tiling.h"

namespace tilewise::cpu::TILEWISE_TARGET {

class Results {
 public:
  // A row waits as m[splits] and then [splits][dv + 1], which is acc followed by total.
  static int64_t waiting_floats(const Problem& p, int64_t rows, int64_t splits) {
    return splits > 1 ? rows * splits * (p.dv + 2) : 0;
  }

  Results(const Group& group, int panel_rows, float* waiting, int64_t splits, int64_t split)
      : group_(group), dv_(group.p.dv), panel_rows_(panel_rows), waiting_(waiting), splits_(splits), split_(split) {}

  // For `count` rows of panel number `index`, from row `first` on. Only acc has the gain, and it may be overwritten.
  void put(const Panel& panel, int64_t index, int first, int count, const float* m, const float* total,
           Matrix acc) const {
    for (int i = 0; i < count; ++i) {
      if (total[i] == 0) fill(acc[i], dv_, 0);  // a row that saw no key stays 0, whatever the values hold
    }
    if (splits_ == 1) return write(panel, first, count, m, total, acc);
    for (int i = 0; i < count; ++i) {
      float* slot = slot_of(index, first + i);
      slot[split_] = total[i] == total[i] ? m[i] : total[i];  // m may have passed over a NaN
      float* values = slot + splits_ + split_ * (dv_ + 1);
      __builtin_memcpy(values, acc[i], dv_ * sizeof(float));
      values[dv_] = total[i];
    }
  }

  // The same for a vector of rows, whose acc is transposed. It needs room for them in `spare`.
  void put(const Panel& panel, int64_t index, int first, Vec m, Vec total, Matrix acc, Matrix spare) const {
    const Problem& p = group_.p;
    const int count = min(kLanes, panel.rows - first);
    if (splits_ > 1 || p.sinks || p.out.stride[3] != 1 || dv_ < kLanes) {
      float ms[kLanes], totals[kLanes];
      store(m, ms);
      store(total, totals);
      transpose(acc, dv_, kLanes, spare);
      return put(panel, index, first, count, ms, totals, spare);
    }
    // The usual case is worth a shorter way.
    char* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = i < count ? group_.query_line(p.out, panel, first + i).data : reinterpret_cast<char*>(spare.data);
    }
    for (int i = 0; p.lse && i < count; ++i) {
      finish_row(p, group_.b, panel.head[first + i], group_.s.q_begin + panel.query(first + i), m[i], total[i]);
    }
    const Vec factor = 1 / total * (p.dropout.gain / kGain);
    with_floats(p.out.dtype, [&](auto elements) {
      for (int done = 0, n = dv_; done < n; done += kLanes) {
        const int column = min(done, n - kLanes);  // the last square may overlap the one before it
        Vec x[kLanes];
        TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = total == 0.0f ? Vec{} : load(acc[column + i]) * factor;
        transpose(x);
        TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) elements.write(x[i], rows[i] + column * elements.kSize);
      }
    });
  }

  // A split joins the others as one key would, with m for its score.
  void merge_splits(int64_t index) const {
    const FloatMode mode(FloatMode::standard());  // a subnormal factor still counts, since weights may be over 1
    Panel panel;
    group_.fill_panel(index, panel_rows_, panel);
    for (int row = 0; row < panel.rows; ++row) {
      const float* slot = slot_of(index, row);
      float m = -kInfinity, unused = 0, acc[kMaxHeadDim + kLanes];
      fill(acc, dv_ + 1, 0);
      merge_block(slot, slot + splits_, splits_, dv_ + 1, m, unused, acc);
      write(panel, row, 1, &m, acc + dv_, {acc, 0});
    }
  }

 private:
  float* slot_of(int64_t index, int row) const {
    return waiting_ + waiting_floats(group_.p, index * panel_rows_ + row, splits_);
  }

  void write(const Panel& panel, int first, int count, const float* m, const float* total, Matrix acc) const {
    const Problem& p = group_.p;
    const View out = p.out;
    const int64_t b = group_.b, begin = group_.s.q_begin + panel.queries.begin;
    const int dv = dv_;
    with_floats(out.dtype, [&](auto elements) {
      for (int i = 0; i < count; ++i) {
        const int64_t head = panel.head[first + i], row = begin + panel.step[first + i];
        double factor = finish_row(p, b, head, row, m[i], total[i]) / kGain;
        if (0 < factor && factor < 0x1p-126) {  // under a high sink it takes two steps
          for (int c = 0; c < dv; ++c) acc[i][c] *= 0x1p-100f;
          factor *= 0x1p100;
        }
        write_floats(elements, acc[i], dv, static_cast<float>(factor), line(out, b, head, row));
      }
    });
  }

  const Group& group_;
  const int dv_, panel_rows_;
  float* const waiting_;
  const int64_t splits_, split_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
