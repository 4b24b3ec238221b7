// The tile of scores that the forward and the backward pass share.
#pragma once

#include "cpu/simd/rows.h"
#include "cpu/simd/scores.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// The scores of one panel against one tile, as [key][lane].
template <class Arithmetic>
class ScoreTile {
 public:
  ScoreTile(const Group& group, int tile_keys, bool with_cap_slopes, Arena& arena)
      : scoring(group),
        scores(panel_matrix(tile_keys, arena)),
        cap_slopes(panel_matrix(with_cap_slopes ? tile_keys : 0, arena)),
        group_(group),
        with_cap_slopes_(with_cap_slopes),
        terms_(arena.matrix(kPanelRows, tile_keys)) {}

  static int lanes_of(const Panel& panel) { return round_up(panel.rows, max(Arithmetic::kGrain, kLanes)); }

  // Narrows the tile to the keys that the panel may see. Returns false if it sees none of them.
  bool aim(const Panel& panel, Range tile) {
    keys_ = panel.reach.trim(tile);
    if (empty(keys_)) return false;
    skipped = static_cast<int>(keys_.begin - tile.begin) / Arithmetic::kGrain * Arithmetic::kGrain;
    keys_.begin = tile.begin + skipped;
    count = round_up(static_cast<int>(size(keys_)), Arithmetic::kGrain);
    lanes = lanes_of(panel);
    treatment_ =
        scoring.needs_only_bias(panel, keys_) ? Treatment::kBias : scoring.examine(panel, keys_, count, terms_);
    if (treatment_ == Treatment::kSharedTerms) {  // these tell at little cost where the padding of a sequence begins
      while (count > 1 && terms_[0][count - 1] == -kInfinity) --count;
      keys_.end = keys_.begin + count;
      count = round_up(count, Arithmetic::kGrain);
    }
    return treatment_ != Treatment::kSkip;
  }

  // Makes the products q . k, or adds them to those so far. `k` holds the whole tile, and `q` the panel transposed.
  void multiply(const Rows<Arithmetic>& k, Matrix q, bool add, Prefetcher& meanwhile) {
    Arithmetic::multiply({scores, k.left().from(skipped), q, real_keys(), lanes, k.depth(), add, meanwhile});
    clear(scores.from(real_keys()), count - real_keys(), lanes);  // no term hides the padding in a spare lane
  }

  // Turns the products into scores.
  void finish(const Panel& panel) {
    // Without a cap, the scale can wait for the pass that adds the terms.
    const bool with_terms = treatment_ != Treatment::kNothing && treatment_ != Treatment::kBand;
    const bool scaled = !scoring.raw() && (group_.p.softcap != 0 || !with_terms);
    const float factor = scoring.raw() || scaled ? 1 : group_.p.scale;
    for (int j = 0; j < count && scaled; ++j) {
      scoring.scale_and_cap(scores[j], lanes, with_cap_slopes_ ? cap_slopes[j] : nullptr);
    }
    if (treatment_ == Treatment::kBias) add_bias(panel, factor);
    if (treatment_ == Treatment::kBand || treatment_ == Treatment::kBias) hide_outside_band(panel);
    if (treatment_ == Treatment::kTerms) add_terms(panel, factor);
    if (treatment_ == Treatment::kSharedTerms) add_shared_terms(factor);
  }

  // How many of the `count` keys are more than padding.
  int real_keys() const { return static_cast<int>(size(keys_)); }

  // Where the key of row j of the scores stands, as dropout counts it.
  uint32_t position(int j) const { return static_cast<uint32_t>(group_.position(keys_.begin + j)); }

  const Scoring scoring;
  const Matrix scores, cap_slopes;
  int skipped, count, lanes;  // the scores are those of `count` keys, from the tile's key number `skipped` on

 private:
  void hide_outside_band(const Panel& panel) const {
    const int first = scoring.first_at_edge(panel, keys_);
    if (first == real_keys()) {  // only the padding is left
      for (int j = first; j < count; ++j) fill(scores[j], lanes, -kInfinity);
      return;
    }
    float steps[kPanelRows] = {};
    for (int row = 0; row < panel.rows; ++row) steps[row] = static_cast<float>(panel.step[row]);
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Scoring::Band band = scoring.band_of(load(steps + lane), panel, keys_);
      const Matrix column = scores.from(0, lane);
      Vec key = splat(static_cast<float>(first));
      for (int j = first, n = count; j < n; ++j, key += 1.0f) store(band.hide(load(column[j]), key), column[j]);
    }
  }

  void add_bias(const Panel& panel, float factor) const {
    const char* rows[kPanelRows];
    group_.list_rows(group_.p.bias, panel, keys_.begin, rows);
    // Pairs of bfloat16 are transposed as words, which takes half the steps.
    if (group_.p.bias.dtype == TILEWISE_BFLOAT16 && real_keys() >= 2 * kLanes) {
      return add_squares<2>(rows, factor, [](const char* row, int64_t j) { return load(row + 2 * j); });
    }
    with_floats(group_.p.bias.dtype, [&](auto elements) {
      add_squares<1>(rows, factor, [=](const char* row, int64_t j) { return elements.read(row + j * elements.kSize); });
    });
  }

  // read(row, j) gives a vector of words with the terms from key j on.
  template <int kPerWord, class Read>
  TILEWISE_INLINE void add_squares(const char* const* rows, float factor, const Read& read) const {
    constexpr int kKeys = kPerWord * kLanes;
    const int keys = real_keys();
    const Matrix all = scores;
    for (int lane = 0, n = lanes; lane < n; lane += kLanes) {
      const auto add = [&](int64_t j, int skipped) __attribute__((always_inline)) {
        Vec x[kLanes];
        TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = read(rows[lane + i], j);
        transpose(x);
        float* to = all[j] + lane;
        TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) {
          TILEWISE_UNROLL for (int half = 0; half < kPerWord; ++half, to += kPanelStride) {
            const Vec term = kPerWord == 1 ? x[i] : Vec(half ? Bits(x[i]) & 0xffff0000u : Bits(x[i]) << 16);
            if (i * kPerWord + half >= skipped) Scoring::add_term(term, to, factor);
          }
        }
      };
      int j = 0;
      for (; j + kKeys <= keys; j += kKeys) add(j, 0);
      if (j < keys) add(keys - kKeys, j + kKeys - keys);  // the last square overlaps the one before it
    }
  }

  void add_shared_terms(float factor) const {
    for (int j = 0; j < count; ++j) {
      const float term = terms_[0][j];
      float* row = scores[j];
      for (int lane = 0, n = term == 0 && factor == 1 ? 0 : lanes; lane < n; lane += kLanes) {
        Scoring::add_term(splat(term), row + lane, factor);
      }
    }
  }

  void add_terms(const Panel& panel, float factor) const {
    clear(terms_.from(panel.rows), lanes - panel.rows, count);
    for (int lane = 0; lane < lanes; lane += kLanes) {
      for (int j = 0; j < count; j += kLanes) {
        const Matrix square = scores.from(j, lane);
        transpose_square(terms_.from(lane, j), [=](int i, Vec term) { Scoring::add_term(term, square[i], factor); });
      }
    }
  }

  const Group& group_;
  const bool with_cap_slopes_;
  const Matrix terms_;
  Range keys_;
  Treatment treatment_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
