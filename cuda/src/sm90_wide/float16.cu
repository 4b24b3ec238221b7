#include "kernel.cuh"

namespace tilewise::cuda::sm90_wide {

Variant float16_variant(Form form) { return variant<Half>(form); }

}  // namespace tilewise::cuda::sm90_wide
