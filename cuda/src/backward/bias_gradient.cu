#include <algorithm>

#include "backward/bias_gradient.cuh"
#include "backward/recompute.cuh"
#include "backward/square.cuh"
#include "device.h"

namespace tilewise::cuda::gradient {
namespace {

constexpr int kSize = BiasTiles::kSize, kResidentBlocks = 3;

struct Arguments {
  Problem problem;
  RowTerms terms;
  float to_natural;  // undoes terms.lse_factor
  Matrix q, k, v, dout;
  BiasTiles tiles;
};

template <class T>
struct Shared {
  SquareProduct<T> scores, dp;
};

// Adds the dS of one sequence and head to `sum`.
template <bool kExtended, class T>
TILEWISE_DEVICE void add_score_gradient(float (&sum)[kSize], const Arguments& a, Shared<T>& shared, Square tile) {
  const Problem& p = a.problem;
  const auto [batch, head, query, key] = tile;
  const Sequence sequence = p.sequence(batch);
  const Band band = Band::of(p, sequence);
  if (key >= band.end_key(query + kSquare - 1) || key + kSquare <= band.first_key(query)) return;

  const bool at_edge = (kExtended && p.range_count) || !band.covers(query, kSquare, key, kSquare);
  const Strip<false, kExtended> strip{batch, head, 0, tile.place(), at_edge, static_cast<bool>(p.block_mask)};
  const StripTerms terms(a.terms, a.terms.index(p, batch, head, 0) + tile.place().query);
  float s[1][kSize] = {}, dp[1][kSize], lse[kSize];
  terms.read(lse, dp[0], p, strip);
  for (float& x : lse) x *= a.to_natural;
  const Rows queries{batch, head, query, band.queries - query};
  const Rows keys{batch, head / static_cast<int>(p.group), key, band.keys - key};
#pragma unroll 1
  for (int column = 0; column < max(p.d, p.dv); column += kSquare) {
    __syncthreads();
    shared.scores.start(a.q, queries, a.k, keys, column);
    shared.dp.start(a.dout, queries, a.v, keys, column);
    meet();
    shared.scores.add_to(s);
    shared.dp.add_to(dp);
  }
  recompute<T>(s[0], dp[0], lse, p, band, sequence.q_offset, strip, terms, [&](int i, float x) { sum[i] += x; });
}

template <class T, bool kExtended>
__global__ void __launch_bounds__(kSquareThreads, sizeof(T) == 2 ? kResidentBlocks : 1)
    bias_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];
  for (int64_t index = blockIdx.x; index < a.tiles.count(); index += gridDim.x) {
    const Square tile = a.tiles[index];
    float sum[kSize] = {};
    for (unsigned i = blockIdx.y; i < a.tiles.sharers(); i += gridDim.y) {
      add_score_gradient<kExtended>(sum, a, *reinterpret_cast<Shared<T>*>(memory), a.tiles.sharer(tile, i));
    }
    a.tiles.store(a.problem, index, sum);
  }
}

// A block takes one element of each thread of a tile.
__global__ void add_parts_kernel(const __grid_constant__ Problem p, BiasTiles tiles) {
  tiles.add_up(p, blockIdx.x / kSize, blockIdx.x % kSize);
}

}  // namespace

BiasTiles::BiasTiles(const Problem& p, int resident, Scratch& scratch) {
  const View& bias = p.dbias ? p.dbias : p.bias;
  batch_ = bias.stride[0] == 0 ? 1 : p.batch, heads_ = bias.stride[1] == 0 ? 1 : p.q_heads;
  queries_ = ceil_div(p.nq, kSquare), keys_ = ceil_div(p.nk, kSquare);
  sharing_heads_ = p.q_heads / heads_, sharers_ = p.batch / batch_ * sharing_heads_;
  const int64_t room = resident * current_device().multiprocessors / count();
  parts_ = std::max<int64_t>(std::min<int64_t>(room, sharers_), 1);
  part_sums_ = scratch.take<float>(p.dbias && parts_ > 1 ? count() * parts_ * kSquare * kSquare : 0);
}

void BiasTiles::finish(const Problem& p, cudaStream_t stream) const {
  if (part_sums_) launch(add_parts_kernel, count() * kSize, kSquareThreads, 0, stream, p, *this);
}

BiasGradient::BiasGradient(const Problem& p, Scratch& scratch) {
  if (bias_axis(p) == BiasAxis::kBoth) tiles_.emplace(p, kResidentBlocks, scratch);
}

void BiasGradient::compute(const Problem& p, const RowTerms& terms, cudaStream_t stream) const {
  for_dtype(p.arithmetic, [&](auto element) {
    using T = decltype(element);
    const auto matrix = Matrix::scaled<T>;
    const Arguments arguments{p,
                              terms,
                              1 / terms.lse_factor,
                              matrix(p.q, p.d, p.q_scale),
                              matrix(p.k, p.d, p.k_scale),
                              matrix(p.v, p.dv, p.v_scale),
                              matrix(p.dout, p.dv, no_scale()),
                              *tiles_};
    const auto kernel = needs_extended(p) ? bias_kernel<T, true> : bias_kernel<T, false>;
    launch(kernel, tiles_->grid(), kSquareThreads, sizeof(Shared<T>), stream, arguments);
  });
  tiles_->finish(p, stream);
}

}  // namespace tilewise::cuda::gradient
