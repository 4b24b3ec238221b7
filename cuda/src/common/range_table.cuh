// What `key_ranges` does to each tile. Small kernels find it once for all heads: each query's ranges in a form that is
// quick to read, the bounds of every 64 queries, and which queries may see every 64 keys.
#pragma once

#include <cuda_runtime.h>

#include "common/key_ranges.cuh"
#include "common/scratch.h"
#include "common/slots.cuh"

namespace tilewise::cuda {

// The functions for the device need ranges, and each lane may ask its own question.
struct RangeTable {
  static constexpr int kSide = 64;

  // Whether any query of a tile may see any of its keys, and whether each that exists sees each.
  struct Sight {
    bool some, all;
  };

  // What a kernel walks over. One that walks over queries has no pages.
  enum class Walks { kKeys, kQueries };

  Span* cut;            // [query tile, range, query], cut to the band; with a spare tile
  RangeBounds* bounds;  // [query tile, range]
  Span* viewers;        // for each key tile; null if the queries are so few that all of them can be looked at
  int tiles_apart;      // see query_tile

  RangeTable() = default;

  // It takes nothing if the problem has no ranges. With null memory, `scratch` only measures.
  RangeTable(const Problem& p, Scratch& scratch, Walks walks = Walks::kQueries);

  // Enqueues the kernels, if the problem has ranges.
  void fill(const Problem& p, cudaStream_t stream) const;

  // The queries may be any of the sequence's, and those past its end are left out.
  TILEWISE_DEVICE Sight at(const Problem& p, int batch, int q_begin, const Band& band, Span queries, Span keys) const {
    Sight sight{false, true};
    const int first = query_tile(batch, q_begin), count = keys.end - keys.begin;
#pragma unroll 1
    for (int tile = queries.begin / kSide; tile * kSide < min(queries.end, band.queries); ++tile) {
      bool all = false;
#pragma unroll 1
      for (int r = 0; r < p.range_count; ++r) {
        const RangeBounds found = bounds[int64_t{first + tile} * p.range_count + r];
        sight.some |= found.any.meets(keys.begin, count);
        all |= found.all.holds(keys.begin, count);
      }
      sight.all &= all;
    }
    return sight;
  }

  // No query outside the result sees any of these keys. It starts at a multiple of kSide, unless it is Span::none().
  TILEWISE_DEVICE Span queries_of(const Problem& p, int batch, int k_begin, const Band& band, Span keys) const {
    if (!viewers) return {0, band.queries};
    Span queries = Span::none();
    const int first = p.cu_seqlens_k ? k_begin / kSide + batch : batch * ceil_div(int(p.nk), kSide);
#pragma unroll 1
    for (int tile = keys.begin / kSide; tile * kSide < min(keys.end, band.keys); ++tile) {
      queries = queries.hull(viewers[first + tile]);
    }
    return queries;
  }

  // None of these queries sees a key outside the result.
  TILEWISE_DEVICE Span keys_of(const Problem& p, int batch, int q_begin, const Band& band, Span queries) const {
    Span keys = Span::none();
    const RangeBounds* own = bounds_of(p, batch, q_begin, 0);
    const int end = ceil_div(min(queries.end, band.queries), kSide) * p.range_count;
#pragma unroll 1
    for (int i = queries.begin / kSide * p.range_count; i < end; ++i) keys = keys.hull(own[i].any);
    return keys;
  }

  // For a fragment of N in the sequence that starts with `first_tile`. It may reach one tile past the sequence's last,
  // and what its queries there see is arbitrary. The whole warp must call it.
  template <int N, class At>
  TILEWISE_DEVICE VisibleBits visible(const Problem& p, int first_tile, At at) const {
    const unsigned query = VisibleBits::first_query(at), count = p.range_count;
    const Span* own = cut_of(p, first_tile + query / kSide) + query % kSide;
    return VisibleBits::of<N>(at, count, [&](unsigned step, unsigned r) {
      return (own + uint64_t{step / kSide * count + r} * kSide)[step % kSide];
    });
  }

  // Brings the ranges of some tiles as far as L1, ahead of `visible`. The whole warp must call it.
  TILEWISE_DEVICE void prefetch(const Problem& p, int tile, int tiles) const {
    constexpr int kInSector = 32 / sizeof(Span);
#pragma unroll 1
    for (int i = 0; i < tiles * p.range_count * kSide; i += 32 * kInSector) {
      prefetch_to_l1(cut_of(p, tile) + min(i + lane_index() * kInSector, tiles * p.range_count * kSide - 1));
    }
  }

  TILEWISE_DEVICE Span* cut_of(const Problem& p, unsigned tile) const {
    return cut + uint64_t{tile} * unsigned(p.range_count * kSide);
  }

  // The bounds of each range in the tile that holds a query.
  TILEWISE_DEVICE const RangeBounds* bounds_of(const Problem& p, int batch, int q_begin, unsigned query) const {
    return bounds + int64_t{query_tile(batch, q_begin) + query / kSide} * p.range_count;
  }

  // The number of a sequence's first tile of queries. If it is packed, that is its first slot.
  TILEWISE_DEVICE int query_tile(int batch, unsigned q_begin) const { return q_begin / kSide + batch * tiles_apart; }
};

}  // namespace tilewise::cuda
