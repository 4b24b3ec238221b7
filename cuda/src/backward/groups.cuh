// A block that owns keys walks over every query head of their group. With few KV heads and short sequences, that leaves
// too few blocks to fill the GPU. Then each group is cut into parts, whose dK and dV are added up afterwards.
#pragma once

#include "backward/rows.cuh"

namespace tilewise::cuda::gradient {

class GroupParts {
 public:
  // A kernel may have its own reason to limit the query heads of a part.
  GroupParts(const Problem& p, int64_t most_heads, Scratch& scratch);

  int count() const { return count_; }

  // The problem with a KV head for each part. Its KV head h reads head h / count() of k and v.
  Problem split(Problem p) const;

  // Finishes dK and dV, after the kernels that own keys have run on split(p).
  void add_up(const Problem& p, cudaStream_t stream) const;

 private:
  int count_;
  View dk_, dv_;
};

}  // namespace tilewise::cuda::gradient
