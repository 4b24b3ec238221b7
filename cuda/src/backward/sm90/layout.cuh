// What the producer and the consumers of the Hopper backward kernel agree on. See ../passes.cuh for the terms.
//
// A block stays on its multiprocessor and takes own tiles of 128 rows from a counter. One warp loads; two warpgroups
// multiply, and each has 64 of the own rows.
#pragma once

#include "backward/rows.cuh"
#include "common/dropout.cuh"
#include "common/range_table.cuh"
#include "common/thinning.h"
#include "common/tile_classes.cuh"
#include "common/wgmma_sm90.cuh"

namespace tilewise::cuda::gradient::hopper {

constexpr int kConsumers = 2, kConsumerWarps = 4 * kConsumers, kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kOwn = 64 * kConsumers;

// When one kernel computes all three gradients, each warp holds 16 rows by 64 columns of a step's dQ. It adds them to
// a float32 sum in global memory as they lie in its registers: number i of a thread goes to [i / 4][lane][i % 4].
// If the own tile holds all the keys there is nothing to add, and the warp writes its share to dq.
constexpr int kShareFloats = 16 * 64;

// With extras, the fused kernel takes `mask` and `bias`, and can write dq itself. The plain one is a little faster.
// kWidth is that of Q and K, and kSecondWidth that of dout and V.
template <class Element, int kWidth, Gradients kWanted, bool kWithExtras = false, Thinning kThinning = Thinning::kNone,
          int kSecondWidth = kWidth>
struct Shape : Roles<kWanted> {
  using T = Element;
  using Roles<kWanted>::kKeysOwn, Roles<kWanted>::kFirst;
  static constexpr int kColumns = kWidth, kPanels = ceil_div(kWidth, kPanelColumns);
  static constexpr int kSecondColumns = kSecondWidth, kSecondPanels = ceil_div(kSecondWidth, kPanelColumns);
  static constexpr bool kFused = kWanted == kDqDkDv, kExtras = kWithExtras;
  static constexpr bool kTakesRanges = kThinning >= Thinning::kRanges, kDrops = kThinning == Thinning::kDropout;
  // As many streamed rows as the registers have room for, and as many stages as shared memory has.
  static constexpr int kStream = kWidth == 64 || (kWidth == 128 && !kKeysOwn) ? 128 : 64;
  static constexpr int kFirstStages = kFused && !(kExtras && kPanels == 1) ? 3 : 2;
  static constexpr int kSecondStages = kFused && kPanels == 2 && !kExtras ? 3 : kWidth == 256 && kFirst ? 1 : 2;
  static_assert(!kFused || kStream * kPanels * kPanelColumns == kConsumerWarps * kShareFloats);
  static_assert(!kExtras || kFused);
};

// The order of the own tiles. Heads are taken in rounds of a few, so that what streams stays in L2. Within a round,
// the tiles that have the most work under a causal mask go first.
struct Order {
  unsigned tiles_per_head, heads;
  unsigned heads_per_round;
  unsigned last_round;  // its first head: it may be longer, so that light tiles fill the gaps at the end
};

struct Maps {
  CUtensorMap first, second;
};

// Where the kernel finds `mask` and `bias`. One of them may be *staged*: the copy engine loads its tiles.
struct Dense {
  CUtensorMap staged_map;
  TileClasses classes;
  unsigned staged;  // kMaskHides, kBiasAdds or 0
};

struct Arguments {
  Maps own, stream;
  CUtensorMap dq_map;  // for the fused kernel, if reach.every_query
  Dense dense;
  Problem problem;
  RowTerms terms;
  RangeTable ranges;
  float* dq_sums;     // for the fused kernel, otherwise
  unsigned* counter;  // hands out own tiles, and starts at 0
  Order order;
  unsigned parts;  // when the keys are the own side
  Reach reach;
};

// An own tile, as the producer describes it to the consumers.
struct Work {
  Band band;
  int batch, head;
  int range_tile;         // the sequence's first in the RangeTable
  int position, row;      // of its first row: in the sequence, and in the tensor
  int rows, stored_rows;  // no stored rows means no more work
  bool has_steps;
  int64_t terms_index;  // of its first row, if those are queries
  int64_t q_offset;
};

// What a consumer must do in a step, apart from the options that apply everywhere. kMaskHides and kBiasAdds are among
// these, and tell it to read that tensor from global memory.
enum Duty : unsigned {
  kAtEdge = 16,       // hide the pairs outside the band
  kStaged = 32,       // apply the staged tile
  kAtRangeEdge = 64,  // hide those outside the band or key_ranges
};

// A streamed tile.
struct Step {
  int position, query_head;
  int row_tile;  // which tile of RowTerms it is, if its rows are queries
  uint8_t duties[kConsumers];
  bool last;
  DropoutHead dropout;
};

template <int kRows, int kPanels>
struct alignas(1024) Panels {
  char panel[kPanels][kRows * kPanelRowBytes];
};

// An array that some shapes do without.
template <class T, int kCount>
struct Maybe {
  T item[kCount];
};
template <class T>
struct Maybe<T, 0> {};

template <class S>
struct Shared {
  Panels<kOwn, S::kPanels> own_first;
  Maybe<Panels<kOwn, S::kSecondPanels>, S::kFirst ? 1 : 0> own_second;
  Panels<S::kStream, S::kPanels> first[S::kFirstStages];
  Panels<S::kStream, S::kSecondPanels> second[S::kSecondStages];
  Maybe<Panels<kOwn, S::kStream / kPanelColumns>, S::kFused ? 2 : 0> ds;
  Maybe<float4[kShareFloats / 4], S::kFused ? kConsumerWarps : 0> dq;
  Maybe<Panels<S::kStream, 1>, S::kExtras ? kConsumers : 0>
      staged;  // a row for each query, from the consumer's first key

  // These travel with the stages of `first`.
  alignas(16) float lse[S::kFirstStages][S::kStream], minus_delta[S::kFirstStages][S::kStream];
  RowTerms::Flag coarse[S::kFirstStages];
  Step step[S::kFirstStages];

  Work work;
  Ring<1, Release::kByEveryLane> own_ring;
  Ring<S::kFirstStages, Release::kByEveryLane> first_ring;
  Ring<S::kSecondStages> second_ring;
  Ring<1, Release::kByEveryLane> staged_ring[kConsumers];
  Barrier ds_written;   // a phase for each step
  Barrier tail_landed;  // the producer's own
};

}  // namespace tilewise::cuda::gradient::hopper
