// A matrix in shared memory, and how it is filled from a tensor of any strides.
#pragma once

#include "common/problem.h"
#include "sm80/ptx.cuh"

namespace tilewise::cuda::sm80 {

// A row is made of 16-byte chunks. The tile is stored as panels of 128 bytes' width (64 if that does not divide a
// row), and within a panel the chunks of each row are permuted so that eight rows of one chunk fill all the banks.
template <class T, int kRowCount, int kColumnCount>
struct Tile {
  using Element = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr unsigned kChunk = 16 / sizeof(T), kChunks = kColumns / kChunk;
  static constexpr unsigned kPanel = kChunks % 8 == 0 ? 8 : 4;
  static constexpr int kBytes = kRows * kChunks * 16;
  static_assert(kRows % 8 == 0 && kChunks % kPanel == 0);

  uint32_t base;  // a shared-memory address, aligned to 128 bytes

  TILEWISE_DEVICE static Tile at(const void* shared) { return {shared_address(shared)}; }

  // The address of a chunk of row `first_row + row`. The permutation repeats every 8 rows, so `first_row`, a multiple
  // of 8, becomes an immediate offset in an unrolled loop.
  TILEWISE_DEVICE uint32_t address(unsigned first_row, unsigned row, unsigned chunk) const {
    const unsigned permuted = (chunk % kPanel) ^ (row / (8 / kPanel) % kPanel);
    return base + (row * kPanel + permuted) * 16 + (chunk / kPanel * kRows + first_row) * kPanel * 16;
  }

  // The element, as T or as the start of a wider type that lies within its chunk.
  template <class As = T>
  TILEWISE_DEVICE As& element(unsigned first_row, unsigned row, unsigned column) const {
    const uint32_t byte = address(first_row, row, column / kChunk) + column % kChunk * sizeof(T);
    return *static_cast<As*>(__cvta_shared_to_generic(byte));
  }
};

// What the rows of a tensor have in common.
struct RowFormat {
  int64_t column_stride;
  int columns;
  bool chunked;  // every row is whole, aligned, 16-byte chunks
};

// Call it on the host, and pass the result to the kernel.
template <class T>
TILEWISE_INLINE RowFormat row_format(const View& view, int columns) {
  const int64_t elements = view.stride[0] | view.stride[1] | view.stride[2] | columns;
  const bool aligned = (reinterpret_cast<uintptr_t>(view.data) | elements * sizeof(T)) % 16 == 0;
  return {view.stride[3], columns, aligned && view.stride[3] == 1};
}

// Calls visit(address in the tile, address in the tensor, whether the tensor has it) for this thread's chunks of a
// tile. Neighbouring threads take neighbouring chunks.
template <int kThreads, class TileType, class RowAt, class Visit>
TILEWISE_DEVICE void for_each_chunk(TileType tile, int rows, int columns, RowAt row_at, Visit visit) {
  constexpr int kPanel = TileType::kPanel, kChunk = TileType::kChunk, kRowStep = kThreads / kPanel;
  constexpr int kSteps = ceil_div(TileType::kRows, kRowStep);
  static_assert(kRowStep % 8 == 0 || kRowStep == 4);
  const int row = threadIdx.x / kPanel, chunk = threadIdx.x % kPanel;
  const auto in_tile = [&](int step) {
    return TileType::kRows % kRowStep == 0 || step * kRowStep + row < TileType::kRows;
  };

  // All the rows are looked up first, since the compiler will not move a lookup past a copy.
  decltype(row_at(0)) start[kSteps] = {};
  TILEWISE_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    if (in_tile(step)) start[step] = row_at(step * kRowStep + row) + chunk * kChunk;
  }
  TILEWISE_UNROLL
  for (int step = 0; step < kSteps && in_tile(step); ++step) {
    const int down = step * kRowStep;
    TILEWISE_UNROLL
    for (int across = 0; across < int{TileType::kChunks}; across += kPanel) {
      visit(tile.address(down / 8 * 8, down % 8 + row, across + chunk), start[step] + across * kChunk,
            down < rows - row && across * kChunk < columns - chunk * kChunk);
    }
  }
}

// Calls visit(row, column) for this thread's elements of a tile, in a loop that is kept small rather than fast.
template <int kThreads, class TileType, class Visit>
TILEWISE_DEVICE void for_each_element(Visit visit) {
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < TileType::kRows * TileType::kColumns; i += kThreads) {
    visit(i / TileType::kColumns, i % TileType::kColumns);
  }
}

// The block's kThreads threads fill the tile with `rows` rows, of which row r starts at row_at(r), and with zeros
// beyond them and beyond the format's columns. row_at may be called for any row of the tile, but only those rows are
// read. The tile is complete after commit_copies, wait_for_copies and a barrier.
template <int kThreads, Reuse kReuse = Reuse::kLikely, class TileType, class RowAt>
TILEWISE_DEVICE void gather_tile(TileType tile, const RowFormat& format, int rows, RowAt row_at) {
  using T = typename TileType::Element;
  if (format.chunked) {
    for_each_chunk<kThreads>(tile, rows, format.columns, row_at,
                             [](uint32_t to, const T* from, bool present) { copy_async<kReuse>(to, from, present); });
  } else {
    for_each_element<kThreads, TileType>([&](int row, int column) {
      const bool present = row < rows && column < format.columns;
      tile.element(0, row, column) = present ? row_at(row)[column * format.column_stride] : T(0.0f);
    });
  }
}

// The same for evenly spaced rows, starting at `first`.
template <int kThreads, Reuse kReuse = Reuse::kLikely, class TileType>
TILEWISE_DEVICE void load_tile(TileType tile, const RowFormat& format, int rows,
                               const typename TileType::Element* first, int64_t row_stride) {
  // Counted from this thread's first row, its others are a constant number of strides away.
  const int own = threadIdx.x / TileType::kPanel;
  const auto* start = first + own * row_stride;
  gather_tile<kThreads, kReuse>(tile, format, rows, [=](int row) { return start + (row - own) * row_stride; });
}

// The reverse of gather_tile, for a tile that all these threads can already see.
template <int kThreads, class TileType, class RowAt>
TILEWISE_DEVICE void scatter_tile(TileType tile, const RowFormat& format, int rows, RowAt row_at) {
  if (format.chunked) {
    for_each_chunk<kThreads>(tile, rows, format.columns, row_at, [](uint32_t from, void* to, bool present) {
      if (present) __stwb(static_cast<uint4*>(to), *static_cast<const uint4*>(__cvta_shared_to_generic(from)));
    });
  } else {
    for_each_element<kThreads, TileType>([&](int row, int column) {
      if (row < rows && column < format.columns) {
        row_at(row)[column * format.column_stride] = tile.element(0, row, column);
      }
    });
  }
}

}  // namespace tilewise::cuda::sm80
