// The shapes for calls that no faster kernel takes.
#include "sm80/general.cuh"
#include "sm80/launch.cuh"

namespace tilewise::cuda::sm80 {
namespace {

template <class T, int kWidth, int kKeys, int kBlocks>
using Any = Shape<General, T, kWidth, 4, 16, kKeys, kBlocks, Bound::kArithmetic>;

// The format of the products. A code times its scale may overflow float16, and the budget of FP8 has no room to round
// one to 16 bits.
tilewise_dtype products_of(const Problem& p) {
  const bool scaled = p.q_scale || p.k_scale || p.v_scale;
  if (p.arithmetic == TILEWISE_FLOAT8_E4M3FN) return scaled ? TILEWISE_FLOAT32 : TILEWISE_BFLOAT16;
  return scaled && p.arithmetic == TILEWISE_FLOAT16 ? TILEWISE_FLOAT32 : p.arithmetic;
}

}  // namespace

Kernel general_kernel(const Problem& p) {
  return for_dtype(products_of(p), [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, float>) {
      return first_that_fits<Any<T, 128, 32, 2>>(p);
    } else {
      return first_that_fits<Any<T, 128, 64, 3>, Any<T, 256, 64, 2>>(p);
    }
  });
}

}  // namespace tilewise::cuda::sm80
