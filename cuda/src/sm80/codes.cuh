// The policy for 8-bit caches. K and V stay codes in shared memory, and become operands in registers. Nothing is
// dequantised: the scales of K go into the scores, and those of V into the weights. direct.cuh explains the interface.
//
// ldmatrix gives a thread four neighbouring codes, and `widen` pairs the even ones and the odd ones. So within each 16
// columns of q, and of acc, the even columns come before the odd ones.
#pragma once

#include "sm80/output.cuh"
#include "sm80/widen.cuh"
#include "sm80/work.cuh"

namespace tilewise::cuda::sm80 {

constexpr int kGroup = 32;  // the columns of one ldmatrix, and so the fewest that can have a scale of their own

struct CodeFormats {
  struct OfSide {
    RowFormat rows;
    bool grouped;                    // a key has several scales
    bool varies;                     // the scales differ from key to key, and so are loaded with each tile
    int64_t scale_of[256 / kGroup];  // for each group, where its scale lies among those of its key
  } side[2];
  bool out_in_fours;
};

template <class S>
class Codes {
  using T = typename S::T;
  using CodeTile = Tile<uint8_t, S::kKeys, S::kWidth>;
  using Strip = float[S::kKeys / 2];
  static constexpr int kThreads = S::kThreads, kKeys = S::kKeys, kGroups = S::kWidth / kGroup;
  static constexpr int kTurns = S::kBound == Bound::kMemory ? 1 : 2;  // its further barriers let one table do
  static constexpr bool kHasUnit = std::is_same_v<T, Half>;
  static_assert(S::kStrips == 1);

 public:
  using Work = sm80::Work<S::kRows, kKeys>;
  using Formats = CodeFormats;
  using Bias = T;

  struct Shared {
    uint4 q[S::kWidth / 16][kThreads];  // each thread's own operands
    char kv[2][CodeTile::kBytes];
    float scales[2][kGroups][kKeys];
    const uint8_t* paged_rows[kTurns][2][kKeys];
    const float* paged_scales[kTurns][2][kKeys];
  };

  static Formats formats_of(const Problem& p) {
    const auto of_side = [&](const View& view, const Scale& scale, int columns) {
      const bool varies = scale.runs && (scale.runs.stride[2] || (p.page_table && scale.runs.stride[0]));
      Formats::OfSide side{row_format<uint8_t>(view, columns), scale.span < columns, varies, {}};
      for (int g = 0; g < kGroups; ++g)
        side.scale_of[g] = std::min(g * kGroup, columns - 1) / scale.span * scale.runs.stride[3];
      return side;
    };
    return {{of_side(p.k, p.k_scale, p.d), of_side(p.v, p.v_scale, p.dv)}, has_runs_of(4, p.out, p.dv)};
  }

  TILEWISE_DEVICE Codes(const Problem& p, const Formats& formats, const Work& work, Shared& shared)
      : p(p), formats(formats), work(work), shared(shared) {}

  TILEWISE_DEVICE void start(int key) {
    if (key >= work.end_key) return;
    locate(key, 0);
    __syncthreads();
    load<kK>(key, 0);
    load_constant_scales<kK>();
    load_constant_scales<kV>();
    load_queries();
  }

  TILEWISE_DEVICE void locate(int first_key, int turn) {
    if (!p.page_table || first_key >= work.end_key) return;
    for_own_keys([&](int r) {
      const unsigned key = work.nearest_readable(first_key + r), page_size = p.page_size, row = key % page_size;
      const int64_t page = p.physical_page(opaque(work.batch), key / page_size);
      const int kv_head = opaque(work.kv_head);
      TILEWISE_UNROLL
      for (const Side side : {kK, kV}) {
        shared.paged_rows[turn % kTurns][side][r] = view_of(side).template at<const uint8_t>(page, kv_head, row);
        if (!formats.side[side].varies) continue;
        shared.paged_scales[turn % kTurns][side][r] = scale_of(side).runs.template at<const float>(page, kv_head, row);
      }
    });
  }

  template <Side kSide>
  TILEWISE_DEVICE void load(int key, int turn) {
    if (key >= work.end_key) return;
    const Formats::OfSide& format = formats.side[kSide];
    const int keys = work.end_key - key, row = work.sequence.k_begin + key;
    if (p.page_table) {
      gather_tile<kThreads, S::kReuse>(tile_of(kSide), format.rows, keys,
                                       [&](int r) { return shared.paged_rows[turn % kTurns][kSide][r]; });
    } else {
      const View& view = view_of(kSide);
      const uint8_t* first = view.at<const uint8_t>(work.batch, work.kv_head, row);
      load_tile<kThreads, S::kReuse>(tile_of(kSide), format.rows, keys, first, view.stride[2]);
    }
    if (!format.varies) return;
    const View& runs = scale_of(kSide).runs;
    for_own_keys([&](int r) {
      copy_scales<kSide>(r, r < keys,
                         p.page_table ? shared.paged_scales[turn % kTurns][kSide][r]
                                      : runs.at<const float>(work.batch, work.kv_head, row + r));
    });
  }

  TILEWISE_DEVICE void multiply_keys(typename S::Scores& s, int /*turn*/) const {
    for_code_type(p.k.dtype, [&](auto code) { multiply_keys_of(code, s[0]); });
    if (p.q_scale) scale_rows(s[0], q_scale);
  }

  TILEWISE_DEVICE void rescale(float (&acc)[S::kWidth / 2], const Softmax& softmax) {
    if constexpr (kHasUnit) {
      softmax.rescale(unit);
    } else {
      softmax.rescale(acc);
    }
  }

  TILEWISE_DEVICE void multiply_values(typename S::Acc& acc, typename S::Scores& weights, int /*turn*/) {
    if constexpr (kHasUnit) divide_by_unit(acc[0], weights[0]);
    for_code_type(p.v.dtype, [&](auto code) { multiply_values_of(code, acc[0], weights[0]); });
  }

  // Of each 16 columns, lane t of a quad has those from 4 t to 4 t + 3. A fragment has two from 2 t, and two from 8 + 2
  // t.
  TILEWISE_DEVICE void close(typename S::Acc& acc) const {
    const int lane = lane_index();
    TILEWISE_UNROLL
    for (int first = 0; first < S::kWidth / 2; first += 8) {
      TILEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        float* x = acc[0] + first + 2 * r;
        const float own[4] = {x[0], x[4], x[1], x[5]};
        // Lanes 0 and 1 send their lower two first, and lanes 2 and 3 their upper two. Every lane then gets a pair.
        TILEWISE_UNROLL
        for (int j = 0; j < 2; ++j) {
          const bool is_low = lane % 4 < 2;
          const int from = lane % 4 / 2 + lane % 2 * 2;
          const float early = __shfl_sync(kWholeWarp, is_low ? own[j] : own[2 + j], from, 4);
          const float late = __shfl_sync(kWholeWarp, is_low ? own[2 + j] : own[j], from ^ 2, 4);
          x[j] = lane % 2 ? late : early;
          x[4 + j] = lane % 2 ? early : late;
        }
      }
    }
    if constexpr (kHasUnit) scale_rows(acc[0], {unit[0], unit[2]});
  }

  template <class Body>
  TILEWISE_DEVICE void for_out_type(Body body) const {
    for_float_type(p.out.dtype, body);
  }

  TILEWISE_DEVICE void write_out(const typename S::Acc& acc) {
    static_assert(S::kRows * S::kWidth * sizeof(float) <= sizeof shared.q + sizeof shared.kv);
    write_any_out<S>(p, work, acc, &shared, formats.out_in_fours);
  }

 private:
  const Problem& p;
  const Formats& formats;
  const Work& work;
  Shared& shared;
  float q_scale[2];
  float unit[4] = {};  // of acc, in float16. It is a fragment, so that the softmax can rescale it.

  TILEWISE_DEVICE const View& view_of(Side side) const { return side == kK ? p.k : p.v; }
  TILEWISE_DEVICE const Scale& scale_of(Side side) const { return side == kK ? p.k_scale : p.v_scale; }
  TILEWISE_DEVICE CodeTile tile_of(Side side) const { return CodeTile::at(shared.kv[side]); }

  template <class Visit>
  TILEWISE_DEVICE static void for_own_keys(Visit visit) {
    TILEWISE_UNROLL
    for (int first = 0; first < kKeys; first += kThreads) {
      const int r = first + opaque(threadIdx.x);
      if (kKeys % kThreads == 0 || r < kKeys) visit(r);
    }
  }

  template <Side kSide>
  TILEWISE_DEVICE void copy_scales(int r, bool present, const float* scales) {
    const auto copy = [&](int g, const float* from) {
      copy_few_async<4>(shared_address(&shared.scales[kSide][g][r]), from, present);
    };
    copy(0, scales);
    if (!formats.side[kSide].grouped) return;
    TILEWISE_UNROLL
    for (int g = 1; g < kGroups; ++g) copy(g, scales + formats.side[kSide].scale_of[g]);
  }

  template <Side kSide>
  TILEWISE_DEVICE void load_constant_scales() {
    if (formats.side[kSide].varies) return;
    const Scale& scale = scale_of(kSide);
    for_own_keys([&](int r) {
      if (scale.runs) {
        copy_scales<kSide>(r, true, scale.runs.at<const float>(work.batch, work.kv_head));
      } else {
        shared.scales[kSide][0][r] = scale.number;
      }
    });
  }

  // Each thread reads the four columns of each 16 that its codes of K will have.
  TILEWISE_DEVICE void load_queries() {
    const Row row[2] = {work.row(S::thread_row(0, 0)), work.row(S::thread_row(0, 1))};
    const auto read = [&](auto four, auto to_pairs) {
      using Four = decltype(four);
      using Element = std::conditional_t<sizeof(Four) == 4, uint8_t, T>;
      Four raw[S::kWidth / 16][2];
      TILEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const Four* own =
            reinterpret_cast<const Four*>(work.template start_of<Element>(p.q, row[r])) + lane_index() % 4;
        TILEWISE_UNROLL
        for (int step = 0; step < S::kWidth / 16; ++step)
          raw[step][r] = 16 * step + lane_index() % 4 * 4 < p.d ? own[4 * step] : Four{};
      }
      TILEWISE_UNROLL
      for (int step = 0; step < S::kWidth / 16; ++step) {
        const Pairs upper = to_pairs(raw[step][0]), lower = to_pairs(raw[step][1]);
        shared.q[step][threadIdx.x] = {upper.even, lower.even, upper.odd, lower.odd};
      }
    };
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r)
      q_scale[r] = p.q_scale.runs ? *work.template start_of<const float>(p.q_scale.runs, row[r]) : p.q_scale.number;
    if (std::is_same_v<T, Half> && p.q.dtype == TILEWISE_FLOAT8_E4M3FN) {
      read(uint32_t{}, [](uint32_t x) { return widen<T>(Float8{}, x); });
    } else {
      read(uint2{}, [](uint2 x) { return Pairs{__byte_perm(x.x, x.y, 0x5410), __byte_perm(x.x, x.y, 0x7632)}; });
    }
  }

  // Calls use(i, scale) for each element i of a strip of scores, with the scale of its key in group g.
  template <class Use>
  TILEWISE_DEVICE void for_each_scale(Side side, int g, Use use) const {
    const float2* own = reinterpret_cast<const float2*>(shared.scales[side][g]) + lane_index() % 4;
    TILEWISE_UNROLL
    for (int i = 0; i < kKeys / 2; i += 4) {
      const float2 scale = own[i];
      use(i, scale.x), use(i + 1, scale.y), use(i + 2, scale.x), use(i + 3, scale.y);
    }
  }

  template <class Code>
  TILEWISE_DEVICE void multiply_keys_of(Code code, Strip& s) const {
    const bool grouped = formats.side[kK].grouped;
    Strip sums = {};
    TILEWISE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const uint4 q[2] = {shared.q[2 * g][threadIdx.x], shared.q[2 * g + 1][threadIdx.x]};
      TILEWISE_UNROLL
      for (int n = 0; n < kKeys / 16; ++n) {
        const auto codes = transposed_right_operand(tile_of(kK), 16 * n, g);
        TILEWISE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Pairs k = widen<T>(code, codes.word[i]);
          mma<T>(sums + 8 * n + i / 2 * 4, {q[i % 2].x, q[i % 2].y, q[i % 2].z, q[i % 2].w}, k.even, k.odd);
        }
      }
      if (!grouped && g + 1 < kGroups) continue;
      for_each_scale(kK, grouped ? g : 0, [&](int i, float scale) { s[i] = fmaf(sums[i], scale, s[i]), sums[i] = 0; });
    }
  }

  template <class Code>
  TILEWISE_DEVICE void multiply_values_of(Code code, float (&acc)[S::kWidth / 2], const Strip& weights) const {
    const unsigned lane = lane_index();
    Operand<T, 4> left[kKeys / 16];
    TILEWISE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      if (g == 0 || formats.side[kV].grouped) {
        Strip scaled;
        for_each_scale(kV, g, [&](int i, float scale) { scaled[i] = weights[i] * scale; });
        TILEWISE_UNROLL
        for (int step = 0; step < kKeys / 16; ++step) left[step] = left_operand<T>(scaled, step);
      }
      TILEWISE_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) {
        uint32_t words[4];
        load_matrices<true>(words, tile_of(kV).address(16 * step, lane % 16, 2 * g + lane / 16));
        TILEWISE_UNROLL
        for (int n = 0; n < 2; ++n) {
          const Pairs low = widen<T>(code, words[2 * n]), high = widen<T>(code, words[2 * n + 1]);
          mma<T>(acc + 16 * g + 8 * n, left[step].word, low.even, high.even);
          mma<T>(acc + 16 * g + 8 * n + 4, left[step].word, low.odd, high.odd);
        }
      }
    }
  }

  // A weight times its scale may lie far outside the range of float16. So each row counts in a unit that keeps its
  // largest such product between 2^12 and 2^15.
  TILEWISE_DEVICE void divide_by_unit(float (&acc)[S::kWidth / 2], Strip& weights) {
    constexpr float kLeast = 0x1p-100f;
    float top[2] = {};
#pragma unroll 1
    for (int g = 0; g < (formats.side[kV].grouped ? kGroups : 1); ++g) {
      for_each_scale(kV, g,
                     [&](int i, float scale) { top[row_of(i)] = fmaxf(top[row_of(i)], fabsf(weights[i] * scale)); });
    }
    const auto too_small = [&](int r) { return unit[2 * r] < fmaxf(top[r] * 0x1p-15f, kLeast); };
    if (__any_sync(kWholeWarp, too_small(0) || too_small(1))) {
      float shrink[2];
      TILEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float next = fmaxf(unit[2 * r], fmaxf(quad_max(top[r]) * 0x1p-12f, kLeast));
        shrink[r] = unit[2 * r] == next ? 1 : __fdividef(unit[2 * r], next);
        unit[2 * r] = next;
      }
      scale_rows(acc, shrink);
    }
    scale_rows(weights, {__fdividef(1, unit[0]), __fdividef(1, unit[2])});
  }
};

}  // namespace tilewise::cuda::sm80
