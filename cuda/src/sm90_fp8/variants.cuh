// The FP8 kernels, as the host side of the Hopper forward pass sees them.
#pragma once

#include "sm90/variant.cuh"

namespace tilewise::cuda::sm90_fp8 {

// Whether a scale differs within a head. The pages of one head may each have their own.
TILEWISE_INLINE bool varies_by_token(const Scale& scale, bool is_paged = false) {
  return scale.runs && (scale.runs.stride[2] != 0 || (is_paged && scale.runs.stride[0] != 0));
}

TILEWISE_INLINE bool scales_queries(const Problem& p) { return varies_by_token(p.q_scale); }
TILEWISE_INLINE bool scales_keys(const Problem& p) { return varies_by_token(p.k_scale, p.page_size > 0); }
TILEWISE_INLINE bool scales_tokens(const Problem& p) { return scales_queries(p) || scales_keys(p); }

const std::vector<sm90::Variant>& variants(tilewise_dtype out);

}  // namespace tilewise::cuda::sm90_fp8
