#include <algorithm>
#include <climits>

#include "common/masking.cuh"
#include "common/slots.cuh"
#include "device.h"
#include "families.h"
#include "sm80/plan.h"

namespace tilewise::cuda::sm80 {
namespace {

constexpr int kReservedShared = 1024;  // by the driver, for each block
constexpr int64_t kMostWorkspace = 24 << 20;

// The most keys that one tile of rows can see.
int64_t widest_span(const Problem& p, const BlockSize& size) {
  return p.has_key_indices ? p.index_count : std::min(p.nk, p.left + p.right + size.rows);
}

// This depends on the arguments and the GPU model alone, so the same call always sums in the same order.
int count_parts(const Problem& p, const Plan& plan, const BlockSize& size, const Device& device) {
  const int64_t blocks = plan.blocks(), span = widest_span(p, size);
  const int resident =
      std::min(size.per_multiprocessor, device.shared_per_multiprocessor / (size.shared_bytes + kReservedShared));
  const int64_t wave = int64_t{resident} * device.multiprocessors;

  // Fill the GPU, but give each part enough keys to pay for writing and joining its rows: more of them once every
  // multiprocessor has a block.
  const auto filling = [&](int64_t places, int keys_per_row) {
    return std::min(places / blocks, span / std::max(size.keys, keys_per_row * size.rows));
  };
  int64_t parts = std::max(filling(device.multiprocessors, 2), filling(wave, 4));
  // Blocks end at different times if their lengths differ or they run in waves. Shorter ones leave less of a tail.
  const bool uneven = p.kv_lens || p.cu_seqlens_k || blocks > wave;
  if (uneven) parts = std::max(parts, std::min(8 * wave / blocks, span / (128 * std::max(size.rows, 16))));

  const int64_t part_bytes = plan.rows * (plan.width + 2) * int64_t{sizeof(float)};
  return static_cast<int>(clamp<int64_t>(std::min(parts, kMostWorkspace / part_bytes), 1, kMostParts));
}

}  // namespace

const char* obstacle(const Problem& p) {
  if (p.tuning.tile_rows || p.tuning.tile_keys) return "only cuda:sm90 has a choice of tile sizes";
  if (p.nq > kMaxLength || p.nk > kMaxLength) return "it takes at most 2^29 queries and 2^29 keys";
  if (p.index_count > kMaxLength) return "it takes at most 2^29 indices for each query";
  // A block has at least 16 rows, and each sequence may end in a ragged one. A slice has at least 128 columns.
  const double tiles = p.batch + double(p.cu_seqlens_q ? 1 : p.batch) * (p.has_key_indices ? p.nq : p.nq / 16);
  const double blocks = tiles * p.q_heads * ceil_div(p.dv, 128);
  return blocks > INT_MAX ? "it takes at most 2^31 tiles of 16 queries, or of one with key_indices" : nullptr;
}

int bundle_heads(const Problem& p) {
  const bool blocks_differ = p.block_mask && p.block_mask.stride[1] != 0;  // then each head skips tiles of its own
  return blocks_differ || p.group > kMaxLength / std::max<int64_t>(p.nq, 1) ? 1 : static_cast<int>(p.group);
}

int64_t bundle_rows(const Problem& p) { return (p.cu_seqlens_q ? ceil_div(p.nq, p.batch) : p.nq) * bundle_heads(p); }

Plan make_plan(const Problem& p, const BlockSize& size) {
  const Device device = current_device();
  const int64_t sequences = p.cu_seqlens_q ? 1 : p.batch;
  Plan plan{};
  plan.bundle_heads = bundle_heads(p);
  plan.bundles = static_cast<int>(p.q_heads / plan.bundle_heads);
  plan.query_tiles = p.has_key_indices ? ceil_div(plan.bundle_heads, size.rows) : 0;
  plan.slices = ceil_div(p.dv, size.width);
  const int64_t rows = p.nq * (p.has_key_indices ? plan.query_tiles * size.rows : plan.bundle_heads);
  plan.tiles = static_cast<int>(p.cu_seqlens_q ? slot_count(rows, p.batch, size.rows) : ceil_div(rows, size.rows));
  plan.units = static_cast<int>(sequences * plan.bundles);
  const int64_t unit_bytes = p.nk * (p.d * element_size(p.k.dtype) + p.dv * element_size(p.v.dtype));
  plan.units_together =
      plan.tiles == 1 ? plan.units : clamp<int64_t>(device.l2_bytes / 2 / (unit_bytes + 1), 1, plan.units);
  plan.width = plan.slices * size.width;
  plan.rows = sequences * p.q_heads * p.nq;
  plan.parts = count_parts(p, plan, size, device);
  plan.in_cluster = size.has_clusters && plan.parts > 1 && plan.parts <= kLargestCluster;
  return plan;
}

bool outruns_sm90(const Problem& p, const BlockSize& size) {
  // Time is counted in the keys that a multiprocessor takes 128 rows through with wgmma.
  constexpr double kSlowdown = 2, kJoinTime = 512;
  const Plan plan = make_plan(p, size);
  const int multiprocessors = current_device().multiprocessors;
  const auto rounds = [&](int64_t blocks) { return static_cast<double>(ceil_div(blocks, multiprocessors)); };
  const double span = widest_span(p, size);
  const int64_t tiles_of_a_head = p.cu_seqlens_q ? slot_count(p.nq, p.batch, 128) : p.batch * ceil_div(p.nq, 128);
  const double block_time = kSlowdown * size.rows / 128 * span / plan.parts;
  const double time = rounds(plan.blocks() * plan.parts) * block_time;
  return time + kJoinTime < rounds(tiles_of_a_head * p.q_heads) * span;
}

}  // namespace tilewise::cuda::sm80
