// The host side of the Hopper forward pass: its limits, the choice of a kernel, and the order of the tiles.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/scores.cuh"
#include "common/slots.cuh"
#include "device.h"
#include "entry_plan.h"
#include "families.h"
#include "sm90_fp8/variants.cuh"
#include "variant.cuh"

namespace tilewise::cuda::sm90 {
namespace {

// A bias that the sequences share drops out of L2 between them if it is larger than this.
constexpr double kLargestKeptBias = 8 << 20;
// Pages hide the number of keys from the host. With more queries than this for each sequence, it expects prompts.
constexpr int64_t kMostListedQueries = 256;
// With less in the cache, making a work list takes longer than it saves over the kernels for decoding.
constexpr double kLeastListedCache = 96 << 20;
// Looking through a finer block mask would take the producer longer than the products that it could save.
constexpr int64_t kSmallestSkippedBlock = 256;

// A tensor as the copy engine sees it, which moves FP8 elements in pairs.
struct Mapped {
  View view;
  Extents size;
  bool has_whole_pairs = true;

  Mapped(const View& of, const Extents& extents) : view(of), size(extents) {
    if (view.dtype != TILEWISE_FLOAT8_E4M3FN) return;
    const int64_t counts[] = {size.batch, size.heads, size.rows};
    for (int axis = 0; axis < 3; ++axis) {
      has_whole_pairs &= counts[axis] <= 1 || view.stride[axis] % 2 == 0;
      view.stride[axis] /= 2;
    }
    size.columns /= 2;
  }

  bool fits() const { return !view || (has_whole_pairs && is_mappable(view, size)); }
  CUtensorMap map(int box_rows) const { return make_tensor_map(view, size, box_rows); }
};

bool is_fp8(const Problem& p) { return p.arithmetic == TILEWISE_FLOAT8_E4M3FN; }

int64_t row_tiles(const Problem& p, int rows) {
  return p.cu_seqlens_q ? slot_count(p.nq, p.batch, rows) : ceil_div(p.nq, rows);
}

int64_t head_count(const Problem& p) { return p.cu_seqlens_q ? p.q_heads : p.batch * p.q_heads; }

bool splits_blocks(const Problem& p, const Variant& variant) {
  return p.block_mask && (p.block_rows % variant.rows != 0 || p.block_keys % variant.keys != 0);
}

const std::vector<Variant>& variants_of(const Problem& p) {
  if (thinning_of(p) != Thinning::kNone) return thinned_variants(p.arithmetic);
  if (p.arithmetic == TILEWISE_FLOAT16) return float16_variants();
  if (p.arithmetic == TILEWISE_BFLOAT16) return bfloat16_variants();
  if (is_fp8(p)) return sm90_fp8::variants(p.out.dtype);
  throw UnhandledFormat{p.arithmetic};
}

// Whether this is a serving batch: packed sequences whose keys are mostly in a cache. Prompts alone do without a list.
bool suits_list(const Problem& p) {
  if (!p.cu_seqlens_q || p.batch > kMostListed || p.tuning.tile_rows || p.tuning.tile_keys) return false;
  if (is_fp8(p) || p.dropout.active || (p.range_count && std::max(p.d, p.dv) > kWidestRangedList)) return false;
  const double most_tiles = double(p.batch) * p.q_heads * ceil_div(p.nq, kGroupRows);  // whatever the indices hold
  return most_tiles < 1 << 30 && (p.page_table ? p.nk > 0 && p.nq <= kMostListedQueries * p.batch : p.nk >= 2 * p.nq);
}

Scores scores_needed(const Problem& p, const Variant& variant) {
  if (splits_blocks(p, variant)) return Scores::kAny;
  if (p.bias || p.mask) return can_load_entries(p) ? Scores::kLoaded : Scores::kAny;
  return has_plain_scores(p) && !sm90_fp8::scales_tokens(p) ? Scores::kPlain : Scores::kChanged;
}

// An experiment on tile sizes must not be handed a kernel for wider heads, just because that one has its tile.
bool suits_tuning(const Variant& variant, const Problem& p) {
  const auto [rows, keys] = p.tuning;
  if (rows == 0 && keys == 0) return true;
  return (rows == 0 || rows == variant.rows) && (keys == 0 || keys == variant.keys) &&
         variant.width == std::max(p.d, p.dv) && variant.scores == scores_needed(p, variant);
}

bool takes(const Variant& variant, const Problem& p) {
  return p.d <= variant.width && p.dv <= variant.value_width && variant.is_listed == suits_list(p) &&
         variant.thinning == thinning_of(p) && variant.scores >= scores_needed(p, variant) && suits_tuning(variant, p);
}

// An estimate, in no particular unit.
float running_time(const Problem& p, const Variant& variant, int multiprocessors) {
  constexpr float kIdleTile = 0.3f;  // what a tile with hardly any queries still costs
  const int64_t sequences = p.cu_seqlens_q ? p.batch : 1, queries = ceil_div(p.nq, sequences);
  const float filled = float(ceil_div(queries % variant.rows, kGroupRows) * kGroupRows) / variant.rows;
  const float tiles = queries / variant.rows + (filled > 0 ? kIdleTile + (1 - kIdleTile) * filled : 0);
  const float load = tiles * p.batch * p.q_heads / (multiprocessors * variant.resident);
  // Under `causal`, a multiprocessor gets through two average tiles in the time that the longest takes.
  const float rounds = is_triangular(p) ? std::max(load, 2.0f) : std::ceil(load);
  int64_t keys = std::min(p.nk + 1, p.left + p.right + variant.rows);
  if (p.nk <= kSquareSide) keys = variant.keys;  // one block, however little of it is filled
  return rounds * variant.resident * variant.rows * (variant.width + variant.value_width) * keys / variant.speed;
}

// The fastest variant that takes the call, or null.
const Variant* choose_variant(const Problem& p, int multiprocessors) {
  const Variant* best = nullptr;
  float best_time = 0;
  for (const Variant& variant : variants_of(p)) {
    if (!takes(variant, p)) continue;
    const float time = running_time(p, variant, multiprocessors);
    if (!best || time < best_time) best = &variant, best_time = time;
  }
  return best;
}

// Whether some tiles take longer than others. A rotation would then leave multiprocessors idle at the end.
bool has_uneven_tiles(const Problem& p, const Variant& variant) {
  const bool is_ragged = p.nq > variant.rows && p.nq % variant.rows != 0;
  const bool may_skip = p.block_mask || p.range_count || ((p.mask || p.bias) && p.nk > variant.keys);
  return p.left < kFar || p.right < kFar || p.kv_lens || p.cu_seqlens_q || may_skip || is_ragged;
}

// Under key_ranges a long tile may stand anywhere in a head, and starts early enough only if many heads are
// interleaved. The neighbouring tiles of a head then follow each other at a distance that grows with that number. What
// lies between them, in all heads, still fits in L2 at the geometric mean of the multiprocessors and the heads that fit
// whole.
int64_t ranged_heads_together(int64_t fitting) {
  int64_t heads = fitting;
  while (heads < fitting * current_device().multiprocessors / heads) heads *= 2;
  return heads;
}

Schedule plan_schedule(const Problem& p, const Variant& variant) {
  Schedule schedule{};
  schedule.row_tiles = row_tiles(p, variant.rows);
  schedule.heads = head_count(p);
  schedule.tiles = schedule.row_tiles * schedule.heads;
  schedule.rows_from_end = p.right < kFar && !p.block_mask;
  const double bias_bytes = p.bias ? double(p.q_heads) * p.nq * p.nk * element_size(p.bias.dtype) : 0;
  schedule.batch_first = !p.bias.stride[0] && p.bias.stride[1] && p.bias.stride[2] && bias_bytes > kLargestKeptBias;

  const int64_t keys = p.cu_seqlens_k ? p.nk / p.batch : p.nk;
  const int64_t together = has_uneven_tiles(p, variant) ? heads_fitting_l2(p, keys) : p.group;
  schedule.heads_together =
      std::min<int64_t>(p.range_count ? ranged_heads_together(together) : together, schedule.heads);
  return schedule;
}

Params make_params(const Problem& p, const Variant& variant) {
  Params params{};
  params.problem = p;
  params.schedule = plan_schedule(p, variant);
  params.is_plain = has_plain_scores(p) && !is_fp8(p);  // in FP8 each tile has a unit of its own
  params.unit = ScoreUnit::of(params.is_plain ? p.scale : 1);
  params.piece_keys = p.page_table ? std::gcd<int64_t>(p.page_size, variant.keys) : variant.keys;
  params.block_rows = std::min<int64_t>(p.block_rows, kMaxLength);
  params.block_keys = std::min<int64_t>(p.block_keys, kMaxLength);
  params.skips_blocks = p.block_mask && int64_t{params.block_rows} * params.block_keys >= kSmallestSkippedBlock;
  params.tests_blocks = splits_blocks(p, variant);
  params.q = Mapped(p.q, query_extents(p, p.d)).map(kGroupRows);
  if (p.nk > 0) {  // there may be pages, but an empty table
    params.k = Mapped(p.k, key_extents(p, p.d)).map(params.piece_keys);
    params.v = Mapped(p.v, key_extents(p, p.dv)).map(params.piece_keys);
  }
  params.out = make_tensor_map(p.out, query_extents(p, p.dv), kWarpRows);
  return params;
}

// Sees q with its heads and tokens exchanged, so that a box holds every head of a bundle for a few queries.
CUtensorMap map_bundles(const Problem& p, int shift) {
  View q = p.q;
  std::swap(q.stride[1], q.stride[2]);
  return make_tensor_map(q, {1, p.nq, p.q_heads, p.d}, 1 << shift, kGroupRows >> shift);
}

bool needs_counter(const Problem& p, const Variant& variant, int blocks) {
  return !variant.is_listed && has_uneven_tiles(p, variant) && row_tiles(p, variant.rows) * head_count(p) > blocks;
}

// The kernel for a call, and how it uses the workspace. With null memory it only measures that.
struct Plan {
  const int multiprocessors = current_device().multiprocessors;
  const Variant& variant;
  const int most_blocks = multiprocessors * variant.resident;
  Scratch scratch;
  TileCounter* counter;
  EntryPlan entries;
  RangeTable ranges;
  Listing listing;

  Plan(const Problem& p, void* memory)
      : variant(*choose_variant(p, multiprocessors)),
        scratch(memory),
        counter(scratch.take<TileCounter>(needs_counter(p, variant, most_blocks))),
        entries(p, variant.scores, scratch),
        ranges(p, scratch, RangeTable::Walks::kKeys),
        listing(variant.is_listed ? plan_listing(p, variant.rows, variant.keys, variant.value_width, scratch)
                                  : Listing{}) {}
};

}  // namespace

const char* obstacle(const Problem& p) {
  if (p.d % 8 != 0 || p.dv % 8 != 0) return "the head sizes must be multiples of 8";
  if (!Mapped(p.q, query_extents(p, p.d)).fits() || !is_mappable(p.out, query_extents(p, p.dv)) ||
      !Mapped(p.k, key_extents(p, p.d)).fits() || !Mapped(p.v, key_extents(p, p.dv)).fits()) {
    return "the rows of q, k, v and out must be contiguous and start on 16 bytes, with no negative stride";
  }
  if (std::max(p.nq, p.nk) >= kMaxLength) return "there must be fewer than 2^29 queries and keys";
  if (row_tiles(p, kGroupRows) > (int64_t{1} << 30) / head_count(p)) return "there must be at most 2^30 tiles";
  if (choose_variant(p, 1)) return nullptr;
  if (p.tuning.tile_rows || p.tuning.tile_keys) return "no kernel has the tile sizes that were asked for";
  if (p.dropout.active && std::max(p.d, p.dv) > 128) return "it takes dropout only with head sizes up to 128";
  return "with key_ranges or dropout, it takes only block sizes that are multiples of 128, and a mask or bias only if "
         "the "
         "head sizes are at most 128, the bias has the dtype of q, and their copies fit the workspace";
}

bool balances_better(const Problem& p) {
  const double keys = p.page_table ? double(p.batch) * p.nk : p.nk;
  return suits_list(p) && keys * p.kv_heads * (p.d + p.dv) * element_size(p.k.dtype) >= kLeastListedCache;
}

size_t workspace_size(const Problem& p) { return Plan(p, nullptr).scratch.bytes(); }

void forward(const Problem& p, void* workspace, cudaStream_t stream) {
  const Plan plan(p, workspace);
  const Variant& variant = plan.variant;
  Params params = make_params(p, variant);
  params.schedule.counter = plan.counter;
  params.listing = plan.listing;
  params.ranges = plan.ranges;
  plan.ranges.fill(p, stream);
  plan.entries.prepare(p, params, stream);
  if (variant.is_listed) {
    params.bundled_q = map_bundles(p, plan.listing.shift);
    write_list(p, plan.listing, stream);
  }
  const int blocks = variant.is_listed ? plan.listing.blocks : std::min(params.schedule.tiles, plan.most_blocks);
  launch<Start::kEarly>(variant.kernel, blocks, variant.threads, variant.shared_bytes, stream, params);
  if (variant.is_listed) join_listed_parts(p, plan.listing, stream);
}

}  // namespace tilewise::cuda::sm90
