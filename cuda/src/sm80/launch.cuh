// The host's side of the forward kernel on mma.sync.
#pragma once

#include "sm80/choice.h"
#include "sm80/kernel.cuh"

namespace tilewise::cuda::sm80 {

template <class S>
void enqueue(const Problem& p, const Plan& plan, void* workspace, cudaStream_t stream) {
  const bool plain = has_plain_scores(p), has_masks = p.mask || p.bias || p.block_mask;
  // An 8-bit cache has many parts with small tiles, and memory is faster in a few long streams than in many short ones.
  const bool takes_turns = element_size(p.k.dtype) == 1 && !p.page_table && !has_masks;
  const ArgumentsOf<S> arguments{
      p,         plan,        S::Policy::formats_of(p),           plain,
      has_masks, takes_turns, ScoreUnit::of(plain ? p.scale : 1), static_cast<float*>(workspace)};
  const Grid grid(dim3(plan.blocks(), plan.parts), plan.in_cluster);
  launch<S::kStart>(forward_kernel<S>, grid, S::kThreads, sizeof(typename S::Policy::Shared), stream, arguments);
}

// The first of the shapes that is wide enough for the problem, or else the last.
template <class S, class... Wider>
Kernel first_that_fits(const Problem& p) {
  if constexpr (sizeof...(Wider) > 0) {
    if (p.d > S::kWidth || p.dv > S::kWidth) return first_that_fits<Wider...>(p);
  }
  const bool has_clusters = S::kJoinsParts && runs_sm90_code(reinterpret_cast<const void*>(forward_kernel<S>));
  return {{S::kRows, S::kKeys, S::kWidth, sizeof(typename S::Policy::Shared), S::kBlocks, has_clusters}, enqueue<S>};
}

}  // namespace tilewise::cuda::sm80
