#include "kernel.cuh"

namespace tilewise::cuda::sm90_wide {

Variant float16_variant(bool is_latent) { return variant<Half>(is_latent); }

}  // namespace tilewise::cuda::sm90_wide
