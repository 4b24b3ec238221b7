// What `key_ranges` does to each tile, for kernels that walk over the queries of some keys. Small kernels find it once
// for all heads: the bounds of every 64 queries, and which queries may see every 64 keys.
#pragma once

#include <cuda_runtime.h>

#include "common/key_ranges.cuh"
#include "common/scratch.h"
#include "common/slots.cuh"

namespace tilewise::cuda {

// Only for a problem without pages. The functions for the device need ranges, and each lane may ask its own question.
struct RangeTable {
  static constexpr int kSide = 64;

  // Whether any query of a tile may see any of its keys, and whether each that exists sees each.
  struct Sight {
    bool some, all;
  };

  RangeBounds* bounds;  // [query tile, range]
  Span* viewers;        // for each key tile; null if the queries are so few that all of them can be looked at

  // It takes nothing if the problem has no ranges. With null memory, `scratch` only measures.
  RangeTable(const Problem& p, Scratch& scratch);

  // Enqueues the kernels, if the problem has ranges.
  void fill(const Problem& p, cudaStream_t stream) const;

  // The queries may be any of the sequence's, and those past its end are left out.
  TILEWISE_DEVICE Sight at(const Problem& p, int batch, int q_begin, const Band& band, Span queries, Span keys) const {
    Sight sight{false, true};
    const int first = first_tile(p.cu_seqlens_q, p.nq, batch, q_begin), count = keys.end - keys.begin;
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
    const int first = first_tile(p.cu_seqlens_k, p.nk, batch, k_begin);
#pragma unroll 1
    for (int tile = keys.begin / kSide; tile * kSide < min(keys.end, band.keys); ++tile) {
      queries = queries.hull(viewers[first + tile]);
    }
    return queries;
  }

  // The number of a sequence's first tile of queries or keys, given the row at which it starts.
  TILEWISE_DEVICE static int first_tile(const View& cumulative, int rows, int batch, int begin) {
    return cumulative ? begin / kSide + batch : batch * ceil_div(rows, kSide);
  }
};

}  // namespace tilewise::cuda
