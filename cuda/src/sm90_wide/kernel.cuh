// The kernel. A block fills a multiprocessor, and works through the tiles that its planner gives it.
#pragma once

#include "consumers.cuh"
#include "device.h"
#include "loader.cuh"

namespace tilewise::cuda::sm90_wide {

template <class T, Form kForm>
__global__ void __launch_bounds__(kThreads, 1) attention(const __grid_constant__ Params params) {
  constexpr bool kLatent = kForm != Form::kWide;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  const bool is_paired = params.schedule.is_paired;
  if (threadIdx.x == 0) {
    shared.init(is_paired, kForm);
    if (params.has_boxes) prefetch_map(params.k), prefetch_map(params.v);
  }
  __syncthreads();
  if (is_paired) sync_pair();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  if (warp < kWarps) {
    shrink_registers<24>();
    Loader<T, kForm>(params, shared, warp).run();
  } else if (warp < 2 * kWarps) {
    grow_registers<256>();
    Scorer<T, kLatent>(params, shared).run();
  } else {
    grow_registers<224>();
    Partner<T, kLatent>(params, shared, warp - 2 * kWarps).run();
  }
}

template <class T>
Variant variant(Form form) {
  Kernel kernel = form == Form::kWide ? attention<T, Form::kWide> : attention<T, Form::kLatent>;
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (form == Form::kLatentCodes) kernel = attention<T, Form::kLatentCodes>;
  }
  return {kernel, kThreads, sizeof(Shared)};
}

}  // namespace tilewise::cuda::sm90_wide
