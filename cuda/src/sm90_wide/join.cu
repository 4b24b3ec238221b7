// Joins the parts of the tiles whose keys were split.
//
// A tile may have two parts or a hundred, and only the GPU knows. So each later part brings its own blocks to the job,
// and the more parts there are, the narrower are the slices of columns into which they cut the rows.
#include <algorithm>

#include "decode/parts.cuh"
#include "device.h"
#include "params.cuh"

namespace tilewise::cuda::sm90_wide {
namespace {

constexpr int kWarps = 8, kResident = 3;
constexpr int kLoads = 8;  // of four columns each, that a thread has in flight

// A thread's kVectors times four columns of one row, over some of the parts.
template <int kVectors>
struct Sum {
  Mass mass = {-INFINITY, 0};
  float acc[4 * kVectors] = {};

  TILEWISE_DEVICE void move_to(float m) {
    const float weight = decode::weight_of(mass.m, m);
    mass = {m, mass.total * weight};
    TILEWISE_UNROLL
    for (int i = 0; i < 4 * kVectors; ++i) acc[i] *= weight;
  }

  TILEWISE_DEVICE void add(Mass part, const float4 (&out)[kVectors]) {
    const float weight = decode::weight_of(part.m, mass.m) * part.total;
    mass.total += weight;
    TILEWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      float* x = acc + 4 * i;
      x[0] += weight * out[i].x, x[1] += weight * out[i].y, x[2] += weight * out[i].z, x[3] += weight * out[i].w;
    }
  }

  // Adds up the lanes that are a multiple of `step` apart.
  TILEWISE_DEVICE void add_lanes(int step) {
    float m = mass.m;
    for (int bit = step; bit < 32; bit *= 2) m = fmaxf(m, __shfl_xor_sync(kWholeWarp, m, bit));
    move_to(m);
    for (int bit = step; bit < 32; bit *= 2) {
      mass.total += __shfl_xor_sync(kWholeWarp, mass.total, bit);
      TILEWISE_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i) acc[i] += __shfl_xor_sync(kWholeWarp, acc[i], bit);
    }
  }
};

// A warp's slice of a row is kVectors vectors for each of kLanes lanes. Its other lanes take other parts.
template <class T, int kVectors, int kLanes>
class Joiner {
 public:
  TILEWISE_DEVICE static void run(const Params& params, const Tile& tile) {
    const int warps = gridDim.y * kWarps;
    int job = (blockIdx.y * kWarps + threadIdx.x / 32) * (tile.parts - 1) + tile.part - 1;
    for (; job < params.parts.rows * kSlices; job += warps * (tile.parts - 1)) {
      const Row row = params.order(tile, job / kSlices);
      if (!row.exists) return;
      const int vector = job % kSlices * kVectors * kLanes + lane_index() % kLanes;
      Sum<kVectors> sum = sum_parts(params, tile, job / kSlices, vector);
      if (kGroups > 1) sum.add_lanes(kLanes);
      if (lane_index() < kLanes) write(params.problem, tile, row, vector, sum);
    }
  }

 private:
  static constexpr int kSlices = kWide / 4 / (kVectors * kLanes), kGroups = 32 / kLanes, kAtOnce = kLoads / kVectors;

  TILEWISE_DEVICE static Sum<kVectors> sum_parts(const Params& params, const Tile& tile, int row, int vector) {
    const Parts& parts = params.parts;
    Sum<kVectors> sum;
    for (int first = lane_index() / kLanes; first < tile.parts; first += kAtOnce * kGroups) {
      Mass mass[kAtOnce];
      float4 out[kAtOnce][kVectors];
      float m = sum.mass.m;
      TILEWISE_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const int part = first + j * kGroups;
        const int index = parts.index(blockIdx.x + (part - tile.part) * params.schedule.team_size.value, part, row);
        const float4* from = reinterpret_cast<const float4*>(parts.out + index * kWide) + vector;
        mass[j] = part < tile.parts ? parts.masses[index] : Mass{-INFINITY, 0};
        TILEWISE_UNROLL
        for (int i = 0; i < kVectors; ++i) out[j][i] = part < tile.parts ? from[i * kLanes] : float4{};
      }
      TILEWISE_UNROLL
      for (int j = 0; j < kAtOnce; ++j) m = fmaxf(m, mass[j].m);
      sum.move_to(m);
      TILEWISE_UNROLL
      for (int j = 0; j < kAtOnce; ++j) sum.add(mass[j], out[j]);
    }
    return sum;
  }

  TILEWISE_DEVICE static void write(const Problem& p, const Tile& tile, Row row, int vector, const Sum<kVectors>& sum) {
    const float factor = decode::mean(1, sum.mass.total);
    const int token = tile.q_begin + row.query;
    T* out = p.out.at<T>(tile.batch, row.head, token);
    TILEWISE_UNROLL
    for (int i = 0; i < 4 * kVectors; i += 2) {
      const int own = vector + i / 4 * kLanes, column = own / 4 * 16 + own % 4 * 2 + i % 4 * 4;
      if (column < p.dv)
        *reinterpret_cast<uint32_t*>(out + column) = pack<T>(sum.acc[i] * factor, sum.acc[i + 1] * factor);
    }
    if (p.lse && vector == 0) *p.lse.at<float>(tile.batch, row.head, token) = sum.mass.lse();
  }
};

template <class T>
__global__ void __launch_bounds__(32 * kWarps, kResident) join(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const Tile tile = params.parts.later[blockIdx.x];
  if (tile.part == 0) return;
  if (tile.parts <= 4) {
    Joiner<T, 4, 32>::run(params, tile);
  } else if (tile.parts <= 8) {
    Joiner<T, 1, 32>::run(params, tile);
  } else {
    Joiner<T, 1, 8>::run(params, tile);
  }
}

}  // namespace

void join_splits(const Params& params, cudaStream_t stream) {
  const auto kernel = params.problem.out.dtype == TILEWISE_FLOAT16 ? join<Half> : join<BFloat16>;
  const dim3 blocks(params.schedule.teams * params.schedule.team_size.value, kResident);
  launch<Start::kEarly>(kernel, blocks, 32 * kWarps, 0, stream, params);
}

}  // namespace tilewise::cuda::sm90_wide
