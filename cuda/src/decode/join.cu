// The kernels that join results: the parts of a split forward pass, or the two of tilewise_cuda_merge.
#include <algorithm>

#include "decode/join.h"
#include "decode/parts.cuh"
#include "device.h"
#include "families.h"

namespace tilewise::cuda {
namespace {

using namespace decode;

constexpr int kMostWarps = sm80::kMostParts / kPartsAtOnce;

constexpr int kColumns = 256;

struct Joined {
  float m, total;
  float4 acc[kColumns / 4];
};

// A block joins up to kColumns of one row: first within each warp, and then across them.
template <class T>
__global__ void __launch_bounds__(32 * kMostWarps)
    join_kernel(const __grid_constant__ Problem p, const sm80::Plan plan, float* workspace) {
  extern __shared__ Joined joined[];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const unsigned row = blockIdx.x, nq = p.nq, heads = p.q_heads;
  const unsigned batch = row / nq / heads, head = row / nq % heads, query = row % nq;
  const int64_t part = int64_t{row} * plan.parts + warp * kPartsAtOnce;
  const int first = blockIdx.y * kColumns;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  for (int column = 4 * lane_index(); column < min(plan.width - first, kColumns); column += 4 * 32) {
    const FourColumns some = join_columns(plan.parts - warp * kPartsAtOnce, first + column,
                                          [&](int i) { return in_workspace(workspace, plan, part + i); });
    joined[warp].acc[column / 4] = some.acc;
    if (column == 0) joined[warp].m = some.m, joined[warp].total = some.total;
  }
  __syncthreads();

  for (int column = threadIdx.x; column < min(p.dv - first, kColumns); column += blockDim.x) {
    float m = -INFINITY, total = 0, acc = 0;
    for (int w = 0; w < warps; ++w) m = fmaxf(m, joined[w].m);
    for (int w = 0; w < warps; ++w) {
      const float weight = weight_of(joined[w].m, m);
      total += weight * joined[w].total;
      acc += weight * reinterpret_cast<const float*>(joined[w].acc)[column];
    }
    *p.out.at<T>(batch, head, query, first + column) = from_float<T>(mean(acc, total));
    if (first + column == 0 && p.lse) *p.lse.at<float>(batch, head, query) = m + logf(total);
  }
}

// A warp merges one row at a time.
template <class T>
__global__ void merge_kernel(const MergeProblem p) {
  const int64_t warps = int64_t{gridDim.x} * (blockDim.x / 32);
  for (int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32; row < p.rows; row += warps) {
    const float lse_a = *p.lse_a.at<const float>(0, 0, row), lse_b = *p.lse_b.at<const float>(0, 0, row);
    const float m = fmaxf(lse_a, lse_b), total = weight_of(lse_a, m) + weight_of(lse_b, m);
    // What an empty part holds does not matter.
    const auto share = [&](const View& out, float lse, int64_t column) {
      return lse == -INFINITY ? 0 : mean(weight_of(lse, m), total) * to_float(*out.at<const T>(0, 0, row, column));
    };
#pragma unroll 4
    for (int64_t column = lane_index(); column < p.dv; column += 32) {
      *p.out.at<T>(0, 0, row, column) = from_float<T>(share(p.out_a, lse_a, column) + share(p.out_b, lse_b, column));
    }
    if (lane_index() == 0) *p.lse.at<float>(0, 0, row) = m + logf(total);
  }
}

}  // namespace

void decode::join_parts(const Problem& p, const sm80::Plan& plan, float* workspace, cudaStream_t stream) {
  const auto kernel = for_dtype(p.out.dtype, [](auto element) { return join_kernel<decltype(element)>; });
  const int warps = ceil_div(plan.parts, kPartsAtOnce);
  const dim3 grid(plan.rows, ceil_div(p.dv, kColumns));
  launch<Start::kEarly>(kernel, grid, 32 * warps, warps * sizeof(Joined), stream, p, plan, workspace);
}

void merge(const MergeProblem& p, cudaStream_t stream) {
  constexpr int kWarps = 8;
  const auto kernel = for_dtype(p.out.dtype, [](auto element) { return merge_kernel<decltype(element)>; });
  launch(kernel, dim3(std::min<int64_t>(ceil_div(p.rows, kWarps), 1 << 20)), 32 * kWarps, 0, stream, p);
}

}  // namespace tilewise::cuda
