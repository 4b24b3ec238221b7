// Such a pass is bound by memory, so it reads every tensor once. A block works through the sequences and heads that
// share a bias, and loads the next while it computes one. The bias and the sum of dbias stay in its registers.
//
// A warp takes 16 queries as far as dQ. P and dS then cross in shared memory, and it takes 16 keys for dK and dV.
#include <algorithm>

#include "backward/bias_gradient.cuh"
#include "backward/coarse_rows.cuh"
#include "backward/short.h"
#include "device.h"
#include "feature_set.h"

namespace tilewise::cuda::gradient::short_sequences {
namespace {

constexpr int kSize = kSquare / 2;

// As many as shared memory holds.
TILEWISE_INLINE constexpr int resident_blocks(int width) { return width <= 32 ? 3 : 2; }

enum Input { kQ, kK, kV, kDout, kOut, kInputs };

struct Arguments {
  Problem problem;
  Matrix inputs[kInputs], dq, dk, dv;
  BiasTiles tiles;
  bool hides_alike;  // the sharers of a tile have one mask and one band
};

template <class T, int kWidth>
class Block {
  using InputTile = sm80::Tile<T, kSquare, kWidth>;
  using ScoreTile = sm80::Tile<T, kSquare, kSquare>;
  using Scores = float[1][kSize];
  using Gradient = float[1][kWidth / 2];

 public:
  struct Shared {
    char inputs[2][kInputs][InputTile::kBytes];  // the gradients leave through the tiles of out, k and v
    char weights[ScoreTile::kBytes], ds[ScoreTile::kBytes];
  };
  static_assert(sizeof(Shared) <= 99 * 1024);

  TILEWISE_DEVICE Block(const Arguments& a, Shared& shared) : a_(a), p_(a.problem), shared_(shared) {}

  TILEWISE_DEVICE void run() {
    const Square tile = a_.tiles[blockIdx.x];
    Item next = start_loads(a_.tiles.sharer(tile, blockIdx.y), stage_);
    for (unsigned i = blockIdx.y; i < a_.tiles.sharers(); i += gridDim.y, stage_ ^= 1) {
      const Item item = next;
      if (i == blockIdx.y || !a_.hides_alike) read_addends(item);
      meet();
      if (i + gridDim.y < a_.tiles.sharers()) next = start_loads(a_.tiles.sharer(tile, i + gridDim.y), stage_ ^ 1);
      along_queries(item);
      __syncthreads();
      along_keys(shared_.weights, kDout, 1, item, kV);
      along_keys(shared_.ds, kQ, p_.scale, item, kK);
      __syncthreads();
      write(kOut, a_.dq, item, p_.nq), write(kK, a_.dk, item, p_.nk), write(kV, a_.dv, item, p_.nk);
    }
    if (p_.dbias) a_.tiles.store(p_, blockIdx.x, dbias_);
  }

 private:
  // One sequence and head, with the terms of this thread's two rows.
  struct Item {
    int batch, head, keys;
    float lse[2], dlse[2];
  };

  const Arguments& a_;
  const Problem& p_;
  Shared& shared_;
  int stage_ = 0;
  float addends_[kSize];  // the bias, and -inf for a hidden pair
  float dbias_[kSize] = {};

  TILEWISE_DEVICE static int warp_row() { return threadIdx.x / 32 * 16; }
  TILEWISE_DEVICE static int thread_row(int r) { return warp_row() + lane_index() / 4 + 8 * r; }
  TILEWISE_DEVICE InputTile input(Input which) const { return InputTile::at(shared_.inputs[stage_][which]); }

  TILEWISE_DEVICE Item start_loads(const Square& at, int stage) const {
    Item item{at.batch, at.head, int(p_.kv_lens ? p_.sequence(at.batch).keys : p_.nk), {-INFINITY, -INFINITY}, {}};
    TILEWISE_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      const Rows rows{at.batch, at.head, 0, i == kK || i == kV ? item.keys : int(p_.nq)};
      load<kSquareThreads>(InputTile::at(shared_.inputs[stage][i]), chunked(a_.inputs[i]), rows);
    }
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (thread_row(r) >= p_.nq) continue;
      item.lse[r] = *p_.lse.at<const float>(at.batch, at.head, thread_row(r));
      if (p_.dlse) item.dlse[r] = *p_.dlse.at<const float>(at.batch, at.head, thread_row(r));
    }
    return item;
  }

  // Tells the compiler what `takes` has checked.
  TILEWISE_DEVICE static Matrix chunked(const Matrix& x) { return {x.view, {1, x.format.columns, true}}; }

  TILEWISE_DEVICE void read_addends(const Item& item) {
    const Band band = Band::of(p_, p_.sequence(item.batch));
    const auto at = Place<false>::in_warp(opaque(warp_row()), opaque(0));
    TILEWISE_UNROLL
    for (float& x : addends_) x = 0;
    if (p_.bias) add_bias<T>(addends_, p_, item.batch, item.head, band, at);
    if (p_.mask) hide_by_mask(addends_, p_, item.batch, item.head, band, at);
    band.hide(addends_, at);
  }

  // Turns `s` from q . k into P.
  TILEWISE_DEVICE void weigh(float (&s)[kSize], const Item& item) const {
    // A hidden product may have overflowed. Its sum with -inf is then NaN, which fmaxf drops.
    const auto score = [&](int i) { return fmaxf(fmaf(s[i], p_.scale, addends_[i]), -INFINITY); };
    float peak[2] = {}, lse[2] = {item.lse[0], item.lse[1]};
    if (__any_sync(kWholeWarp, is_coarse<T>(lse[0]) || is_coarse<T>(lse[1]))) {
      TILEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        Total total;
        total.add_row(r, s, score);
        total.split<T>(peak[r], lse[r], p_.scale, -INFINITY);
      }
    }
    TILEWISE_UNROLL
    for (float& x : lse) x = x == -INFINITY ? INFINITY : x * kLog2e;
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; ++i) s[i] = weight_from_log2(fmaf(score(i) - peak[row_of(i)], kLog2e, -lse[row_of(i)]));
  }

  // Fills `dp` with dlse - dout . out.
  TILEWISE_DEVICE void start_dp(float (&dp)[kSize], const Item& item) const {
    float dot[2] = {};
    TILEWISE_UNROLL
    for (int step = 0; step < kWidth / 16; ++step) {
      const auto dout = sm80::left_operand(input(kDout), warp_row(), step);
      const auto out = sm80::left_operand(input(kOut), warp_row(), step);
      TILEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float2 x = unpack<T>(dout.word[i]), y = unpack<T>(out.word[i]);
        dot[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dot[i % 2]));
      }
    }
    const float minus_delta[2] = {item.dlse[0] - quad_sum(dot[0]), item.dlse[1] - quad_sum(dot[1])};
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; ++i) dp[i] = minus_delta[row_of(i)];
  }

  TILEWISE_DEVICE void along_queries(const Item& item) {
    Scores s = {}, dp;
    sm80::multiply_transposed(s, input(kQ), warp_row(), input(kK));
    weigh(s[0], item);
    sm80::store_result(ScoreTile::at(shared_.weights), s, warp_row());
    start_dp(dp[0], item);
    sm80::multiply_transposed(dp, input(kDout), warp_row(), input(kV));
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; ++i) {
      dp[0][i] = s[0][i] == 0 ? 0 : s[0][i] * dp[0][i];  // the dP of a hidden pair may have overflowed
      dbias_[i] += dp[0][i];
    }
    sm80::store_result(ScoreTile::at(shared_.ds), dp, warp_row());
    Gradient dq = {};
    sm80::multiply(dq, dp, input(kK));
    scale_rows(dq[0], {p_.scale, p_.scale});
    __syncwarp();
    sm80::store_result(input(kOut), dq, warp_row());
  }

  // Leaves factor * scores^T right in the tile `to`.
  TILEWISE_DEVICE void along_keys(const char* scores, Input right, float factor, const Item& item, Input to) const {
    const unsigned lane = lane_index();
    Gradient sum = {};
    TILEWISE_UNROLL
    for (int query = 0; query < kSquare; query += 16) {
      sm80::Operand<T, 4> left;
      const unsigned row = lane % 8 + lane / 16 * 8, chunk = warp_row() / 8 + lane / 8 % 2;
      load_matrices<true>(left.word, ScoreTile::at(scores).address(query, row, chunk));
      TILEWISE_UNROLL
      for (int column = 0; column < kWidth; column += 16) {
        sm80::multiply_step(sum[0] + column / 2, left, sm80::right_operand(input(right), query, column));
      }
    }
    TILEWISE_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) sum[0][i] = thread_row(row_of(i)) < item.keys ? sum[0][i] * factor : 0;
    sm80::store_result(input(to), sum, warp_row());
  }

  TILEWISE_DEVICE void write(Input from, const Matrix& to, const Item& item, int rows) const {
    store<kSquareThreads>(input(from), chunked(to), {item.batch, item.head, 0, rows});
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kSquareThreads, resident_blocks(kWidth))
    short_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];
  Block<T, kWidth>(a, *reinterpret_cast<typename Block<T, kWidth>::Shared*>(memory)).run();
}

int width_of(const Problem& p) { return std::max(p.d, p.dv); }

// Both 16-bit dtypes have the same rows.
Arguments arguments_for(const Problem& p, Scratch& scratch) {
  const auto matrix = Matrix::of<Half>;
  return {p,
          {matrix(p.q, p.d), matrix(p.k, p.d), matrix(p.v, p.dv), matrix(p.dout, p.dv), matrix(p.out, p.dv)},
          matrix(p.dq, p.d),
          matrix(p.dk, p.d),
          matrix(p.dv_out, p.dv),
          BiasTiles(p, resident_blocks(width_of(p)), scratch),
          !(p.mask && (p.mask.stride[0] || p.mask.stride[1])) && !p.kv_lens && !p.q_offsets};
}

template <class T, int kWidth>
void run(const Arguments& a, cudaStream_t stream) {
  launch(short_kernel<T, kWidth>, a.tiles.grid(), kSquareThreads, sizeof(typename Block<T, kWidth>::Shared), stream, a);
}

}  // namespace

bool takes(const Problem& p) {
  if (features_of(p) != 0) return false;
  if (!p.q || !p.k || std::max(p.nq, p.nk) > kSquare || width_of(p) > 64 || p.group != 1) return false;
  if (p.arithmetic == TILEWISE_FLOAT32 || (p.dbias && bias_axis(p) != BiasAxis::kBoth)) return false;
  if (p.softcap != 0 || p.alibi_slopes || p.sinks || p.block_mask || p.cu_seqlens_q) return false;
  const auto chunked = [](int columns, auto... views) {
    return (sm80::row_format<Half>(views, columns).chunked && ...);
  };
  return chunked(p.d, p.q, p.k, p.dq, p.dk) && chunked(p.dv, p.v, p.out, p.dout, p.dv_out);
}

size_t workspace_size(const Problem& p) {
  Scratch scratch(nullptr);
  arguments_for(p, scratch);
  return scratch.bytes();
}

void backward(const Problem& p, void* workspace, cudaStream_t stream) {
  Scratch scratch(workspace);
  const Arguments a = arguments_for(p, scratch);
  for_dtype(p.arithmetic, [&](auto element) {
    using T = decltype(element);
    if constexpr (kIs16Bit<T>) (width_of(p) <= 32 ? run<T, 32> : run<T, 64>)(a, stream);
  });
  a.tiles.finish(p, stream);
}

}  // namespace tilewise::cuda::gradient::short_sequences
