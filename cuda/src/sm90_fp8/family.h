// The family of FP8 products on Hopper. It has only limits and kernels of its own: sm90 plans and launches them.
#pragma once

#include "families.h"

namespace tilewise::cuda::sm90_fp8 {

const char* obstacle(const Problem& problem);

}  // namespace tilewise::cuda::sm90_fp8
