// The Hopper kernels are compiled apart for the options that remove weights, because even a branch that is never taken
// costs a plain call a few percent.
#pragma once

#include "common/problem.h"

namespace tilewise::cuda {

enum class Thinning {
  kNone,
  kRanges,   // key_ranges
  kDropout,  // dropout, with key_ranges or without
};

inline Thinning thinning_of(const Problem& p) {
  return p.dropout.active ? Thinning::kDropout : p.range_count ? Thinning::kRanges : Thinning::kNone;
}

}  // namespace tilewise::cuda
