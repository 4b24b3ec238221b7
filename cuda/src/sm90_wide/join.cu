// Joins the parts of the tiles whose keys were split.
#include "decode/parts.cuh"
#include "device.h"
#include "params.cuh"

namespace tilewise::cuda::sm90_wide {
namespace {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 2;
constexpr int kWarpColumns = 4 * 32, kWarpsPerRow = kWide / kWarpColumns;

// A warp joins 128 columns of a row. `owner` is the block that took the tile's first part.
template <class T>
TILEWISE_DEVICE void join_row(const Params& params, int owner, int row_in_tile, int column) {
  const Problem& p = params.problem;
  const Parts& parts = params.parts;
  const Split split = parts.splits[owner];
  const Row row = params.order(split.tile, row_in_tile);
  if (!row.exists || column >= p.dv) return;
  decode::FourColumns joined{-INFINITY, 0, {}};
  for (int done = 0; done < split.parts; done += decode::kPartsAtOnce) {
    const auto part_row = [&](int i) {
      const int block = owner + (done + i) * params.schedule.team_size;
      const int index = (block == owner ? Parts::first(block) : Parts::later(block)) * parts.rows + row_in_tile;
      return decode::PartRow{parts.out + index * kWide, parts.masses + index};
    };
    joined = decode::join_columns(split.parts - done, column, part_row, joined);
  }
  const int token = split.tile.q_begin + row.query;
  const auto mean = [&](float sum) { return decode::mean(sum, joined.total); };
  *reinterpret_cast<uint2*>(p.out.at<T>(split.tile.batch, row.head, token) + column) = {
      pack<T>(mean(joined.acc.x), mean(joined.acc.y)), pack<T>(mean(joined.acc.z), mean(joined.acc.w))};
  if (column == 0 && p.lse) *p.lse.at<float>(split.tile.batch, row.head, token) = joined.lse();
}

// Only the GPU knows which tiles were split, so each block first lists their owners.
template <class T>
__global__ void __launch_bounds__(kThreads) join(const __grid_constant__ Params params) {
  __shared__ int owners[kThreads], counts[kThreads / 32];
  const int warp = threadIdx.x / 32, blocks = params.schedule.teams * params.schedule.team_size;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const bool owns = threadIdx.x < blocks && params.parts.splits[threadIdx.x].parts > 0;
  const unsigned owning = __ballot_sync(kWholeWarp, owns);
  if (lane_index() == 0) counts[warp] = __popc(owning);
  const int count = __syncthreads_count(owns);
  int place = __popc(owning & ((1u << lane_index()) - 1));
  for (int earlier = 0; earlier < warp; ++earlier) place += counts[earlier];
  if (owns) owners[place] = threadIdx.x;
  __syncthreads();

  const int rows = params.parts.rows;
  for (int job = warp * gridDim.x + blockIdx.x; job < count * rows * kWarpsPerRow; job += kThreads / 32 * gridDim.x) {
    const int row = job / kWarpsPerRow;
    join_row<T>(params, owners[row / rows], row % rows, job % kWarpsPerRow * kWarpColumns + 4 * lane_index());
  }
}

}  // namespace

void join_splits(const Params& params, cudaStream_t stream) {
  static_assert(kThreads >= kMostSharingBlocks);
  const auto kernel = params.problem.out.dtype == TILEWISE_FLOAT16 ? join<Half> : join<BFloat16>;
  launch<Start::kEarly>(kernel, kBlocksPerMultiprocessor * current_device().multiprocessors, kThreads, 0, stream,
                        params);
}

}  // namespace tilewise::cuda::sm90_wide
