// What the host, the producers and the consumers agree on: the shape of a kernel, its parameters, its shared memory.
#pragma once

#include <algorithm>

#include "common/range_table.cuh"
#include "common/softmax.cuh"
#include "common/thinning.h"
#include "common/tile_classes.cuh"
#include "common/tma_sm90.cuh"
#include "families.h"
#include "work_list.cuh"

namespace tilewise::cuda::sm90 {

constexpr int kGroupRows = 64;  // the queries of one consumer warpgroup
constexpr int kWarpRows = 16;
constexpr int kSquareSide = TileClasses::kSide;  // see entries.cuh
constexpr int kClassBits = 4;

// How much a kernel can do to q . k. Each kind includes those before it, and costs more.
enum class Scores {
  kPlain,    // a positive scale, which the softmax applies for free
  kChanged,  // any scale, softcap and ALiBi
  kLoaded,   // also a mask, and a bias in 16 bits, which the copy engine brings
  kAny,      // looks up each score's entries itself: any mask or bias, and blocks that do not fit the tiles
};

// Where a kernel's tiles come from.
enum class Tiles {
  kRegular,  // a grid over the heads and queries
  kListed,   // a list that another kernel has made from the lengths of packed sequences; see work_list.cuh
};

// A block takes kGroups * 64 queries at a time, and walks over their keys kKeys at a time. Heads narrower than
// kWidth are filled up with zeros as they are loaded.
template <int kHeadWidth, int kConsumerGroups, int kBlockKeys, Scores kScoreKind = Scores::kPlain,
          Tiles kTileKind = Tiles::kRegular, Thinning kThinningKind = Thinning::kNone>
struct Shape {
  static constexpr int kWidth = kHeadWidth, kGroups = kConsumerGroups, kKeys = kBlockKeys;
  static constexpr Scores kScores = kScoreKind;
  static constexpr bool kHasEntries = kScores >= Scores::kLoaded, kLoadsEntries = kScores == Scores::kLoaded;
  static constexpr bool kListed = kTileKind == Tiles::kListed;
  static constexpr Thinning kThinning = kThinningKind;
  static constexpr bool kTakesRanges = kThinning >= Thinning::kRanges, kDrops = kThinning == Thinning::kDropout;
  static constexpr int kSquares = kKeys / kSquareSide;  // of mask or bias, in a warpgroup's part of a block
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kThreads = (1 + kGroups) * kWarpgroup;
  // A single warpgroup suits sequences of one tile. It leaves most of a multiprocessor idle, so several blocks share
  // one.
  static constexpr int kResident = kGroups == 1 ? 3 : 1;
  static constexpr int kPanels = ceil_div(kWidth, kPanelColumns);

  // Small blocks leave shared memory for deeper queues. Wide heads send their output through it in parts.
  static constexpr int kDeepest = kGroups == 1 ? 2 : kLoadsEntries ? 3 : 4;
  static constexpr int kStages = std::min(kDeepest, kPanels* kKeys <= 128 ? 4 : kPanels * kKeys <= 160 ? 3 : 2);
  static constexpr int kEntryStages = kLoadsEntries && kPanels * kGroups * kKeys > 256 ? 1 : 2;
  static constexpr int kQueryStages = kPanels == 1 ? 2 : 1;
  static constexpr int kOutPanels = kPanels == 1 ? 1 : 2;

  // Q in registers spares shared memory a third of its reads in Q K^T, where the registers can be spared.
  static constexpr bool kQueriesInRegisters = kPanels == 2 && kGroups == 2 && (kScores == Scores::kPlain || kListed);
  // Whether the one buffer for Q is in use until a tile's last block.
  static constexpr bool kHoldsQueries = kQueryStages == 1 && !kQueriesInRegisters;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups == 1 ? 128 : kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112;

  // A shape that derives from this one may replace these.
  static constexpr int kValueWidth = kWidth;
  static constexpr int kMoreTileReaders = 0;  // warps, besides the loaders
  static constexpr bool kLoaderWipes = true;  // what follows the last key of a sequence, in V
  struct Note {};                             // what else the planner works out for a tile, by Note::of
};

template <Scores kScores = Scores::kPlain, Tiles kTiles = Tiles::kRegular>
struct NarrowValues : Shape<kExpandedHead, 2, 128, kScores, kTiles> {
  static constexpr int kValueWidth = kExpandedValues, kOutPanels = 1;
};

template <class S>
constexpr int kValuePanels = S::kPanels - (S::kWidth - S::kValueWidth) / kPanelColumns;

// The counter from which blocks draw their next tile. It lies in the call's own workspace.
struct TileCounter {
  uint64_t state;  // kOpen while `drawn` is valid
  unsigned drawn;
};

// How the tiles of a call are numbered. The planner turns a number into a Tile.
struct Schedule {
  int tiles, row_tiles;
  int heads;             // of all sequences, or of one if they are packed
  int heads_together;    // so many heads are interleaved: their K and V fit in L2
  bool batch_first;      // a head of every sequence comes before the next head, while its bias is in L2
  bool rows_from_end;    // the partial tile holds the first queries, which under `causal` see the fewest keys
  TileCounter* counter;  // null hands the tiles out in rotation
};

struct Params {
  CUtensorMap q, k, v, out;
  CUtensorMap bundled_q, bias;  // for listed tiles, and for Scores::kLoaded
  Problem problem;
  Schedule schedule;
  Listing listing;
  TileClasses classes;
  RangeTable ranges;
  ScoreUnit unit;
  bool is_plain;               // the scale is in `unit`, and nothing else changes a score that is visible
  int piece_keys;              // paged K and V are loaded in pieces that never cross a page
  int block_rows, block_keys;  // of block_mask
  bool skips_blocks;           // a tile leaves out the blocks of keys that block_mask hides from a whole tile
  bool tests_blocks;           // what it does load may still be partly hidden
};

constexpr int kNoBlock = -2 * kMaxLength;  // in place of a block's first key, and below every key

// The queries that a block works on. They are of one head, unless `cut` says otherwise.
struct alignas(16) Tile {
  Band band;
  int batch;  // negative when there is no more work
  int head, kv_head;
  int row;  // the first query, counted within the sequence; may be negative
  int q_begin, k_begin;
  int begin_key, end_key;  // the tile visits the blocks that hold these
  Cut cut;
  int64_t q_offset;
};

// The query in a row of the tile.
template <class S>
TILEWISE_DEVICE int query_in(const Tile& tile, int row) {
  return S::kListed ? tile.cut.query_of(row) : row;
}

template <class S>
TILEWISE_DEVICE bool has_ranges(const Params& params) {
  return S::kTakesRanges && (!S::kDrops || params.problem.range_count);
}

// One warpgroup's part of a tile. The planner works it out, since a consumer that did would keep the tensor cores idle.
struct alignas(16) Part {
  int row;                      // the first query, counted within the sequence
  int first_key;                // of the tile's first block, which is the last in the sequence; or kNoBlock
  int lowest_key, end_key;      // the warpgroup sees some of each block that starts in this range
  int lowest_inner, top_inner;  // and all of each block that starts between these, inclusive
  bool is_stop;                 // there is no more work
};

// Where a warpgroup's results go.
struct alignas(16) Destination {
  Corner out;
  float* lse;  // of the first row, or null
  int rows;    // from the first row to the end of the sequence
  float sink;
};

// Only the loaders hand a slot back. The consumers need not: the buffers for Q keep the planner at most
// kQueryStages + 1 tiles ahead of them.
constexpr int kTileSlots = 4;

// Each warpgroup has a queue of its own for what mask and bias do to its part of a block. That part is made of squares
// of 64 queries and 64 keys.
template <class S>
struct EntryQueues {
  static constexpr int kBiasBytes = kSquareSide * kPanelRowBytes,
                       kMaskBytes = TileClasses::kMaskWords * sizeof(uint32_t);

  char bias[S::kGroups][S::kEntryStages][S::kSquares][S::kLoadsEntries ? kBiasBytes : 16];
  char mask[S::kGroups][S::kEntryStages][S::kSquares][S::kLoadsEntries ? kMaskBytes : 16];
  int classes[S::kGroups][S::kEntryStages];  // kClassBits for each square
  Ring<S::kEntryStages, Release::kByEveryLane> rings[S::kGroups];
};

struct NoEntryQueues {};

template <class S>
struct Shared {
  static constexpr int kQueryPanelBytes = kGroupRows * kPanelRowBytes, kKeyPanelBytes = S::kKeys * kPanelRowBytes;

  char q[S::kQueryStages][S::kGroups][S::kPanels][kQueryPanelBytes];
  char k[S::kStages][S::kPanels][kKeyPanelBytes];
  char v[S::kStages][kValuePanels<S>][kKeyPanelBytes];
  char out[S::kGroups][S::kOutPanels][kQueryPanelBytes];
  std::conditional_t<S::kHasEntries, EntryQueues<S>, NoEntryQueues> entries;

  Tile tiles[kTileSlots];  // these four reach the consumers with Q
  Part parts[kTileSlots][S::kGroups];
  Destination destinations[kTileSlots][S::kGroups];
  typename S::Note notes[kTileSlots][S::kGroups];
  int next_key[S::kStages];  // arrives with K: the first key of the block that follows it, or kNoBlock
  Ring<kTileSlots, Release::kByEveryLane> tile_ring;
  Ring<S::kQueryStages, Release::kByEveryLane> q_rings[S::kGroups];
  Ring<S::kStages> k_ring, v_ring;
  Barrier v_landed;  // for a block of V that must be cleaned before it is announced
  Barrier tile_wanted;

  TILEWISE_DEVICE void init() {
    for (auto& ring : q_rings) ring.init(kGroupRows / kWarpRows);
    k_ring.init(S::kRows / kWarpRows);
    v_ring.init(S::kRows / kWarpRows);
    if constexpr (S::kHasEntries) {
      for (auto& ring : entries.rings) ring.init(kGroupRows / kWarpRows);
    }
    tile_ring.init((S::kHasEntries ? 3 : 2) + S::kMoreTileReaders);
    v_landed.init(1);
    tile_wanted.init(1);
    fence_async_proxy();
  }
};

}  // namespace tilewise::cuda::sm90
