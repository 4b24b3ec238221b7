#include "families.h"
#include "feature_set.h"
#include "sm80/choice.h"

namespace tilewise::cuda::sm80 {
namespace {

Kernel choose(const Problem& p) {
  if (features_of(p) == 0) return direct_kernel(p);
  return suits_codes(p) ? codes_kernel(p) : general_kernel(p);
}

}  // namespace

// The general kernel is no match for a Hopper kernel that is made for wide heads, lists of keys or FP8.
bool outruns_sm90(const Problem& p) {
  if (!asks_only_for(p, kOutDtype | kScales | kKeyRanges | kDropout) && !suits_codes(p)) return false;
  return !sm90::balances_better(p) && outruns_sm90(p, choose(p).size);
}

size_t workspace_size(const Problem& p) { return choose(p).workspace_size(p); }

void forward(const Problem& p, void* workspace, cudaStream_t stream) { choose(p).run(p, workspace, stream); }

}  // namespace tilewise::cuda::sm80
