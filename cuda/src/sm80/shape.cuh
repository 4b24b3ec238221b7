// The sizes in which the forward kernel on mma.sync is compiled, and what a launch tells it.
#pragma once

#include "common/softmax.cuh"
#include "device.h"
#include "sm80/plan.h"
#include "sm80/product.cuh"

namespace tilewise::cuda::sm80 {

// What a shape waits for most. Against memory, it pays to keep K and V both in flight, for two more barriers a tile.
enum class Bound { kArithmetic, kMemory };

enum Side { kK, kV };

template <class S>
class Direct;

// The products are in Element. D and Dv are padded with zeros to kWidth. kBlocks blocks must fit the registers of a
// multiprocessor. The policy says how tensors become operands: it is Direct, Codes or General.
template <template <class> class PolicyOf, class Element, int kWidthValue, int kWarps, int kWarpRows, int kKeyCount,
          int kBlockCount, Bound kBoundValue>
struct Shape {
  using Policy = PolicyOf<Shape>;
  using T = Element;
  static constexpr int kWidth = kWidthValue, kStrips = ceil_div(kWarpRows, 16), kKeys = kKeyCount,
                       kBlocks = kBlockCount;
  static constexpr int kThreads = 32 * kWarps, kRows = kWarpRows * kWarps;
  static constexpr Bound kBound = kBoundValue;
  static constexpr Start kStart = kBound == Bound::kMemory ? Start::kEarly : Start::kInOrder;  // decoding is brief
  static constexpr Reuse kReuse = kBound == Bound::kMemory ? Reuse::kNone : Reuse::kLikely;    // of K and V
  static constexpr bool kJoinsParts = kBound == Bound::kMemory && sizeof(T) == 2;  // float has no registers to spare
  // One branch for all masks is faster for these. It makes float spill, and slows 8-bit tiles of many rows.
  static constexpr bool kTestsMasksOnce =
      kBound == Bound::kMemory || (std::is_same_v<Policy, Direct<Shape>> && sizeof(T) == 2);
  using Scores = float[kStrips][kKeys / 2];
  using Acc = float[kStrips][kWidth / 2];

  TILEWISE_DEVICE static int warp_row() { return threadIdx.x / 32 * 16 * kStrips; }
  TILEWISE_DEVICE static int thread_row(int strip, int r) { return warp_row() + 16 * strip + 8 * r + lane_index() / 4; }
};

// Formats is what a policy works out on the host.
template <class Formats>
struct Arguments {
  Problem p;
  Plan plan;
  Formats formats;
  bool plain;        // the softmax can take q . k as it is
  bool has_masks;    // mask, bias or block_mask
  bool takes_turns;  // the parts of a shape for decoding get tiles in turn, and not a run of them each
  ScoreUnit unit;
  float* workspace;
};

}  // namespace tilewise::cuda::sm80
