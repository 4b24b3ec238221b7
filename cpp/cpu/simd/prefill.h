// The forward pass of one block of panels. With queries in the lanes, all is transposed: S' = K Q' and acc' += V' P'.
#pragma once

#include "cpu/simd/results.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/tiles.h"
#include "cpu/threads.h"

namespace tilewise::cpu::TILEWISE_TARGET {

template <class Arithmetic>
class Prefill {
 public:
  Prefill(const Group& group, const Tiling& tiling, Arena& arena)
      : group_(group),
        p_(group.p),
        tiling_(tiling),
        k_(max(tiling.tile_keys, kPanelRows), p_.d, arena),
        v_(max(tiling.tile_keys, kPanelRows), p_.dv, arena),
        tile_(group, tiling.tile_keys, false, arena),
        softmax_(tile_.scoring.unit()),
        finished_(arena.matrix(kLanes, p_.dv)) {
    for (int i = 0; i < tiling.block_panels; ++i) {
      states_[i].q = panel_matrix(Arithmetic::words(p_.d), arena);
      states_[i].qv = panel_matrix(p_.qv ? Arithmetic::words(p_.dv) : 0, arena);
      states_[i].acc = panel_matrix(p_.dv, arena);
    }
  }

  // `preview` is as Forward::preview_next_task.
  template <class Preview>
  void run(Range panels, Range keys, const Results& results, const Worker& worker, const Preview& preview) {
    const int count = static_cast<int>(size(panels));
    Tiles tiles(tiling_.tile_keys, keys);
    for (int i = 0; i < count; ++i) {
      start(states_[i], panels.begin + i);
      tiles.add(states_[i].panel);
    }
    for (Range tile = tiles.first(), next; !empty(tile); tile = next) {
      ahead_.clear();
      group_.prefetch_keys(next = tiles.after(tile), ahead_);
      if (empty(next)) {
        group_.prefetch_rows(p_.out, p_.dv, tiling_.rows_of(group_, panels), ahead_);
        preview([&](const Group& group, Range rows, Range seen) {
          group.prefetch_rows(p_.q, p_.d, rows, ahead_);
          group.prefetch_keys(part_of(seen, 0, tiling_.tile_keys), ahead_);
        });
      }
      attend(count, tile, next);
      if (!empty(next)) worker.checkpoint();
    }
    for (int i = 0; i < count; ++i) finish(states_[i], panels.begin + i, results);
  }

 private:
  struct State {
    Panel panel;
    Streams streams;
    Matrix q, qv, acc;
    Vec m[kPanelRows / kLanes], total[kPanelRows / kLanes];  // total has the gain, as acc does
    bool started;                                            // until then acc holds anything
  };

  void start(State& state, int64_t index) {
    group_.fill_panel(index, tiling_.panel_rows, state.panel);
    state.streams.start(group_, state.panel);
    k_.transpose_queries(group_, p_.q, p_.q_scale, state.panel, state.q);  // no keys are there yet
    if (p_.qv) v_.transpose_queries(group_, p_.qv, p_.q_scale, state.panel, state.qv);
    for (Vec& m : state.m) m = splat(-kInfinity);
    for (Vec& total : state.total) total = Vec{};
    state.started = false;
  }

  void attend(int panels, Range keys, Range next) {
    [[maybe_unused]] const typename Arithmetic::Scope scope{};
    const int lanes = tile_.lanes_of(states_[0].panel);
    const int steps = steps_of_product(static_cast<int>(size(keys)), lanes) + steps_of_product(p_.dv, lanes);
    ahead_.spread(panels * steps);
    // Each panel fetches the terms of the next, if there are any, along with its share of the next tile.
    const bool reads_terms = tile_.scoring.reads_rows();
    Prefetcher& meanwhile = reads_terms ? terms_ahead_ : ahead_;
    Left values{};
    for (int i = 0; i < panels; ++i) {
      State& state = states_[i];
      if (!tile_.aim(state.panel, keys)) continue;
      if (!values.data) {
        k_.find_keys(group_, p_.k, p_.k_scale, keys);
        v_.find_keys(group_, p_.v, p_.v_scale, keys);
        values = v_.left_transposed();
      }
      if (reads_terms) {
        const Panel& following = states_[(i + 1) % panels].panel;
        terms_ahead_.clear();
        tile_.scoring.prefetch_terms(following, following.reach.trim(i + 1 < panels ? keys : next), terms_ahead_);
        terms_ahead_.relieve(ahead_, steps);
        terms_ahead_.spread(steps);
      }
      tile_.multiply(k_, state.q, false, meanwhile);
      if (p_.qv) tile_.multiply(v_, state.qv, true, meanwhile);
      tile_.finish(state.panel);
      const Left seen = values.from(0, tile_.skipped / Arithmetic::kPerWord);
      p_.dropout.active ? merge_block<true>(state, seen, meanwhile) : merge_block<false>(state, seen, meanwhile);
    }
  }

  // Folds the tile into a panel's m, total and acc. The weights take the place of the scores.
  template <bool kDrops>
  void merge_block(State& state, Left values, Prefetcher& meanwhile) {
    const Matrix scores = tile_.scores;
    const Softmax softmax = softmax_;
    const int keys = tile_.count;
    for (int lane = 0; lane < tile_.lanes; lane += kLanes) {
      Vec &m = state.m[lane / kLanes], &total = state.total[lane / kLanes];
      const Vec highest = column_max(scores.from(0, lane), keys);
      if (softmax.lags(m, highest)) {
        const Softmax::Rescale rescale = softmax.catch_up(m, highest);
        const Matrix acc = state.acc.from(0, lane);
        total = rescale(total);
        for (int c = 0, n = state.started ? p_.dv : 0; c < n; ++c) store(rescale(load(acc[c])), acc[c]);
      }
      const Vec shift = Softmax::shift(m);
      Vec sum{};
      for (int j = 0; j < keys; j += kChains) {
        Vec weights[kChains];
        TILEWISE_UNROLL for (int i = 0; i < kChains; ++i) weights[i] =
            softmax.exponent(load(scores[j + i] + lane), shift);
        exp2_each<Arithmetic::kPerWord == 2, kGainBits>(weights);
        TILEWISE_UNROLL for (int i = 0; i < kChains; i += 2) {
          sum += weights[i] + weights[i + 1];
          for (int n = i; kDrops && n < i + 2; ++n) {
            const Ints kept = state.streams.of_lanes(lane).keeps(tile_.position(j + n), p_.dropout.threshold);
            weights[n] = kept ? weights[n] : Vec{};
          }
          Arithmetic::store_right(weights[i], weights[i + 1], scores, j + i, lane);
        }
      }
      total += sum;
    }
    Arithmetic::multiply({state.acc, values, scores, p_.dv, tile_.lanes, Arithmetic::words(tile_.real_keys()),
                          state.started, meanwhile});
    state.started = true;
  }

  static Vec column_max(Matrix column, int rows) {
    Vec a = splat(-kInfinity), b = a;
    for (int j = 0; j < rows; j += 4) {
      a = max(a, max(load(column[j]), load(column[j + 1])));
      b = max(b, max(load(column[j + 2]), load(column[j + 3])));
    }
    return max(a, b);
  }

  void finish(const State& state, int64_t index, const Results& results) const {
    for (int row = 0; row < state.panel.rows; row += kLanes) {
      const Vec m = state.m[row / kLanes] * tile_.scoring.unit();
      results.put(state.panel, index, row, m, state.total[row / kLanes] * (1 / kGain), state.acc.from(0, row),
                  finished_);
    }
  }

  const Group& group_;
  const Problem& p_;
  const Tiling& tiling_;
  Rows<Arithmetic> k_, v_;
  ScoreTile<Arithmetic> tile_;
  const Softmax softmax_;
  const Matrix finished_;
  Prefetcher ahead_, terms_ahead_;
  State states_[kMaxBlockPanels];
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
