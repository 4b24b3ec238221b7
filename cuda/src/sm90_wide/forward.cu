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

bool is_same(const View& a, const View& b) { return a.data == b.data && std::equal(a.stride, a.stride + 4, b.stride); }
bool is_same(const Scale& a, const Scale& b) { return a.number == b.number && is_same(a.runs, b.runs); }

bool has_codes(const Problem& p) { return p.k.dtype != p.q.dtype; }

// Programs also state latent attention without qv: q and k are 576 wide, and v is a view of the first 512 columns of k.
Problem with_qv_spelled_out(Problem p) {
  if (p.qv || !p.v || !is_same(p.k, p.v) || p.d <= std::max(p.dv, kWide / 2) || p.d > p.dv + kNarrow) return p;
  if (!is_same(p.k_scale, p.v_scale) || p.k_scale.span < p.d) return p;
  p.qv = p.q;
  p.q.data = p.q.at<uint16_t>(0, 0, 0, p.dv);
  p.k.data = p.k.at<char>(0, 0, 0, p.dv * element_size(p.k.dtype));
  p.d -= p.dv;
  return p;
}

// The tiles of one bundle. Packed sequences are judged by their mean.
int64_t bundle_tiles(const Problem& p) {
  return ceil_div((p.packed ? ceil_div(p.nq, p.batch) : p.nq) * RowOrder::pitch_of(p), kRows);
}

// Whether sequences may differ in cost, by amounts that only the GPU knows.
bool is_ragged(const Problem& p) { return p.packed || (!p.has_key_indices && (p.kv_lens || p.q_offsets)); }

bool has_boxes(const Problem& p) {
  return !p.has_key_indices && !has_codes(p) && p.nk >= kKeys && p.page_size % kKeys == 0;
}

// Larger teams read less from memory, but only shares keep their blocks together.
int team_size(const Problem& p, bool in_shares) {
  const int64_t with_same_keys = p.has_key_indices ? ceil_div(p.group, kRows) : bundle_tiles(p);
  if (with_same_keys <= 3) return with_same_keys;
  return in_shares && with_same_keys % 4 == 0 ? 4 : 2;
}

// Blocks that work alone wait for memory. That serves them most evenly if each of the GPU's eight clusters of
// multiprocessors has equally many.
int sharing_teams(int size, int multiprocessors) {
  return size == 1 && multiprocessors >= 64 ? multiprocessors / 8 * 8 : multiprocessors / size;
}

// In blocks of keys: what it takes to write parts and join them.
int split_cost(const Problem& p) { return p.nq * p.group > kRows / 2 ? 12 : 7; }

bool suits_shares(const Problem& p, int multiprocessors) {
  const int64_t tiles = bundle_tiles(p), bundles = p.batch * p.kv_heads;
  const int64_t blocks = ceil_div(p.has_key_indices ? p.index_count : std::min(p.nk, p.left + p.right + p.nq), kKeys);
  if (blocks <= kSmallestShare || blocks >= 1 << 16 || p.batch > kMostSharedSequences) return false;
  // Shares count the units of a sequence as equal, which under `causal` they are not if it has many queries.
  const bool is_short = tiles <= 8 || p.has_key_indices;
  if (tiles * bundles > (is_short ? 32 : 1) * multiprocessors) return false;
  if (is_ragged(p)) return true;
  const int size = team_size(p, true), teams = multiprocessors / size;
  const int64_t units = bundles * ceil_div(tiles, size), cost = kUnitCost + blocks;
  return ceil_div(units, teams) * cost > ceil_div(units * cost, teams) + split_cost(p);
}

Schedule plan_schedule(const Problem& p) {
  const int multiprocessors = current_device().multiprocessors;
  Schedule schedule{};
  schedule.in_shares = suits_shares(p, multiprocessors);
  const int size = team_size(p, schedule.in_shares);
  schedule.team_size = Divisor::of(size);
  schedule.teams = schedule.in_shares ? sharing_teams(size, multiprocessors) : multiprocessors / size;
  schedule.is_paired = size % 2 == 0 && has_boxes(p);
  schedule.split_cost = split_cost(p);
  if (schedule.in_shares) return schedule;

  const int64_t rows = p.nq * RowOrder::pitch_of(p);
  const int bundles = p.packed ? p.kv_heads : p.batch * p.kv_heads;
  const int units = p.packed ? slot_count(rows, p.batch, size * kRows) : ceil_div(rows, size * kRows);
  const int together = std::min(bundles, is_triangular(p) && !p.has_key_indices && bundle_tiles(p) > 8 ? 4 : 1);
  schedule.units = bundles * units;
  schedule.sets = ceil_div(bundles, together);
  schedule.set_units = Divisor::of(together * units);
  schedule.set_bundles[0] = Divisor::of(together);
  schedule.set_bundles[1] = Divisor::of((bundles - 1) % together + 1);
  // Where the host cannot tell what the units cost, each gets blocks of its own, and the GPU deals those out.
  schedule.teams = is_ragged(p) && !p.has_key_indices ? schedule.units : std::min(schedule.units, schedule.teams);
  return schedule;
}

// With null memory, `scratch` only measures them.
Parts plan_parts(const Problem& p, const Schedule& schedule, Scratch& scratch) {
  if (!schedule.in_shares) return {};
  const int blocks = schedule.teams * schedule.team_size.value;
  const int rows = std::min<int64_t>(p.has_key_indices ? p.group : p.nq * p.group, kRows);
  return {scratch.take<Tile>(blocks), scratch.take<float>(2 * blocks * rows * kWide),
          scratch.take<Mass>(2 * blocks * rows), rows};
}

// The loader multiplies the codes by their scales, which could overflow float16.
const char* codes_obstacle(const Problem& p) {
  if (!has_codes(p) && !p.q_scale && !p.k_scale && !p.v_scale) return nullptr;
  if (!has_codes(p) || !p.qv || p.arithmetic != TILEWISE_BFLOAT16) {
    return "it takes an 8-bit cache only with qv in bfloat16, and scales only for such a cache";
  }
  if (p.q_scale || p.k_scale.span < p.d || p.v_scale.span < p.dv) {
    return "with qv, it takes no q_scale, and only one scale for each key and value";
  }
  const auto in_sixteens = [](const View& x) { return !x || (x.stride[0] | x.stride[1] | x.stride[2]) % 16 == 0; };
  const bool is_aligned = (p.d | p.dv) % 16 == 0 && in_sixteens(p.k) && in_sixteens(p.v);
  return is_aligned ? nullptr : "the rows of an 8-bit cache must start and end on 16 bytes";
}

}  // namespace

const char* obstacle(const Problem& stated) {
  const Problem p = with_qv_spelled_out(stated);
  if (p.qv && (p.d > kNarrow || p.dv > kWide)) return "with qv, D must be at most 64 and Dv at most 512";
  if (std::max(p.d, p.dv) > kWide) return "it takes head sizes up to 512";
  if (!p.qv && std::max(p.d, p.dv) <= kWide / 2)
    return "heads up to 256 wide can have no key_indices, scales or 8-bit cache, unless with qv";
  if (p.mask || p.bias || p.block_mask || p.alibi_slopes) {
    return "with qv or heads wider than 256, it takes no mask, bias, block_mask or alibi_slopes";
  }
  if (const char* reason = codes_obstacle(p)) return reason;
  if (p.d % 8 != 0 || p.dv % 8 != 0) return "the head sizes must be multiples of 8";
  if (!is_mappable(p.q, query_extents(p, p.d)) || !is_mappable(p.qv, query_extents(p, p.dv)) ||
      !is_mappable(p.k, key_extents(p, p.d)) || !is_mappable(p.v, key_extents(p, p.dv)) ||
      !is_mappable(p.out, query_extents(p, p.dv))) {
    return "the rows of q, qv, k, v and out must be contiguous and start on 16 bytes, with no negative stride";
  }
  if (std::max({p.nq, p.nk, p.index_count, p.page_size}) >= kMaxLength) {
    return "there must be fewer than 2^29 queries and keys";
  }
  const double rows = double(p.nq) * RowOrder::pitch_of(p);
  if (rows >= kMaxLength || (rows / kRows * (p.packed ? 1 : p.batch) + p.batch) * p.kv_heads >= kMaxLength) {
    return "there must be fewer than 2^29 tiles, and fewer rows for each KV head";
  }
  return p.tuning.tile_rows || p.tuning.tile_keys ? "no kernel has the tile sizes that were asked for" : nullptr;
}

size_t workspace_size(const Problem& p) {
  Scratch scratch(nullptr);
  plan_parts(p, plan_schedule(p), scratch);
  return scratch.bytes();
}

void forward(const Problem& stated, void* workspace, cudaStream_t stream) {
  Params params{};
  const Problem& p = params.problem = with_qv_spelled_out(stated);
  params.order = RowOrder::of(p);
  const Schedule& schedule = params.schedule = plan_schedule(p);
  Scratch scratch(workspace);
  params.parts = plan_parts(p, schedule, scratch);
  params.is_plain = has_plain_scores(p);
  params.unit = ScoreUnit::of(params.is_plain ? p.scale : 1);
  params.page_size = Divisor::of(std::max<int>(p.page_size, 1));
  params.kv_heads = Divisor::of(p.kv_heads);
  params.has_boxes = has_boxes(p);
  params.reads_once = bundle_tiles(p) <= (schedule.is_paired ? 2 : 1);
  if (params.has_boxes) {
    params.k = make_tensor_map(p.k, key_extents(p, p.d), kKeys);
    params.v = make_tensor_map(p.v, key_extents(p, p.dv), kKeys);
  }

  const Form form = !p.qv ? Form::kWide : has_codes(p) ? Form::kLatentCodes : Form::kLatent;
  const Variant variant = (p.arithmetic == TILEWISE_FLOAT16 ? float16_variant : bfloat16_variant)(form);
  const int blocks = schedule.teams * schedule.team_size.value;
  const Grid grid = schedule.is_paired ? Grid(dim3(blocks / 2, 2), /*clustered=*/true) : Grid(blocks);
  launch<Start::kEarly>(variant.kernel, grid, variant.threads, variant.shared_bytes, stream, params);
  if (schedule.in_shares) join_splits(params, stream);
}

}  // namespace tilewise::cuda::sm90_wide
