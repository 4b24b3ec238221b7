// lse is peak + log(total), rounded to float32. A row is *coarse* if lse is so large that this loses too much of
// log(total): at a peak of -1e9 it loses all, and the weights exp(score - lse) would each be 1.
//
// So a coarse row finds its peak and its total again, from scores with the very bits that the tile kernels will get,
// and keeps the two apart.
#pragma once

#include "backward/recompute.cuh"
#include "backward/square.cuh"
#include "common/softmax.cuh"

namespace tilewise::cuda::gradient {

// Below these sizes, the rounding of lse moves a weight by at most 2^-18 of itself, or 2^-15.
template <class T>
TILEWISE_DEVICE bool is_coarse(float lse) {
  return fabsf(lse) >= (std::is_same_v<T, float> ? 128 : 1024) && lse != -INFINITY;
}

TILEWISE_DEVICE float last_bit(float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000) * 0x1p-23f; }

// The sum of exp(score - peak) over this thread's share of a row.
class Total {
 public:
  // Takes in row r of a fragment of q . k, of whose element i the score is score(i).
  template <int N, class Score>
  TILEWISE_DEVICE void add_row(int r, const float (&products)[N], Score score) {
    float top = -INFINITY;
    TILEWISE_UNROLL
    for (int j = 0; j < N / 2; ++j) {
      const int i = element_of(r, j);
      top = fmaxf(top, score(i));
      if (score(i) != -INFINITY) largest_product_ = fmaxf(largest_product_, fabsf(products[i]));
    }
    raise_peak(top);
    TILEWISE_UNROLL
    for (int j = 0; j < N / 2; ++j) sum_ += weight(score(element_of(r, j)));
  }

  // If the row is coarse, moves the bulk of its `lse` into `peak`. The whole warp must call it.
  template <class T>
  TILEWISE_DEVICE void split(float& peak, float& lse, float scale, float sink) {
    raise_peak(fmaxf(quad_max(peak_), sink));
    const float log_total = logf(quad_sum(sum_) + weight(sink));
    // The forward pass may have rounded q . k in another way.
    const float rounding = 1.5f * last_bit(lse) + 0x1p-21f * fabsf(scale) * quad_max(largest_product_);
    if (!is_coarse<T>(lse)) return;
    // An lse that is larger than rounding explains covers more keys than this call has, as in ring attention.
    const bool has_every_key = lse - peak_ - log_total <= rounding;
    peak = has_every_key ? peak_ : lse;
    lse = has_every_key ? log_total : 0;
  }

 private:
  float peak_ = -INFINITY, sum_ = 0, largest_product_ = 0;

  TILEWISE_DEVICE float weight(float score) const {
    return score == -INFINITY ? 0 : fast_exp2((score - peak_) * kLog2e);
  }

  TILEWISE_DEVICE void raise_peak(float score) {
    const float before = peak_;
    peak_ = fmaxf(peak_, score);
    sum_ *= weight(before);
  }
};

// Adds this thread's share of the scores of a tile of kSquare queries. The whole block must call it.
template <class T>
TILEWISE_DEVICE void add_scores(Total (&total)[2], const Problem& p, const Matrix& q, const Matrix& k,
                                const Sequence& sequence, Slot slot, int head) {
  __shared__ SquareProduct<T> product;
  Walk<false, kSquare, kSquare> walk(p, sequence, slot, head);
  if (p.range_count) walk.confine(TileRanges({p, walk.band, walk.batch, walk.q_begin}, walk.query, kSquare).hull());
  for (; walk.seek(p); walk.advance()) {
    const Rows queries{walk.batch, head, walk.q_begin + walk.query, walk.own_rows()};
    const Rows keys{walk.batch, head / static_cast<int>(p.group), walk.k_begin + walk.key, walk.stream_rows()};
    float s[1][kSquare / 2] = {};
    for (int column = 0; column < p.d; column += kSquare) {
      __syncthreads();
      product.start(q, queries, k, keys, column);
      meet();
      product.add_to(s);
    }
    const auto at = Place<false>::in_warp(walk.query + threadIdx.x / 32 * 16, walk.key);
    float products[kSquare / 2];
    TILEWISE_UNROLL
    for (int i = 0; i < kSquare / 2; ++i) products[i] = s[0][i];
    scale_and_cap<T>(s[0], p);
    const Strip<false> strip{walk.batch, head, walk.q_begin, at, true, static_cast<bool>(p.block_mask)};
    add_and_hide<T>(s[0], p, walk.band, sequence.q_offset, strip);
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) total[r].add_row(r, products, [&](int i) { return s[0][i]; });
  }
}

}  // namespace tilewise::cuda::gradient
