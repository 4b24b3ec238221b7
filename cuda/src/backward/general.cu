// The backward pass of cuda:sm80 and cuda:f32: which kernels run, and in what scratch memory.
#include <algorithm>

#include "backward/bias_gradient.cuh"
#include "backward/general_kernel.cuh"
#include "backward/short.h"
#include "device.h"
#include "families.h"

namespace tilewise::cuda::backward_sm80 {
namespace {

using namespace gradient;
using namespace gradient::general;

int64_t bias_sums_per_head(const Problem& p) {
  return bias_axis(p) == BiasAxis::kKeys ? p.nk : bias_axis(p) == BiasAxis::kQueries ? p.nq : 0;
}

struct Workspace {
  Scratch scratch;
  RowTerms terms;
  RangeTable ranges;
  Parts parts;
  BiasGradient dbias;
  float* bias_sums;

  Workspace(const Problem& p, void* memory)
      : scratch(memory),
        terms(p, 1, scratch),
        ranges(p, scratch),
        parts(p, p.group, scratch),
        dbias(p, scratch),
        bias_sums(scratch.take<float>(p.batch * p.q_heads * bias_sums_per_head(p))) {}
};

template <class T>
Arguments arguments_for(const Problem& p, const Workspace& workspace) {
  const auto matrix = Matrix::scaled<T>;
  const bool whole = workspace.parts.count() == 1;
  const Side queries{matrix(p.q, p.d, p.q_scale), matrix(p.dout, p.dv, no_scale()), matrix(p.dq, p.d, p.q_scale), {}};
  const Side keys{matrix(p.k, p.d, p.k_scale), matrix(p.v, p.dv, p.v_scale),
                  matrix(p.dk, p.d, whole ? p.k_scale : no_scale()),
                  matrix(p.dv_out, p.dv, whole ? p.v_scale : no_scale())};
  return {p, workspace.terms, workspace.ranges, queries, keys, 1, 1, nullptr};
}

template <class S>
void run_tiles(const Problem& whole, const Workspace& workspace, cudaStream_t stream) {
  using Own = Tiling<S::kKeysOwn, S::kOwn>;
  const Problem p = S::kKeysOwn ? workspace.parts.split(whole) : whole;
  Arguments arguments = arguments_for<typename S::T>(p, workspace);
  if (S::kKeysOwn) arguments.parts = workspace.parts.count(), arguments.query_parts = workspace.parts.query_parts();
  if (bias_axis(p) == (S::kKeysOwn ? BiasAxis::kKeys : BiasAxis::kQueries)) arguments.bias_sums = workspace.bias_sums;
  const dim3 blocks(Own::slots(p) * Own::heads(p), S::kSliced ? ceil_div(S::kFirst ? p.d : p.dv, S::kColumns) : 1);
  if (blocks.x > 0) launch(tile_kernel<S>, blocks, S::kThreads, S::kSharedBytes, stream, arguments);
}

template <class T, bool kExtended>
void run_kernels(const Problem& p, const Workspace& workspace, cudaStream_t stream) {
  constexpr int kWidestWhole = kExtended || !kIs16Bit<T> ? 128 : 256;
  if (std::max(p.d, p.dv) > kWidestWhole) {
    return for_each_split_pass<kMaxHeadDim>(
        [&](auto wanted) { run_tiles<SlicedShape<T, decltype(wanted)::value>>(p, workspace, stream); });
  }
  with_width(p, [&](auto width) {
    constexpr int kWidth = std::min(decltype(width)::value, kWidestWhole);
    for_each_split_pass<kWidth>(
        [&](auto wanted) { run_tiles<Shape<T, kWidth, decltype(wanted)::value, kExtended>>(p, workspace, stream); });
  });
}

void finish_bias(const Problem& p, const Workspace& workspace, cudaStream_t stream) {
  if (bias_axis(p) == BiasAxis::kBoth) {
    workspace.dbias.compute(p, workspace.terms, stream);
  } else if (p.dbias) {
    View to = p.dbias;
    to.stride[2] = p.dbias.stride[bias_axis(p) == BiasAxis::kKeys ? 3 : 2];
    sum_over_broadcast_axes(workspace.bias_sums, {p.batch, p.q_heads, bias_sums_per_head(p)}, to, stream);
  }
}

}  // namespace

const char* obstacle(const Problem& problem) { return size_obstacle(problem); }

bool outruns_sm90(const Problem& problem) { return short_sequences::takes(problem); }

size_t workspace_size(const Problem& problem) {
  if (short_sequences::takes(problem)) return short_sequences::workspace_size(problem);
  return Workspace(in_common_format(problem), nullptr).scratch.bytes();
}

void backward(const Problem& problem, void* memory, cudaStream_t stream) {
  if (short_sequences::takes(problem)) return short_sequences::backward(problem, memory, stream);
  const Problem given = in_common_format(problem);
  const Workspace workspace(given, memory);
  workspace.ranges.fill(given, stream);
  const Problem p = prepare_rows(given, workspace.terms, {}, stream);
  for_dtype(p.arithmetic, [&](auto element) {
    using T = decltype(element);
    (needs_extended(p) ? run_kernels<T, true> : run_kernels<T, false>)(p, workspace, stream);
  });
  finish_bias(p, workspace, stream);
  workspace.parts.add_up(p, stream);
}

}  // namespace tilewise::cuda::backward_sm80
