#include "kernel.cuh"

namespace tilewise::cuda::sm90_wide {

Variant bfloat16_variant(bool is_latent) { return variant<BFloat16>(is_latent); }

}  // namespace tilewise::cuda::sm90_wide
