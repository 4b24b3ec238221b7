// The forward pass of a group with too few rows to fill the lanes. Memory is the limit here: see streaming.h.
#pragma once

#include <type_traits>

#include "cpu/simd/results.h"
#include "cpu/simd/scores.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/streaming.h"
#include "cpu/threads.h"

namespace tilewise::cpu::TILEWISE_TARGET {

template <class Arithmetic>
class Decode {
 public:
  static constexpr int kMaxRows = Queries::kMostRows;

  // In pages, and in a [B, N, H, D] cache, the heads of a key lie closer than the keys of a head. Taking several KV
  // heads through each tile in turn then spares most of the misses in the TLB.
  static int heads_together(const Problem& p) {
    return p.page_table || p.k.stride[1] < p.k.stride[2] ? most_heads(p) : 1;
  }
  static int most_heads(const Problem& p) {
    return p.has_key_indices ? 1 : static_cast<int>(min<int64_t>(p.kv_heads, kMaxHeads));
  }

  // For `group` and the groups that follow it.
  Decode(const Group& group, int heads, Arena& arena)
      : group_(group),
        p_(group.p),
        heads_(heads),
        tile_keys_(tile_keys(p_)),
        scoring_(group),
        softmax_(scoring_.unit()),
        gain_(is_coded(p_.v) && p_.v_scale ? kGainBeforeScales : kGain),
        paired_k_(pairs(p_.k, p_.k_scale, p_.d)),
        paired_v_(is_coded(p_.v) && pairs(p_.v, p_.v_scale, p_.dv)),
        scores_(arena.matrix(kMaxRows, tile_keys_)),
        latent_(arena.matrix(p_.qv ? kMaxRows : 0, tile_keys_)),
        terms_(arena.matrix(kMaxRows, tile_keys_)),
        staged_(arena.matrix(tile_keys_, max(p_.d, p_.dv))),
        scales_(arena.matrix(ceil_div(max(p_.d, p_.dv), kLeastSpan), tile_keys_)) {
    for (int i = 0; i < heads; ++i) {
      states_[i].q = Queries::take(p_.d, arena);
      states_[i].qv = Queries::take(p_.qv ? p_.dv : 0, arena);
      states_[i].acc = arena.matrix(kMaxRows, p_.dv);
    }
  }

  // `preview` is as Forward::preview_next_task.
  template <class ResultsOf, class Preview>
  void run(Range keys, const ResultsOf& results_of, const Worker& worker, const Preview& preview) {
    for (int i = 0; i < heads_; ++i) start(states_[i], group_.sibling(i));
    const auto tile_from = [&](int64_t key) {
      const Range seen = states_[0].panel.reach.trim({key, keys.end});
      return overlap(seen, {0, (seen.begin / tile_keys_ + 1) * tile_keys_});
    };
    int done = 0;
    for (Range tile = tile_from(keys.begin), next; !empty(tile); tile = next) {
      if (++done % 32 == 0) worker.checkpoint();
      next = tile_from(tile.end);
      for (int i = 0; i < heads_; ++i) {
        if (p_.page_table) scout(i, next);
        attend(i, tile, [&](Addresses& ahead) {
          if (i + 1 < heads_) return locate(group_.sibling(i + 1), tile, ahead);
          if (!empty(next)) return locate(group_, next, ahead);
          locate(group_, tile, ahead);
          preview([&](const Group& group, Range, Range seen) { locate(group, part_of(seen, 0, tile_keys_), ahead); });
        });
      }
    }
    for (int i = 0; i < heads_; ++i) {
      const Group group = group_.sibling(i);
      finish(states_[i], results_of(group));
    }
  }

 private:
  static constexpr int kMaxHeads = 8;
  // A weight that takes in its scale has less room: that of FP8 may be 2^9 times its values, and has kFloat8Unit too.
  static constexpr float kGainBeforeScales = kGain / (512 * kFloat8Unit);
  using Codes = typename Arithmetic::Codes;
  static constexpr bool kPairsCodes = !std::is_void_v<Codes>;

  // Every lane of m is the same, and total is the sum of its lanes.
  struct State {
    Panel panel;
    Streams streams;
    Queries q, qv;
    Matrix acc;
    Vec m[kMaxRows], total[kMaxRows];
    float q_unit[kMaxRows], qv_unit[kMaxRows];  // see bring_into_range
  };

  // Where the keys and the values of a step lie. The last stands in for those that are missing.
  struct Addresses {
    char *k[kMostTileKeys], *v[kMostTileKeys];
  };

  // Each tile costs some time by itself, but those in use and on their way must fit the first-level cache. Paired
  // codes are over so soon that the first counts for more. A mask can only skip whole tiles, so it keeps them short.
  static int tile_keys(const Problem& p) {
    const int64_t bytes = max(p.d, p.dv) * element_size(p.k.dtype) / (kPairsCodes && is_coded(p.k) ? 2 : 1);
    if (bytes > 128 || p.mask || p.block_mask || p.bias) return kMostTileKeys / 4;
    return bytes > 64 ? kMostTileKeys / 2 : kMostTileKeys;
  }

  static bool is_coded(const View& view) { return element_size(view.dtype) == 1; }

  static bool pairs(const View& view, const Scale& scale, int width) {
    if (Arithmetic::kPerWord == 1 || view.stride[3] != 1 || width % (2 * kLanes) != 0) return false;
    return !is_coded(view) || (kPairsCodes && scale.span % kLeastSpan == 0);
  }

  void start(State& state, const Group& group) const {
    group.fill_panel(0, kPanelRows, state.panel);
    state.streams.start(group, state.panel);
    for (int row = 0; row < state.panel.rows; ++row) {
      const auto read = [&](const View& view, int width, bool paired, Queries to) {
        const Line from = group.query_line(view, state.panel, row);
        const bool coded = is_coded(p_.k);
        paired && !coded ? Arithmetic::read({from, 0, 1}, width, staged_) : read_floats(from, width, staged_[0]);
        if (p_.q_scale)
          scale_floats(staged_[0], width, group.query_scales(p_.q_scale, state.panel, row), p_.q_scale.span);
        const float unit = coded ? bring_into_range(staged_[0], width) : 1;
        if constexpr (kPairsCodes) {
          if (paired && coded) Arithmetic::round(staged_[0], width / 2, staged_[0]);
        }
        for (int c = 0; c < (paired ? width / 2 : width); c += kLanes) store(load(staged_[0] + c), to.at(row, c));
        return unit;
      };
      state.q_unit[row] = read(p_.q, p_.d, paired_k_, state.q);
      if (p_.qv) state.qv_unit[row] = read(p_.qv, p_.dv, paired_v_, state.qv);
      fill(state.acc[row], p_.dv, 0);
      state.m[row] = splat(-kInfinity);
      state.total[row] = Vec{};
    }
  }

  void finish(const State& state, const Results& results) const {
    for (int row = 0; row < state.panel.rows; ++row) {
      const float m = state.m[row][0] * scoring_.unit(), total = sum_of_lanes(state.total[row]);
      float* acc = state.acc[row];
      for (int c = 0; gain_ != kGain && c < p_.dv; c += kLanes) store(load(acc + c) * (kGain / gain_), acc + c);
      results.put(state.panel, 0, row, 1, &m, &total, state.acc.from(row));
    }
  }

  template <class LocateNext>
  void attend(int head, Range keys, const LocateNext& locate_next) {
    State& state = states_[head];
    const int count = static_cast<int>(size(keys)), padded = round_up(count, kSums), rows = state.panel.rows;
    Treatment treatment = scoring_.examine(state.panel, keys, padded, terms_);
    if (treatment == Treatment::kBand) treatment = scoring_.write_terms(state.panel, keys, padded, terms_);
    const bool located = located_;
    located_ = treatment != Treatment::kSkip;
    if (treatment == Treatment::kSkip) return;

    Addresses &now = addresses_[turn_], &ahead = addresses_[turn_ ^ 1];
    turn_ ^= 1;
    if (!located) locate(group_.sibling(head), keys, now);
    locate_next(ahead);

    const Source k =
        source(head, keys, p_.k, p_.k_scale, p_.d, now.k, {now.v, tile_keys_, p_.dv * element_size(p_.v.dtype)});
    multiply(state.q, rows, k, count, paired_k_, scores_);
    const Source v =
        source(head, keys, p_.v, p_.v_scale, p_.dv, now.v, {ahead.k, tile_keys_, p_.d * element_size(p_.k.dtype)});
    if (p_.qv) multiply(state.qv, rows, v, count, paired_v_, latent_);
    for (int row = 0; row < rows; ++row) {
      float* scores = scores_[row];
      const float unit = state.q_unit[row];
      for (int j = 0; j < padded && unit != 1; j += kLanes) store(load(scores + j) * unit, scores + j);
      for (int j = 0; j < padded && p_.qv; j += kLanes)
        store(load(latent_[row] + j) * state.qv_unit[row] + load(scores + j), scores + j);
      weigh(state, row, padded,
            treatment == Treatment::kNothing ? nullptr : terms_[treatment == Treatment::kTerms ? row : 0]);
      if (p_.dropout.active) drop(state.streams.of_row(row), keys, scores);
    }
    add_values(rows, v, count, state.acc);
  }

  static void multiply(Queries q, int rows, const Source& k, int count, bool paired, Matrix products) {
    if constexpr (kPairsCodes) {
      if (paired && k.dtype != TILEWISE_BFLOAT16) return Codes::multiply(q, rows, k, count, products);
    }
    for_each_run(rows, [&](auto run, int row) {
      const Queries from{q.at(row, 0)};
      const Matrix to = products.from(row);
      if (paired) return dot<Arithmetic>(Form<TILEWISE_FLOAT32>{}, run, from, k, count, to);
      with_form(k, [&](auto form) { dot<Float32Arithmetic>(form, run, from, k, count, to); });
    });
    for (int row = 0; row < rows; ++row) scale_by_key(k, count, products[row]);
  }

  void add_values(int rows, const Source& v, int count, Matrix acc) const {
    if constexpr (kPairsCodes) {
      if (paired_v_) return Codes::add_values(scores_, rows, v, count, acc);
    }
    for (int row = 0; row < rows; ++row) scale_by_key(v, count, scores_[row]);
    for_each_run(rows, [&](auto run, int row) {
      with_form(v, [&](auto form) { accumulate(form, run, scores_.from(row), v, count, acc.from(row)); });
    });
  }

  static void scale_by_key(const Source& source, int count, float* x) {
    const float* scales = source.scales_of_keys();
    for (int j = 0; scales && j < count; j += kLanes) store(load(x + j) * load(scales + j), x + j);
  }

  // Asks for the start of each page a whole tile early, so that the TLB knows it in time.
  TILEWISE_INLINE void scout(int head, Range keys) const {
    for (int64_t j = keys.begin; j < keys.end; j += max<int64_t>(p_.page_size, 16)) {
      const auto start = [&](const View& view) {
        return key_line(p_, view, group_.s, group_.b, group_.kv_head + head, group_.position(j)).data;
      };
      prefetch(start(p_.k));
      prefetch(start(p_.v));
    }
  }

  TILEWISE_INLINE static void list_addresses(const Lines rows, char** to) {
    using Pointers = uintptr_t __attribute__((vector_size(sizeof(Vec))));
    constexpr int kAtOnce = sizeof(Pointers) / sizeof(char*);
    int n = 0;
    if (rows.count >= kAtOnce) {
      Pointers next{};
      TILEWISE_UNROLL for (int i = 0; i < kAtOnce; ++i) next[i] = reinterpret_cast<uintptr_t>(rows[i].data);
      for (; n + kAtOnce <= rows.count; n += kAtOnce, next += static_cast<uintptr_t>(kAtOnce * rows.step))
        store(Vec(next), to + n);
    }
    for (; n < rows.count; ++n) to[n] = rows[n].data;
  }

  // The products prefetch the rows. Their scales are few enough to be asked for at once.
  void locate(const Group& group, Range keys, Addresses& to) const {
    if (empty(keys)) return;
    group.for_each_span(p_.k, keys, [&](int n, const Lines& rows) { list_addresses(rows, to.k + n); });
    group.for_each_span(p_.v, keys, [&](int n, const Lines& rows) { list_addresses(rows, to.v + n); });
    if (const int n = static_cast<int>(size(keys)); n < tile_keys_) {
      list_addresses({{to.k[n - 1], 0, p_.k.dtype}, 0, tile_keys_ - n}, to.k + n);
      list_addresses({{to.v[n - 1], 0, p_.v.dtype}, 0, tile_keys_ - n}, to.v + n);
    }
    const auto fetch = [](int, const Lines& scales) {
      const int apart = static_cast<int>(scales.step > 0 ? max<int64_t>(kCacheLine / scales.step, 1) : kMostTileKeys);
      for (int n = 0; n < scales.count; n += apart) prefetch(scales[n].data);
    };
    if (p_.k_scale.runs) group.for_each_span(p_.k_scale, keys, fetch);
    if (p_.v_scale.runs) group.for_each_span(p_.v_scale, keys, fetch);
  }

  // Rows that are not whole, contiguous vectors are first copied. So are scaled ones of more than 8 bits, whose
  // products could overflow before they are scaled, and FP8 whose scale has no room for kFloat8Unit. It overwrites the
  // last source.
  // It is inlined because a Source that passed through memory would wait for every earlier store.
  TILEWISE_INLINE Source source(int head, Range keys, const View& view, const Scale& scale, int width, char** rows,
                                Lookahead ahead) const {
    const bool whole = view.stride[3] == 1 && width % kLanes == 0, coded = is_coded(view);
    if (whole && !coded && !scale) return {view.dtype, width, rows, ahead, {}, 0};
    const bool float8 = view.dtype == TILEWISE_FLOAT8_E4M3FN;
    if (whole && coded && scale.span % kLeastSpan == 0 && (!float8 || width % (2 * kLanes) == 0)) {
      const int runs = scale.span < width ? width / scale.span : 1;
      const float unit = float8 && !pairs(view, scale, width) ? kFloat8Unit : 1;
      gather_scales(group_.sibling(head), keys, scale, runs, unit);
      if (unit == 1 || !scales_overflow(runs)) return {view.dtype, width, rows, ahead, scales_, scale.span};
    }
    stage(group_.sibling(head), keys, view, scale, width, rows);
    return {TILEWISE_FLOAT32, width, rows, ahead, {}, 0};
  }

  void stage(const Group& group, Range keys, const View& view, const Scale& scale, int width, char** rows) const {
    const int count = static_cast<int>(size(keys));
    for (int n = 0; n < round_up(count, kSums); ++n) {
      if (n < count) read_floats({rows[n], view.stride[3], view.dtype}, width, staged_[n]);
      rows[n] = reinterpret_cast<char*>(staged_[min(n, count - 1)]);
    }
    if (scale)
      group.for_each_key(scale, keys, [&](int n, Line of) { scale_floats(staged_[n], width, of, scale.span); });
  }

  void gather_scales(const Group& group, Range keys, const Scale& scale, int runs, float unit) const {
    if (size(keys) < tile_keys_) clear(scales_, runs, tile_keys_);
    group.for_each_span(scale, keys,
                        [&](int first, const Lines from) { read_scales(from, runs, unit, scales_.from(0, first)); });
  }

  bool scales_overflow(int runs) const {
    Vec largest{};
    for (int run = 0; run < runs; ++run) {
      for (int j = 0; j < tile_keys_; j += kLanes) largest = max(abs(load(scales_[run] + j)), largest);
    }
    return any_greater(largest, splat(__FLT_MAX__));
  }

  // Turns a row's products into weights.
  void weigh(State& state, int row, int keys, const float* terms) {
    float *scores = scores_[row], *acc = state.acc[row];
    Vec &m = state.m[row], &total = state.total[row];
    scoring_.scale_and_cap(scores, keys);
    Vec highest = splat(-kInfinity);
    for (int j = 0; j < keys; j += kLanes) {
      if (terms) Scoring::add_term(load(terms + j), scores + j);
      highest = max(highest, load(scores + j));
    }
    if (softmax_.lags(m, highest)) {
      const Softmax::Rescale rescale = softmax_.catch_up(m, max_of_lanes(highest));
      total = rescale(total);
      for (int c = 0; c < p_.dv; c += kLanes) store(rescale(load(acc + c)), acc + c);
    }
    const Vec shift = Softmax::shift(m);
    constexpr int kTogether = min(kChains, 64 / kLanes);
    const Softmax softmax = softmax_;
    const Vec gain = splat(gain_);
    Vec sum = total;
    for (int j = keys; j % (kTogether * kLanes) != 0; j += kLanes) store(splat(-kInfinity), scores + j);
    for (int j = 0; j < keys; j += kTogether * kLanes) {
      Vec weights[kTogether];
      TILEWISE_UNROLL for (int i = 0; i < kTogether; ++i) weights[i] =
          softmax.exponent(load(scores + j + i * kLanes), shift);
      exp2_each<false>(weights);
      TILEWISE_UNROLL for (int i = 0; i < kTogether; ++i) sum += weights[i],
          store(weights[i] * gain, scores + j + i * kLanes);
    }
    total = sum;
  }

  void drop(Stream<uint32_t> stream, Range keys, float* weights) const {
    for (int j = 0; j < size(keys); j += kLanes) {
      Bits positions{};
      for (int i = 0; i < kLanes; ++i) positions[i] = static_cast<uint32_t>(group_.position(keys.begin + j + i));
      store(stream.keeps(positions, p_.dropout.threshold) ? load(weights + j) : Vec{}, weights + j);
    }
  }

  const Group& group_;
  const Problem& p_;
  const int heads_, tile_keys_;
  const Scoring scoring_;
  const Softmax softmax_;
  const float gain_;
  const bool paired_k_, paired_v_;  // they are multiplied as bfloat16, two elements to a word
  const Matrix scores_, latent_, terms_, staged_, scales_;
  State states_[kMaxHeads];
  Addresses addresses_[2];  // of this step and the next, in turn
  int turn_ = 0;
  bool located_ = false;  // the step before has found this one's addresses
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
