// What the host tells the kernels, and the terms in which work is divided.
//
// A bundle is the query heads of one sequence that read one KV head. Its rows are their (query, head) pairs, query by
// query. A thread block takes a tile of 64 rows at a time. A team of blocks takes neighbouring tiles, called a unit,
// through the same keys at the same time, so that those come from memory once.
#pragma once

#include "common/masking.cuh"
#include "common/softmax.cuh"
#include "common/tensor_map.h"

namespace tilewise::cuda::sm90_wide {

constexpr int kRows = 64, kKeys = 64;  // of a tile, and of a block of keys
constexpr int kWide = 512;             // the columns of v, and those of q and k without qv
constexpr int kNarrow = 64;            // the columns of q and k with qv

// A tile's rows, and the blocks of keys that a thread block takes them through.
struct Tile {
  int batch;  // negative if there are no more tiles
  int kv_head;
  int query, head;  // of the first row; the head counts within its group
  int q_begin, k_begin;
  Band band;
  int first_block, end_block;  // never empty; with key_indices, they are blocks of the query's list
  int first_inner, end_inner;  // the blocks in which every row sees every key
  int part;                    // where in the workspace the result goes, or kWholeTile
  bool has_sink;               // only one part of a tile counts the sinks
};

constexpr int kWholeTile = -1;

// A tile whose keys were split. The block that takes the first part leaves this for the kernel that joins them.
struct Split {
  int parts;  // 0 if this block began no such tile
  Tile tile;
};

constexpr int kUnitCost = 2;       // in blocks of keys: what it takes to load the queries and write the result
constexpr int kSmallestShare = 4;  // more than kUnitCost, so that every part has keys
constexpr int kMostSharedSequences = 4096, kMostSharingBlocks = 256;

struct Schedule {
  int team_size, teams;
  bool is_paired;  // two blocks form a cluster, and each loads half of the keys for both
  // With few units, the teams take equal shares of all the blocks of keys. Otherwise they take whole units in turn.
  bool in_shares;
  int split_cost;        // in blocks of keys: what it takes to write parts and join them
  int bundles, units;    // `units` is of one bundle. When packed, a bundle spans the sequences, and its units are slots
  int bundles_together;  // how many are interleaved
};

// Each block has room for two parts, because a share can begin inside one unit and end inside another.
struct Parts {
  Split* splits;  // [blocks]
  float* out;     // [2 * blocks, rows, kWide]
  Mass* masses;   // [2 * blocks, rows]
  int rows;

  TILEWISE_INLINE static int later(int block) { return 2 * block; }
  TILEWISE_INLINE static int first(int block) { return 2 * block + 1; }
};

struct Row {
  int query, head;  // the head counts over all groups
  bool exists;
};

// How the rows of a bundle are numbered. With key_indices a tile holds one query, so its heads are padded to tiles.
struct RowOrder {
  static constexpr int kLargestGroup = 1 << 14;

  int group, pitch;  // pitch is the rows of one query
  uint32_t reciprocal;

  static RowOrder of(const Problem& p) {
    const int pitch = p.has_key_indices ? ceil_div(p.group, kRows) * kRows : p.group;
    return {int(p.group), pitch, (1u << 31) / pitch + 1};
  }

  TILEWISE_DEVICE Row operator()(const Tile& tile, int row) const {
    const int place = tile.head + row, later = __umulhi(2 * place, reciprocal);
    const int query = tile.query + later, head = place - later * pitch;
    return {query, tile.kv_head * group + head, query < tile.band.queries && head < group};
  }
};

struct Params {
  CUtensorMap k, v;  // with boxes of one block of keys
  Problem problem;
  RowOrder order;
  Schedule schedule;
  Parts parts;
  ScoreUnit unit;
  bool is_plain;    // the softmax applies the scale
  bool has_boxes;   // a block of keys lies in one piece, so that the copy engine can load it
  bool reads_once;  // no other team needs a unit's keys
};

using Kernel = void (*)(Params);

struct Variant {
  Kernel kernel;
  int threads, shared_bytes;
};

// The kernel for calls with qv, or for those without.
Variant float16_variant(bool is_latent);
Variant bfloat16_variant(bool is_latent);

// Enqueues the kernel that writes out and lse of the tiles that were split.
void join_splits(const Params& params, cudaStream_t stream);

}  // namespace tilewise::cuda::sm90_wide
