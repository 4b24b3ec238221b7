// The policy for 8-bit caches. K and V stay codes in shared memory, and become operands in registers. Nothing is
// dequantised: the scales of K go into the scores, and those of V into the weights. direct.cuh explains the interface.
#pragma once

#include "sm80/code_products.cuh"
#include "sm80/code_queries.cuh"
#include "sm80/output.cuh"
#include "sm80/work.cuh"

namespace tilewise::cuda::sm80 {

struct CodeFormats {
  struct OfSide {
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
  using Acc = float[S::kWidth / 2];
  using Products =
      std::conditional_t<S::kRows == 8, EightRows<T, S::kKeys, S::kWidth>, SixteenRows<T, S::kKeys, S::kWidth>>;
  static constexpr int kThreads = S::kThreads, kKeys = S::kKeys, kGroups = S::kWidth / kGroup;
  static constexpr int kOwnRows = Products::kRowsOfThread;
  static constexpr int kTurns = S::kBound == Bound::kMemory ? 1 : 2;  // its further barriers let one table do
  static constexpr bool kHasUnit = std::is_same_v<T, Half>;
  static_assert(S::kStrips == 1);

 public:
  using Work = sm80::Work<S::kRows, kKeys>;
  using Formats = CodeFormats;
  using Bias = T;

  struct alignas(8 * kOwnRows) OwnQueries {
    Pairs row[kOwnRows];
  };

  struct Shared {
    OwnQueries q[S::kWidth / 16][kThreads];
    char kv[2][CodeTile::kBytes];
    float scales[2][kGroups][kKeys];
    const uint8_t* paged_rows[kTurns][2][kKeys];
    const float* paged_scales[kTurns][2][kKeys];
    typename Products::Scratch scratch;
  };

  static Formats formats_of(const Problem& p) {
    const auto of_side = [&](const Scale& scale, int columns) {
      const bool varies = scale.runs && (scale.runs.stride[2] || (p.page_table && scale.runs.stride[0]));
      Formats::OfSide side{scale.span < columns, varies, {}};
      for (int g = 0; g < kGroups; ++g)
        side.scale_of[g] = std::min(g * kGroup, columns - 1) / scale.span * scale.runs.stride[3];
      return side;
    };
    return {{of_side(p.k_scale, p.d), of_side(p.v_scale, p.dv)}, has_runs_of(4, p.out, p.dv)};
  }

  TILEWISE_DEVICE Codes(const Problem& p, const Formats& formats, const Work& work, Shared& shared)
      : p(p), formats(formats), work(work), shared(shared) {}

  TILEWISE_DEVICE void start(int key) {
    if (key >= work.end_key) return;
    const int batch = p.page_table ? 0 : work.batch;
    TILEWISE_UNROLL
    for (int side = kK; side <= kV; ++side) {
      first_codes[side] = view_of(side).template at<const uint8_t>(batch, work.kv_head, work.sequence.k_begin);
      first_scales[side] = scale_of(side).runs.template at<const float>(batch, work.kv_head, work.sequence.k_begin);
    }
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
      const unsigned page = p.physical_page(work.batch, key / page_size);
      TILEWISE_UNROLL
      for (int side = kK; side <= kV; ++side) {
        shared.paged_rows[turn % kTurns][side][r] = first_codes[side] + view_of(side).offset(page, 0, row);
        shared.paged_scales[turn % kTurns][side][r] = first_scales[side] + scale_of(side).runs.offset(page, 0, row);
      }
    });
  }

  template <Side kSide>
  TILEWISE_DEVICE void load(int key, int turn) {
    const int keys = work.end_key - key;
    if (keys <= 0) return;
    const auto copy = [&](auto codes_at, auto scales_at) {
      for_each_chunk<kThreads>(
          tile_of(kSide), keys, kSide == kK ? p.d : p.dv, codes_at,
          [](uint32_t to, const void* from, bool present) { copy_async<S::kReuse>(to, from, present); });
      if (formats.side[kSide].varies) for_own_keys([&](int r) { copy_scales<kSide>(r, r < keys, scales_at(r)); });
    };
    if (p.page_table) {
      copy([&](int r) { return shared.paged_rows[turn % kTurns][kSide][r]; },
           [&](int r) { return shared.paged_scales[turn % kTurns][kSide][r]; });
    } else {
      // Counted from this thread's first row, its others are a constant number of strides away.
      const int own = threadIdx.x / CodeTile::kPanel;
      const int64_t stride = view_of(kSide).stride[2];
      const uint8_t* start = first_codes[kSide] + unsigned(key + own) * stride;
      copy([&](int r) { return start + (r - own) * stride; },
           [&](int r) { return first_scales[kSide] + unsigned(key + r) * scale_of(kSide).runs.stride[2]; });
    }
  }

  TILEWISE_DEVICE void multiply_keys(typename S::Scores& s, int /*turn*/) const {
    typename Products::Sums sums = {};
    for_code_type(p.k.dtype, [&](auto code) { multiply_keys_of(code, sums); });
    Products::to_scores(s[0], sums, shared.scratch);
    scale_rows(s[0], q_scale);
  }

  TILEWISE_DEVICE void rescale(Acc& acc, const Softmax& softmax) {
    if constexpr (kHasUnit) {
      softmax.rescale(unit);
    } else {
      float shrink[4] = {1, 1, 1, 1};
      softmax.rescale(shrink);
      if (__any_sync(kWholeWarp, shrink[0] != 1 || shrink[2] != 1)) Products::scale_acc(acc, {shrink[0], shrink[2]});
    }
  }

  TILEWISE_DEVICE void multiply_values(typename S::Acc& acc, typename S::Scores& weights, int /*turn*/) {
    if constexpr (kHasUnit) divide_by_unit(acc[0], weights[0]);
    for_code_type(p.v.dtype, [&](auto code) {
      if (formats.side[kV].grouped) {
        multiply_values_of<1>(code, acc[0], weights[0]);
      } else {
        multiply_values_of<kGroups>(code, acc[0], weights[0]);
      }
    });
  }

  TILEWISE_DEVICE void close(typename S::Acc& acc) const {
    const float gain = gain_after_widening<T>(p.v.dtype);
    Products::to_fragment(acc[0], shared.kv);
    scale_rows(acc[0], {kHasUnit ? unit[0] : gain, kHasUnit ? unit[2] : gain});
  }

  template <class Body>
  TILEWISE_DEVICE void for_out_type(Body body) const {
    for_float_type(p.out.dtype, body);
  }

  TILEWISE_DEVICE void write_out(const typename S::Acc& acc) {
    static_assert(kThreads / 2 * S::kWidth * sizeof(float) <= sizeof shared.q + sizeof shared.kv);
    write_any_out<S>(p, work, acc, &shared, formats.out_in_fours);
  }

 private:
  const Problem& p;
  const Formats& formats;
  const Work& work;
  Shared& shared;
  const uint8_t* first_codes[2];  // of the sequence's key 0, or of page 0
  const float* first_scales[2];
  float q_scale[2] = {};
  float unit[4] = {};  // of acc, in float16. It is a fragment, so that the softmax can rescale it.

  TILEWISE_DEVICE const View& view_of(int side) const { return side == kK ? p.k : p.v; }
  TILEWISE_DEVICE const Scale& scale_of(int side) const { return side == kK ? p.k_scale : p.v_scale; }
  TILEWISE_DEVICE CodeTile tile_of(Side side) const { return CodeTile::at(shared.kv[side]); }

  template <class Visit>
  TILEWISE_DEVICE static void for_own_keys(Visit visit) {
    TILEWISE_UNROLL
    for (int first = 0; first < kKeys; first += kThreads) {
      const int r = first + threadIdx.x;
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
        copy_scales<kSide>(r, true, first_scales[kSide]);
      } else {
        shared.scales[kSide][0][r] = scale.number;
      }
    });
  }

  // Each thread reads the four columns of each 16 that its codes of K will have.
  TILEWISE_DEVICE void load_queries() {
    const Row row[2] = {work.row(S::thread_row(0, 0)), work.row(S::thread_row(0, 1))};
    QueryBalance<T> balance[kOwnRows];
    const auto read = [&](auto four, auto to_pairs) {
      using Four = decltype(four);
      using Element = std::conditional_t<sizeof(Four) == 4, uint8_t, T>;
      Four raw[S::kWidth / 16][kOwnRows];
      TILEWISE_UNROLL
      for (int r = 0; r < kOwnRows; ++r) {
        const Four* own =
            reinterpret_cast<const Four*>(work.template start_of<Element>(p.q, row[r])) + lane_index() % 4;
        TILEWISE_UNROLL
        for (int step = 0; step < S::kWidth / 16; ++step)
          raw[step][r] = 16 * step + lane_index() % 4 * 4 < p.d ? own[4 * step] : Four{};
      }
      TILEWISE_UNROLL
      for (int step = 0; step < S::kWidth / 16; ++step) {
        TILEWISE_UNROLL
        for (int r = 0; r < kOwnRows; ++r) {
          const Pairs pairs = to_pairs(raw[step][r]);
          shared.q[step][threadIdx.x].row[r] = pairs;
          balance[r].note(pairs);
        }
      }
    };
    TILEWISE_UNROLL
    for (int r = 0; r < kOwnRows; ++r)
      q_scale[r] = p.q_scale.runs ? *work.template start_of<const float>(p.q_scale.runs, row[r]) : p.q_scale.number;
    if (std::is_same_v<T, Half> && p.q.dtype == TILEWISE_FLOAT8_E4M3FN) {
      read(uint32_t{}, [](uint32_t x) { return widen<T>(Float8{}, x); });
    } else {
      read(uint2{}, [](uint2 x) { return Pairs{__byte_perm(x.x, x.y, 0x5410), __byte_perm(x.x, x.y, 0x7632)}; });
    }
    TILEWISE_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      balance[r].apply(q_scale[r], S::kWidth / 16, [&](int step) { return &shared.q[step][threadIdx.x].row[r]; });
      q_scale[r] *= gain_after_widening<T>(p.k.dtype);
    }
  }

  template <class Code>
  TILEWISE_DEVICE void multiply_keys_of(Code code, typename Products::Sums& sums) const {
    const auto add_group = [&](typename Products::Sums& to, int g) {
      uint32_t codes[2][kKeys / 8];
      TILEWISE_UNROLL
      for (int n = 0; n < kKeys / 16; ++n) {
        const auto words = transposed_right_operand(tile_of(kK), 16 * n, g);
        TILEWISE_UNROLL
        for (int i = 0; i < 4; ++i) codes[i % 2][2 * n + i / 2] = words.word[i];
      }
      TILEWISE_UNROLL
      for (int step = 0; step < 2; ++step) {
        const OwnQueries q = shared.q[2 * g + step][threadIdx.x];
        Products::multiply_keys(code, to, q.row, codes[step]);
      }
    };
    // Unrolling the loops over the groups is no faster.
    if (formats.side[kK].grouped) {
#pragma unroll 1
      for (int g = 0; g < kGroups; ++g) {
        typename Products::Sums own = {};
        add_group(own, g);
        Products::for_each_scale_of_sums(shared.scales[kK][g], [&](int i, float scale) { sums[i] += own[i] * scale; });
      }
    } else {
#pragma unroll 1
      for (int g = 0; g < kGroups; ++g) add_group(sums, g);
      Products::for_each_scale_of_sums(shared.scales[kK][0], [&](int i, float scale) { sums[i] *= scale; });
    }
  }

  // kSharing neighbouring groups have the same scales.
  template <int kSharing, class Code>
  TILEWISE_DEVICE void multiply_values_of(Code code, Acc& acc, const Strip& weights) const {
    const unsigned lane = lane_index();
    Strip scaled;
    TILEWISE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      if (g % kSharing == 0)
        for_each_key_scale<kKeys / 2>(shared.scales[kV][g],
                                      [&](int i, float scale) { scaled[i] = weights[i] * scale; });
      TILEWISE_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) {
        uint32_t words[4];
        load_matrices<true>(words, tile_of(kV).address(16 * step, lane % 16, 2 * g + lane / 16));
        TILEWISE_UNROLL
        for (int n = 0; n < 2; ++n) {
          Products::multiply_values(acc, 2 * g + n, left_operand<T>(scaled, step), widen<T>(code, words[2 * n]),
                                    widen<T>(code, words[2 * n + 1]));
        }
      }
    }
  }

  // A weight times its scale may lie far outside the range of float16. So each row counts in a unit that keeps its
  // largest such product between 2^12 and 2^15.
  TILEWISE_DEVICE void divide_by_unit(Acc& acc, Strip& weights) {
    constexpr float kLeast = 0x1p-118f;  // a weight divided by it still fits float32
    float top[2] = {};
#pragma unroll 1
    for (int g = 0; g < (formats.side[kV].grouped ? kGroups : 1); ++g) {
      for_each_key_scale<kKeys / 2>(shared.scales[kV][g], [&](int i, float scale) {
        top[row_of(i)] = fmaxf(top[row_of(i)], fabsf(weights[i] * scale));
      });
    }
    const auto too_small = [&](int r) { return unit[2 * r] < fmaxf(top[r] * 0x1p-15f, kLeast); };
    if (__any_sync(kWholeWarp, too_small(0) || too_small(kOwnRows - 1))) {
      float shrink[2] = {};
      TILEWISE_UNROLL
      for (int r = 0; r < kOwnRows; ++r) {
        const float next = fmaxf(unit[2 * r], fmaxf(quad_max(top[r]) * 0x1p-12f, kLeast));
        shrink[r] = unit[2 * r] == next ? 1 : __fdividef(unit[2 * r], next);
        unit[2 * r] = next;
      }
      Products::scale_acc(acc, shrink);
    }
    scale_rows(weights, {__fdividef(1, unit[0]), __fdividef(1, unit[2])});
  }
};

}  // namespace tilewise::cuda::sm80
