// The shapes for plain calls with many queries: four warps, with as many rows and keys as they can hold.
#include "sm80/direct.cuh"
#include "sm80/launch.cuh"

namespace tilewise::cuda::sm80 {
namespace {

template <class T, int kWidth, int kStrips, int kKeys, int kBlocks = 2>
using Tall = Shape<Direct, T, kWidth, 4, 16 * kStrips, kKeys, kBlocks, Bound::kArithmetic>;

template <class T>
Kernel kernel_for(const Problem& p) {
  if constexpr (std::is_same_v<T, float>) {
    return first_that_fits<Tall<T, 32, 2, 32>, Tall<T, 64, 2, 32>, Tall<T, 96, 2, 32>, Tall<T, 128, 2, 32>,
                           Tall<T, 192, 1, 32>, Tall<T, kWidestHead, 1, 16>>(p);
  } else {
    return first_that_fits<Tall<T, 32, 2, 64, 3>, Tall<T, 64, 2, 128>, Tall<T, 96, 2, 64>, Tall<T, 128, 2, 64>,
                           Tall<T, 192, 1, 64>, Tall<T, kWidestHead, 1, 64>>(p);
  }
}

}  // namespace

Kernel direct_kernel(const Problem& p) {
  return for_dtype(p.arithmetic, [&](auto element) { return kernel_for<decltype(element)>(p); });
}

}  // namespace tilewise::cuda::sm80
