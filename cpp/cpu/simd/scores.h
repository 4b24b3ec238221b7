// The options: which keys a panel sees, and how products q . k become scores.
//
// Whatever is added to a score or hides it is gathered into one term: ALiBi plus the bias, or -inf for a hidden key.
// Most tiles need no terms, and those that are hidden altogether need no products either.
#pragma once

#include "cpu/simd/math.h"
#include "cpu/simd/tiling.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// What the products of a tile need, beyond scaling. kBias is the band, and terms that are read where they lie.
enum class Treatment { kSkip, kNothing, kBand, kTerms, kSharedTerms, kBias };

class Scoring {
 public:
  explicit Scoring(const Group& group)
      : group_(group),
        p_(group.p),
        raw_(p_.softcap == 0 && !p_.bias && !p_.alibi_slopes && p_.scale > 0x1p-60f && p_.scale < 0x1p60f) {}

  // With an ordinary scale and nothing to add, products serve as they are, and the scale moves into the exponent.
  // So a true score is `unit` times the number that stands for it.
  bool raw() const { return raw_; }
  float unit() const { return raw_ ? p_.scale : 1; }

  // Looks at `padded` keys from keys.begin on, of which those past keys.end are hidden. It fills terms[row][key] if it
  // returns kTerms, and terms[0][key] if it returns kSharedTerms.
  Treatment examine(const Panel& panel, Range keys, int padded, Matrix terms) const {
    const Blocks blocks = p_.block_mask ? blocks_over(panel.heads, panel.queries, keys) : Blocks{true, false};
    if (!blocks.some_shown) return Treatment::kSkip;
    if (blocks.some_hidden || p_.mask || p_.bias || p_.alibi_slopes || !panel.reach.covers(keys)) {
      return write_terms(panel, keys, padded, terms);
    }
    return first_at_edge(panel, keys) == padded ? Treatment::kNothing : Treatment::kBand;
  }

  Treatment write_terms(const Panel& panel, Range keys, int padded, Matrix terms) const {
    const int count = static_cast<int>(size(keys)), edge = first_at_edge(panel, keys);
    const bool in_ranges = panel.reach.covers(keys), shared = in_ranges && edge == count && shares_terms(panel);
    const int rows = shared ? 1 : panel.rows;
    if (!p_.bias || group_.list) {
      clear(terms, rows, padded);
    } else if (shared) {
      read_floats(line(p_.bias, group_.b, panel.head[0], 0, keys.begin), count, terms[0]);
    } else {
      group_.for_each_head(p_.bias, panel, keys.begin, [&](int row, int apart, const Lines& from) {
        read_floats(from, count, {terms[row], terms.stride * apart});
      });
    }
    Band band = band_of(Vec{}, panel, keys);
    bool shown = false, changed = false;
    for (int row = 0; row < rows; ++row) {
      const int64_t head = panel.head[row], query = panel.query(row);
      float* term = terms[row];
      group_.list ? look_up_terms(head, query, keys, term) : read_terms(head, query, keys, term);
      if (!in_ranges) hide_outside_ranges(query, keys, term);
      if (edge < count) band = band_of(splat(static_cast<float>(panel.step[row])), panel, keys);
      for (int j = edge / kLanes * kLanes; j < padded; j += kLanes) {
        store(band.hide(load(term + j), count_from(static_cast<float>(j))), term + j);
      }
      if (shown && changed) continue;
      Vec highest = splat(-kInfinity), largest{};
      for (int j = 0; j < padded; j += kLanes) {
        highest = max(highest, load(term + j));
        largest = max(largest, abs(load(term + j)));
      }
      shown |= any_greater(highest, splat(-kInfinity));
      changed |= any_greater(largest, Vec{});
    }
    return !shown     ? Treatment::kSkip
           : !changed ? Treatment::kNothing
           : shared   ? Treatment::kSharedTerms
                      : Treatment::kTerms;
  }

  // Whether the bias can stand for the terms. One that starts with 0 or -inf may be a mask, and spare the tile's work.
  bool needs_only_bias(const Panel& panel, Range keys) const {
    if (!p_.bias || p_.mask || p_.block_mask || p_.alibi_slopes || group_.list || !panel.reach.covers(keys))
      return false;
    if (p_.bias.stride[3] != 1 || size(keys) < kLanes || shares_terms(panel)) return false;
    const float first = line(p_.bias, group_.b, panel.head[0], panel.query(0), keys.begin).get();
    return first != 0 && first != -kInfinity;
  }

  // How many of these keys, from the first on, are inside the band of every row.
  int first_at_edge(const Panel& panel, Range keys) const {
    const Range inside = overlap(keys, group_.keys_of_all(panel.queries));
    return inside.begin == keys.begin ? static_cast<int>(size(inside)) : 0;
  }

  // The first and the last key that rows see, counted from the start of the tile.
  struct Band {
    Vec first, last;
    Ints outside(Vec key) const { return max(first - key, key - last) > 0.0f; }
    Vec hide(Vec score, Vec key) const { return outside(key) ? splat(-kInfinity) : score; }
  };

  // For rows whose queries lie `steps` after the panel's first.
  Band band_of(Vec steps, const Panel& panel, Range keys) const {
    const Vec last = splat(static_cast<float>(size(keys) - 1));
    if (group_.list) return {Vec{}, last};
    const int64_t position = panel.queries.begin + group_.s.q_offset - keys.begin;
    return {steps + static_cast<float>(position - p_.left), min(steps + static_cast<float>(position + p_.right), last)};
  }

  // Scales and caps n products, unless they are raw. `cap_slopes`, if given, gets the derivative of the cap.
  void scale_and_cap(float* products, int n, float* cap_slopes = nullptr) const {
    const float scale = p_.scale, cap = p_.softcap;
    for (int i = 0; i < n && !raw_; i += kLanes) {
      Vec score = load(products + i) * scale;
      if (cap != 0) {
        const Vec t = tanh(score / cap);
        if (cap_slopes) store(fma(-t, t, splat(1)), cap_slopes + i);
        score = t * cap;
      }
      store(score, products + i);
    }
  }

  // A hidden score may have overflowed, so it is replaced rather than added to.
  static void add_term(Vec term, float* score, float factor = 1) {
    store(term == -kInfinity ? term : fma(load(score), splat(factor), term), score);
  }

  // Whether a tile's terms come from memory that differs from row to row.
  bool reads_rows() const { return !group_.list && (p_.bias.stride[2] || p_.mask.stride[2]); }

  void prefetch_terms(const Panel& panel, Range keys, Prefetcher& prefetcher) const {
    const auto add = [&](int, int, const Lines& lines) { prefetcher.add(lines, static_cast<int>(size(keys))); };
    if (p_.bias && !empty(keys)) group_.for_each_head(p_.bias, panel, keys.begin, add);
    if (p_.mask && !empty(keys)) group_.for_each_head(p_.mask, panel, keys.begin, add);
  }

 private:
  struct Blocks {
    bool some_shown, some_hidden;
  };

  Blocks blocks_over(Range heads, Range queries, Range keys) const {
    if (group_.list) return {true, true};
    Blocks found{false, false};
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      for (int64_t i = queries.begin / p_.block_rows; i * p_.block_rows < queries.end; ++i) {
        for (int64_t j = keys.begin / p_.block_keys; j * p_.block_keys < keys.end; ++j) {
          (*p_.block_mask.at<uint8_t>(group_.b, head, i, j) ? found.some_shown : found.some_hidden) = true;
        }
      }
    }
    return found;
  }

  // Whether the mask and the bias are all that there is, and the same for every row of the panel.
  bool shares_terms(const Panel& panel) const {
    const auto shared = [&](const View& x) { return !x.stride[2] && (!x.stride[1] || size(panel.heads) == 1); };
    return !group_.list && !p_.alibi_slopes && !p_.block_mask && shared(p_.bias) && shared(p_.mask);
  }

  // Once they hold the bias.
  TILEWISE_INLINE void read_terms(int64_t head, int64_t query, Range keys, float* term) const {
    const int count = static_cast<int>(size(keys));
    if (p_.alibi_slopes) add_alibi(head, query, keys, term);
    if (p_.mask) hide_masked(line(p_.mask, group_.b, head, query, keys.begin), count, term);
    if (p_.block_mask) hide_blocks(head, query, keys, term);
  }

  // All of them, for keys that lie anywhere.
  void look_up_terms(int64_t head, int64_t query, Range entries, float* term) const {
    if (!p_.bias && !p_.alibi_slopes && !p_.mask && !p_.block_mask) return;
    for (int64_t j = entries.begin; j < entries.end; ++j) {
      term[j - entries.begin] = term_of(p_, group_.s, group_.b, head, query, group_.position(j));
    }
  }

  void hide_outside_ranges(int64_t query, Range keys, float* term) const {
    Band ranges[kMaxKeyRanges];
    for (int r = 0; r < p_.range_count; ++r) {
      const Range range = p_.key_range(group_.s, group_.b, query, r);
      const auto edge = [&](int64_t key) { return static_cast<float>(clamp(key, keys.begin, keys.end) - keys.begin); };
      ranges[r] = {splat(edge(range.begin)), splat(edge(range.end) - 1)};
    }
    for (int j = 0; j < size(keys); j += kLanes) {
      const Vec key = count_from(static_cast<float>(j));
      Vec x = splat(-kInfinity);
      for (int r = 0; r < p_.range_count; ++r) x = ranges[r].outside(key) ? x : load(term + j);
      store(x, term + j);
    }
  }

  void hide_blocks(int64_t head, int64_t query, Range keys, float* term) const {
    const Line shown = line(p_.block_mask, group_.b, head, query / p_.block_rows);
    for (int64_t block = keys.begin / p_.block_keys; block * p_.block_keys < keys.end; ++block) {
      if (shown.at<uint8_t>(block)) continue;
      const Range hidden = overlap(keys, {block * p_.block_keys, (block + 1) * p_.block_keys});
      for (int64_t j = hidden.begin; j < hidden.end; ++j) term[j - keys.begin] = -kInfinity;
    }
  }

  void add_alibi(int64_t head, int64_t query, Range keys, float* term) const {
    const Vec slope = splat(-*p_.alibi_slopes.at<float>(group_.b, head));
    // In two parts, so that a distance past 2^24 is rounded once, and alike wherever its tile begins.
    const int64_t ahead = keys.begin - query - group_.s.q_offset;
    const float most = static_cast<float>(ahead);
    const Vec rest = count_from(static_cast<float>(ahead - static_cast<int64_t>(most)));
    for (int j = 0; j < size(keys); j += kLanes) {
      store(fma(slope, abs(rest + static_cast<float>(j) + most), load(term + j)), term + j);
    }
  }

  static void hide_masked(Line mask, int n, float* term) {
    const int whole = mask.stride == 1 ? n / kLanes * kLanes : 0;
    for (int j = 0; j < whole; j += kLanes) {
      store(widen(&mask.at<uint8_t>(j)) == 0u ? splat(-kInfinity) : load(term + j), term + j);
    }
    for (int j = whole; j < n; ++j) term[j] = mask.at<uint8_t>(j) ? term[j] : -kInfinity;
  }

  const Group& group_;
  const Problem& p_;
  const bool raw_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
