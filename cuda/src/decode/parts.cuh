// Joins results over disjoint sets of keys.
//
// A part weighs exp(lse - the largest lse), and the weights are divided by their own sum. So they add up to 1 however
// coarsely float32 holds a large lse.
#pragma once

#include "common/fragment.cuh"
#include "sm80/plan.h"

namespace tilewise::cuda::decode {

constexpr int kPartsAtOnce = sm80::kLargestCluster;

TILEWISE_DEVICE float weight_of(float lse, float m) { return lse == -INFINITY ? 0 : expf(lse - m); }

TILEWISE_DEVICE float mean(float acc, float total) { return total == 0 ? 0 : acc / total; }

// Where one row of a part's result is.
struct PartRow {
  float *out, *lse;
};

// `part` counts through the parts of every row.
TILEWISE_DEVICE PartRow in_workspace(float* workspace, const sm80::Plan& plan, int64_t part) {
  return {workspace + part * plan.width, workspace + plan.lse_begin() + part};
}

struct FourColumns {
  float m, total;
  float4 acc;
};

// Joins four columns of up to kPartsAtOnce parts, whose rows are row_of_part(i). Every load is issued before the first
// is used.
template <class RowOfPart>
TILEWISE_DEVICE FourColumns join_columns(int parts, int column, RowOfPart row_of_part) {
  float4 out[kPartsAtOnce], acc = {};
  float lse[kPartsAtOnce], m = -INFINITY, total = 0;
  TILEWISE_UNROLL
  for (int i = 0; i < kPartsAtOnce; ++i) {
    const PartRow row = row_of_part(min(i, parts - 1));
    out[i] = i < parts ? *reinterpret_cast<const float4*>(row.out + column) : float4{};
    lse[i] = i < parts ? *row.lse : -INFINITY;
    m = fmaxf(m, lse[i]);
  }
  TILEWISE_UNROLL
  for (int i = 0; i < kPartsAtOnce; ++i) {
    const float weight = weight_of(lse[i], m);
    acc = {acc.x + weight * out[i].x, acc.y + weight * out[i].y, acc.z + weight * out[i].z, acc.w + weight * out[i].w};
    total += weight;
  }
  return {m, total, acc};
}

// Every thread of the cluster waits here for the others, and then sees what they wrote.
TILEWISE_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
TILEWISE_DEVICE float* in_block(int rank, float* shared) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

}  // namespace tilewise::cuda::decode
