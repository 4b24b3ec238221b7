// The compiled shapes of the forward kernel on mma.sync, in a form that the host can choose at run time.
#pragma once

#include "decode/join.h"

namespace tilewise::cuda::sm80 {

struct Kernel {
  BlockSize size;
  void (*enqueue)(const Problem& p, const Plan& plan, void* workspace, cudaStream_t stream);

  size_t workspace_size(const Problem& p) const { return make_plan(p, size).workspace_size(); }

  void run(const Problem& p, void* workspace, cudaStream_t stream) const {
    const Plan plan = make_plan(p, size);
    enqueue(p, plan, workspace, stream);
    if (plan.uses_workspace()) decode::join_parts(p, plan, static_cast<float*>(workspace), stream);
  }
};

// For a call that has no Feature.
Kernel direct_kernel(const Problem& p);

// For most calls with an 8-bit cache.
bool suits_codes(const Problem& p);
Kernel codes_kernel(const Problem& p);

// For any call.
Kernel general_kernel(const Problem& p);

}  // namespace tilewise::cuda::sm80
