// What none of the Hopper backward kernels takes.
#pragma once

#include "backward/bias_gradient.cuh"
#include "backward/rows.cuh"
#include "common/tensor_map.h"

namespace tilewise::cuda::gradient::hopper {

inline const char* common_obstacle(const Problem& p) {
  if (p.dbias && bias_axis(p) != BiasAxis::kBoth) {
    return "its backward pass gives dbias only for a bias that varies along both the queries and the keys";
  }
  if (in_common_format(p).arithmetic != p.arithmetic) return "its backward pass takes out_dtype only with a bfloat16 q";
  if (p.d % 8 != 0 || p.dv % 8 != 0) return "its backward pass takes only head sizes that are multiples of 8";
  const Extents queries = query_extents(p, 0), keys = key_extents(p, 0);
  const bool has_dout = RowTerms::rounds_dout(p) || is_mappable(p.dout, queries);  // the rounded copy is contiguous
  if (!(is_mappable(p.q, queries) && has_dout && is_mappable(p.dq, queries) && is_mappable(p.k, keys) &&
        is_mappable(p.v, keys) && is_mappable(p.dk, keys) && is_mappable(p.dv_out, keys))) {
    return "q, k, v, dout and the gradients must have contiguous rows that start on 16 bytes, and no negative stride";
  }
  return size_obstacle(p);
}

}  // namespace tilewise::cuda::gradient::hopper
