// Shared memory, and how the three warpgroups pass it between them.
//
// Three stages hold nine panels each. Whatever the loader brings takes the next stage: first a tile's queries, which go
// on to registers, and then its keys. With qv, a stage holds a block of V in eight panels and its K in the ninth.
// Without, K and V take a stage each, in the order in which they are used: K0, K1, V0, K2, V1 and so on.
#pragma once

#include "params.cuh"
#include "ptx.cuh"

namespace tilewise::cuda::sm90_wide {

constexpr int kStages = 3, kTileSlots = 4;
constexpr int kWidePanels = kWide / kPanelColumns, kPanelBytes = kRows * kPanelRowBytes;
constexpr int kWarpRows = 16, kWarps = kRows / kWarpRows;  // of each warpgroup
constexpr int kThreads = 3 * kWarpgroup;

// The scorer keeps Q in registers, which leaves it room for only a quarter of the output.
constexpr int kScorerColumns = 128;

// What is left of a team's work. Without shares, only `unit` counts: it is the number of turns so far.
struct Share {
  int batch, unit;  // the next unit, counted within its sequence
  int done;         // how much of that unit's cost earlier teams have taken
  int left, size;   // this team's cost
  int published;    // tiles so far
  bool splits;      // if not, every unit costs 1
};

struct Shared {
  // Once the scores are done, a ninth panel takes their weights.
  char stages[kStages][kWidePanels + 1][kPanelBytes];
  char narrow_q[kPanelBytes];

  // For each pair of rows that a quad holds: what acc is multiplied by before a block, and after the last. Two buffers
  // would do for the first, but racecheck then does not see that the partner has finished with one.
  float2 shrink[kStages][kRows / 2], last_factor[kRows / 2];
  alignas(8) uint16_t visible[kStages][kWarps];  // with key_indices, a bit for each key of the stage

  // With codes, what each thread of the loader has found out about its next row. It has no registers for that.
  const char* code_starts[kWarpgroup];
  float code_scales[kWarpgroup];

  Tile tiles[kTileSlots];
  Share share;
  Ring<kTileSlots, Release::kByEveryLane> tile_ring;
  Ring<kStages> ring;

  // Every thread of the consumers, in both blocks of a pair, counts once at an empty stage.
  TILEWISE_DEVICE void init(bool is_paired, Form form) {
    tile_ring.init(kThreads / 32);
    for (int i = 0; i < kStages; ++i) {
      ring.full[i].init(form == Form::kLatentCodes ? kWarpgroup : kWarps);
      ring.empty[i].init(2 * kWarpgroup * (is_paired ? 2 : 1));
    }
    fence_async_proxy();
  }

  TILEWISE_DEVICE uint32_t panel(Cursor<kStages> at, int number = 0) const {
    return shared_address(stages[at.stage()][number]);
  }

  // The weights of a block whose V is at `values`. Without qv that V may still be on its way when they are written.
  template <bool kLatent>
  TILEWISE_DEVICE uint32_t weights(Cursor<kStages> values, int block) const {
    return shared_address(stages[kLatent ? values.stage() : block & 1][kWidePanels]);
  }

  // A consumer warp hands a stage back. It speaks for both warpgroups if the other has no use for that stage.
  TILEWISE_DEVICE void release(Cursor<kStages> at, bool is_paired, int warpgroups = 1) {
    Barrier& empty = ring.empty[at.stage()];
    arrive_times(empty, warpgroups);
    __syncwarp();
    if (is_paired) in_one_lane([&] { arrive_at_partner(empty, 32 * warpgroups); });
  }

  // Calls body for each tile that the planner publishes.
  template <class Body>
  TILEWISE_DEVICE void for_each_tile(Body body) {
    for (Cursor<kTileSlots> slot;; tile_ring.release(slot)) {
      tile_ring.wait(slot);
      const Tile& tile = tiles[slot.stage()];
      if (uniform(tile.batch) < 0) return;
      body(tile);
    }
  }
};

static_assert(sizeof(Shared) <= 227 * 1024, "the buffers must fit in shared memory");

enum NamedBarrier { kConsumersMeet = 1, kScorerAlone, kPartnerAlone, kShareFound };

// The consumers meet once the scores of a block are done, and once more at the end of a tile. Each time, the weights of
// the block before are ready, and the product with those before them is done.
TILEWISE_DEVICE void meet() { named_sync(kConsumersMeet, 2 * kWarpgroup); }

// The number by which the schedule knows this thread block. The blocks of a pair lie along y.
TILEWISE_DEVICE int block_number() { return blockIdx.x * gridDim.y + blockIdx.y; }

}  // namespace tilewise::cuda::sm90_wide
