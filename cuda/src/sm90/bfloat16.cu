#include "kernel.cuh"

namespace tilewise::cuda::sm90 {

const std::vector<Variant>& bfloat16_variants() {
  static const auto list = [] {
    auto all = variants<BFloat16>();
    // Slower shapes for the experiment on tile sizes, which asks for them through Problem::tuning.
    all.push_back(variant<BFloat16, Shape<64, 2, 64>>(300));
    all.push_back(variant<BFloat16, Shape<128, 2, 64>>(450));
    return all;
  }();
  return list;
}

}  // namespace tilewise::cuda::sm90
