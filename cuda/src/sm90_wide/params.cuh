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

enum class Form {
  kWide,         // K and V are separate
  kLatent,       // the call has qv
  kLatentCodes,  // so it has, and the cache is in 8 bits
};

// A tile's rows, and the blocks of keys that a thread block takes them through.
struct Tile {
  int batch;  // negative if there are no more tiles
  int kv_head;
  int query, head;  // of the first row; the head counts within its group
  int q_begin, k_begin;
  Band band;
  int first_block, end_block;  // never empty; with key_indices, they are blocks of the query's list
  int first_inner, end_inner;  // the blocks in which every row sees every key
  int part, parts;             // if the keys were split, the result goes to the workspace
};

// Divides a number below 2^31 by a constant, with a multiplication.
struct Divisor {
  int value, shift;
  uint32_t factor;

  static Divisor of(int value) {
    int shift = 0;
    while ((int64_t{1} << shift) < value) ++shift;
    return {value, shift, uint32_t(ceil_div(uint64_t{1} << (31 + shift), value))};
  }

  TILEWISE_DEVICE friend int operator/(int x, const Divisor& by) { return __umulhi(2u * x, by.factor) >> by.shift; }
  TILEWISE_DEVICE friend int operator%(int x, const Divisor& by) { return x - x / by * by.value; }
  TILEWISE_DEVICE int covering(int x) const { return (x + value - 1) / *this; }
};

constexpr int kUnitCost = 2;       // in blocks of keys: what it takes to load the queries and write the result
constexpr int kSmallestShare = 4;  // more than kUnitCost, so that every part has keys
constexpr int kMostSharedSequences = 4096;

struct Schedule {
  Divisor team_size;
  int teams;
  bool is_paired;  // two blocks form a cluster, and each loads half of the keys for both
  // With few units, the teams take equal shares of all the blocks of keys. Otherwise they take whole units in turn.
  bool in_shares;
  int split_cost;  // in blocks of keys: what it takes to write parts and join them

  // Bundles are taken in sets, whose units are interleaved. When packed, a bundle spans the sequences, and has slots.
  int units, sets;
  Divisor set_units;
  Divisor set_bundles[2];  // of any set but the last, and of the last
};

// Each block has room for two parts, because a share can begin inside one unit and end inside another.
struct Parts {
  Tile* later;   // [blocks]: the later part of a tile with which a block began; its `part` is 0 if there is none
  float* out;    // [2 * blocks, rows, kWide]; in each 16 columns, the four that a thread holds lie together
  Mass* masses;  // [2 * blocks, rows]
  int rows;

  TILEWISE_DEVICE int index(int block, int part, int row) const { return (2 * block + (part == 0)) * rows + row; }
};

struct Row {
  int query, head;  // the head counts over all groups
  bool exists;
};

// How the rows of a bundle are numbered. With key_indices a tile holds one query, so its heads are padded to tiles.
struct RowOrder {
  int group;
  Divisor pitch;  // the rows of one query

  static int64_t pitch_of(const Problem& p) { return p.has_key_indices ? ceil_div(p.group, kRows) * kRows : p.group; }
  static RowOrder of(const Problem& p) { return {int(p.group), Divisor::of(pitch_of(p))}; }

  TILEWISE_DEVICE Row operator()(const Tile& tile, int row) const {
    const int query = tile.query + (tile.head + row) / pitch, head = (tile.head + row) % pitch;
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
  Divisor page_size;
  Divisor kv_heads;
  bool is_plain;    // the softmax applies the scale
  bool has_boxes;   // a block of keys lies in one piece, so that the copy engine can load it
  bool reads_once;  // no other team needs a unit's keys
};

using Kernel = void (*)(Params);

struct Variant {
  Kernel kernel;
  int threads, shared_bytes;
};

Variant float16_variant(Form form);
Variant bfloat16_variant(Form form);

// Enqueues the kernel that writes out and lse of the tiles that were split.
void join_splits(const Params& params, cudaStream_t stream);

}  // namespace tilewise::cuda::sm90_wide
