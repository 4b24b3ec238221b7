// The backward pass of cuda:sm90 for heads over 256 wide: its kernel and its limits.
#include <algorithm>

#include "backward/sm90/limits.cuh"
#include "backward/sm90_wide/consumer.cuh"
#include "backward/sm90_wide/producer.cuh"
#include "families.h"

namespace tilewise::cuda::backward_sm90_wide {
namespace {

using namespace gradient;
using namespace gradient::wide;

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kSharedBytes = std::max(sizeof(Shared<Shape<Half, kDk>>), sizeof(Shared<Shape<Half, kDv>>));
static_assert(kSharedBytes <= 227 * 1024);

// Within a head, the tiles that have the most work under a causal mask go first.
template <class S>
TILEWISE_DEVICE void run_block(const Arguments& a, char* memory, unsigned number) {
  auto& shared = *reinterpret_cast<Shared<S>*>(memory);
  if (threadIdx.x == 0) {
    shared.ring.init(kConsumerWarps);
    shared.own_landed.init(1);
    fence_async_proxy();
  }
  const Side& own = S::kKeysOwn ? a.keys : a.queries;
  const unsigned rank = number % own.slots;
  const Slot slot = Tiling<S::kKeysOwn, kRows>::find(own.problem, S::kKeysOwn ? rank : own.slots - 1 - rank);
  const Sequence s = own.problem.sequence(slot.batch);
  const typename S::Tiles walk(own.problem, a.ranges, s, slot, number / own.slots, {own.query_parts});
  __syncthreads();
  if (uniform(walk.stored_rows) == 0) return;
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == 0) produce(a, shared, walk);
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<S>(a, shared, walk, s.q_offset, warp - 4).run();
  }
}

// The blocks for dK and dV take turns, since they stream the same tiles. Those for dQ are shorter, and fill the end.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) wide_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  if (blockIdx.x >= 2 * a.keys.blocks) {
    run_block<Shape<T, kDq>>(a, memory, blockIdx.x - 2 * a.keys.blocks);
  } else if (blockIdx.x % 2 == 0) {
    run_block<Shape<T, kDk>>(a, memory, blockIdx.x / 2);
  } else {
    run_block<Shape<T, kDv>>(a, memory, blockIdx.x / 2);
  }
}

struct Workspace {
  Scratch scratch;
  RowTerms terms;
  RangeTable ranges;
  Parts parts;
  BiasGradient dbias;

  Workspace(const Problem& p, void* memory)
      : scratch(memory), terms(p, 1, scratch), ranges(p, scratch), parts(p, p.group, scratch), dbias(p, scratch) {}
};

template <bool kKeys>
Side side_of(const Problem& whole, const Parts& parts) {
  using Own = Tiling<kKeys, kRows>;
  const Problem p = kKeys ? parts.split(whole) : whole;
  const auto extents = kKeys ? key_extents : query_extents;
  return {make_tensor_map(kKeys ? p.k : p.q, extents(whole, p.d), kRows),
          make_tensor_map(kKeys ? p.v : p.dout, extents(whole, p.dv), kRows),
          p,
          kKeys ? parts.count() : 1,
          kKeys ? parts.query_parts() : 1,
          unsigned(Own::slots(p)),
          unsigned(Own::slots(p) * Own::heads(p))};
}

}  // namespace

const char* obstacle(const Problem& p) {
  if (std::max(p.d, p.dv) <= 256) return "its kernel for wide heads takes none of 256 or less";
  if (std::max(p.d, p.dv) > kWidest) return "its backward pass takes head sizes up to 512";
  return hopper::common_obstacle(p);
}

size_t workspace_size(const Problem& problem) { return Workspace(problem, nullptr).scratch.bytes(); }

void backward(const Problem& problem, void* memory, cudaStream_t stream) {
  const Workspace workspace(problem, memory);
  workspace.ranges.fill(problem, stream);
  const Problem p = prepare_rows(problem, workspace.terms, {}, stream);
  const Arguments a{side_of<false>(p, workspace.parts), side_of<true>(p, workspace.parts), workspace.terms,
                    workspace.ranges};
  const auto kernel = p.arithmetic == TILEWISE_FLOAT16 ? wide_kernel<Half> : wide_kernel<BFloat16>;
  const unsigned blocks = 2 * a.keys.blocks + a.queries.blocks;
  if (blocks > 0) launch(kernel, blocks, kThreads, kSharedBytes, stream, a);
  if (p.dbias) workspace.dbias.compute(p, workspace.terms, stream);
  workspace.parts.add_up(p, stream);
}

}  // namespace tilewise::cuda::backward_sm90_wide
