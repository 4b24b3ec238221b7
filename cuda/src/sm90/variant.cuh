// The compiled kernels, as the host sees them.
#pragma once

#include <vector>

#include "layout.cuh"

namespace tilewise::cuda::sm90 {

struct Variant {
  int width, value_width, rows, keys;
  Scores scores;
  bool is_listed;
  Thinning thinning;
  float speed;  // rough TFLOP/s on long sequences, only for choosing between variants
  void (*kernel)(Params);
  int threads, resident, shared_bytes;  // `resident` blocks share a multiprocessor

  template <class S, class Memory>
  static Variant of(void (*kernel)(Params), float speed) {
    static_assert((sizeof(Memory) + 1024) * S::kResident <= 228 * 1024, "the buffers must fit in shared memory");
    return {S::kWidth,    S::kValueWidth, S::kRows, S::kKeys,    S::kScores,   S::kListed,
            S::kThinning, speed,          kernel,   S::kThreads, S::kResident, sizeof(Memory)};
  }
};

// Each dtype has a file of its own, so that they compile side by side.
const std::vector<Variant>& bfloat16_variants();
const std::vector<Variant>& float16_variants();

// Those for key_ranges and dropout. Only one of them takes a work list.
const std::vector<Variant>& thinned_variants(tilewise_dtype dtype);
constexpr int kWidestRangedList = 128;

}  // namespace tilewise::cuda::sm90
