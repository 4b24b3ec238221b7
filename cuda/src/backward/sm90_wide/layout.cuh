// What the warps of the Hopper backward kernel for wide heads agree on. See ../passes.cuh for the terms.
//
// One gradient of 64 rows and 512 columns fills half the registers, and the two own operands fill more than half of
// shared memory. So a block forms one gradient of one own tile, and the other side streams through a ring of *slabs*,
// which are two panels wide. In each step, the slabs of one streamed operand *pass*, and those that the gradient
// multiplies are *held*.
//
//   gradient   passing             held
//   dQ, dK     second, for dP      first, for S and the gradient
//   dV         first, for S        second, for the gradient
#pragma once

#include "backward/ranged_walk.cuh"
#include "common/wgmma_sm90.cuh"

namespace tilewise::cuda::gradient::wide {

constexpr int kConsumers = 2, kConsumerWarps = 4 * kConsumers, kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kRows = 64;  // of an own tile and of a streamed one
constexpr int kWidest = 512, kSlabColumns = kConsumers * kPanelColumns, kSlabs = kWidest / kSlabColumns;

struct alignas(1024) Slab {
  char panel[kConsumers][1][kRows * kPanelRowBytes];  // each warpgroup's share of the gradient is a tile of one panel
};

template <class Element, Gradients kWanted>
struct Shape : Roles<kWanted> {
  using T = Element;
  using Tiles = RangedWalk<Roles<kWanted>::kKeysOwn, kRows, kRows>;
  static constexpr int kOwnOperands = Roles<kWanted>::kFirst ? 2 : 1, kStages = 13 - kOwnOperands * kSlabs;
};

// The queries or the keys.
struct Side {
  CUtensorMap first, second;
  Problem problem;  // for the blocks that own this side
  unsigned parts, query_parts;
  unsigned slots, blocks;  // the own tiles of one head, and of all
};

struct Arguments {
  Side queries, keys;
  RowTerms terms;
  RangeTable ranges;
};

template <class S>
struct Shared {
  Slab own[S::kOwnOperands][kSlabs], streamed[S::kStages];
  uint4 terms[2][kRows / 16][kWarpgroup];  // P or dS of two steps, as the threads hold it for the next product
  Ring<S::kStages> ring;
  Barrier own_landed;
};

TILEWISE_DEVICE int slabs_of(int columns) { return ceil_div(unsigned(columns), kSlabColumns); }

}  // namespace tilewise::cuda::gradient::wide
