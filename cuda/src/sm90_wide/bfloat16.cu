#include "kernel.cuh"

namespace tilewise::cuda::sm90_wide {

Variant bfloat16_variant(Form form) { return variant<BFloat16>(form); }

}  // namespace tilewise::cuda::sm90_wide
