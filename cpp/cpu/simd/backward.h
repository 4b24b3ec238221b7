// The backward pass. Groups are taken in waves, so that only a few of them need float32 sums of dk and dv at a time.
#pragma once

#include "cpu/simd/backward_block.h"
#include "cpu/simd/bias_gradient.h"
#include "cpu/simd/tally.h"

namespace tilewise::cpu::TILEWISE_TARGET {

template <class Arithmetic>
class Backward {
 public:
  Backward(const Problem& p, int workers, Arena& arena)
      : p_(p),
        longest_(p),
        d_(round_up(p.d, kLanes)),
        dv_(round_up(p.dv, kLanes)),
        floats_per_group_(round_up(longest_.keys, Arithmetic::kGrain) * (d_ + dv_)),
        wave_(groups_per_wave(workers)),
        tiling_(p, Arithmetic{}, wave_, longest_.queries * p.group, longest_.keys, workers,
                sizeof(float) * (2 * Arithmetic::words(p.d) + 2 * Arithmetic::words(p.dv) + p.d)),
        blocks_(max<int64_t>(tiling_.blocks(longest_.queries * p.group), 1)),
        bias_gradient_(p),
        scratch_(p, workers, bytes_per_worker(), arena),
        sums_(arena.take<float>(wave_ * floats_per_group_)),
        progress_(arena.take<Progress>(wave_ * blocks_)),
        normalisers_(p, arena.take<Normalisers::Slot>(Normalisers::slots(p))) {}

  void run(Team& team) const {
    const Range groups{0, p_.batch * p_.kv_heads};
    if (normalisers_.any_coarse()) settle_coarse_rows(groups.end, team);
    if (!run_with(GradientGain(kGain), groups, team)) run_with(GradientGain(1), groups, team);
    sinks_gradient(p_, normalisers_, scratch_.workers(), team);
  }

 private:
  // Returns whether all stayed finite.
  bool run_with(const GradientGain& gain, Range groups, Team& team) const {
    for (int64_t wave = 0; wave * wave_ < groups.end; ++wave) run_wave(part_of(groups, wave, wave_), gain, team);
    team.for_each(p_.dbias ? bias_gradient_.tasks() : 0, scratch_.workers(), [&](int64_t task, const Worker& worker) {
      bias_gradient_.run(task, normalisers_, gain, scratch_.of(worker.index), worker);
    });
    return !gain.overflowed();
  }

  // At least one for each worker, so that they seldom wait for each other.
  int64_t groups_per_wave(int workers) const {
    constexpr int64_t kFloatsPerWorker = 1 << 17;
    const int64_t groups = p_.batch * p_.kv_heads;
    const int64_t most = workers * clamp<int64_t>(kFloatsPerWorker / (floats_per_group_ + 1), 1, 64);
    return ceil_div(groups, ceil_div(groups, most));
  }

  void settle_coarse_rows(int64_t groups, Team& team) const {
    team.for_each(groups * blocks_, scratch_.workers(), [&](int64_t task, const Worker& worker) {
      const Group group{p_, task % groups / p_.kv_heads, task % p_.kv_heads};
      if (task / groups >= tiling_.blocks(group.rows())) return;
      Arena arena = scratch_.of(worker.index);
      PanelTally<Arithmetic> tally(group, tiling_, arena);
      const Range panels = tiling_.block(group.rows(), task / groups);
      for (int64_t index = panels.begin; index < panels.end; ++index) {
        Panel panel;
        group.fill_panel(index, tiling_.panel_rows, panel);
        tally.run(panel, normalisers_, worker);
      }
    });
  }

  void run_wave(Range groups, const GradientGain& gain, Team& team) const {
    const int64_t width = size(groups);
    const auto group_of = [&](int64_t task) {
      const int64_t index = groups.begin + task % width;
      return Group{p_, index / p_.kv_heads, index % p_.kv_heads};
    };
    Progress::reset(progress_, width * blocks_);
    team.for_each(width * blocks_, scratch_.workers(), [&](int64_t task, const Worker& worker) {
      add_block(group_of(task), task / width, gain, sums_of(task % width), worker);
    });
    const int64_t parts = ceil_div(scratch_.workers(), width);
    team.for_each(width * parts, scratch_.workers(), [&](int64_t task, const Worker&) {
      const Group group = group_of(task);
      const Range keys = part_of({0, group.s.k_rows}, task / width, ceil_div(group.s.k_rows, parts));
      const KeySums sums = sums_of(task % width);
      write(group, keys, sums.dk, p_.d, p_.scale, p_.k_scale, gain, p_.dk);
      write(group, keys, sums.dv, p_.dv, 1, p_.v_scale, gain, p_.dv_out);
    });
  }

  KeySums sums_of(int64_t slot) const {
    float* start = sums_ + slot * floats_per_group_;
    return {{start, d_}, {start + floats_per_group_ / (d_ + dv_) * d_, dv_}, progress_ + slot * blocks_};
  }

  void add_block(const Group& group, int64_t block, const GradientGain& gain, const KeySums& sums,
                 const Worker& worker) const {
    if (block == 0) {
      clear(sums.dk, round_up(group.s.keys, Arithmetic::kGrain), d_);
      clear(sums.dv, round_up(group.s.keys, Arithmetic::kGrain), dv_);
    }
    if (block >= tiling_.blocks(group.rows())) return;
    Arena arena = scratch_.of(worker.index);
    BackwardBlock<Arithmetic>(group, tiling_, arena).run(block, normalisers_, gain, sums, worker);
  }

  static void write(const Group& group, Range keys, Matrix sums, int width, float factor, const Scale& scale,
                    const GradientGain& gain, const View& gradient) {
    static constexpr float kZeros[kMaxHeadDim] = {};
    if (scale) {
      group.for_each_key(scale, overlap(keys, {0, group.s.keys}), [&](int n, Line scales) {
        scale_gradient(sums[keys.begin + n], width, factor, scales, scale.span);
      });
    }
    group.for_each_key(gradient, keys, [&](int n, Line to) {
      keys.begin + n < group.s.keys ? gain.write(sums[keys.begin + n], width, scale ? 1 : factor, to)
                                    : write_floats(kZeros, width, factor, to);
    });
  }

  size_t bytes_per_worker() const {
    const Group group{p_, 0, 0};
    Arena block, tally;
    BackwardBlock<Arithmetic>{group, tiling_, block};
    PanelTally<Arithmetic>{group, tiling_, tally};
    return max(max(block.used(), tally.used()), p_.dbias ? bias_gradient_.bytes_per_worker() : 0);
  }

  const Problem& p_;
  const Longest longest_;
  const int d_, dv_;  // padded to whole vectors
  const int64_t floats_per_group_, wave_;
  const Tiling tiling_;
  const int64_t blocks_;  // of the longest group
  const BiasGradient<Arithmetic> bias_gradient_;
  const WorkerScratch scratch_;
  float* const sums_;
  Progress* const progress_;
  const Normalisers normalisers_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
