// How a forward pass is divided between thread blocks.
//
// A bundle is the query heads that are computed together, normally a whole group, so that their KV head is read once.
// The rows of a bundle are its (query, head) pairs, query by query. A block takes one tile of those rows and one part
// of their keys. There are several parts only when the tiles alone would leave the GPU idle. With key_indices each
// query has its own keys, and so its own tiles.
#pragma once

#include <cstddef>

#include "common/problem.h"

namespace tilewise::cuda::sm80 {

constexpr int kMostParts = 256, kLargestCluster = 8;

// A kernel's sizes, as the host needs them.
struct BlockSize {
  int rows, keys, width;
  int shared_bytes;
  int per_multiprocessor;  // the blocks that fill one, if its shared memory holds so many
  bool has_clusters;       // blocks can form a cluster, and read each other's shared memory
};

struct Plan {
  int bundle_heads, bundles;  // bundles in a sequence
  int tiles;                  // of a bundle; when packed, the slots of all the sequences
  int query_tiles;            // of each query with key_indices, and otherwise 0
  int slices;                 // of the columns of out, each with blocks of its own
  int units;                  // sequences times bundles; when packed, bundles
  int units_together;         // how many share the L2 cache at a time
  int parts;
  bool in_cluster;  // the blocks of a tile's parts join them themselves
  int width;        // of all the slices
  int64_t rows;     // of the whole output

  int64_t blocks() const { return int64_t{tiles} * units * slices; }  // for each part

  // Other parts wait for a second kernel in the workspace, as float32: out [rows, parts, width], and then each one's m
  // and total.
  TILEWISE_INLINE bool uses_workspace() const { return parts > 1 && !in_cluster; }
  TILEWISE_INLINE int64_t masses_begin() const { return rows * parts * width; }
  size_t workspace_size() const { return uses_workspace() ? (masses_begin() + 2 * rows * parts) * sizeof(float) : 0; }
};

int bundle_heads(const Problem& p);

// The rows of a bundle. Packed sequences are judged by their mean.
int64_t bundle_rows(const Problem& p);

Plan make_plan(const Problem& p, const BlockSize& size);

// Whether bundling and splitting make up for instructions that are half as fast as wgmma.
bool outruns_sm90(const Problem& p, const BlockSize& size);

}  // namespace tilewise::cuda::sm80
