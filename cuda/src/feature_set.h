// What a call may ask for that only some families of kernels can do. A family that lacks one never sees such a call.
#pragma once

#include <string>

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

// The set that a problem asks for.
inline unsigned features_of(const Problem& p) {
  const auto when = [](bool asked, Feature feature) { return asked ? feature : 0u; };
  return when(element_size(p.q.dtype) == 1, kFp8Arithmetic) | when(p.k.dtype != p.q.dtype, kNarrowCache) |
         when(p.out.dtype != p.q.dtype, kOutDtype) | when(p.q_scale || p.k_scale || p.v_scale, kScales) |
         when(p.d > 256 || p.dv > 256, kWideHeads) | when(bool(p.qv), kQv) | when(p.range_count > 0, kKeyRanges) |
         when(p.has_key_indices, kKeyIndices) | when(p.dropout.active, kDropout);
}

inline bool asks_only_for(const Problem& p, unsigned features) { return (features_of(p) & ~features) == 0; }

// A set in the caller's words, such as "qv together with dropout".
inline std::string describe(unsigned features) {
  constexpr struct {
    Feature feature;
    const char* name;
  } kNames[] = {
      {kFp8Arithmetic, "an 8-bit q"},
      {kNarrowCache, "a cache narrower than q"},
      {kOutDtype, "an out_dtype other than that of q"},
      {kScales, "scales of q, k or v"},
      {kWideHeads, "a head size over 256"},
      {kQv, "qv"},
      {kKeyRanges, "key_ranges"},
      {kKeyIndices, "key_indices"},
      {kDropout, "dropout"},
  };
  std::string text;
  int count = 0;
  for (const auto& [feature, name] : kNames) {
    if (!(features & feature)) continue;
    text.append(count == 0 ? "" : count == 1 ? " together with " : " and ").append(name);
    ++count;
  }
  return text;
}

}  // namespace tilewise::cuda
