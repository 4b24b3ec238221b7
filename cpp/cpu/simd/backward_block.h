// The backward pass of one block of panels. It makes the whole of their dq, and adds their share to dk and dv.
#pragma once

#include "cpu/simd/recompute.h"
#include "cpu/threads.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// The float32 sums of one group's dk and dv. Its blocks add to each tile in turn, and so always in the same order.
// They follow each other through the keys like a pipeline: progress[block] is where the first tile begins that it, or a
// block before it, may still add to.
struct KeySums {
  Matrix dk, dv;
  Progress* progress;
};

template <class Arithmetic>
class BackwardBlock {
 public:
  BackwardBlock(const Group& group, const Tiling& tiling, Arena& arena)
      : group_(group),
        p_(group.p),
        tiling_(tiling),
        recompute_(group, tiling.tile_keys, arena),
        ds_right_(kPaired ? panel_matrix(tiling.tile_keys / 2, arena) : recompute_.dp),
        finished_(arena.matrix(kLanes, p_.d)) {
    for (int i = 0; i < tiling.block_panels; ++i) {
      states_[i].allocate(p_, arena);
      states_[i].dq = panel_matrix(p_.d, arena);
    }
  }

  void run(int64_t block, const Normalisers& normalisers, const GradientGain& gain, const KeySums& sums,
           const Worker& worker) {
    const Range panels = tiling_.block(group_.rows(), block);
    const int count = static_cast<int>(size(panels));
    Tiles tiles(tiling_.tile_keys, {0, group_.s.keys});
    for (int i = 0; i < count; ++i) {
      start(states_[i], panels.begin + i, normalisers, gain.gain);
      tiles.add(states_[i].panel);
    }

    const auto await = [&](int64_t key) {
      if (block > 0) sums.progress[block - 1].await(key, worker);
    };
    // Later blocks have earlier queries, so their bands neither begin nor end after this one.
    const Range band = group_.keys_of_any({states_[0].panel.queries.begin, states_[count - 1].panel.queries.end});
    await(0);
    sums.progress[block].publish(band.begin / tiling_.tile_keys * tiling_.tile_keys);
    for (Range tile = tiles.first(), next; !empty(tile); tile = next) {
      worker.checkpoint();
      await(tile.begin + 1);
      sums.progress[block].publish(tile.begin);
      look_ahead(next = tiles.after(tile), sums);
      attend(count, tile, sums);
      sums.progress[block].publish(tile.begin + tiling_.tile_keys);
    }
    await(band.end);
    sums.progress[block].publish(round_up(band.end, tiling_.tile_keys));
    for (int i = 0; i < count; ++i) finish(states_[i], gain);
  }

 private:
  static constexpr bool kPaired = Arithmetic::kPerWord == 2;

  struct State : BackwardPanel<Arithmetic> {
    Matrix q_right, dout_right, dq;
  };

  void start(State& state, int64_t index, const Normalisers& normalisers, float gain) const {
    group_.fill_panel(index, tiling_.panel_rows, state.panel);
    state.read(group_, normalisers, gain);
    state.q_right = state.q.right();
    state.dout_right = state.dout.right();
    clear(state.dq, round_up(p_.d, kLanes), state.q.padded());
  }

  void look_ahead(Range keys, const KeySums& sums) {
    Prefetcher& ahead = recompute_.ahead;
    ahead.clear();
    group_.prefetch_keys(keys, ahead);
    const auto add = [&](Matrix sum) {
      const Line all{reinterpret_cast<char*>(sum[keys.begin]), 1, TILEWISE_FLOAT32};
      ahead.add({all, 0, 1}, static_cast<int>(size(keys) * sum.stride));
    };
    add(sums.dk);
    add(sums.dv);
    ahead.spread(5 * steps_of_product(tiling_.tile_keys, tiling_.panel_rows));
  }

  // The panels go from last to first, as the blocks do, so the size of a block does not change the order of any sum.
  void attend(int panels, Range keys, const KeySums& sums) {
    [[maybe_unused]] const typename Arithmetic::Scope scope{};
    const ScoreTile<Arithmetic>& tile = recompute_.tile;
    Prefetcher& ahead = recompute_.ahead;
    Left k_turned{};
    for (int i = panels - 1; i >= 0; --i) {
      const State& state = states_[i];
      if (!recompute_.tile.aim(state.panel, keys)) continue;
      if (!k_turned.data) {
        recompute_.read(keys);
        k_turned = recompute_.k.left_transposed();
      }
      p_.softcap != 0 ? make_factors<true>(state) : make_factors<false>(state);

      const int64_t first = keys.begin + tile.skipped;
      const int over_lanes = Arithmetic::words(tile.lanes), over_keys = Arithmetic::words(tile.count);
      const Left weights = Left::of(tile.scores), ds = Left::of(recompute_.dp);
      const Left k = k_turned.from(0, tile.skipped / Arithmetic::kPerWord);
      const int d = round_up(p_.d, kLanes), dv = round_up(p_.dv, kLanes);
      Arithmetic::multiply({sums.dv.from(first), weights, state.dout_right, tile.count, dv, over_lanes, true, ahead});
      Arithmetic::multiply({sums.dk.from(first), ds, state.q_right, tile.count, d, over_lanes, true, ahead});
      Arithmetic::multiply({state.dq, k, ds_right_, p_.d, tile.lanes, over_keys, true, ahead});
    }
  }

  // P takes the place of the scores, and dS that of dP.
  template <bool kThroughCap>
  void make_factors(const State& state) {
    const Matrix weights = recompute_.tile.scores, ds = recompute_.dp, ds_right = ds_right_;
    recompute_.template run<kThroughCap>(state, [=](const auto& pair) {
      Arithmetic::store_left(pair.weights[0], pair.weights[1], weights, pair.key, pair.lane);
      Arithmetic::store_left(pair.dscores[0], pair.dscores[1], ds, pair.key, pair.lane);
      if (kPaired) Arithmetic::store_right(pair.dscores[0], pair.dscores[1], ds_right, pair.key, pair.lane);
    });
  }

  void finish(const State& state, const GradientGain& gain) const {
    for (int row = 0; row < state.panel.rows; ++row) {
      if (row % kLanes == 0) transpose(state.dq.from(0, row), p_.d, kLanes, finished_);
      float* dq = finished_[row % kLanes];
      if (p_.q_scale)
        scale_gradient(dq, p_.d, p_.scale, group_.query_scales(p_.q_scale, state.panel, row), p_.q_scale.span);
      gain.write(dq, p_.d, p_.q_scale ? 1 : p_.scale, group_.query_line(p_.dq, state.panel, row));
    }
  }

  const Group& group_;
  const Problem& p_;
  const Tiling& tiling_;
  Recompute<Arithmetic> recompute_;
  const Matrix ds_right_, finished_;
  State states_[kMaxBlockPanels];
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
