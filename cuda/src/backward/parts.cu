#include <algorithm>

#include "backward/parts.cuh"
#include "device.h"

namespace tilewise::cuda::gradient {
namespace {

constexpr int kWarps = 8, kShortestRun = 512, kColumnsPerWarp = 128;

// The fewest equal parts of at most `most_heads` that give each multiprocessor three tiles.
int count_head_parts(const Problem& p, int64_t most_heads) {
  const int64_t tiles = Tiling<true, kRowTile>::slots(p) * p.kv_heads;
  int parts = 1;
  if (tiles == 0 || p.nk == 0 || p.nq <= kRowTile) return parts;
  const int enough = 3 * current_device().multiprocessors;
  while (parts < p.group && (tiles * parts < enough || p.group / parts > most_heads || p.group % parts != 0)) ++parts;
  return parts;
}

// As many runs as give no multiprocessor a second tile. The sums of a bias along the queries cannot be cut.
int count_query_parts(const Problem& p, int head_parts) {
  const int64_t tiles = Tiling<true, kRowTile>::slots(p) * p.kv_heads * head_parts;
  if (tiles == 0 || p.nk == 0 || p.nq < 2 * kShortestRun || p.cu_seqlens_q) return 1;
  if (p.dbias && p.dbias.stride[2] == 0) return 1;
  return clamp<int64_t>(current_device().multiprocessors / tiles, 1, p.nq / kShortestRun);
}

View parts_view(const Problem& p, int parts, int columns, tilewise_dtype dtype, Scratch& scratch) {
  const int64_t head = p.nk * columns, sequence = p.kv_heads * parts * head;
  const int64_t elements = parts == 1 ? 0 : (p.cu_seqlens_k ? 1 : p.batch) * sequence;
  return {scratch.take<char>(elements * element_size(dtype)), {p.cu_seqlens_k ? 0 : sequence, head, columns, 1}, dtype};
}

TILEWISE_INLINE int64_t key_rows(const Problem& p) { return (p.cu_seqlens_k ? 1 : p.batch) * p.kv_heads * p.nk; }

// A warp takes kColumnsPerWarp of one row of each gradient at a time. T is the format of the arithmetic.
template <class Part, class T>
__global__ void add_up_kernel(const __grid_constant__ Problem p, int parts, View dk, View dv) {
  constexpr int kPerLane = kColumnsPerWarp / 32;
  const int start = blockIdx.y * kColumnsPerWarp + lane_index();
  for (int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; index < key_rows(p);
       index += int64_t{gridDim.x} * kWarps) {
    const int64_t row = index % p.nk, head = index / p.nk % p.kv_heads, batch = index / p.nk / p.kv_heads;
    const auto add_up = [&](const View& from, const View& to, const Scale& scale, int columns) {
      float sum[kPerLane] = {};
#pragma unroll 2
      for (int part = 0; part < parts; ++part) {
        const Part* first = from.at<const Part>(batch, head * parts + part, row) + start;
        TILEWISE_UNROLL
        for (int i = 0; i < kPerLane; ++i) sum[i] += start + 32 * i < columns ? to_float(first[32 * i]) : 0;
      }
      T* first = to.at<T>(batch, head, row, start);
      TILEWISE_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        const int column = start + 32 * i;
        if constexpr (std::is_same_v<T, float>) {
          if (column < columns) store_scaled(to, scale, batch, head, row, column, sum[i]);
        } else {
          if (column < columns) first[32 * i * to.stride[3]] = from_float<T>(sum[i]);
        }
      }
    };
    add_up(dk, p.dk, p.k_scale, p.d);
    add_up(dv, p.dv_out, p.v_scale, p.dv);
  }
}

}  // namespace

Parts::Parts(const Problem& p, int64_t most_heads, Scratch& scratch)
    : head_parts_(count_head_parts(p, most_heads)),
      query_parts_(count_query_parts(p, head_parts_)),
      dk_(parts_view(p, count(), p.d, query_parts_ > 1 ? TILEWISE_FLOAT32 : p.arithmetic, scratch)),
      dv_(parts_view(p, count(), p.dv, dk_.dtype, scratch)) {}

Problem Parts::split(Problem p) const {
  if (count() == 1) return p;
  p.kv_heads *= count(), p.group /= head_parts_;
  p.dk = dk_, p.dv_out = dv_;
  return p;
}

void Parts::add_up(const Problem& p, cudaStream_t stream) const {
  if (count() == 1) return;
  const dim3 blocks(std::min<int64_t>(ceil_div(key_rows(p), kWarps), 1 << 20),
                    ceil_div(std::max(p.d, p.dv), kColumnsPerWarp));
  for_dtype(p.arithmetic, [&](auto element) {
    using T = decltype(element);
    const auto kernel = query_parts_ > 1 ? add_up_kernel<float, T> : add_up_kernel<T, T>;
    launch(kernel, blocks, 32 * kWarps, 0, stream, p, count(), dk_, dv_);
  });
}

}  // namespace tilewise::cuda::gradient
