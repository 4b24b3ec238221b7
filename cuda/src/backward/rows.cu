// The kernels that run once over the rows, before and after the tiled ones.
#include <algorithm>

#include "backward/coarse_rows.cuh"
#include "backward/rows.cuh"
#include "device.h"

namespace tilewise::cuda::gradient {
namespace {

// dout . out of this lane's row, where `rows` of the warp's 32 exist. Eight lanes read a row together, for eight rows.
template <class T>
TILEWISE_DEVICE float chunked_dot(const Problem& p, const T* dout, const T* out, int rows) {
  constexpr int kChunk = 16 / sizeof(T);
  struct alignas(16) Chunk {
    T element[kChunk];
  };
  const int lane = lane_index() % 8;
  rows -= lane_index() - lane, dout -= lane * p.dout.stride[2], out -= lane * p.out.stride[2];
  float sum[8] = {};
#pragma unroll 1
  for (int chunk = lane; chunk < p.dv / kChunk; chunk += 8) {
    uint4 a[8] = {}, b[8] = {};
    TILEWISE_UNROLL
    for (int r = 0; r < 8; ++r) {
      if (r >= rows) continue;
      a[r] = reinterpret_cast<const uint4*>(dout + r * p.dout.stride[2])[chunk];
      b[r] = reinterpret_cast<const uint4*>(out + r * p.out.stride[2])[chunk];
    }
    TILEWISE_UNROLL
    for (int r = 0; r < 8; ++r) {
      Chunk x, y;
      memcpy(&x, &a[r], sizeof x), memcpy(&y, &b[r], sizeof y);
      TILEWISE_UNROLL
      for (int i = 0; i < kChunk; ++i) sum[r] = fmaf(to_float(x.element[i]), to_float(y.element[i]), sum[r]);
    }
  }
  // In each round a lane gives away the half of its rows that its own is not in.
  TILEWISE_UNROLL
  for (int half = 4; half > 0; half /= 2) {
    TILEWISE_UNROLL
    for (int r = 0; r < half; ++r) {
      const float low = sum[r], high = sum[r + half];
      sum[r] = (lane & half ? high : low) + __shfl_xor_sync(kWholeWarp, lane & half ? low : high, half);
    }
  }
  return sum[0];
}

template <class T>
TILEWISE_DEVICE float strided_dot(const Problem& p, const T* dout, const T* out) {
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < p.dv; ++i)
    sum = fmaf(to_float(dout[i * p.dout.stride[3]]), to_float(out[i * p.out.stride[3]]), sum);
  return sum;
}

struct PrepareArguments {
  Problem problem;
  RowTerms terms;
  Sums sums;
  Matrix q, k;
  bool chunked;  // both dout and out
};

TILEWISE_DEVICE void write_terms(const PrepareArguments& a, RowTerms::Tile tile, int row, float peak, float lse,
                                 float minus_delta) {
  const int64_t index = int64_t{tile.number} * kRowTile + row;
  const bool empty = lse == -INFINITY;
  a.terms.peak[index] = peak;
  a.terms.lse[index] = empty ? INFINITY : lse * a.terms.lse_factor;
  a.terms.minus_delta[index] = empty ? 0 : minus_delta;
  if (a.terms.sink_terms) {
    // The sink is one more key, whose value is zero.
    const float weight = weight_from_log2((sink_of(a.problem, tile.head) - peak - lse) * kLog2e);
    a.terms.sink_terms[index] = empty ? 0 : minus_delta * weight;
  }
}

// Writes the terms of the coarse rows again, among the kSquare rows from `first`. The whole block must call it.
template <class T>
TILEWISE_DEVICE void split_coarse_rows(const PrepareArguments& a, RowTerms::Tile tile, Slot slot, int first) {
  const Problem& p = a.problem;
  const int head = tile.head;
  const Sequence s = p.sequence(slot.batch);
  const int row = first + threadIdx.x / 32 * 16 + lane_index() / 4, query = slot.tile * kRowTile + row;
  float lse[2] = {};
  TILEWISE_UNROLL
  for (int r = 0; r < 2; ++r) {
    if (query + 8 * r < s.queries) lse[r] = *p.lse.at<const float>(slot.batch, head, s.q_begin + query + 8 * r);
  }
  if (!__syncthreads_or(is_coarse<T>(lse[0]) || is_coarse<T>(lse[1]))) return;
  Total total[2];
  add_scores<T>(total, p, a.q, a.k, s, {slot.batch, query / kSquare}, head);
  TILEWISE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const bool writes = is_coarse<T>(lse[r]) && lane_index() % 4 == 0;
    float peak = 0;
    total[r].split<T>(peak, lse[r], p.scale, sink_of(p, head));
    const float* minus_delta = a.terms.minus_delta + int64_t{tile.number} * kRowTile;
    if (writes) write_terms(a, tile, row + 8 * r, peak, lse[r], minus_delta[row + 8 * r]);
  }
}

// A block takes one tile of rows, and a thread one row.
template <class T>
__global__ void __launch_bounds__(kRowTile, 4) prepare_kernel(const __grid_constant__ PrepareArguments a) {
  static_assert(kRowTile == kSquareThreads);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const Problem& p = a.problem;
  const RowTerms::Tile tile = a.terms.tile_from_last(p, blockIdx.x);
  const int head = tile.head;
  const Slot slot = RowTiling::find(p, tile.slot);
  const Sequence s = p.sequence(slot.batch);
  const int64_t query = int64_t{slot.tile} * kRowTile + threadIdx.x, row = s.q_begin + query;

  float lse = -INFINITY, minus_delta = 0;
  if (query < s.queries) {
    lse = *p.lse.at<const float>(slot.batch, head, row);
    if (p.dlse) minus_delta = *p.dlse.at<const float>(slot.batch, head, row);
  }
  minus_delta -= for_stored_type(p.out.dtype, [&](auto element) {
    using Out = const decltype(element);
    Out *dout = p.dout.at<Out>(slot.batch, head, row), *out = p.out.at<Out>(slot.batch, head, row);
    if (a.chunked) return chunked_dot(p, dout, out, clamp<int64_t>(s.queries - query + lane_index(), 0, 32));
    return query < s.queries ? strided_dot(p, dout, out) : 0;
  });
  write_terms(a, tile, threadIdx.x, 0, lse, minus_delta);

  float4* zeroed = reinterpret_cast<float4*>(a.sums.rows + int64_t{tile.number} * kRowTile * a.sums.columns);
  for (int i = 0; i < a.sums.columns / 4; ++i) zeroed[i * kRowTile + threadIdx.x] = {};
  if (a.sums.counters && blockIdx.x == 0 && threadIdx.x < Sums::kCounters) a.sums.counters[threadIdx.x] = 0;

  const bool coarse = __syncthreads_or(is_coarse<T>(lse));
  if (threadIdx.x == 0) a.terms.coarse[tile.number] = {coarse};
#pragma unroll 1
  for (int first = 0; coarse && first < kRowTile; first += kSquare) split_coarse_rows<T>(a, tile, slot, first);
}

constexpr int kRoundingWarps = 8;

// A warp takes one row at a time.
__global__ void round_dout_kernel(const __grid_constant__ Problem p, BFloat16* to) {
  for (int64_t index = int64_t{blockIdx.x} * kRoundingWarps + threadIdx.x / 32; index < RowTerms::query_rows(p);
       index += int64_t{gridDim.x} * kRoundingWarps) {
    for_stored_type(p.dout.dtype, [&](auto element) {
      const auto* from =
          p.dout.at<const decltype(element)>(index / p.nq / p.q_heads, index / p.nq % p.q_heads, index % p.nq);
#pragma unroll 4
      for (int column = lane_index(); column < p.dv; column += 32) {
        to[index * p.dv + column] = from_float<BFloat16>(to_float(__ldg(from + column * p.dout.stride[3])));
      }
    });
  }
}

Problem with_rounded_dout(Problem p, BFloat16* to, cudaStream_t stream) {
  const int blocks = std::min<int64_t>(ceil_div(RowTerms::query_rows(p), kRoundingWarps), 1 << 20);
  launch(round_dout_kernel, blocks, 32 * kRoundingWarps, 0, stream, p, to);
  p.dout = {to, {p.cu_seqlens_q ? 0 : p.q_heads * p.nq * p.dv, p.nq * p.dv, p.dv, 1}, TILEWISE_BFLOAT16};
  return p;
}

struct Axes {
  int64_t kept[3], summed[3];  // on each axis, one is the extent and the other is 1
};

// A block makes one sum. Doubles keep its error below that of one float, however many terms there are.
__global__ void sum_kernel(const float* terms, Axes axes, int64_t first_sum, View to) {
  const auto split = [](int64_t i, const int64_t (&extent)[3]) {
    return make_longlong3(i / extent[2] / extent[1], i / extent[2] % extent[1], i % extent[2]);
  };
  const longlong3 at = split(first_sum + blockIdx.x, axes.kept);
  const int64_t middle = axes.kept[1] * axes.summed[1], inner = axes.kept[2] * axes.summed[2];
  double sum = 0;
  for (int64_t i = threadIdx.x; i < axes.summed[0] * axes.summed[1] * axes.summed[2]; i += blockDim.x) {
    const longlong3 step = split(i, axes.summed);
    sum += terms[((at.x + step.x) * middle + at.y + step.y) * inner + at.z + step.z];
  }
  for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);

  __shared__ double of_warp[32];
  if (lane_index() == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) sum += of_warp[warp];
  store_rounded(to, to.offset(at.x, at.y, at.z), static_cast<float>(sum));
}

}  // namespace

Problem prepare_rows(const Problem& p, const RowTerms& terms, Sums sums, cudaStream_t stream) {
  if (terms.size(p) > 0) {
    const bool chunked = for_dtype(p.out.dtype, [&](auto element) {
      using Out = decltype(element);
      return sm80::row_format<Out>(p.dout, p.dv).chunked && sm80::row_format<Out>(p.out, p.dv).chunked;
    });
    for_dtype(p.arithmetic, [&](auto element) {
      using T = decltype(element);
      const Matrix q = Matrix::scaled<T>(p.q, p.d, p.q_scale), k = Matrix::scaled<T>(p.k, p.d, p.k_scale);
      const PrepareArguments arguments{p, terms, sums, q, k, chunked};
      launch<Start::kEarly>(prepare_kernel<T>, terms.size(p) / kRowTile, kRowTile, 0, stream, arguments);
    });
  } else if (sums.counters) {
    check(cudaMemsetAsync(sums.counters, 0, Sums::kCounters * sizeof(unsigned), stream), "clearing the tile counters");
  }
  if (p.dsinks) {
    const View per_head{p.dsinks.data, {0, p.dsinks.stride[1], 0, 0}, p.dsinks.dtype};
    sum_over_broadcast_axes(terms.sink_terms, {1, p.q_heads, terms.padded_rows}, per_head, stream);
  }
  return terms.rounded_dout ? with_rounded_dout(p, terms.rounded_dout, stream) : p;
}

void sum_over_broadcast_axes(const float* terms, const int64_t (&extent)[3], const View& to, cudaStream_t stream) {
  Axes axes;
  int64_t sums = 1, terms_each = 1;
  for (int axis = 0; axis < 3; ++axis) {
    sums *= axes.kept[axis] = to.stride[axis] == 0 ? 1 : extent[axis];
    terms_each *= axes.summed[axis] = to.stride[axis] == 0 ? extent[axis] : 1;
  }
  const int warps = clamp<int64_t>(terms_each / 256, 1, 32);
  constexpr int64_t kLargestGrid = INT32_MAX;
  for (int64_t first = 0; first < sums; first += kLargestGrid) {
    launch(sum_kernel, std::min(sums - first, kLargestGrid), 32 * warps, 0, stream, terms, axes, first, to);
  }
}

const char* size_obstacle(const Problem& p) {
  if (p.nq > kMaxLength || p.nk > kMaxLength) return "the backward pass takes at most 2^29 queries and 2^29 keys";
  // No kernel has tiles of fewer than 64 rows, nor more than three blocks for each. A double cannot overflow here.
  const double rows = std::max(p.nq, p.nk), sequences = p.batch, heads = std::max(p.q_heads, p.kv_heads);
  const double padded = (p.cu_seqlens_q ? rows : sequences * rows) + sequences * kRowTile;
  return heads * padded / 16 < 0x1p31 ? nullptr : "the backward pass takes fewer than 2^35 rows over all heads";
}

}  // namespace tilewise::cuda::gradient
