// The host side of the kernel for latent attention and wide heads: its limits, and how its work is divided.
#include <algorithm>

#include "common/scores.cuh"
#include "common/scratch.h"
#include "common/slots.cuh"
#include "device.h"
#include "families.h"
#include "params.cuh"

namespace tilewise::cuda::sm90_wide {
namespace {

// Programs also state latent attention without qv: q and k are 576 wide, and v is a view of the first 512 columns of k.
Problem with_qv_spelled_out(Problem p) {
  const bool v_starts_k = p.v && p.v.data == p.k.data && std::equal(p.v.stride, p.v.stride + 4, p.k.stride);
  if (p.qv || !v_starts_k || p.d <= std::max(p.dv, kWide / 2) || p.d > p.dv + kNarrow) return p;
  p.qv = p.q;
  p.q.data = p.q.at<uint16_t>(0, 0, 0, p.dv);
  p.k.data = p.k.at<uint16_t>(0, 0, 0, p.dv);
  p.d -= p.dv;
  return p;
}

// The tiles of one bundle. Packed sequences are judged by their mean.
int64_t bundle_tiles(const Problem& p, const RowOrder& order) {
  return ceil_div((p.packed ? ceil_div(p.nq, p.batch) : p.nq) * order.pitch, kRows);
}

int64_t most_blocks_of_keys(const Problem& p) {
  return ceil_div(p.has_key_indices ? p.index_count : std::min(p.nk, p.left + p.right + p.nq + kKeys), kKeys);
}

bool has_boxes(const Problem& p) { return !p.has_key_indices && p.nk >= kKeys && p.page_size % kKeys == 0; }

Schedule plan_schedule(const Problem& p, const RowOrder& order) {
  const int multiprocessors = current_device().multiprocessors;
  const int64_t tiles = bundle_tiles(p, order), all_tiles = tiles * p.batch * p.kv_heads;
  const int64_t with_same_keys = p.has_key_indices ? order.pitch / kRows : tiles;
  // Shares count the units of a sequence as equal, which under `causal` they are not if it has many queries.
  const bool is_short = tiles <= 8 || p.has_key_indices;
  Schedule schedule{};
  schedule.in_shares = all_tiles <= (is_short ? 32 : 1) * multiprocessors && p.batch <= kMostSharedSequences &&
                       most_blocks_of_keys(p) > kSmallestShare && most_blocks_of_keys(p) < 1 << 16 &&
                       multiprocessors <= kMostSharingBlocks;
  schedule.team_size = with_same_keys == 1 || with_same_keys == 3      ? with_same_keys
                       : schedule.in_shares && with_same_keys % 4 == 0 ? 4
                                                                       : 2;
  schedule.is_paired = schedule.team_size % 2 == 0 && has_boxes(p);
  schedule.teams = multiprocessors / schedule.team_size;
  schedule.split_cost = p.nq * p.group > kRows / 2 ? 7 : 4;

  const int unit_rows = schedule.team_size * kRows;
  schedule.bundles = p.packed ? p.kv_heads : p.batch * p.kv_heads;
  schedule.units =
      p.packed ? slot_count(p.nq * order.pitch, p.batch, unit_rows) : ceil_div(p.nq * order.pitch, unit_rows);
  schedule.bundles_together = is_triangular(p) && !p.has_key_indices ? 4 : 1;
  if (!schedule.in_shares) {
    // Where the host cannot tell what the units cost, each gets blocks of its own, and the GPU deals those out.
    const int units = schedule.bundles * schedule.units;
    const bool is_ragged = !p.has_key_indices && (p.packed || p.kv_lens || p.q_offsets);
    schedule.teams = is_ragged ? units : std::min(units, schedule.teams);
  }
  return schedule;
}

// With null memory, `scratch` only measures them.
Parts plan_parts(const Problem& p, const Schedule& schedule, Scratch& scratch) {
  if (!schedule.in_shares) return {};
  const int blocks = schedule.teams * schedule.team_size;
  const int rows = std::min<int64_t>(p.has_key_indices ? p.group : p.nq * p.group, kRows);
  return {scratch.take<Split>(blocks), scratch.take<float>(2 * blocks * rows * kWide),
          scratch.take<Mass>(2 * blocks * rows), rows};
}

}  // namespace

const char* obstacle(const Problem& stated) {
  const Problem p = with_qv_spelled_out(stated);
  if (p.qv && (p.d > kNarrow || p.dv > kWide)) return "with qv, D must be at most 64 and Dv at most 512";
  if (std::max(p.d, p.dv) > kWide) return "it takes head sizes up to 512";
  if (!p.qv && std::max(p.d, p.dv) <= kWide / 2)
    return "it takes key_indices only with qv, or with heads wider than 256";
  if (p.mask || p.bias || p.block_mask || p.alibi_slopes) {
    return "with qv or heads wider than 256, it takes no mask, bias, block_mask or alibi_slopes";
  }
  if (p.d % 8 != 0 || p.dv % 8 != 0) return "the head sizes must be multiples of 8";
  if (!is_mappable(p.q, query_extents(p, p.d)) || !is_mappable(p.qv, query_extents(p, p.dv)) ||
      !is_mappable(p.k, key_extents(p, p.d)) || !is_mappable(p.v, key_extents(p, p.dv)) ||
      !is_mappable(p.out, query_extents(p, p.dv))) {
    return "the rows of q, qv, k, v and out must be contiguous and start on 16 bytes, with no negative stride";
  }
  if (std::max({p.nq, p.nk, p.index_count, p.page_size}) >= kMaxLength) {
    return "there must be fewer than 2^29 queries and keys";
  }
  if (p.group > RowOrder::kLargestGroup) return "at most 16,384 query heads may share a KV head";
  const double rows = double(p.nq) * RowOrder::of(p).pitch;
  if (rows >= kMaxLength || (rows / kRows * (p.packed ? 1 : p.batch) + p.batch) * p.kv_heads >= kMaxLength) {
    return "there must be fewer than 2^29 tiles, and fewer rows for each KV head";
  }
  return p.tuning.tile_rows || p.tuning.tile_keys ? "no kernel has the tile sizes that were asked for" : nullptr;
}

size_t workspace_size(const Problem& p) {
  Scratch scratch(nullptr);
  plan_parts(p, plan_schedule(p, RowOrder::of(p)), scratch);
  return scratch.bytes();
}

void forward(const Problem& stated, void* workspace, cudaStream_t stream) {
  Params params{};
  const Problem& p = params.problem = with_qv_spelled_out(stated);
  params.order = RowOrder::of(p);
  const Schedule& schedule = params.schedule = plan_schedule(p, params.order);
  Scratch scratch(workspace);
  params.parts = plan_parts(p, schedule, scratch);
  params.is_plain = has_plain_scores(p);
  params.unit = ScoreUnit::of(params.is_plain ? p.scale : 1);
  params.has_boxes = has_boxes(p);
  params.reads_once = bundle_tiles(p, params.order) <= (schedule.is_paired ? 2 : 1);
  if (params.has_boxes) {
    params.k = make_tensor_map(p.k, key_extents(p, p.d), kKeys);
    params.v = make_tensor_map(p.v, key_extents(p, p.dv), kKeys);
  }

  const Variant variant = (p.arithmetic == TILEWISE_FLOAT16 ? float16_variant : bfloat16_variant)(bool(p.qv));
  const int blocks = schedule.teams * schedule.team_size;
  const Grid grid = schedule.is_paired ? Grid(dim3(blocks / 2, 2), /*clustered=*/true) : Grid(blocks);
  launch<Start::kEarly>(variant.kernel, grid, variant.threads, variant.shared_bytes, stream, params);
  if (schedule.in_shares) join_splits(params, stream);
}

}  // namespace tilewise::cuda::sm90_wide
