// The scratch tiles that the forward and the backward pass share: keys and values, queries, and their scores.
#pragma once

#include "cpu/simd/multiply.h"
#include "cpu/simd/scores.h"

namespace tilewise::cpu::TILEWISE_TARGET {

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

  void read_queries(const Group& group, const View& view, const Scale& scale, const Panel& panel) {
    group.for_each_head(view, panel, 0, [&](int row, int apart, const Lines& from) {
      Arithmetic::read(from, width_, {rows_[row], rows_.stride * apart});
    });
    for (int row = 0; scale && row < panel.rows; ++row) {
      scale_floats(rows_[row], width_, group.query_scales(scale, panel, row), scale.span);
    }
    pad(panel.rows, max(Arithmetic::kGrain, kLanes));
  }

  int padded() const { return padded_; }

  // For sums along the rows.
  int depth() const { return Arithmetic::words(width_); }
  Left left() const { return Left::of(rows_); }
  void transpose_into(Matrix right) const { transpose(rows_, padded_, words_, right); }

  // For sums over the rows.
  Matrix right() const { return Arithmetic::stacked(rows_, padded_, width_, spare_); }
  Left left_transposed() const { return Arithmetic::transposed(rows_, padded_, width_, spare_, turned_); }

 private:
  static constexpr bool kPaired = Arithmetic::kPerWord == 2;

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
    clear(rows_.from(count), padded_ - count, words_);
  }

  int width_, words_, padded_;
  Matrix rows_, spare_, turned_;
};

// A matrix with one lane for each row of a panel.
inline Matrix panel_matrix(int rows, Arena& arena) { return arena.matrix(round_up(rows, kLanes), kPanelRows); }
constexpr int kPanelStride = Arena::stride_for(kPanelRows);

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
    if (first == count) return;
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
    group_.for_each_head(group_.p.bias, panel, keys_.begin, [&](int first, int apart, const Lines from) {
      for (int i = 0; i < from.count; ++i) rows[first + i * apart] = from[i].data;
    });
    for (int row = panel.rows; row < lanes; ++row) rows[row] = rows[0];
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
