// Writes out in a dtype that is known only at run time.
#pragma once

#include "sm80/shape.cuh"

namespace tilewise::cuda::sm80 {

// Calls body with a value of the element type that a floating-point dtype of 16 or 32 bits names.
template <class Body>
TILEWISE_DEVICE void for_float_type(tilewise_dtype dtype, Body body) {
  if (dtype == TILEWISE_BFLOAT16) {
    body(BFloat16{});
  } else if (dtype == TILEWISE_FLOAT16) {
    body(Half{});
  } else {
    body(float{});
  }
}

// Whether every row is made of aligned runs of `run` neighbouring elements.
inline bool has_runs_of(int run, const View& view, int columns) {
  const int64_t elements = view.stride[0] | view.stride[1] | view.stride[2] | columns;
  const bool aligned = reinterpret_cast<uintptr_t>(view.data) % (run * element_size(view.dtype)) == 0;
  return aligned && elements % run == 0 && view.stride[3] == 1;
}

// The results pass through `staging`, which takes the place of the block's tiles. So a short loop can write them, and
// neighbouring threads write neighbouring columns. `in_fours` is has_runs_of(4) for out.
template <class S, class Work>
TILEWISE_DEVICE void write_any_out(const Problem& p, const Work& work, const typename S::Acc& acc, void* staging,
                                   bool in_fours) {
  constexpr int kPerRow = S::kWidth / 4;
  const auto tile = Tile<float, S::kThreads / 2 * S::kStrips, S::kWidth>::at(staging);
  __syncthreads();
  store_result(tile, acc, S::warp_row());
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < work.rows * kPerRow; i += S::kThreads) {
    const float4 x = tile.template element<float4>(0, i / kPerRow, i % kPerRow * 4);
    const int column = work.slice * S::kWidth + i % kPerRow * 4;
    const auto row = work.row(i / kPerRow);
    const int64_t offset = p.out.offset(work.batch, row.head, work.sequence.q_begin + row.query, column);
    if (column >= p.dv) continue;
    for_float_type(p.out.dtype, [&](auto type) {
      using Out = decltype(type);
      struct alignas(4 * sizeof(Out)) Four {
        Out at[4];
      } const four{{from_float<Out>(x.x), from_float<Out>(x.y), from_float<Out>(x.z), from_float<Out>(x.w)}};
      Out* to = static_cast<Out*>(p.out.data) + offset;
      if (in_fours) {
        *reinterpret_cast<Four*>(to) = four;
        return;
      }
      TILEWISE_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (column + j < p.dv) to[j * p.out.stride[3]] = four.at[j];
      }
    });
  }
}

}  // namespace tilewise::cuda::sm80
