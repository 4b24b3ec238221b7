// The backward pass of cuda:sm90: its kernels, its limits, and which of the kernels run.
#include <algorithm>

#include "backward/bias_gradient.cuh"
#include "backward/sm90/consumer.cuh"
#include "backward/sm90/limits.cuh"
#include "backward/sm90/producer.cuh"
#include "families.h"

namespace tilewise::cuda::backward_sm90 {
namespace {

using namespace gradient;
using namespace gradient::hopper;

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int64_t kRoundBytes = 16 << 20;  // of L2, for what the heads of one round stream

// Outside a cluster, a block's shared memory starts after the 1 KB that CUDA reserves. Saying so makes the addresses of
// the tiles constants, for which the consumers would otherwise need registers that they do not have.
constexpr uint32_t kSharedStart = 1024;

template <class S>
__global__ void __launch_bounds__(kThreads, 1) tile_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  if (shared_address(memory) != kSharedStart) __trap();
  auto& shared = *static_cast<Shared<S>*>(__cvta_shared_to_generic(kSharedStart));
  if (threadIdx.x == 0) {
    shared.own_ring.init(kConsumerWarps);
    shared.first_ring.init(kConsumerWarps);
    shared.second_ring.init(kConsumerWarps);
    for (auto& ring : shared.staged_ring) ring.init(kConsumerWarps / kConsumers);
    shared.ds_written.init(kConsumerWarps);
    shared.tail_landed.init(1);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == 0) Producer<S>(a, shared).run();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<S>(a, shared, warp - 4).run();
  }
}

// Scales and rounds the sums of dQ. A block takes the shares of one step, and each warp that of the same consumer warp.
template <class S>
__global__ void __launch_bounds__(32 * kConsumerWarps)
    round_dq_kernel(const __grid_constant__ Problem p, RowTerms terms, const float4* sums) {
  constexpr int kStepsPerTile = kRowTile / S::kStream;
  const int warp = threadIdx.x / 32;
  const RowTerms::Tile tile = terms.tile_from_last(p, blockIdx.x / kStepsPerTile);
  const unsigned step = blockIdx.x % kStepsPerTile;
  const Slot slot = RowTiling::find(p, tile.slot);
  const Sequence s = p.sequence(slot.batch);
  const int64_t query = int64_t{slot.tile} * kRowTile + step * S::kStream + 16 * warp % S::kStream;
  const int column = 16 * warp / S::kStream * kPanelColumns, rows = clamp<int64_t>(s.queries - query, 0, 16);
  if (rows == 0) return;
  const float4* share =
      sums + ((int64_t{tile.number} * kStepsPerTile + step) * kConsumerWarps + warp) * (kShareFloats / 4);
  float dq[32];
  TILEWISE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const float4 x = share[32 * i + lane_index()];
    dq[4 * i] = x.x, dq[4 * i + 1] = x.y, dq[4 * i + 2] = x.z, dq[4 * i + 3] = x.w;
  }
  auto* first = p.dq.at<typename S::T>(slot.batch, tile.head, s.q_begin + query, column);
  store_gradient<typename S::T>(dq, p.scale, {first, p.dq.stride[2], rows, rows, p.d - column});
}

// Whether one tile holds all the keys of a sequence, and there are no blocks to skip. The block that owns that tile
// then has the whole sum of dQ, and can write it.
bool has_one_key_tile(const Problem& p) { return 0 < p.nk && p.nk <= kOwn && !p.cu_seqlens_k && !p.block_mask; }

// One kernel for all three gradients does five products a tile, and separate ones do seven or eight. But it has no room
// for rows of 256, and with several tiles of keys it adds to dQ in an order that varies.
bool is_fused(const Problem& p) { return std::max(p.d, p.dv) <= 128 && (!p.deterministic || has_one_key_tile(p)); }

// The width of the sums of dQ, or 0 if there are none.
int sum_columns(const Problem& p) {
  return !is_fused(p) || has_one_key_tile(p) ? 0 : std::max(p.d, p.dv) > 64 ? 128 : 64;
}

// Under `causal`, the blocks of a KV head drift apart along a sequence of some length, until they are in all its query
// heads at once. The sums of dQ then stay in L2 only if those heads are few. key_ranges mostly cut a
// row into documents, which are too short for that.
int64_t most_heads(const Problem& p) {
  const bool drifts = is_triangular(p) && !p.range_count && p.nq > 4 * kOwn * (p.cu_seqlens_q ? p.batch : 1);
  return drifts && sum_columns(p) > 0 ? 256 / sum_columns(p) : p.group;
}

struct Workspace {
  Scratch scratch;
  RowTerms terms;
  Parts parts;
  BiasGradient dbias;
  Sums sums;
  char* classes;
  RangeTable ranges;

  Workspace(const Problem& p, void* memory)
      : scratch(memory),
        terms(p, kLog2e, scratch),
        parts(p, most_heads(p), scratch),
        dbias(p, scratch),
        sums{sum_columns(p), scratch.take<float>(terms.size(p) * sum_columns(p)),
             scratch.take<unsigned>(Sums::kCounters)},
        classes(scratch.take<char>(TileClasses::bytes(p))),
        ranges(p, scratch) {}
};

Maps side_maps(const Problem& p, bool keys, int box_rows) {
  const auto extents = keys ? key_extents : query_extents;
  return {make_tensor_map(keys ? p.k : p.q, extents(p, p.d), box_rows),
          make_tensor_map(keys ? p.v : p.dout, extents(p, p.dv), box_rows)};
}

// Stages a bias of 16 bits, or else the mask, if the copy engine can read it. Enqueues the kernel that classes the
// tiles.
Dense prepare_dense(const Problem& p, const Workspace& workspace, int box_rows, cudaStream_t stream) {
  const TileClasses classes = TileClasses::classify(p, workspace.classes, stream);
  const Extents scores = query_extents(p, p.nk), halves = query_extents(p, p.nk / 2);
  if (!p.q) return {{}, classes, 0};
  if (p.bias && p.bias.dtype == p.arithmetic && is_mappable(p.bias, scores)) {
    return {make_tensor_map(p.bias, scores, box_rows), classes, kBiasAdds};
  }
  const auto& stride = p.mask.stride;
  const View pairs{p.mask.data, {stride[0] / 2, stride[1] / 2, stride[2] / 2, stride[3]}};
  if (p.mask && (p.nk | stride[0] | stride[1] | stride[2]) % 2 == 0 && is_mappable(pairs, halves)) {
    return {make_tensor_map(pairs, halves, box_rows), classes, kMaskHides};
  }
  return {{}, classes, 0};
}

template <class S>
Order order_for(const Problem& p, const Device& device) {
  using Own = Tiling<S::kKeysOwn, kOwn>;
  const int64_t sequences = p.cu_seqlens_q ? 1 : p.batch;
  const int64_t heads = Own::heads(p) * sequences, tiles_per_head = Own::slots(p) / sequences;
  const int64_t streamed_rows = std::max<int64_t>(S::kKeysOwn ? p.nq * p.group : p.nk, 1);
  const int64_t streamed_bytes = streamed_rows * (S::kColumns + S::kSecondColumns) * (S::kFused ? 4 : 2);
  const int64_t per_round = clamp<int64_t>(kRoundBytes / streamed_bytes, 1, heads);
  // The heaviest tile has twice the mean, so two tiles for each block can balance it.
  const auto heads_for = [&](int64_t tiles) { return ceil_div(tiles * device.multiprocessors, tiles_per_head); };
  // Under key_ranges it may have many times the mean, and stand anywhere in its head.
  const int64_t last = p.range_count ? std::max<int64_t>(heads_for(8), 8) : p.right < kFar ? heads_for(2) : 1;
  const int64_t last_round = std::max<int64_t>(heads - last, 0) / per_round * per_round;
  return {unsigned(tiles_per_head), unsigned(heads), unsigned(per_round), unsigned(last_round)};
}

template <class S>
void run_tiles(const Problem& whole, const Workspace& workspace, Gradients wanted, cudaStream_t stream) {
  static_assert(sizeof(Shared<S>) <= 227 * 1024);
  using Own = Tiling<S::kKeysOwn, kOwn>;
  const Problem p = S::kKeysOwn ? workspace.parts.split(whole) : whole;
  const int64_t tiles = Own::slots(p) * Own::heads(p);
  if (tiles == 0) return;
  const Device device = current_device();
  const Reach reach{workspace.parts.query_parts(), S::kFused && has_one_key_tile(p)};
  const Arguments arguments{side_maps(whole, S::kKeysOwn, kOwn),
                            side_maps(whole, !S::kKeysOwn, S::kStream),
                            reach.every_query ? make_tensor_map(p.dq, query_extents(p, p.d), 16) : CUtensorMap{},
                            S::kExtras ? prepare_dense(p, workspace, S::kStream, stream) : Dense{},
                            p,
                            workspace.terms,
                            workspace.ranges,
                            workspace.sums.rows,
                            workspace.sums.counters + wanted,
                            order_for<S>(p, device),
                            S::kKeysOwn ? workspace.parts.count() : 1,
                            reach};
  const int blocks = std::min<int64_t>(tiles, device.multiprocessors);
  launch(tile_kernel<S>, blocks, kThreads, sizeof(Shared<S>), stream, arguments);
}

template <class T, int kWidth, Thinning kThinning>
void run_fused(const Problem& p, const Workspace& workspace, cudaStream_t stream) {
  if (kThinning == Thinning::kDropout || p.mask || p.bias || has_one_key_tile(p)) {
    run_tiles<Shape<T, kWidth, kDqDkDv, true, kThinning>>(p, workspace, kDqDkDv, stream);
  } else if constexpr (kThinning != Thinning::kDropout) {
    run_tiles<Shape<T, kWidth, kDqDkDv, false, kThinning>>(p, workspace, kDqDkDv, stream);
  }
  using S = Shape<T, kWidth, kDqDkDv>;
  if (!workspace.sums.rows) return;
  launch(round_dq_kernel<S>, workspace.terms.size(p) / S::kStream, 32 * kConsumerWarps, 0, stream, p, workspace.terms,
         reinterpret_cast<const float4*>(workspace.sums.rows));
}

// Only plain calls have a kernel for heads 96 wide.
template <class T, Thinning kThinning>
void run_fused(const Problem& p, const Workspace& workspace, cudaStream_t stream) {
  const int width = std::max(p.d, p.dv);
  if (width <= 64) return run_fused<T, 64, kThinning>(p, workspace, stream);
  if constexpr (kThinning == Thinning::kNone) {
    if (width <= 96) return run_fused<T, 96, kThinning>(p, workspace, stream);
  }
  run_fused<T, 128, kThinning>(p, workspace, stream);
}

// These kernels serve calls with ranges and without.
template <class T, int kWidth, int kValueWidth = kWidth>
void run_split(const Problem& p, const Workspace& workspace, cudaStream_t stream) {
  for_each_split_pass<kWidth>([&](auto wanted) {
    using S = Shape<T, kWidth, decltype(wanted)::value, false, Thinning::kRanges, kValueWidth>;
    run_tiles<S>(p, workspace, wanted, stream);
  });
}

template <class T>
void run_kernels(const Problem& p, const Workspace& workspace, cudaStream_t stream) {
  if (is_fused(p)) {
    if (p.dropout.active) return run_fused<T, Thinning::kDropout>(p, workspace, stream);
    if (p.range_count) return run_fused<T, Thinning::kRanges>(p, workspace, stream);
    return run_fused<T, Thinning::kNone>(p, workspace, stream);
  }
  if (128 < p.d && p.d <= kExpandedHead && p.dv <= kExpandedValues)
    return run_split<T, kExpandedHead, kExpandedValues>(p, workspace, stream);
  with_width(p, [&](auto width) { run_split<T, decltype(width)::value>(p, workspace, stream); });
}

}  // namespace

const char* obstacle(const Problem& p) {
  if ((p.mask || p.bias || p.dropout.active) && !is_fused(p)) {
    return "its backward pass takes a mask, a bias or dropout only with head sizes up to 128, and not with "
           "deterministic";
  }
  if (p.block_mask && (p.block_rows % 128 != 0 || p.block_keys % 128 != 0)) {
    return "its backward pass takes block_mask only with block sizes that are multiples of 128";
  }
  return common_obstacle(p);
}

size_t workspace_size(const Problem& problem) { return Workspace(problem, nullptr).scratch.bytes(); }

void backward(const Problem& given, void* memory, cudaStream_t stream) {
  const Workspace workspace(given, memory);
  workspace.ranges.fill(given, stream);
  const Problem problem = prepare_rows(given, workspace.terms, workspace.sums, stream);
  if (problem.arithmetic == TILEWISE_FLOAT16) {
    run_kernels<Half>(problem, workspace, stream);
  } else if (problem.arithmetic == TILEWISE_BFLOAT16) {
    run_kernels<BFloat16>(problem, workspace, stream);
  } else {
    throw UnhandledFormat{problem.arithmetic};
  }
  if (problem.dbias) workspace.dbias.compute(problem, workspace.terms, stream);
  workspace.parts.add_up(problem, stream);
}

}  // namespace tilewise::cuda::backward_sm90
