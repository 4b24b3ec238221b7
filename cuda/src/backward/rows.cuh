// What the backward pass needs to know of each query row, and the scratch memory that holds it.
#pragma once

#include <cuda_runtime.h>

#include "backward/formats.cuh"
#include "backward/passes.cuh"
#include "common/scratch.h"

namespace tilewise::cuda::gradient {

// Every sequence is padded to whole tiles of this many rows, so that kernels read RowTerms without a bounds test.
constexpr int kRowTile = 128;
using RowTiling = Tiling<false, kRowTile>;

// Arrays of [query head, padded row]. A weight is exp(score - peak - lse), where `peak` is 0 except in the coarse rows
// of coarse_rows.cuh.
struct RowTerms {
  // The copy engine moves no less than 16 bytes.
  struct alignas(16) Flag {
    int raised;
  };

  int64_t padded_rows;
  float lse_factor;  // by which `lse` has been multiplied
  float* peak;
  float* lse;              // +inf for padding and for an empty row, which makes their weights 0
  float* minus_delta;      // what is added to dP
  float* sink_terms;       // each row's share of dsinks, if that is wanted
  Flag* coarse;            // for each tile: whether any of its rows is
  BFloat16* rounded_dout;  // contiguous, if there is one; see formats.cuh

  RowTerms(const Problem& p, float lse_factor, Scratch& scratch)
      : padded_rows(RowTiling::slots(p) * kRowTile),
        lse_factor(lse_factor),
        peak(scratch.take<float>(size(p))),
        lse(scratch.take<float>(size(p))),
        minus_delta(scratch.take<float>(size(p))),
        sink_terms(scratch.take<float>(p.dsinks ? size(p) : 0)),
        coarse(scratch.take<Flag>(size(p) / kRowTile)),
        rounded_dout(scratch.take<BFloat16>(rounds_dout(p) ? query_rows(p) * p.dv : 0)) {}

  static bool rounds_dout(const Problem& p) { return p.arithmetic == TILEWISE_BFLOAT16 && p.out.dtype != p.arithmetic; }
  TILEWISE_INLINE static int64_t query_rows(const Problem& p) {
    return (p.cu_seqlens_q ? 1 : p.batch) * p.q_heads * p.nq;
  }

  int64_t size(const Problem& p) const { return p.q_heads * padded_rows; }

  // Where a sequence's query 0 is, given the row of q at which it starts.
  TILEWISE_DEVICE int64_t index(const Problem& p, int batch, int head, int q_begin) const {
    const int64_t slot = p.cu_seqlens_q ? q_begin / kRowTile + batch : batch * ceil_div(p.nq, kRowTile);
    return head * padded_rows + slot * kRowTile;
  }

  // Numbers the tiles against the order in which the tile kernels take them. A kernel that runs just before or after
  // those then shares its neighbouring end with them in L2.
  struct Tile {
    unsigned head, slot;
    unsigned number;  // in these arrays
  };
  TILEWISE_DEVICE Tile tile_from_last(const Problem& p, unsigned i) const {
    const unsigned heads = p.q_heads, slots = padded_rows / kRowTile;
    const unsigned run = p.cu_seqlens_q ? slots : ceil_div(unsigned(p.nq), kRowTile);
    i = heads * slots - 1 - i;
    const unsigned head = i / run % heads, slot = i / run / heads * run + i % run;
    return {head, slot, head * slots + slot};
  }

  // Whether any row is coarse in the tile that holds this one.
  TILEWISE_DEVICE bool has_coarse(uint64_t index) const { return coarse[index / kRowTile].raised; }
};

// What the kernels that follow add to.
struct Sums {
  static constexpr int kCounters = kDqDkDv + 1;  // one for each set of gradients

  int columns;  // floats for each row of RowTerms, a multiple of 32
  float* rows;
  unsigned* counters;
};

// Fills `terms`, zeroes `sums`, and writes dsinks. Returns the problem for the kernels that follow.
[[nodiscard]] Problem prepare_rows(const Problem& p, const RowTerms& terms, Sums sums, cudaStream_t stream);

// Adds up the contiguous floats `terms` [extent[0], extent[1], extent[2]] over the axes on which `to` has stride 0, in
// a fixed order, and rounds the sums into `to`.
void sum_over_broadcast_axes(const float* terms, const int64_t (&extent)[3], const View& to, cudaStream_t stream);

// Null if the lengths and the numbers of tiles fit the kernels' 32-bit counters, and otherwise the limit.
const char* size_obstacle(const Problem& p);

}  // namespace tilewise::cuda::gradient
