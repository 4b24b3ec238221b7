// What a call may ask for that only some families of kernels can do. A family that lacks one never sees such a call.
#pragma once

#include "common/problem.h"

namespace tilewise::cuda {

enum Feature : unsigned {
  kFp8Arithmetic = 1 << 0,
  kNarrowCache = 1 << 1,  // k and v are stored in fewer bits than the arithmetic has
  kOutDtype = 1 << 2,
  kScales = 1 << 3,
  kWideHeads = 1 << 4,
  kQv = 1 << 5,
  kKeyRanges = 1 << 6,
  kKeyIndices = 1 << 7,
  kDropout = 1 << 8,
  kEveryFeature = ~0u,
};

// The first feature of the problem that is not among those taken, as a reason; or null.
inline const char* feature_obstacle(const Problem& p, unsigned taken) {
  const struct {
    Feature feature;
    bool asked;
    const char* reason;
  } features[] = {
      {kFp8Arithmetic, element_size(p.q.dtype) == 1, "it takes no 8-bit q"},
      {kNarrowCache, p.k.dtype != p.q.dtype, "k and v must have the dtype of q"},
      {kOutDtype, p.out.dtype != p.q.dtype, "out_dtype must be the dtype of q"},
      {kWideHeads, p.d > 256 || p.dv > 256, "it takes head sizes up to 256"},
      {kScales, p.q_scale || p.k_scale || p.v_scale, "it does not take q_scale, k_scale or v_scale"},
      {kQv, static_cast<bool>(p.qv), "it does not take qv"},
      {kKeyRanges, p.range_count > 0, "it does not take key_ranges"},
      {kKeyIndices, p.has_key_indices, "it does not take key_indices"},
      {kDropout, p.dropout.active, "it does not take dropout"},
  };
  for (const auto& [feature, asked, reason] : features) {
    if (asked && !(taken & feature)) return reason;
  }
  return nullptr;
}

}  // namespace tilewise::cuda
