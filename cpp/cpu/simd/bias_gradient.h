// The gradient of the bias is dS, summed over the axes along which the bias broadcasts. That crosses the tasks of the
// main pass, so it has a pass of its own, in which one task makes the whole of each sum.
#pragma once

#include "cpu/gradients.h"
#include "cpu/simd/recompute.h"

namespace tilewise::cpu::TILEWISE_TARGET {

template <class Arithmetic>
class BiasGradient {
 public:
  explicit BiasGradient(const Problem& p)
      : p_(p), batches_(p, 0, 1), heads_(p, 1, 1), queries_(p, 2, kPanelRows), keys_(p, 3, kTaskKeys) {}

  int64_t tasks() const { return batches_.parts() * heads_.parts() * queries_.parts() * keys_.parts(); }

  size_t bytes_per_worker() const {
    Arena arena;
    sums_in(arena);
    Head{{p_, 0, 0}, arena};
    return arena.used();
  }

  void run(int64_t task, const Normalisers& normalisers, const GradientGain& gain, Arena arena,
           const Worker& worker) const {
    const Range keys = keys_.take(task), queries = queries_.take(task);
    const Range heads = heads_.take(task), batches = batches_.take(task);
    const Matrix sums = sums_in(arena);
    clear(sums, kTaskKeys, kPanelRows);
    for (int64_t b = batches.begin; b < batches.end; ++b) {
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        Arena rest = arena;
        Head({p_, b, head / p_.group}, rest).add(head, queries, keys, normalisers, gain.gain, sums, worker);
      }
    }
    write(sums, batches.begin, heads.begin, queries, keys, gain);
  }

 private:
  static constexpr int kTileKeys = 64, kTaskKeys = 4 * kTileKeys;

  static Matrix sums_in(Arena& arena) { return panel_matrix(kTaskKeys, arena); }

  class Head {
   public:
    Head(const Group& group, Arena& arena) : group_(group), recompute_(group_, kTileKeys, arena) {
      rows_.allocate(group.p, arena);
    }

    // Adds dS to sums[key][lane]. Ranges that are longer than that matrix wrap around it.
    void add(int64_t head, Range queries, Range keys, const Normalisers& normalisers, float gain, Matrix sums,
             const Worker& worker) {
      keys = overlap(keys, {0, group_.s.keys});
      for (int64_t i = queries.begin; i < queries.end; i += kPanelRows) {
        group_.fill_panel({head, head + 1}, overlap(queries, {i, i + kPanelRows}), 0, rows_.panel);
        rows_.read(group_, normalisers, gain);
        for (int64_t j = keys.begin; j < keys.end; j += kTileKeys) {
          worker.checkpoint();
          [[maybe_unused]] const typename Arithmetic::Scope scope{};
          const Range tile = overlap(keys, {j, j + kTileKeys});
          if (!recompute_.tile.aim(rows_.panel, tile)) continue;
          recompute_.read(tile);
          const Matrix to = sums.from(j % kTaskKeys + recompute_.tile.skipped);
          recompute_.template run<false>(rows_, [to](const auto& pair) {
            for (int n = 0; n < 2; ++n) {
              float* sum = to[pair.key + n] + pair.lane;
              store(load(sum) + pair.dscores[n], sum);
            }
          });
        }
      }
    }

   private:
    const Group group_;
    Recompute<Arithmetic> recompute_;
    BackwardPanel<Arithmetic> rows_;
  };

  void write(Matrix sums, int64_t b, int64_t head, Range queries, Range keys, const GradientGain& gain) const {
    for (int key = 1; key < kTaskKeys && keys_.summed; ++key) {
      for (int lane = 0; lane < kPanelRows; ++lane) sums[0][lane] += sums[key][lane];
    }
    const int columns = keys_.summed ? 1 : static_cast<int>(size(keys));
    for (int key = 0; key < columns && queries_.summed; ++key) {
      for (int lane = 1; lane < kPanelRows; ++lane) sums[key][0] += sums[key][lane];
    }
    for (int row = 0; row < (queries_.summed ? 1 : size(queries)); ++row) {
      const Line dbias = line(p_.dbias, b, head, queries.begin + row, keys.begin);
      for (int key = 0; key < columns; ++key) gain.write(sums[key][row], dbias, key);
    }
  }

  const Problem& p_;
  const BiasAxis batches_, heads_, queries_, keys_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
