// What the FP8 kernels take.
#include "family.h"
#include "variants.cuh"

namespace tilewise::cuda::sm90_fp8 {

const char* obstacle(const Problem& p) {
  if (p.arithmetic != TILEWISE_FLOAT8_E4M3FN) return "it takes scales and out_dtype only with an FP8 q";
  if (p.out.dtype == TILEWISE_FLOAT32) return "with an FP8 q, out_dtype must be float16 or bfloat16";
  if (p.d % 16 != 0 || p.dv % 16 != 0) return "with an FP8 q, the head sizes must be multiples of 16";
  if (p.mask || p.bias) return "with an FP8 q, it takes no mask or bias";
  if (p.block_mask && (p.block_rows % 128 != 0 || p.block_keys % 128 != 0)) {
    return "with an FP8 q, block_size must be a multiple of 128";
  }
  if (p.q_scale.span < p.d || p.k_scale.span < p.d || p.v_scale.span < p.dv) {
    return "with an FP8 q, a scale must be the same along the head";
  }
  if (varies_by_token(p.v_scale, p.page_size > 0)) return "with an FP8 q, v_scale must be the same for every key";
  return sm90::obstacle(p);
}

}  // namespace tilewise::cuda::sm90_fp8
