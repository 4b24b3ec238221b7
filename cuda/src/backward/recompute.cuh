// From q . k and dP to the weights and dS, with every option, for one warp's strip of a tile.
#pragma once

#include "backward/rows.cuh"
#include "common/dropout.cuh"
#include "common/scores.cuh"

namespace tilewise::cuda::gradient {

// Calls use(i, x) for each element i of a fragment, where x is the term of its query. terms[0] belongs to the query of
// the thread's element 0. Unless the fragment is transposed, that of its second row is terms[row_gap].
template <bool kTransposed, int N, class Use>
TILEWISE_DEVICE void for_each_row_term(const float* terms, Use use, int row_gap = 8) {
  TILEWISE_UNROLL
  for (int i = 0; i < N; i += 4) {
    const float2 pair =
        kTransposed ? *reinterpret_cast<const float2*>(terms + column_step(i)) : float2{terms[0], terms[row_gap]};
    TILEWISE_UNROLL
    for (int j = 0; j < 4; ++j) use(i + j, (kTransposed ? j % 2 : j / 2) == 0 ? pair.x : pair.y);
  }
}

template <bool kTransposed, int N>
TILEWISE_DEVICE void subtract_peaks(float (&s)[N], const float* peaks) {
  for_each_row_term<kTransposed, N>(peaks, [&](int i, float peak) { s[i] -= peak; });
}

TILEWISE_DEVICE float inverse_cap(const Problem& p) {
  return p.softcap == 0 ? 0 : fminf(__fdividef(1, p.softcap), FLT_MAX);
}

// The derivative of the softcap, 1 - tanh^2, from its result.
TILEWISE_DEVICE float cap_slope(float capped, float inverse_cap) {
  const float tanh = capped * inverse_cap;
  return fmaf(-tanh, tanh, 1);
}

// Only *extended* kernels take key ranges, dropout and the conversions of formats.cuh. The tests for those would cost
// the others a twentieth of their speed.
inline bool needs_extended(const Problem& p) {
  const bool converts =
      p.q_scale || p.k_scale || p.v_scale || p.k.dtype != p.arithmetic || p.dout.dtype != p.arithmetic;
  return converts || p.range_count || p.dropout.active;
}

// Where a strip lies, and what must be tested in it.
template <bool kTransposed, bool kExtended = true>
struct Strip {
  int batch, head, q_begin;
  Place<kTransposed> at;
  bool at_edge;        // of the band, of the sequence or of a key range
  bool across_blocks;  // of block_mask

  TILEWISE_DEVICE static bool has_ranges(const Problem& p) { return kExtended && p.range_count; }
  TILEWISE_DEVICE static bool has_dropout(const Problem& p) { return kExtended && p.dropout.active; }
};

// The RowTerms of a fragment, from that of the thread's first query on.
struct StripTerms {
  const float *lse, *minus_delta, *peak;
  int coarse;

  TILEWISE_DEVICE StripTerms(const RowTerms& terms, int64_t index)
      : lse(terms.lse + index),
        minus_delta(terms.minus_delta + index),
        peak(terms.peak + index),
        coarse(terms.coarse[uint64_t(index) / kRowTile].raised) {}

  // The last term is what the sum of dP starts from. Dropout must have dP alone, so then that is 0.
  template <int N, bool kTransposed, bool kExtended>
  TILEWISE_DEVICE void read(float (&lses)[N], float (&dp)[N], const Problem& p,
                            const Strip<kTransposed, kExtended>& strip) const {
    for_each_row_term<kTransposed, N>(lse, [&](int i, float x) { lses[i] = x; });
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) dp[i] = 0;
    if (!strip.has_dropout(p)) for_each_row_term<kTransposed, N>(minus_delta, [&](int i, float x) { dp[i] = x; });
  }
};

TILEWISE_INLINE bool changes_scores(const Problem& p) { return p.softcap != 0 || p.alibi_slopes || p.bias || p.mask; }

// Everything that happens to a score after the softcap.
template <class T, int N, bool kTransposed, bool kExtended>
TILEWISE_DEVICE void add_and_hide(float (&s)[N], const Problem& p, const Band& band, int64_t q_offset,
                                  const Strip<kTransposed, kExtended>& strip) {
  if (p.alibi_slopes) add_alibi(s, p, strip.batch, strip.head, q_offset, strip.at);
  if (kExtended && std::is_same_v<T, float> && p.bias && p.bias.dtype != TILEWISE_FLOAT32) {  // see formats.cuh
    for_each_entry<uint16_t, N>(p.bias, strip.batch, strip.head, band, strip.at, [&](int i, uint16_t bits) {
      const float bias = (p.bias.dtype == TILEWISE_FLOAT16 ? unpack<Half>(bits) : unpack<BFloat16>(bits)).x;
      s[i] = bias == -INFINITY ? -INFINITY : s[i] + bias;
    });
  } else if (p.bias) {
    add_bias<T>(s, p, strip.batch, strip.head, band, strip.at);
  }
  if (p.mask) hide_by_mask(s, p, strip.batch, strip.head, band, strip.at);
  if (strip.across_blocks) hide_by_block_mask(s, p, strip.batch, strip.head, band, strip.at);
  if (strip.at_edge && strip.has_ranges(p)) KeyRanges{p, band, strip.batch, strip.q_begin}.hide(s, strip.at);
  if (strip.at_edge && !strip.has_ranges(p)) band.hide(s, strip.at);
}

// Takes dP back through dropout, and subtracts delta. Bit i of the result says whether element i is kept.
template <int N, bool kTransposed, bool kExtended>
TILEWISE_DEVICE uint32_t undo_dropout(float (&dp)[N], const Problem& p, const Strip<kTransposed, kExtended>& strip,
                                      const StripTerms& terms) {
  static_assert(N <= 32);
  uint32_t kept = 0;
  const auto use = [&](int i, bool is_kept) {
    dp[i] = is_kept ? dp[i] : 0;
    if (is_kept) kept |= 1u << i;
  };
  const DropoutHead head = DropoutHead::of(p.dropout, opaque(strip.batch), strip.head);
  if constexpr (kTransposed) {
    for_each_transposed_draw<N>(head, strip.at, p.dropout.threshold, use);
  } else {
    for_each_draw<N>({head.row(strip.at.query), head.row(strip.at.query + 8)}, strip.at.key, p.dropout.threshold, use);
  }
  for_each_row_term<kTransposed, N>(terms.minus_delta, [&](int i, float x) { dp[i] = fmaf(dp[i], p.dropout.gain, x); });
  return kept;
}

// What `recompute` does apart from dropout. Here `dp` is dP - delta.
template <class T, int N, bool kTransposed, bool kExtended, class Use>
TILEWISE_DEVICE void weigh(float (&s)[N], float (&dp)[N], const float (&lse)[N], const Problem& p, const Band& band,
                           int64_t q_offset, const Strip<kTransposed, kExtended>& strip, const StripTerms& terms,
                           Use use) {
  if (!changes_scores(p) && !strip.at_edge && !strip.across_blocks && !terms.coarse) {
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) {
      s[i] = weight_from_log2(fmaf(s[i], p.scale, -lse[i]) * kLog2e);
      dp[i] *= s[i];
    }
    return;
  }
  scale_and_cap<T>(s, p);
  float slope[N];  // of the softcap
  const float per_cap = inverse_cap(p);
  TILEWISE_UNROLL
  for (int i = 0; i < N; ++i) slope[i] = cap_slope(s[i], per_cap);
  add_and_hide<T>(s, p, band, q_offset, strip);
  if (terms.coarse) subtract_peaks<kTransposed>(s, terms.peak);
  TILEWISE_UNROLL
  for (int i = 0; i < N; ++i) {
    const bool hidden = s[i] == -INFINITY;
    s[i] = hidden ? 0 : weight_from_log2((s[i] - lse[i]) * kLog2e);
    use(i, hidden ? 0 : s[i] * dp[i]);
    dp[i] = hidden ? 0 : s[i] * dp[i] * slope[i];
  }
}

// Turns `s` from q . k into the weights that dropout keeps, without its gain. Turns `dp`, which StripTerms::read has
// started, into the gradient of the scaled q . k. A hidden pair gets zero in both, whatever they held. Calls use(i, x)
// with the gradient x of each final score, which is that of the bias.
template <class T, int N, bool kTransposed, bool kExtended, class Use>
TILEWISE_DEVICE void recompute(float (&s)[N], float (&dp)[N], const float (&lse)[N], const Problem& p, const Band& band,
                               int64_t q_offset, const Strip<kTransposed, kExtended>& strip, const StripTerms& terms,
                               Use use) {
  const uint32_t kept = strip.has_dropout(p) ? undo_dropout(dp, p, strip, terms) : 0;
  weigh<T>(s, dp, lse, p, band, q_offset, strip, terms, use);
  if (strip.has_dropout(p)) {
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) s[i] = kept >> i & 1 ? s[i] : 0;
  }
}

}  // namespace tilewise::cuda::gradient
