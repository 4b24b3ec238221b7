// The kernel. A block stays on its multiprocessor and works through many tiles.
#pragma once

#include "consumer.cuh"
#include "device.h"
#include "entries.cuh"
#include "planner.cuh"
#include "variant.cuh"

namespace tilewise::cuda::sm90 {

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident) attention(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<S>*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_earlier_kernels();
  if constexpr (S::kListed) let_next_kernel_start();
  if (warp < 4) {
    shrink_registers<S::kProducerRegisters>();
    if (warp == 0) {
      Planner<S>(params, shared).run();
    } else if (warp <= 2) {
      Loader<S>(params, shared, /*loads_values=*/warp == 2).run();
    } else {
      if (params.problem.nk > 0) {
        in_one_lane([&] {
          for (const CUtensorMap* map : {&params.q, &params.k, &params.v, &params.out}) prefetch_map(*map);
        });
      }
      if constexpr (S::kHasEntries) EntryLoader<S>(params, shared).run();
    }
  } else {
    grow_registers<S::kConsumerRegisters>();
    Consumer<T, S>(params, shared, warp - 4).run();
  }
}

template <class T, class S>
Variant variant(float speed) {
  return Variant::of<S, Shared<S>>(attention<T, S>, speed);
}

// The variants that every dtype has. More warpgroups hide more of the softmax; two leave less idle on small calls,
// and fit the usual blocks of a block mask.
template <class T>
std::vector<Variant> variants() {
  return {variant<T, Shape<64, 2, 128>>(440),
          variant<T, Shape<64, 3, 128>>(535),
          variant<T, Shape<64, 4, 64>>(520),
          variant<T, Shape<80, 3, 96>>(570),
          variant<T, Shape<96, 3, 96>>(600),
          variant<T, Shape<128, 2, 128>>(680),
          variant<T, Shape<128, 3, 80>>(710),
          variant<T, Shape<192, 2, 96>>(720),
          variant<T, NarrowValues<>>(720),
          variant<T, Shape<256, 2, 64>>(710),
          variant<T, Shape<64, 3, 128, Scores::kChanged>>(350),
          variant<T, Shape<128, 3, 80, Scores::kChanged>>(500),
          variant<T, Shape<256, 2, 64, Scores::kChanged>>(550),
          variant<T, Shape<64, 1, 64, Scores::kLoaded>>(320),
          variant<T, Shape<64, 4, 64, Scores::kLoaded>>(410),
          variant<T, Shape<128, 2, 128, Scores::kLoaded>>(580),
          variant<T, Shape<64, 2, 64, Scores::kAny>>(150),
          variant<T, Shape<128, 2, 64, Scores::kAny>>(250),
          variant<T, Shape<256, 2, 64, Scores::kAny>>(350),
          variant<T, Shape<64, 2, 128, Scores::kChanged, Tiles::kListed>>(440),
          variant<T, Shape<128, 2, 128, Scores::kChanged, Tiles::kListed>>(680),
          variant<T, NarrowValues<Scores::kChanged, Tiles::kListed>>(700),
          variant<T, Shape<256, 2, 64, Scores::kChanged, Tiles::kListed>>(710)};
}

}  // namespace tilewise::cuda::sm90
