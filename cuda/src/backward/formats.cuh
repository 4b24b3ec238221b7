// Tensors that have a scale, or are not stored in the format of the arithmetic.
//
// A call with any such tensor is computed in float32, which holds every code times its scale, and every dout. So only
// the float32 kernels convert, as they move their tiles. One case is common enough to stay on the fast kernels:
// bfloat16 has the range of every dout, so with it `prepare_rows` rounds dout into a copy.
#pragma once

#include "common/dtypes.cuh"

namespace tilewise::cuda::gradient {

inline Problem in_common_format(Problem p) {
  const bool may_overflow = p.arithmetic == TILEWISE_FLOAT16 && p.out.dtype != TILEWISE_FLOAT16;
  if (p.q_scale || p.k_scale || p.v_scale || may_overflow) p.arithmetic = TILEWISE_FLOAT32;
  return p;
}

TILEWISE_INLINE Scale no_scale() { return {{}, kMaxHeadDim, 1}; }

TILEWISE_DEVICE float scale_at(const Scale& scale, int64_t batch, int64_t head, int64_t row, unsigned column) {
  return scale.runs ? *scale.runs.at<const float>(batch, head, row, column / scale.span) : scale.number;
}

// As for_dtype, in a kernel.
template <class Body>
TILEWISE_DEVICE auto for_stored_type(tilewise_dtype dtype, Body body) {
  if (dtype == TILEWISE_BFLOAT16) return body(BFloat16{});
  if (dtype == TILEWISE_FLOAT16) return body(Half{});
  return body(float{});
}

// Writes to a tensor whose dtype is known only at run time.
TILEWISE_DEVICE void store_rounded(const View& to, int64_t offset, float value) {
  for_stored_type(to.dtype, [&](auto element) {
    using Stored = decltype(element);
    static_cast<Stored*>(to.data)[offset] = from_float<Stored>(value);
  });
}

// Writes the gradient of a code, given that of the code times its scale. The scale of an unused key may be NaN.
TILEWISE_DEVICE void store_scaled(const View& to, const Scale& scale, int64_t batch, int64_t head, int64_t row,
                                  int column, float gradient) {
  if (gradient != 0) gradient *= scale_at(scale, batch, head, row, column);
  store_rounded(to, to.offset(batch, head, row, column), gradient);
}

}  // namespace tilewise::cuda::gradient
