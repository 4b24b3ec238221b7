// Fills a tile from a tensor of any dtype, strides and scale, whose rows lie anywhere.
//
// `fetch` starts to copy the stored bytes of each chunk into that chunk's place, where they always fit. Once they have
// arrived, `convert` turns them into the tile's dtype. So no registers wait for memory.
#pragma once

#include "sm80/output.cuh"
#include "sm80/widen.cuh"

namespace tilewise::cuda::sm80 {

// Where a row of a tile lies in its tensor, and in that tensor's scale.
struct alignas(16) Spot {
  unsigned batch_or_page;
  int head, row;
  int number;  // within its sequence; a row with a negative one is not read, and becomes zeros

  TILEWISE_DEVICE int64_t offset(const View& view) const { return view.offset(batch_or_page, head, row); }
};

struct Source {
  View view;
  Scale scale;
  int columns, element_bytes;
  int per_span;    // 2^20 / span, rounded up, which divides any column exactly
  bool chunked;    // a tile's chunks can be copied whole; if not, `convert` reads each element itself
  bool converted;  // it needs `convert`

  // For tiles of T, whose dtype is `arithmetic`.
  template <class T>
  static Source of(const View& view, const Scale& scale, int columns, tilewise_dtype arithmetic) {
    const bool chunked = view && has_runs_of(16 / sizeof(T), view, columns);
    return {view,
            scale,
            columns,
            int(element_size(view.dtype)),
            ceil_div(1 << 20, scale.span),
            chunked,
            !chunked || scale || view.dtype != arithmetic};
  }

  // `first` is the offset of a row's first scale.
  TILEWISE_DEVICE float scale_at(int64_t first, int column) const {
    if (!scale.runs) return scale.number;
    return static_cast<const float*>(scale.runs.data)[first + (column * per_span >> 20) * scale.runs.stride[3]];
  }
};

TILEWISE_DEVICE float stored_value(Int8 x) { return static_cast<int8_t>(x.bits); }
TILEWISE_DEVICE float stored_value(Float8 x) { return unpack<Half>(float8_to_halves<false>(x.bits)).x; }
template <class T>
TILEWISE_DEVICE float stored_value(T x) {
  return to_float(x);
}

// Calls body with a value of the type in which a tensor is stored for products in T.
template <class T, class Body>
TILEWISE_DEVICE void for_stored_type(const Source& source, Body body) {
  if (source.element_bytes == 1) {
    for_code_type(source.view.dtype, body);
  } else if constexpr (std::is_same_v<T, float>) {
    for_float_type(source.view.dtype, body);
  } else {
    body(T{});
  }
}

// The elements of T in one chunk, from the stored ones at its start.
template <class Stored, int N>
TILEWISE_DEVICE void read_chunk(float (&x)[N], uint4 chunk) {
  const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  TILEWISE_UNROLL
  for (int i = 0; i < N * int{sizeof(Stored)} / 4; ++i) {
    if constexpr (sizeof(Stored) == 1) {
      const Pairs pairs = widen<Half>(Stored{}, words[i]);
      const float2 even = unpack<Half>(pairs.even), odd = unpack<Half>(pairs.odd);
      x[4 * i] = even.x, x[4 * i + 1] = odd.x, x[4 * i + 2] = even.y, x[4 * i + 3] = odd.y;
    } else if constexpr (sizeof(Stored) == 2) {
      const float2 pair = unpack<Stored>(words[i]);
      x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    } else {
      x[i] = __uint_as_float(words[i]);
    }
  }
}

template <class T>
TILEWISE_DEVICE float read_element(const Source& source, Spot spot, int column) {
  const int64_t at = spot.offset(source.view) + column * source.view.stride[3];
  float code;
  for_stored_type<T>(source,
                     [&](auto type) { code = stored_value(static_cast<decltype(type)*>(source.view.data)[at]); });
  return code * source.scale_at(spot.offset(source.scale.runs), column);
}

// The tile takes the columns from `first_column` on. Each of its rows has a spot.
template <int kThreads, class TileType>
TILEWISE_DEVICE void fetch(TileType tile, const Source& source, int first_column, const Spot* spots) {
  constexpr int kChunk = TileType::kChunk, kPanel = TileType::kPanel;
  if (!source.chunked) return;
  const int chunk = opaque(threadIdx.x) % kPanel, column = first_column + chunk * kChunk, bytes = source.element_bytes;
#pragma unroll 1
  for (int row = threadIdx.x / kPanel; row < TileType::kRows; row += kThreads / kPanel) {
    const Spot spot = spots[row];
    const char* start = static_cast<const char*>(source.view.data) + (spot.offset(source.view) + column) * bytes;
    const auto copy_row = [&](auto size) {
      TILEWISE_UNROLL
      for (int across = 0; across < int{TileType::kChunks}; across += kPanel) {
        const uint32_t to = tile.address(0, row, across + chunk);
        const bool present = spot.number >= 0 && column + across * kChunk < source.columns;
        if constexpr (size == 16) {
          copy_async<Reuse::kLikely>(to, start + across * size, present);
        } else {
          copy_few_async<size>(to, start + across * size, present);
        }
      }
    };
    if (bytes * kChunk == 16) {
      copy_row(std::integral_constant<int, 16>{});
    } else if (kChunk == 8 || bytes == 2) {
      copy_row(std::integral_constant<int, 8>{});
    } else {
      copy_row(std::integral_constant<int, 4>{});
    }
    if (source.scale.runs && spot.number >= 0 && chunk == 0)
      prefetch_to_l1(static_cast<const float*>(source.scale.runs.data) + spot.offset(source.scale.runs));
  }
}

// It takes the arguments that `fetch` had. A barrier must follow.
template <int kThreads, class TileType>
TILEWISE_DEVICE void convert(TileType tile, const Source& source, int first_column, const Spot* spots) {
  using T = typename TileType::Element;
  constexpr int kChunk = TileType::kChunk, kChunks = TileType::kChunks;
  const int in_tile = opaque(threadIdx.x) % kChunks * kChunk, column = first_column + in_tile;
  const bool has_one_scale = !source.scale.runs || source.scale.span % kChunk == 0;
  static_assert(kThreads % kChunks == 0);
#pragma unroll 1
  for (int row = threadIdx.x / kChunks; row < TileType::kRows; row += kThreads / kChunks) {
    const Spot spot = spots[row];
    uint4& chunk = tile.template element<uint4>(0, row, in_tile);
    const int64_t scales = spot.offset(source.scale.runs);
    const int present = spot.number < 0 ? 0 : min(source.columns - column, kChunk);
    if (!source.chunked) {
#pragma unroll 1
      for (int i = 0; i < kChunk; ++i) {
        tile.element(0, row, in_tile + i) = from_float<T>(i < present ? read_element<T>(source, spot, column + i) : 0);
      }
      continue;
    }
    if (present <= 0) {
      chunk = {};
      continue;
    }
    float x[kChunk];
    const float scale = source.scale_at(scales, column);
    for_stored_type<T>(source, [&](auto type) { read_chunk<decltype(type)>(x, chunk); });
    if (has_one_scale) {
      for (float& element : x) element *= scale;
    } else {
      TILEWISE_UNROLL
      for (int i = 0; i < kChunk; ++i) x[i] *= source.scale_at(scales, column + i);
    }
    if constexpr (std::is_same_v<T, float>) {
      chunk = {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
    } else {
      chunk = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
    }
  }
}

}  // namespace tilewise::cuda::sm80
