// The second step of a forward pass whose keys were split into parts.
#pragma once

#include <cuda_runtime.h>

#include "sm80/plan.h"

namespace tilewise::cuda::decode {

// Enqueues the kernel that writes out and lse from the parts in the workspace.
void join_parts(const Problem& p, const sm80::Plan& plan, float* workspace, cudaStream_t stream);

}  // namespace tilewise::cuda::decode
