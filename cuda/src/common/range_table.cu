#include "common/range_table.cuh"
#include "device.h"

namespace tilewise::cuda {
namespace {

constexpr int kSide = RangeTable::kSide, kWarps = 4;
// A warp looks at the tiles of so many queries in two steps, which costs less than a kernel that spares it them.
constexpr int64_t kFewQueries = 2 * 32 * kSide;

TILEWISE_INLINE int64_t tile_count(const Problem& p, const View& cumulative, int64_t rows) {
  if (p.range_count == 0 || p.nq == 0) return 0;
  return cumulative ? slot_count(rows, p.batch, kSide) : p.batch * ceil_div(rows, kSide);
}

TILEWISE_DEVICE Slot find_tile(const Problem& p, const View& cumulative, int rows, int number) {
  if (cumulative) return find_slot<kSide>(cumulative, p.batch, rows, number);
  const int tiles = ceil_div(rows, kSide);
  return {number / tiles, number % tiles};
}

// A warp takes one tile of queries.
__global__ void __launch_bounds__(32 * kWarps) bounds_kernel(const __grid_constant__ Problem p, RangeTable table) {
  const int number = blockIdx.x * kWarps + threadIdx.x / 32;
  if (number >= tile_count(p, p.cu_seqlens_q, p.nq)) return;
  const Slot slot = find_tile(p, p.cu_seqlens_q, p.nq, number);
  const Sequence s = p.sequence(slot.batch);
  const Band band = Band::of(p, s);
  const KeyRanges ranges{p, band, slot.batch, int(s.q_begin)};
  const int query = min(slot.tile, kMaxLength / kSide) * kSide + lane_index();
  Span* cut = table.cut_of(p, number) + lane_index();
  for (int r = 0; r < p.range_count; ++r) {
    const Span keys[] = {ranges.of(query, r), ranges.of(query + 32, r)};
    Span all{0, kMaxLength};
    TILEWISE_UNROLL
    for (int i = 0; i < 2; ++i) {
      cut[r * kSide + 32 * i] = keys[i];
      if (query + 32 * i < band.queries) all = all.overlap(keys[i]);
    }
    const Span any = keys[0].hull(keys[1]).warp_hull();
    all = all.warp_overlap().overlap(any);
    if (lane_index() == 0) table.bounds[int64_t{number} * p.range_count + r] = {any, all};
  }
}

// A warp takes one tile of keys.
__global__ void __launch_bounds__(32 * kWarps) viewers_kernel(const __grid_constant__ Problem p, RangeTable table) {
  const int number = blockIdx.x * kWarps + threadIdx.x / 32;
  if (number >= tile_count(p, p.cu_seqlens_k, p.nk)) return;
  const Slot slot = find_tile(p, p.cu_seqlens_k, p.nk, number);
  const Sequence s = p.sequence(slot.batch);
  const int key = min(slot.tile, kMaxLength / kSide) * kSide;
  const RangeBounds* bounds = table.bounds_of(p, slot.batch, s.q_begin, 0);
  Span queries = Span::none();
#pragma unroll 4
  for (int i = lane_index(); i < int(ceil_div(s.queries, kSide)) * p.range_count; i += 32) {
    const int query = i / p.range_count * kSide;
    if (bounds[i].any.meets(key, kSide)) queries = queries.hull({query, min(query + kSide, int(s.queries))});
  }
  queries = queries.warp_hull();
  if (lane_index() == 0) table.viewers[number] = queries;
}

}  // namespace

RangeTable::RangeTable(const Problem& p, Scratch& scratch, Walks walks) {
  const int64_t tiles = tile_count(p, p.cu_seqlens_q, p.nq);
  const bool has_viewers = walks == Walks::kQueries && p.nq > kFewQueries;
  cut = scratch.take<Span>((tiles + 1) * kSide * p.range_count);
  bounds = scratch.take<RangeBounds>(tiles * p.range_count);
  viewers = scratch.take<Span>(has_viewers ? tile_count(p, p.cu_seqlens_k, p.nk) : 0);
  tiles_apart = p.cu_seqlens_q ? 1 : ceil_div(p.nq, kSide);
}

void RangeTable::fill(const Problem& p, cudaStream_t stream) const {
  const auto run = [&](auto kernel, int64_t tiles) {
    launch(kernel, ceil_div(tiles, kWarps), 32 * kWarps, 0, stream, p, *this);
  };
  if (bounds) run(bounds_kernel, tile_count(p, p.cu_seqlens_q, p.nq));
  if (viewers) run(viewers_kernel, tile_count(p, p.cu_seqlens_k, p.nk));
}

}  // namespace tilewise::cuda
