// What FP8 changes in the shape of a Hopper kernel, and adds to its shared memory.
#pragma once

#include "common/scores.cuh"
#include "variants.cuh"
#include "weights.cuh"

namespace tilewise::cuda::sm90_fp8 {

using sm90::Scores;
using sm90::Tile;

constexpr int kBlockKeys = 128;  // the budget lets a sum stay in the tensor core for at most 256
constexpr int kTransposers = 2;  // warps

// How a row's factor for q . k is applied.
struct Scaling {
  ScoreUnit unit;  // by the softmax, for free
  float early;     // before it; or 1
  float first;     // before the scales of the keys, which a tiny factor lets be huge; or 1

  TILEWISE_DEVICE static Scaling of(const Problem& p, float factor) {
    const bool is_tiny = scales_keys(p) && fabsf(factor) < 0x1p-24f;
    const float first = is_tiny ? 0x1p-18f : 1, rest = is_tiny ? factor * 0x1p18f : factor;
    if (p.softcap != 0)
      return {GainedSoftmax::unit_of(1), clamp(__fdividef(rest, p.softcap), -FLT_MAX, FLT_MAX), first};
    const bool is_plain = rest > 0x1p-60f && rest < 0x1p60f && !p.alibi_slopes;  // as in has_plain_scores
    return {GainedSoftmax::unit_of(is_plain ? rest : 1), is_plain ? 1 : rest, first};
  }
};

// What a tile's scales come to, apart from those of single tokens.
struct alignas(16) Factors {
  Scaling scaling;  // of `of_scores`
  float of_scores, of_out;

  TILEWISE_DEVICE static Factors of(const Problem& p, const Tile& tile) {
    const auto at = [&](const Scale& scale, int head) {
      return scale.runs ? *scale.runs.at<const float>(tile.batch, head) : scale.number;
    };
    const float of_q = scales_queries(p) ? 1 : at(p.q_scale, tile.head);
    const float of_k = scales_keys(p) ? 1 : at(p.k_scale, tile.kv_head);
    const float of_scores = double{p.scale} * of_q * of_k;  // two of them together may be outside float32
    return {Scaling::of(p, of_scores), of_scores, at(p.v_scale, tile.kv_head) * (1 / GainedSoftmax::kGain)};
  }
};

// A panel holds 128 columns.
template <int kHeadWidth, int kConsumerGroups, Scores kScoreKind = Scores::kPlain>
struct Shape : sm90::Shape<kHeadWidth, kConsumerGroups, kBlockKeys, kScoreKind> {
  // Turns keep two or three warpgroups from all wanting the tensor cores at once. Four do better without.
  static constexpr bool kTakesTurns = kConsumerGroups < 4;
  static constexpr int kPanels = ceil_div(kHeadWidth, kPanelRowBytes);
  static constexpr int kStages = kPanels == 1 ? 4 : 2;
  static constexpr int kQueryStages = 2;
  static constexpr bool kHoldsQueries = false;
  static constexpr int kMoreTileReaders = kTransposers - 1;  // one warp does the work of both loaders
  static constexpr bool kLoaderWipes = false;                // a transposer does
  using Note = Factors;
};

template <class S>
struct Shared : sm90::Shared<S> {
  static constexpr bool kHasKeyScales = S::kScores != Scores::kPlain;

  alignas(16) float key_scales[S::kStages][kHasKeyScales ? S::kKeys : 4];  // they share the stages of V
  Barrier transposed[S::kStages];                                          // V and those scales are ready
  Barrier scales_read[S::kStages];

  TILEWISE_DEVICE void init() {
    for (Barrier& barrier : transposed) barrier.init(kTransposers * 32);
    for (Barrier& barrier : scales_read) barrier.init(S::kGroups * kWarpgroup);
    sm90::Shared<S>::init();
  }
};

}  // namespace tilewise::cuda::sm90_fp8
