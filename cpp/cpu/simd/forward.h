// The forward pass: cuts a call into tasks, and gives each to Prefill or to Decode.
#pragma once

#include "cpu/simd/decode.h"
#include "cpu/simd/prefill.h"
#include "cpu/threads.h"

namespace tilewise::cpu::TILEWISE_TARGET {

template <class Arithmetic>
class Forward {
 public:
  Forward(const Problem& p, int workers, Arena& arena)
      : p_(p),
        workers_(workers),
        tiling_(tiling_for(p, workers)),
        scratch_(p, workers, bytes_per_worker(p, tiling_, Decoder::heads_together(p)), arena),
        plans_(arena.take<Plan>(p.batch)),
        waiting_(arena.take<float>(lay_out_sequences(nullptr).waiting)) {}

  // The most that the constructor takes from its arena, for this problem and for any smaller one.
  static size_t bound(const Problem& p, int workers) {
    Tiling tiling = tiling_for(p, 1);
    tiling.block_panels = tiling.most_block_panels;
    // Splits times panels stay within most_splits, so that many panels of each KV head may wait.
    const int64_t splits = most_splits(p.has_key_indices ? p.index_count : p.nk);
    const int64_t rows = min(p.batch * tiling.panel_rows, (p.packed ? 1 : p.batch) * p.nq * p.group);
    Arena arena;
    arena.take<char>(static_cast<int64_t>(bytes_per_worker(p, tiling, Decoder::most_heads(p))) * workers);
    arena.take<Plan>(p.batch);
    arena.take<float>(Results::waiting_floats(p, p.kv_heads * rows, splits));
    return arena.used();
  }

  void run(Team& team) const {
    const Start end = lay_out_sequences(plans_);
    const auto body = [&](int64_t task, const Worker& worker) {
      attend(task_at(task), scratch_.of(worker.index), worker);
    };
    team.for_each(end.task, scratch_.workers(), body, longest_run());
    if (end.waiting == 0) return;
    team.for_each(p_.batch * p_.kv_heads, scratch_.workers(), [&](int64_t task, const Worker&) {
      const Plan& plan = plans_[task / p_.kv_heads];
      for (int64_t slice = 0; plan.splits > 1 && slice < plan.slices; ++slice) {
        const Group group = group_of(plan, task % p_.kv_heads, slice);
        merge_splits(plan, group, {0, tiling_.panels(group.rows())});
      }
    });
  }

  // Parts cannot wait for each other, so each makes all the splits of its blocks, and merges them itself.
  void run_part(int part, Team& team) const {
    const int parts = scratch_.workers();
    if (part >= parts) return;
    team.for_each(1, 1, [&](int64_t, const Worker& worker) {
      for (int64_t b = 0, waiting = 0, number = 0; b < p_.batch; ++b) {
        const Plan plan = plan_for(b, {0, waiting});
        waiting += waiting_floats(plan);
        for (int64_t index = 0; index < runs(plan) * plan.blocks; ++index, ++number) {
          // Each round starts one part later, or the same part would get the longest block of every head.
          if ((number + number / parts) % parts != part) continue;
          const int64_t run = index / plan.blocks, block = index % plan.blocks;
          for (int64_t split = 0; split < plan.splits; ++split)
            attend({plan, run, block, split}, scratch_.of(part), worker);
          const Group first = first_of(plan, run);
          for (int i = 0; plan.splits > 1 && i < heads_from(plan, first); ++i) {
            merge_splits(plan, first.sibling(i), tiling_.block(first.rows(), block));
          }
        }
      }
    });
  }

 private:
  using Decoder = Decode<Arithmetic>;

  // Where a sequence's tasks, and its rows that wait for other splits, begin.
  struct Start {
    int64_t task, waiting;
  };

  // The tasks of a sequence: every run of `heads` groups, in every block, against every split of the keys. A KV head
  // has one group, unless key_indices slices it into one for each query. The keys are then the slots of its indices.
  struct Plan {
    int64_t b;
    Sequence s;
    int64_t heads, slices, blocks, splits;
    Range keys;
    int64_t split_keys;
    Start start;
  };

  struct Task {
    const Plan& plan;
    int64_t run, block, split;
  };

  static int64_t group_rows(const Problem& p, int64_t queries) { return (p.has_key_indices ? 1 : queries) * p.group; }
  static int64_t slices_of(const Problem& p, int64_t queries) { return p.has_key_indices ? queries : 1; }

  static Tiling tiling_for(const Problem& p, int workers) {
    const Longest longest(p);
    const int64_t queries = longest.queries, groups = p.batch * p.kv_heads * slices_of(p, queries);
    const int words = Arithmetic::words(p.d) + (p.qv ? Arithmetic::words(p.dv) : 0) + p.dv;
    return {p, Arithmetic{}, groups, group_rows(p, queries), longest.keys, workers, words * int{sizeof(float)}};
  }

  // How many of the largest tasks make up some tens of microseconds. One that decodes costs as much as a vector of
  // rows.
  int longest_run() const {
    constexpr int64_t kMultiplyAdds = 1 << 22, kMost = 32;
    const Longest longest(p_);
    const int64_t all_rows = group_rows(p_, longest.queries);
    const int64_t rows = clamp<int64_t>(all_rows, kLanes, tiling_.block_panels * kPanelRows);
    const int64_t heads = decodes(tiling_, all_rows) ? Decoder::heads_together(p_) : 1;
    const int64_t keys = max<int64_t>(p_.has_key_indices ? p_.index_count : longest.keys, 1);
    return static_cast<int>(clamp<int64_t>(kMultiplyAdds / (heads * rows * (p_.d + p_.dv)) / keys, 1, kMost));
  }

  static int64_t most_splits(int64_t keys) {
    constexpr int64_t kTasksWanted = 64, kLeastKeysPerPanel = 1024;
    return min(kTasksWanted, keys / kLeastKeysPerPanel);
  }

  // Few rows make few tasks, so their keys are split. How depends on the sequence alone, and so do the bits.
  Plan plan_for(int64_t b, Start start) const {
    constexpr int64_t kTasksPerWorker = 8;
    const Sequence s = p_.sequence(b);
    const int64_t rows = group_rows(p_, s.queries), slices = slices_of(p_, s.queries);
    Range keys = p_.has_key_indices ? Range{0, p_.index_count} : p_.keys_of_any(s, {0, s.queries});
    keys.begin -= keys.begin % tiling_.tile_keys;
    const int64_t splits = max<int64_t>(most_splits(size(keys)) / max<int64_t>(slices * tiling_.panels(rows), 1), 1);
    // Which heads share a task changes no sum, so that may depend on the threads.
    const int64_t share = p_.batch * p_.kv_heads * splits / (kTasksPerWorker * workers_);
    const int64_t heads = decodes(tiling_, rows) ? clamp<int64_t>(share, 1, Decoder::heads_together(p_)) : 1;
    const int64_t split_keys = round_up(ceil_div(size(keys), splits), tiling_.tile_keys);
    return {b, s, heads, slices, tiling_.blocks(rows), splits, keys, split_keys, start};
  }

  int64_t runs(const Plan& plan) const { return ceil_div(p_.kv_heads, plan.heads) * plan.slices; }

  int64_t waiting_floats(const Plan& plan) const {
    return Results::waiting_floats(p_, plan.s.queries * p_.q_heads, plan.splits);
  }

  // Returns where the last sequence ends, and fills `plans` if it is given.
  Start lay_out_sequences(Plan* plans) const {
    Start next{0, 0};
    for (int64_t b = 0; b < p_.batch; ++b) {
      const Plan plan = plan_for(b, next);
      if (plans) plans[b] = plan;
      next.task += runs(plan) * plan.blocks * plan.splits;
      next.waiting += waiting_floats(plan);
    }
    return next;
  }

  int64_t sequence_of(int64_t task) const {
    Range candidates{0, p_.batch};
    while (size(candidates) > 1) {
      const int64_t middle = (candidates.begin + candidates.end) / 2;
      (plans_[middle].start.task <= task ? candidates.begin : candidates.end) = middle;
    }
    return candidates.begin;
  }

  Task task_at(int64_t number) const {
    const Plan& plan = plans_[sequence_of(number)];
    const int64_t index = number - plan.start.task;
    return {plan, index / plan.blocks / plan.splits, index % plan.blocks, index / plan.blocks % plan.splits};
  }

  Group group_of(const Plan& plan, int64_t kv_head, int64_t slice) const {
    return {p_, plan.b, kv_head, plan.s, {slice, p_.has_key_indices ? slice + 1 : plan.s.queries}};
  }

  Group first_of(const Plan& plan, int64_t run) const {
    return group_of(plan, run / plan.slices * plan.heads, run % plan.slices);
  }

  int heads_from(const Plan& plan, const Group& first) const {
    return static_cast<int>(min(plan.heads, p_.kv_heads - first.kv_head));
  }

  Results results_of(const Plan& plan, const Group& group, int64_t split) const {
    const int64_t rows_before = (group.kv_head * plan.s.queries + group.queries.begin) * p_.group;
    float* waiting = waiting_ + plan.start.waiting + Results::waiting_floats(p_, rows_before, plan.splits);
    return {group, tiling_.panel_rows, waiting, plan.splits, split};
  }

  void merge_splits(const Plan& plan, const Group& group, Range panels) const {
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) results_of(plan, group, 0).merge_splits(panel);
  }

  static bool decodes(const Tiling& tiling, int64_t rows) { return rows <= min(Decoder::kMaxRows, tiling.panel_rows); }

  // A short task would spend much of its time waiting for its first rows. So the task before it may ask what they are:
  // this calls visit(group, rows, keys), unless the thread's next task cannot be known yet.
  template <class Visit>
  void preview_next_task(const Worker& worker, const Visit& visit) const {
    const int64_t number = p_.has_key_indices ? -1 : worker.reserve_task();
    if (number < 0) return;
    const auto [plan, run, block, split] = task_at(number);
    const Group group = first_of(plan, run);
    const Range rows = tiling_.rows_of(group, tiling_.block(group.rows(), block));
    const Range seen = group.keys_of_any({rows.begin / p_.group, ceil_div(rows.end, p_.group)});
    visit(group, rows, overlap(seen, part_of(plan.keys, split, plan.split_keys)));
  }

  void attend(const Task& task, Arena arena, const Worker& worker) const {
    const Plan& plan = task.plan;
    const Range share = part_of(plan.keys, task.split, plan.split_keys);
    const Group first = first_of(plan, task.run);
    const Group group = p_.has_key_indices ? first.listing(share, arena.take<int64_t>(p_.index_count)) : first;
    const Range keys = p_.has_key_indices ? Range{0, group.list_size} : share;
    const auto results = [&](const Group& of) { return results_of(plan, of, task.split); };
    const auto preview = [&](const auto& visit) { preview_next_task(worker, visit); };
    if (decodes(tiling_, group.rows())) {
      Decoder(group, heads_from(plan, group), arena).run(keys, results, worker, preview);
    } else {
      const Range panels = tiling_.block(group.rows(), task.block);
      Prefill<Arithmetic>(group, tiling_, arena).run(panels, keys, results(group), worker, preview);
    }
  }

  static size_t bytes_per_worker(const Problem& p, const Tiling& tiling, int heads_together) {
    const Group group{p, 0, 0};
    Arena decode;
    decode.take<int64_t>(p.index_count);
    Arena prefill = decode;
    Decoder{group, heads_together, decode};
    if (!decodes(tiling, group_rows(p, Longest(p).queries))) Prefill<Arithmetic>{group, tiling, prefill};
    return max(decode.used(), prefill.used());
  }

  const Problem& p_;
  const int workers_;
  const Tiling tiling_;
  const WorkerScratch scratch_;
  Plan* const plans_;
  float* const waiting_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
