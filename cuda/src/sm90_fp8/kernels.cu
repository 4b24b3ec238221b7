// The FP8 kernels. They plan, load and write as the 16-bit ones do.
#include "consumer.cuh"
#include "device.h"
#include "sm90/planner.cuh"

namespace tilewise::cuda::sm90_fp8 {
namespace {

template <class Out, class S>
__global__ void __launch_bounds__(S::kThreads, 1) attention(const __grid_constant__ sm90::Params params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<S>*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_earlier_kernels();
  if (warp < 4) {
    shrink_registers<S::kProducerRegisters>();
    if (warp == 0) {
      sm90::Planner<S>(params, shared).run();
    } else if (warp == 1) {
      if (params.problem.nk > 0) {
        in_one_lane([&] {
          for (const CUtensorMap* map : {&params.q, &params.k, &params.v, &params.out}) prefetch_map(*map);
        });
      }
      sm90::Loader<S>(params, shared, /*loads_values=*/false).run(sm90::Loader<S>(params, shared, true));
    } else {
      Transposer<S>(params, shared, warp - 2).run();
    }
  } else {
    grow_registers<S::kConsumerRegisters>();
    Consumer<Out, S>(params, shared, warp - 4).run();
  }
}

template <class Out, class S>
sm90::Variant variant(float speed) {
  return sm90::Variant::of<S, Shared<S>>(attention<Out, S>, speed);
}

// As many warpgroups as the registers allow; and two, for short sequences and for the blocks of a block mask.
template <class Out>
std::vector<sm90::Variant> variants_for() {
  return {variant<Out, Shape<64, 4>>(660),
          variant<Out, Shape<64, 2>>(480),
          variant<Out, Shape<128, 3>>(920),
          variant<Out, Shape<128, 2>>(760),
          variant<Out, Shape<256, 2>>(1000),
          variant<Out, Shape<64, 3, Scores::kChanged>>(470),
          variant<Out, Shape<128, 2, Scores::kChanged>>(670),
          variant<Out, Shape<256, 2, Scores::kChanged>>(920)};
}

}  // namespace

const std::vector<sm90::Variant>& variants(tilewise_dtype out) {
  static const auto bfloat16 = variants_for<BFloat16>(), float16 = variants_for<Half>();
  if (out == TILEWISE_BFLOAT16) return bfloat16;
  if (out == TILEWISE_FLOAT16) return float16;
  throw UnhandledFormat{out};
}

}  // namespace tilewise::cuda::sm90_fp8
