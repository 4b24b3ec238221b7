// The heart of the backward pass: the weights P of a tile are recomputed from lse, and dS = P (dP - delta).
#pragma once

#include "cpu/normalisers.h"
#include "cpu/simd/gain.h"
#include "cpu/simd/tiles.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// What the backward pass keeps of a panel.
template <class Arithmetic>
struct BackwardPanel {
  Panel panel;
  Streams streams;
  Rows<Arithmetic> q, dout;
  Matrix q_turned, dout_turned;
  float shift[kPanelRows], offset[kPanelRows], delta[kPanelRows];

  void allocate(const Problem& p, Arena& arena) {
    q = {kPanelRows, p.d, arena};
    dout = {kPanelRows, p.dv, arena};
    q_turned = panel_matrix(Arithmetic::words(p.d), arena);
    dout_turned = panel_matrix(Arithmetic::words(p.dv), arena);
  }

  // Once `panel` is filled. The gain goes into dout and delta, and from there into every gradient.
  void read(const Group& group, const Normalisers& normalisers, float gain) {
    const Problem& p = group.p;
    streams.start(group, panel);
    q.read_queries(group, p.q, p.q_scale, panel);
    q.transpose_into(q_turned);
    dout.read_queries(group, p.dout, kUnscaled, panel);
    dout.amplify(gain);
    dout.transpose_into(dout_turned);
    fill(shift, kPanelRows, 0);
    fill(offset, kPanelRows, kInfinity);  // which gives the spare lanes weights of 0
    fill(delta, kPanelRows, 0);
    for (int row = 0; row < panel.rows; ++row) {
      const Normaliser normaliser = normalisers.of(group.b, panel.head[row], group.s.q_begin + panel.query(row));
      shift[row] = normaliser.shift;
      offset[row] = normaliser.offset == -kInfinity ? kInfinity : normaliser.offset;
      delta[row] = dot(group.query_line(p.dout, panel, row), group.query_line(p.out, panel, row), p.dv, gain);
      if (p.dlse) delta[row] -= gain * group.query_line(p.dlse, panel, row).get();
    }
  }

 private:
  static float dot(Line a, Line b, int n, float gain) {
    float x[kMaxHeadDim], y[kMaxHeadDim];
    read_floats(a, n, x);
    read_floats(b, n, y);
    Vec sum{};
    for (int c = 0; c < n; c += kLanes) sum = fma(load(x + c) * gain, load(y + c), sum);
    return sum_of_lanes(sum);
  }
};

template <class Arithmetic>
class Recompute {
 public:
  Recompute(const Group& group, int tile_keys, Arena& arena)
      : k(tile_keys, group.p.d, arena),
        v(tile_keys, group.p.dv, arena),
        tile(group, tile_keys, group.p.softcap != 0, arena),
        dp(panel_matrix(tile_keys, arena)),
        group_(group) {}

  void read(Range keys) {
    k.read_keys(group_, group_.p.k, group_.p.k_scale, keys);
    v.read_keys(group_, group_.p.v, group_.p.v_scale, keys);
  }

  // Two neighbouring keys, for one vector of lanes.
  struct Pair {
    int key, lane;
    Vec weights[2], dscores[2];  // the weights are those after dropout
  };

  // After tile.aim and read, calls take(pair) for all of the tile, in rising order of keys and of lanes. With
  // kThroughCap, dscores is the gradient of the scores before their softcap.
  template <bool kThroughCap, class Take>
  TILEWISE_INLINE void run(const BackwardPanel<Arithmetic>& rows, const Take& take) {
    tile.multiply(k, rows.q_turned, false, ahead);
    tile.finish(rows.panel);
    Arithmetic::multiply(
        {dp, v.left().from(tile.skipped), rows.dout_turned, tile.count, tile.lanes, v.depth(), false, ahead});
    group_.p.dropout.active ? differentiate<kThroughCap, true>(rows, take)
                            : differentiate<kThroughCap, false>(rows, take);
  }

  Rows<Arithmetic> k, v;
  ScoreTile<Arithmetic> tile;
  const Matrix dp;
  Prefetcher ahead;

 private:
  template <bool kThroughCap, bool kDrops, class Take>
  TILEWISE_INLINE void differentiate(const BackwardPanel<Arithmetic>& rows, const Take& take) const {
    const int keys = tile.count, lanes = tile.lanes;
    const Dropout& dropout = group_.p.dropout;
    const Matrix scores = tile.scores, dweights = dp, cap_slopes = tile.cap_slopes;
    const float unit = tile.scoring.unit();
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec shift = load(rows.shift + lane), offset = load(rows.offset + lane), delta = load(rows.delta + lane);
      for (int key = 0; key < keys; key += kChains) {
        Vec weights[kChains];
        TILEWISE_UNROLL for (int i = 0; i < kChains; ++i) {
          // An lse may have been rounded to below the score.
          weights[i] = min(Vec{}, (load(scores[key + i] + lane) - shift) * unit - offset) * kLog2E;
        }
        exp2_each<Arithmetic::kPerWord == 2>(weights);
        TILEWISE_UNROLL for (int i = 0; i < kChains; i += 2) {
          Pair pair{key + i, lane, {weights[i], weights[i + 1]}, {}};
          TILEWISE_UNROLL for (int n = 0; n < 2; ++n) {
            const Vec weight = pair.weights[n];
            Vec dweight = load(dweights[pair.key + n] + lane);
            if constexpr (kDrops) {
              const Ints kept = rows.streams.of_lanes(lane).keeps(tile.position(pair.key + n), dropout.threshold);
              pair.weights[n] = weight * (kept ? splat(dropout.gain) : Vec{});
              dweight = kept ? dweight * dropout.gain : Vec{};
            }
            Vec excess = dweight - delta;
            if constexpr (kThroughCap) excess *= load(cap_slopes[pair.key + n] + lane);
            pair.dscores[n] = weight == 0.0f ? Vec{} : weight * excess;  // the dP of a hidden key may have overflowed
          }
          take(pair);
        }
      }
    }
  }

  const Group& group_;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
